"""What a run writes: predictions, generated metrics, and the report's samples."""

import csv
import json
import shlex
import shutil

import jax
import pytest

import jaxtrain
from jaxtrain import UserError
from jaxtrain.cli.main import run as run_command
from tests.hf import tiny
from tests.run.runs import assert_same_run, on_devices, records, train, train_until
from tests.run.test_accelerator_path import rehearsing, scanning

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

ASKED = ["a", "<b>", "cc", "ddd", "e e", "f"]
ANSWERS = ["is 1", "is 2", "=is 3", "so it is 4", "is 5", "is 6"]


def chat(asked, answer=None, system=None):
    turns = {"system": system, "user": asked, "assistant": answer}
    return [{"role": role, "content": text} for role, text in turns.items() if text]


TRAIN = {"messages": list(map(chat, ASKED, ANSWERS))}
# Of the numbers, three are as in train. Of the whole answers, two.
HELD_OUT = {"messages": list(map(chat, ASKED[:4], ["is 1", "is 2", "was 3", "so it is 9"]))}
DATA = {"train": TRAIN, "validation": HELD_OUT}


def settings(base, changes=None):
    return {
        "task": "causal_lm",
        "model": {"pretrained": str(base)},
        "training": {"steps": 120, "evaluate_every": 60, "batch_size": 6, "metrics": ["rouge_l"]},
        "training.monitor": "exact_match",
        "generation": {"max_new_tokens": 12, "answer_pattern": r"(\d)", "samples": 4},
        "optimizer.learning_rate": 0.02,
    } | (changes or {})


def by_transformers(model, folder, chats, most=12):
    tokenizer, answers = transformers.AutoTokenizer.from_pretrained(folder), []
    for turns in chats:
        asked = tokenizer.apply_chat_template(
            turns, add_generation_prompt=True, return_tensors="pt"
        )
        tokens = model.generate(**asked, max_new_tokens=most, do_sample=False)[0]
        answers.append(tokenizer.decode(tokens[asked.input_ids.shape[1] :], True))
    return answers


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def samples(folder, key):
    return [each[key] for each in json.loads((folder / "sample_answers.json").read_bytes())]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.tiny_folder(tmp_path_factory.mktemp("base"), "qwen2", hidden_size=32)


@pytest.fixture(scope="module")
def run(base, tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"), settings(base), **DATA)


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def command(line, status=0):
        with on_devices(1):
            found = run_command(shlex.split(line))
        out, err = capsys.readouterr()
        assert found == status, err
        return err if status else out

    return command


@pytest.mark.slow
def test_generated_metrics_are_monitored_and_can_be_asked_again(run):
    scores = run.summary["validation"]
    assert scores["exact_match"] == 0.75 == max(run.history["val_exact_match"])
    assert scores["rouge_l"] == pytest.approx((1 + 1 + 0.5 + 0.75) / 4)
    with on_devices(1):
        assert run.evaluate(HELD_OUT) == pytest.approx(scores, rel=1e-4)


def test_the_report_shows_answers_from_before_and_after(base, run):
    before = by_transformers(loaded(base), base, map(chat, ASKED[:4]))
    assert samples(run.folder, "before") == before
    assert samples(run.folder, "after") == ANSWERS[:4]
    page = (run.folder / "report.html").read_text(encoding="utf-8")
    assert "Before training" in page and "so it is 4" in page and "so it is 9" in page
    assert ">&lt;b&gt;</p>" in page


@pytest.mark.slow
def test_a_continued_run_is_the_same_and_keeps_the_first_answers(base, run, tmp_path):
    changes = settings(base, {"checkpoint.mirror": str(tmp_path / "mirror")})
    train_until(60, tmp_path / "run", changes, "validation", **DATA)
    shutil.rmtree(tmp_path / "run")  # The machine is lost.
    with pytest.raises(UserError, match=r"generation\.answer_pattern"):
        train(tmp_path / "run", changes | {"generation.answer_pattern": "(.)"}, **DATA)
    again = train(tmp_path / "run", changes, **DATA).folder
    assert_same_run(run.folder, again)
    for key in "before", "after":
        assert samples(again, key) == samples(run.folder, key)
    scored = [records(f, "validation", ("step", "loss", "rouge_l")) for f in (again, run.folder)]
    assert scored[0] == scored[1]


@pytest.mark.slow
def test_generate_takes_texts_chats_lists_and_a_system_turn(run, command, caplog):
    folder = run.folder / "model"
    chats = [chat("cc", system="Be so."), [*chat("a", "is 1"), *chat("f")], chat("ddd")]
    expected = by_transformers(loaded(folder), folder, chats)
    options = {"max_new_tokens": 12}
    with on_devices(1):
        assert run.generate([chats[0], {"messages": chats[1]}, "ddd"], **options) == expected
        assert run.generate(chats[1], **options) == expected[1]
        assert run.generate(["cc"], system="Be so.", **options) == expected[:1]
        assert "is for files" not in caplog.text
        assert run.generate([]) == []
        assert run.generate("cc") == "=is 3" and "room for 44 new tokens" in caplog.text
        assert "stops at 100 tokens: generation.max_new_tokens, which is 12, is for" in caplog.text
    said = command(f"generate {run.folder} --prompt cc --system 'Be so.' --max-new-tokens 12")
    assert said == expected[0] + "\n"


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (["a", 3], {}, r"prompt\[1\]: give a text"),
        (["a", "b" * 70], {}, r"prompt\[1\]: the prompt has \d+ tokens"),
        ([{"role": "user"}, 3], {}, "prompt: "),
        (chat("a", system="b"), {"system": "c"}, "has a system turn already"),
        (chat(None, "a"), {}, "nothing comes before"),
        ({"messages": []}, {}, "prompt: "),
    ],
)
def test_bad_prompts_are_refused(run, prompt, options, message):
    with pytest.raises(UserError, match=message), on_devices(1):
        run.generate(prompt, **options)


@pytest.mark.slow
def test_predict_answers_a_file_in_order_and_evaluate_takes_settings(
    run, command, tmp_path, caplog
):
    rows = [{"id": n, "messages": chat(ASKED[n], "?" * (n % 2))} for n in (3, 0, 5, 2, 3)]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command(f"predict {run.folder} chats.jsonl --out a.jsonl --keep id")
    written = map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines())
    assert list(written) == [{"id": r["id"], "prediction": ANSWERS[r["id"]]} for r in rows]

    (tmp_path / "asked.csv").write_text("question\nddd\ncc\n")
    command(f"predict {run.folder} asked.csv --out a.csv --set generation.max_new_tokens=5")
    with (tmp_path / "a.csv").open(encoding="utf-8-sig") as file:
        assert [row["prediction"] for row in csv.DictReader(file)] == ["so it", "'=is 3"]
    assert "2 of 2 answers were stopped at generation.max_new_tokens" in caplog.text
    with on_devices(1):
        assert run.predict(ASKED) == ANSWERS

    rows = ({"messages": turns} for turns in HELD_OUT["messages"])
    (tmp_path / "test.jsonl").write_text("\n".join(map(json.dumps, rows)))
    line = f"evaluate {run.folder} --data test.jsonl --json --set generation.answer_pattern="
    assert json.loads(command(line + "null"))["exact_match"] == 0.5
    assert "test.jsonl, line 3: generation.answer_pattern" in command(line + "is", 2)


@pytest.mark.slow
def test_a_quantised_adapter_answers_in_a_sharded_float16_loop(base, tmp_path):
    changes = {"training.steps": 2, "training.monitor": "loss", "generation.answer_pattern": None}
    changes |= {"model.lora": {}, "model.quantize": "int8", "generation.max_new_tokens": 4}
    changes |= {"hardware": {"sharding": "fsdp", "tensor_parallel": 2}}
    with rehearsing("t4"), scanning(True):
        run = train(tmp_path, settings(base, changes), devices=8, **DATA)
    assert run.summary["plan"]["precision"] == "float16"
    with on_devices(1):  # In float32, a layer at a time.
        assert samples(tmp_path, "after") == jaxtrain.load(tmp_path).predict(HELD_OUT)
    assert samples(tmp_path, "after") != samples(tmp_path, "before")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"training.metrics": ["rouge"]}, "no metric 'rouge'.*rouge_l"),
        ({"training.monitor": "bleu"}, "answer_pattern is for exact_match"),
        ({"generation.answer_pattern": "("}, "not a regular expression"),
        ({"generation.answer_pattern": "#### (.+)"}, "finds nothing in the answer"),
        ({"generation.beams": 4}, "no beam search"),
        ({"task": "masked_lm"}, "generation is for a model that writes text"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(base, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path / "run", settings(base, changes), **DATA)
    assert not (tmp_path / "run" / "run.json").exists()


def test_samples_that_cannot_be_written_do_not_end_the_run(base, tmp_path, monkeypatch, caplog):
    def exhaust(*arguments, **options):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    monkeypatch.setattr("jaxtrain.inference.generator.Generator.programs", exhaust)
    changes = {"training": {"steps": 1, "batch_size": 6}, "training.monitor": "loss"}
    run = train(tmp_path, settings(base, changes | {"generation": {}}), **DATA)
    assert run.summary["status"] == "finished"
    assert caplog.text.count("will lack sample answers") == 1


def test_running_text_has_no_answers_to_compare(base, tmp_path):
    with pytest.raises(UserError, match="running text"):
        train(tmp_path, settings(base), train={"text": ASKED}, validation={"text": ASKED})
