"""Metrics of generated answers, against sacreBLEU, jiwer and worked examples."""

import math
import random

import jiwer
import pytest
from sacrebleu import corpus_bleu

from jaxtrain.data.prompts import Prompt
from jaxtrain.errors import UserError
from jaxtrain.tasks.text_metrics import check_references, text_scores


@pytest.mark.parametrize(
    ("answer", "reference", "pattern", "matches"),
    [
        (" 12\n", "12", None, True),
        ("Yes", "yes", None, False),
        ("<think>#### 3</think>so\n#### 12 ", "two sixes\n#### 12", "#### (.+)", True),
        ("#### 12\n#### 3", "#### 12", "#### (.+)", True),
        ("12", "#### 12", "#### (.+)", False),
        ("it is 12", "#### 12", r"#### (\d+)|is (\d+)", True),
        ("maybe B", "B, surely", "[A-D]", True),
    ],
)
def test_exact_match(answer, reference, pattern, matches):
    assert text_scores(["exact_match"], [answer], [reference], pattern) == {"exact_match": matches}


@pytest.mark.core
def test_rouge_l_is_a_mean_of_rows_and_bleu_pools_them():
    scores = text_scores(["rouge_l", "bleu"], ["a b c d x", ""], ["a b c d e f", "g"], None)
    assert scores["rouge_l"] == pytest.approx(2 * 4 / (5 + 6) / 2)
    precision, brevity = (4 / 5 * 3 / 4 * 2 / 3 * 1 / 2) ** 0.25, math.exp(1 - 7 / 5)
    assert scores["bleu"] == pytest.approx(precision * brevity)


@pytest.mark.parametrize(
    "references",
    [
        ["他昨天买了一本新书。"],
        ["今日はとても良い天気ですね。"],
        ["วันนี้อากาศดีมาก"],
        ["Paris", "New York"],
        ["да", "нет"],
    ],
)
def test_perfect_answers_get_full_marks_in_any_script_and_at_any_length(references):
    scores = text_scores(["bleu", "wer"], references, references, None)
    assert scores == pytest.approx({"bleu": 1, "wer": 0})


@pytest.mark.parametrize("seed", range(5))
def test_chinese_is_scored_by_the_character(seed):
    draw, letters = random.Random(seed), "今天气很好我们去公园散步"
    references = ["".join(draw.choices(letters, k=draw.randint(5, 20))) for _ in range(6)]
    answers = [text.replace(*draw.sample(letters, 2))[draw.randrange(3) :] for text in references]
    assert text_scores(["bleu", "wer"], answers, references, None) == pytest.approx(
        {
            "bleu": corpus_bleu(answers, [references], tokenize="zh").score / 100,
            "wer": jiwer.cer(references, answers),
        }
    )


def test_bleu_shortens_its_n_grams_for_short_references_but_not_for_short_answers():
    short = text_scores(["bleu"], ["a b", "c x"], ["a b", "c d"], None)
    assert short["bleu"] == pytest.approx((3 / 4 * 1 / 2) ** 0.5)
    assert text_scores(["bleu"], ["a b c"], ["a b c d"], None) == {"bleu": 0}


def test_rouge_l_refuses_a_script_that_it_would_score_as_nothing():
    prompts = [Prompt([1], [], lambda: "row 1", reference="добрый день")]
    check_references(["bleu", "exact_match"], prompts, None)
    with pytest.raises(UserError, match="another script"):
        check_references(["rouge_l"], prompts, None)
