"""Metrics of generated answers against references."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from statistics import fmean

from jaxtrain.data.encoders.words import spaced
from jaxtrain.data.prompts import Prompt
from jaxtrain.errors import UserError
from jaxtrain.tasks.metrics import HIGH, LOW

TEXT_METRICS = {"exact_match": HIGH, "rouge_l": HIGH, "bleu": HIGH, "wer": LOW}


def text_scores(
    names: Iterable[str], answers: Sequence[str], references: Sequence[str], pattern: str | None
) -> dict[str, float]:
    pair = [list(map(_after_reasoning, texts)) for texts in (answers, references)]
    metrics: dict[str, Callable[..., float]] = {
        "exact_match": partial(_exact_match, pattern=pattern),
        "rouge_l": _rouge_l,
        "bleu": _bleu,
        "wer": _wer,
    }
    return {name: metrics[name](*pair) for name in names}


def check_references(names: Sequence[str], prompts: Sequence[Prompt], pattern: str | None) -> None:
    """Refuses those on which even a perfect answer would score nothing."""
    references = [_after_reasoning(prompt.reference) for prompt in prompts]
    for prompt, reference in zip(prompts, references, strict=True):
        if "exact_match" in names and _part(reference, pattern) is None:
            raise UserError(
                f"{prompt.locate()}: generation.answer_pattern, {pattern!r}, finds nothing in the "
                f"answer, which ends {reference[-60:]!r}. Correct the pattern or the row."
            )
    if "rouge_l" in names and not is_latin(references):
        raise UserError(
            "rouge_l reads only the letters a to z and digits, and these answers are mostly in "
            "another script. Use bleu or exact_match."
        )


def is_latin(texts: Iterable[str]) -> bool:
    letters = [letter for text in texts for letter in text if letter.isalnum()]
    return sum(map(str.isascii, letters)) >= len(letters) / 2


def _after_reasoning(text: str) -> str:
    return text.rpartition("</think>")[2].strip()


def _part(text: str, pattern: str | None) -> str | None:
    """The first match's first group that took part, or else all of that match."""
    if pattern is None:
        return text
    found = re.search(pattern, text)
    return found and next((g for g in found.groups() if g is not None), found[0]).strip()


def _exact_match(answers: list[str], references: list[str], pattern: str | None) -> float:
    pairs = zip(answers, references, strict=True)
    return fmean(_part(ours, pattern) == _part(right, pattern) for ours, right in pairs)


def _rouge_l(answers: list[str], references: list[str]) -> float:
    """The mean F-measure, with no stemming."""
    from rouge_score import rouge_scorer, tokenizers

    # Left to choose a tokenizer it logs that, and so gives the root logger a handler.
    scorer = rouge_scorer.RougeScorer(["rougeL"], tokenizer=tokenizers.DefaultTokenizer())
    scores = map(scorer.score, references, answers)
    return fmean(score["rougeL"].fmeasure for score in scores)


def _bleu(answers: list[str], references: list[str]) -> float:
    from sacrebleu import BLEU

    answers, references = list(map(spaced, answers)), list(map(spaced, references))
    # With n-grams longer than every reference, a perfect answer would score nothing.
    longest = max(len(words.split()) for words in map(BLEU().tokenizer, references))
    bleu = BLEU(force=True, max_ngram_order=min(longest, 4))
    return min(bleu.corpus_score(answers, [references]).score / 100, 1.0)


def _wer(answers: list[str], references: list[str]) -> float:
    """Word errors over all the references' words, whatever the case and punctuation."""
    from jiwer import wer

    return float(wer(list(map(_spoken, references)), list(map(_spoken, answers))))


def _spoken(text: str) -> str:
    text = re.sub("['\u2019]", "", spaced(unicodedata.normalize("NFKC", text)).casefold())
    return " ".join("".join(" " if unicodedata.category(c)[0] == "P" else c for c in text).split())
