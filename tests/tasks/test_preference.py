"""DPO, against the same steps in PyTorch."""

import copy
import json
import shutil

import numpy as np
import pytest
import yaml

import jaxtrain
from jaxtrain import UserError
from jaxtrain.data.prompts import Prompter
from jaxtrain.training.suggest import suggest_config
from tests.data.encoders.helpers import CHATML, byte_level, needs_of, prepared, source, write_jsonl
from tests.hf import tiny
from tests.run import runs
from tests.run.test_accelerator_path import rehearsing

torch = pytest.importorskip("torch")

STEPS, BETA, RATE = 20, 0.3, 0.003
TEXTS = {"chosen": "So.", "rejected": "No."}


def pairs(count, seed):
    random = np.random.default_rng(seed)

    def words(letters):
        return "".join(random.choice(list(letters), random.integers(1, 7)))

    return [
        {"prompt": words("abc"), "chosen": words("xyzb"), "rejected": words("uvwb")}
        for _ in range(count)
    ]


TRAIN, HELD_OUT = pairs(8, 0), pairs(11, 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("preference")
    tiny.tiny_folder(folder / "base", "llama")
    write_jsonl(folder / "train.jsonl", TRAIN)
    write_jsonl(folder / "held_out.jsonl", HELD_OUT)
    return folder


def settings(folder, changes=None):
    return {
        "task": "preference",
        "model": {"pretrained": str(folder / "base")},
        "data": {"train": str(folder / "train.jsonl"), "test": str(folder / "held_out.jsonl")},
        "optimizer": {"name": "sgd", "learning_rate": RATE, "schedule": "constant"},
        "optimizer.momentum": 0.0,
        "optimizer.clip_norm": None,
        "training": {"steps": STEPS, "batch_size": len(TRAIN), "beta": BETA},
        "logging.every": 1,
        "generation.samples": 0,
    } | (changes or {})


@pytest.fixture(scope="module")
def in_pytorch(folder):
    """Each step's loss and margin, and the held-out scores after the last."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
    reference = copy.deepcopy(model).requires_grad_(False)

    def tokens(prompt, answer):
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        asked = tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True)["input_ids"]
        ids = tokenizer.apply_chat_template(turns)["input_ids"]
        labels, padding = [-100] * len(asked) + ids[len(asked) :], 40 - len(ids)
        return ids + [0] * padding, labels + [-100] * padding

    def preference(model, rows):
        sides = [tokens(row["prompt"], row[side]) for side in TEXTS for row in rows]
        ids, labels = torch.tensor(sides).unbind(1)
        logits = model(ids).logits[:, :-1].transpose(1, 2)
        losses = torch.nn.functional.cross_entropy(logits, labels[:, 1:], reduction="none").sum(1)
        return losses[len(rows) :] - losses[: len(rows)]

    optimizer, steps = torch.optim.SGD(model.parameters(), RATE), []
    at_the_start = preference(reference, TRAIN)
    for _ in range(STEPS):
        margins = BETA * (preference(model, TRAIN) - at_the_start)
        loss = -torch.nn.functional.logsigmoid(margins).mean()
        steps.append((loss.item(), margins.mean().item()))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    margins = BETA * (preference(model, HELD_OUT) - preference(reference, HELD_OUT)).detach()
    return steps, {
        "examples": len(HELD_OUT),
        "loss": -torch.nn.functional.logsigmoid(margins).mean().item(),
        "accuracy": (margins > 0).float().mean().item(),
        "margin": margins.mean().item(),
    }


@pytest.mark.product
@pytest.mark.parametrize(
    ("hardware", "devices"),
    [({}, 1), ({"microbatch_size": 1}, 1), ({"sharding": "fsdp", "tensor_parallel": 2}, 4)],
)
def test_it_tracks_pytorch(folder, in_pytorch, tmp_path, hardware, devices):
    run = runs.train(tmp_path, settings(folder, {"hardware": hardware}), devices=devices)
    steps, held_out = in_pytorch
    assert steps[-1][0] < steps[0][0] / 2
    np.testing.assert_allclose(runs.records(tmp_path, keys=("loss", "margin")), steps, atol=1e-4)
    assert run.summary["test"] == pytest.approx(held_out, abs=1e-4)


@pytest.mark.slow
def test_it_tracks_pytorch_in_float16_on_a_t4(folder, in_pytorch, tmp_path):
    with rehearsing("t4"):
        run = runs.train(tmp_path, settings(folder))
    assert run.summary["plan"]["precision"] == "float16"
    losses = [loss for _, loss, _ in runs.records(tmp_path)]
    np.testing.assert_allclose(losses, np.array(in_pytorch[0])[:, 0], atol=0.01)


@pytest.mark.slow
def test_the_reference_outlives_a_stop_and_serves_later_scores(folder, tmp_path):
    changes = settings(folder, {"model.lora": {}, "model.quantize": "int8", "training.steps": 4})
    changes["optimizer"]["learning_rate"] = 0.1
    straight = runs.train(tmp_path / "straight", changes)
    runs.train_until(2, tmp_path / "run", changes)
    run = runs.train(tmp_path / "run", changes)
    runs.assert_same_run(run.folder, straight.folder)
    assert run.summary["test"] == straight.summary["test"]
    assert run.summary["test"]["margin"] > 0.01
    assert run.evaluate() == pytest.approx(run.summary["test"], abs=1e-5)
    assert isinstance(run.generate("ab", max_new_tokens=3), str)

    alone = jaxtrain.load(shutil.copytree(run.folder / "model", tmp_path / "copy"))
    with pytest.raises(UserError, match="Name the whole run folder"):
        alone.evaluate(folder / "held_out.jsonl")


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]


def sides(tmp_path, rows, **data):
    path = write_jsonl(tmp_path / "pairs.jsonl", rows)
    return prepared(needs_of(byte_level(CHATML)), path, "preference", **data)


ASKED, EARLIER = chat("Hi", "Hello", "Why?"), [["Hi", "Hello"]]
GOOD, BAD = ({"role": "assistant", "content": text} for text in ("So.", "No."))
TRANSCRIPT = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Why?\n\nAssistant:"
FORMS = {
    "texts": {"prompt": "Why?", "history": EARLIER} | TEXTS,
    "alpaca": {"instruction": "Why?", "input": "", "output": "x", "history": EARLIER} | TEXTS,
    "turns": {"prompt": ASKED, "chosen": [GOOD], "rejected": [BAD]},
    "whole chats": {"chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD]},
    "whole chats beside a prompt": {
        "prompt": "Why?",
        "chosen": [*ASKED, GOOD],
        "rejected": [*ASKED, BAD],
        "messages": [*ASKED, GOOD],
    },
    "other names": {"question": "Why?", "history": EARLIER}
    | {f"response_{side}": text for side, text in TEXTS.items()},
    "a chat and another last turn": {"messages": [*ASKED, GOOD], "rejected_response": "No."},
    "a response and another": {"prompt": ASKED, "response": "So.", "rejected_response": "No."},
    "whole transcripts": {side: f"{TRANSCRIPT} {text}" for side, text in TEXTS.items()},
    "a transcript": {"prompt": TRANSCRIPT, "chosen": " So.", "rejected": " No."},
    "ShareGPT": {
        "conversations": [{"from": turn["role"], "value": turn["content"]} for turn in ASKED],
        "chosen": {"from": "gpt", "value": "So."},
        "rejected": {"from": "gpt", "value": "No."},
    },
}


@pytest.mark.product
@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_templates_text_and_scores_only_the_answers(tmp_path, form):
    def expected(answer):
        text = byte_level(CHATML).apply_chat_template([*ASKED, answer], tokenize=False)
        return {"text": text, "scored": [answer["content"] + "<|end|>"]}

    data = sides(tmp_path, [FORMS[form]] * 3)
    report = data.report
    assert report.examples[0] == expected(GOOD) | {"rejected": expected(BAD)}
    assert "⟦So." in report.example and "⟦No." in report.example
    config = yaml.safe_load(suggest_config(str(tmp_path / "pairs.jsonl"), None, "run"))
    assert config["task"] == "preference"
    [asked, *_] = Prompter(data.encoder.inputs).scored(data.train)
    assert (asked.turns, asked.reference) == (ASKED, "So.")


@pytest.mark.parametrize("trained", FORMS)
def test_a_file_in_any_form_is_scored_and_asked_alike(tmp_path, trained):
    data = sides(tmp_path, [FORMS[trained]] * 3)
    encoder, prompter = data.encoder, Prompter(data.encoder.inputs)
    for number, (form, row) in enumerate(FORMS.items()):
        other = source(write_jsonl(tmp_path / f"{number}.jsonl", [row]))
        encoded, _ = encoder.encode(other, targets=True)
        for side in TEXTS:
            ours, trains = (each.ragged(side).row(0).tolist() for each in (encoded, data.train))
            assert ours == trains, form
        for prompts in (prompter.scored(encoded), prompter.read(other)):
            assert next(prompts).turns == ASKED, form
    unanswered = source(write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": TRANSCRIPT}]))
    assert next(prompter.read(unanswered)).turns == ASKED


def test_turns_that_are_spelled_as_lists_of_texts_give_a_warning(tmp_path, caplog):
    sides(tmp_path, [{"prompt": "[1] Why?", "chosen": "[a]", "rejected": "[b]"}] * 2)
    assert not caplog.text
    sides(tmp_path, [{"prompt": '["Why?"]', "chosen": '["So."]', "rejected": '["No."]'}] * 2)
    assert "Each cell of 'chosen' spells a list" in caplog.text


def test_init_takes_named_answers_at_their_word(tmp_path):
    rows = [{"prompt": f"Why {n}?", "good": f"It is {n}.", "bad": f"Not {n}."} for n in range(60)]
    rows = [{key: text + " and so on" * 5 for key, text in row.items()} for row in rows]
    path = str(write_jsonl(tmp_path / "a.jsonl", rows))
    assert yaml.safe_load(suggest_config(path, "good,bad", "run"))["task"] == "preference"
    path = str(write_jsonl(tmp_path / "b.jsonl", [FORMS["whole chats"]] * 9))
    assert yaml.safe_load(suggest_config(path, "chosen", "run"))["task"] == "causal_lm"


def test_another_file_may_name_its_prompt_otherwise_and_keeps_its_input(tmp_path):
    data = sides(tmp_path, [FORMS["alpaca"]] * 3)
    prompter, row = Prompter(data.encoder.inputs), {"prompt": "Where?", "input": "Japan"}
    other = source(write_jsonl(tmp_path / "other.jsonl", [row | TEXTS]))
    encoded, _ = data.encoder.encode(other, targets=True)
    assert "Where?\n\nJapan" in data.encoder.inputs.show(encoded.ragged("rejected").row(0))
    unanswered = source(write_jsonl(tmp_path / "unanswered.jsonl", [row]))
    for prompts in (prompter.scored(encoded), prompter.read(unanswered)):
        assert next(prompts).turns == chat("Where?\n\nJapan")
    plain = source(write_jsonl(tmp_path / "plain.jsonl", [{"id": "q1", "text": "Where?"}]))
    assert next(prompter.read(plain)).turns == chat("Where?")


def test_pairs_that_teach_nothing_or_do_not_fit_are_dropped_whole(tmp_path):
    answers = [("a", "b"), ("same", "same"), ("a", "long " * 99), ("", ""), ("c", "d"), ("e", "")]
    rows = [{"q": "Why?", "good": good, "bad": bad} for good, bad in answers]
    data = sides(tmp_path, rows, inputs=["q"], target=["good", "bad"], max_length=200)
    assert data.train.source_rows().tolist() == [0, 4]
    assert sum(data.report.splits["train"].dropped_rows.values()) == 4


@pytest.mark.parametrize(
    ("row", "data", "message"),
    [
        (TEXTS, {}, "no column of prompts"),
        ({"prompt": "a", "chosen": "b"}, {}, "no column 'rejected'"),
        ({"prompt": "a"} | TEXTS, {"target": "chosen"}, "names two columns"),
        (
            {"chosen": chat("a", "b"), "rejected": chat("c", "d")},
            {},
            "no examples: .*different prompts",
        ),
        ({"prompt": "a", "chosen": "b", "rejected": [["a"]]}, {}, "line 1.*object"),
    ],
)
def test_what_is_no_pair_is_refused(tmp_path, row, data, message):
    with pytest.raises(UserError, match=message):
        sides(tmp_path, [row] * 2, **data)


def test_it_answers_prompts_as_a_language_model_does(folder, tmp_path):
    changes = {"generation": {"max_new_tokens": 6}, "training.metrics": "bleu", "training.steps": 1}
    everything = {key: value for key, value in settings(folder).items() if "samples" not in key}
    run = runs.train(tmp_path, everything | changes)
    assert 0 <= run.summary["test"]["bleu"] < 1
    with runs.on_devices(1):
        answers = run.predict(folder / "held_out.jsonl")
        assert answers == run.generate([row["prompt"] for row in HELD_OUT], max_new_tokens=6)
    rows = [
        (row["prompt"], row["chosen"], ours) for row, ours in zip(HELD_OUT, answers, strict=True)
    ]
    shown = json.loads((tmp_path / "sample_answers.json").read_bytes())
    assert [(s["prompt"], s["reference"], s["after"]) in rows for s in shown] == [True] * 3
