"""Whole runs of the two tasks that have a decoder, with PyTorch, peft and jiwer as the judges."""

import csv
import json
import shutil

import numpy as np
import pytest
import yaml

import jaxtrain
from jaxtrain import UserError
from jaxtrain.cli.main import run as run_command
from jaxtrain.data.dataset import Dataset, Ragged
from jaxtrain.data.decoder_batches import PackedPairs
from jaxtrain.data.order import ExampleOrder
from jaxtrain.inference.predictor import Predictor
from jaxtrain.models import search
from jaxtrain.tasks.text_metrics import text_scores
from jaxtrain.training.job import new_job
from tests.data.sounds import recorded, tone
from tests.hf import encoder_decoders as models
from tests.run.runs import (
    assert_same_run,
    on_devices,
    settings,
    train,
    train_until,
)
from tests.run.test_accelerator_path import rehearsing, scanning

_RANDOM = np.random.default_rng(0)
TEXTS = ["".join(_RANDOM.choice(list("abcdef"), n)) for n in (3, 28, 9, 2, 17, 5, 12, 7)]
SUMMARIES = ["one two", "a", "None", "it is a long one", "b c", "three", "d", "four five"]
SAID = ["low", "Low, low.", "high", "a high one"]
SGD = {"optimizer.name": "sgd", "optimizer.learning_rate": 0.1, "optimizer.clip_norm": None}
SGD |= {"optimizer.schedule": "constant", "model.dropout": 0, "hardware.precision": "float32"}


def table(path, /, **columns):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return str(path)


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    folder = tmp_path_factory.mktemp("t5")
    models.folder_of(folder / "base", "t5", num_layers=3, d_model=32)
    data = table(folder / "rows.csv", article=TEXTS, summary=SUMMARIES)
    return {
        **{"task": "seq2seq", "model": {"pretrained": str(folder / "base")}},
        **{"data.train": data, "data.prefix": "do: ", "training.batch_size": 8},
    }


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    models.folder_of(folder / "base", "whisper", d_model=32)
    for index, hertz in enumerate((200, 500, 3000, 6000)):
        recorded(folder / f"{index}.wav", tone(hertz, 0.9))
    recorded(folder / "long.wav", np.concatenate([tone(200, 0.9), tone(0, 0.1), tone(3000, 0.85)]))
    paths = [*(f"{index}.wav" for index in range(4)), "long.wav"]
    data = table(folder / "rows.csv", path=paths[::-1], sentence=[*SAID, "too long"][::-1])
    return {
        **{"task": "speech_recognition", "model": {"pretrained": str(folder / "base")}},
        **{"data.train": data, "data.language": "fr", "training.batch_size": 4},
    }


def clips_of(whisper):
    import soundfile

    folder = whisper["data.train"].removesuffix("rows.csv")
    return [soundfile.read(f"{folder}{index}.wav", dtype="int16")[0] for index in range(4)]


def after_sgd(config, family, steps):
    """transformers' model, after steps on the whole padded set."""
    import torch
    import transformers

    base = config["model"]["pretrained"]
    model, tokenizer = models.loaded(base, family), transformers.AutoTokenizer.from_pretrained(base)
    if family == "t5":
        inputs = tokenizer([f"do: {text}" for text in TEXTS], padding=True, return_tensors="pt")
        opening, texts = [0], SUMMARIES
    else:
        extractor = transformers.WhisperFeatureExtractor.from_pretrained(base)
        clips = [clip / 32768 for clip in clips_of(config)]
        inputs = extractor(clips, sampling_rate=16_000, return_tensors="pt")
        opening = [models.START, models.FRENCH, models.TRANSCRIBE, models.NO_TIMES]
        texts = [f" {text}" for text in SAID]
        model.model.encoder.embed_positions.requires_grad_(False)
    written = tokenizer(texts, add_special_tokens=False).input_ids
    rows = [torch.tensor([*opening, *ids, tokenizer.eos_token_id]) for ids in written]
    whole = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    labels = whole[:, 1:].clone()
    labels[:, : len(opening) - 1] = -100
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(**inputs, decoder_input_ids=whole[:, :-1].clip(0), labels=labels).loss.backward()
        optimizer.step()
    return model


def assert_weights_of(expected, folder, family):
    ours = models.loaded(folder / "model", family).state_dict()
    for name, tensor in expected.state_dict().items():
        np.testing.assert_allclose(ours[name], tensor, atol=1e-4, rtol=0, err_msg=name)


@pytest.mark.parametrize("family", ["t5", "whisper"])
def test_steps_are_those_of_pytorch_on_any_hardware(request, tmp_path, family):
    config = request.getfixturevalue(family) | SGD | {"training.steps": 2}
    expected = after_sgd(config, family, 2)
    train(tmp_path / "plain", config)
    assert_weights_of(expected, tmp_path / "plain", family)
    split = {"hardware.sharding": "fsdp", "hardware.microbatch_size": 2, "hardware.remat": True}
    with rehearsing():
        train(tmp_path / "split", config | split, devices=2)
    assert_weights_of(expected, tmp_path / "split", family)


@pytest.mark.slow
def test_many_short_inputs_are_not_padded_to_the_long_ones_length(t5, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxtrain.inference.seq2seq._AMPLE_TEXTS_ON_CPU", 2)
    monkeypatch.setattr("jaxtrain.inference.seq2seq._WORTH_A_SHAPE_ON_CPU", 4)
    train(tmp_path, t5 | {"training.steps": 1, "data.max_length": 128})
    compiled, write = [], search.write

    def noting(model, inputs, *batch, **options):
        compiled.append(inputs.ids.shape)
        return write(model, inputs, *batch, **options)

    monkeypatch.setattr(search, "write", noting)
    with on_devices(1):
        predictor = Predictor.saved_in(tmp_path / "model")

    def answers(texts):
        return predictor.generate(dict(enumerate(texts)), None, most=4, seed=0)

    long, middling, short = ["abc " * 25] * 2, ["abc " * 10], ["ab", "c", "def", "fa"]
    padded = answers(long + short[:3])  # Too few to be worth a program.
    assert compiled == [(2, 128)]
    split = answers(long + middling + short)
    assert compiled == [(2, 128), (2, 32)]
    assert split[:2] + split[3:6] == padded


@pytest.mark.slow
def test_a_cpu_takes_a_clip_for_each_core_at_a_time(whisper, tmp_path, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    monkeypatch.setattr("jaxtrain.training.planner._SMALL_MODEL_BYTES", 0)
    monkeypatch.setattr("jaxtrain.training.planner._AMPLE_TOKENS_PER_CORE", 1)
    config = whisper | SGD | {"training.steps": 2}
    assert train(tmp_path, config).summary["plan"]["microbatch_size"] == 2
    assert_weights_of(after_sgd(config, "whisper", 2), tmp_path, "whisper")


def test_t5_learns_its_summaries_and_continues_bit_for_bit(t5, tmp_path):
    from rouge_score.rouge_scorer import RougeScorer

    config = t5 | {"data.validation": t5["data.train"], "optimizer.learning_rate": 0.01}
    config |= {"training.steps": 200, "training.evaluate_every": 100, "training.monitor": "rouge_l"}
    config |= {"generation.beams": 2, "training.metrics": "bleu", "model.dropout": 0.01}
    with scanning(True):
        run = train(tmp_path / "whole", config)
        train_until(100, tmp_path / "parts", config, split="validation")
        train(tmp_path / "parts", config)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")

    folder, asked = tmp_path / "whole" / "model", [f"do: {text}" for text in TEXTS]
    options = {"num_beams": 2, "max_new_tokens": 128}
    answers = models.written_by_t5(models.loaded(folder, "t5"), folder, asked, **options)
    with on_devices(1):
        assert run.predict({"article": TEXTS}) == answers
        other = jaxtrain.load(run.folder, settings={"data.inputs": "body"})
        assert other.predict({"article": TEXTS, "body": TEXTS[::-1]}) == answers[::-1]
        with pytest.raises(UserError, match=r"no column 'body' \(data.inputs\)"):
            other.predict({"article": TEXTS})
    scores = map(RougeScorer(["rougeL"]).score, SUMMARIES, answers)
    wanted = np.mean([score["rougeL"].fmeasure for score in scores])
    assert run.summary["validation"]["rouge_l"] == pytest.approx(wanted) and wanted > 0.5
    samples = json.loads((tmp_path / "whole" / "sample_answers.json").read_bytes())
    assert all(s["after"] == answers[TEXTS.index(s["prompt"])] for s in samples) and samples


@pytest.mark.slow
def test_whisper_learns_transcripts_and_hears_a_long_clip_in_pieces(whisper, tmp_path):
    config = whisper | {"data.validation": whisper["data.train"], "training.monitor": "wer"}
    config |= {
        "training.steps": 120,
        "training.evaluate_every": 60,
        "optimizer.learning_rate": 0.01,
    }
    run = train(tmp_path / "whole", config)
    train_until(60, tmp_path / "parts", config, split="validation")
    train(tmp_path / "parts", config)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    assert run.summary["validation"]["wer"] == 0 and run.summary["validation"]["examples"] == 4
    assert run.summary["data"]["splits"]["train"]["dropped_rows"] == {"the clip is over 1 s": 1}

    with on_devices(1):
        assert run.predict(whisper["data.train"]) == ["low high", *SAID[::-1]]
    folder = tmp_path / "whole" / "model"  # It names the language, so transformers does not guess.
    theirs = models.loaded(folder, "whisper")
    assert theirs.generation_config.language == "fr"
    assert models.written_by_whisper(theirs, folder, clips_of(whisper), max_new_tokens=20) == SAID


@pytest.mark.slow
@pytest.mark.parametrize("family", ["t5", "whisper"])
def test_lora_adapts_both_halves_and_peft_reads_it(request, tmp_path, family):
    peft, config = pytest.importorskip("peft"), request.getfixturevalue(family)
    changes = {"model.lora": {"rank": 2}, "training.steps": 2, "optimizer.learning_rate": 0.05}
    run = train(tmp_path / "run", config | changes | {"hardware.precision": "bfloat16"})
    base = models.loaded(config["model"]["pretrained"], family)
    before = {name: tensor.clone() for name, tensor in base.state_dict().items()}
    merged = peft.PeftModel.from_pretrained(base, tmp_path / "run" / "model").merge_and_unload()
    changed = [name for name, now in merged.state_dict().items() if not now.equal(before[name])]
    assert len(changed) == (3 if family == "t5" else 2) * (6 + 10)
    run.export(tmp_path / "merged" / "model", "hf")
    assert_weights_of(merged, tmp_path / "merged", family)


def test_packing_keeps_every_pair_whole_and_together():
    random = np.random.default_rng(0)
    for _ in range(30):
        count, most = random.integers(1, 40), random.integers(2, 90, 2)
        read, written = (
            [np.full(random.integers(1, longest) + extra, row + 1) for row in range(count)]
            for longest, extra in zip(most, (0, 1), strict=True)
        )
        batches = PackedPairs(
            dataset=Dataset.of({"inputs": Ragged.of(read), "targets": Ragged.of(written)}),
            order=ExampleOrder(count, count, 0),
            outputs_at="next",
            max_length=90,
            opening=1,
        )
        for passes in batches.step(0, 2).passes, [each.batch for each in batches.scoring(3)]:
            found = []
            for batch in passes:
                ins, outs = batch.streams["inputs"], batch.streams["outputs"]
                for row, segment in {
                    (r, outs.segments[r, c]) for r, c in np.argwhere(batch.weights)
                }:
                    own = outs.segments[row] == segment
                    found.append(
                        [ins.ids[row][ins.segments[row] == segment], batch.targets[row][own]]
                    )
                    assert (
                        np.ptp(np.flatnonzero(own)) + 1
                        == own.sum()
                        == batch.weights[row][own].sum()
                    )
            found.sort(key=lambda pair: pair[0][0])
            np.testing.assert_equal(found, [[a, b[1:]] for a, b in zip(read, written, strict=True)])


def test_the_report_shows_both_sides_and_what_is_lost(t5, tmp_path, caplog):
    data = table(tmp_path / "rows.csv", article=["ab", " ", "d"], summary=["x y", "{z}", " "])
    changes = {"data.train": data, "data.max_target_length": 4}
    report = new_job(settings(tmp_path / "run", t5 | changes), 1).data.report
    assert report.examples[0] == {"text": "do: ab</s><pad>x </s>", "scored": ["x </s>"]}
    assert "Targets cut at data.max_target_length in train: 2" in report.lines()
    assert report.splits["train"].missing == {"article": 1}
    assert report.splits["train"].dropped_rows == {"there is no target": 1}
    assert "1 of 2 targets in train have characters that the model's tokenizer lacks" in caplog.text


def test_arithmetic_is_what_pytorch_counts(t5, tmp_path):
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    data = table(tmp_path / "rows.csv", article=["abcdefabcdef"], summary=["abc"])
    job = new_job(settings(tmp_path / "run", t5 | {"data.train": data}), 1)
    read, written = (torch.tensor(job.data.train.ragged(n).values) for n in ("inputs", "targets"))
    model = models.loaded(t5["model"]["pretrained"], "t5")
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(read[None].long(), labels=written[None, 1:].long()).loss.backward()
    assert job.flops_per_example == pytest.approx(counter.get_total_flops(), rel=0.01)


def test_word_error_rate_ignores_case_and_punctuation():
    answers, references = ["Its a dog.", "", "¿qué  tal?"], ["it's the dog", "no, sir", "Qué tal"]
    assert text_scores(["wer"], answers, references, None) == {"wer": 3 / 7}


def test_init_tells_summaries_and_transcripts(whisper, tmp_path):
    articles = [f"the {n}th story is about a town with {n} mills and a river" for n in range(30)]
    gists = [f"a town has {n} mills on its river" for n in range(30)]
    news = table(tmp_path / "news.csv", id=range(30), article=articles, summary=gists)
    wanted = {
        news: ("seq2seq", "summary"),
        whisper["data.train"]: ("speech_recognition", "sentence"),
    }
    for data, (task, target) in wanted.items():
        assert run_command(["init", data, "--out", str(tmp_path / f"{task}.yaml")]) == 0
        config = yaml.safe_load((tmp_path / f"{task}.yaml").read_text())
        assert (config["task"], config["data"]["target"]) == (task, target)


def test_init_follows_a_named_t5_and_a_column_of_languages(tmp_path):
    clips = [recorded(tmp_path / f"{n}.wav") for n in range(10)]
    french = {"path": clips, "sentence": [f"déjà {n} fois" for n in range(10)]}
    with pytest.raises(UserError, match="does not look like English"):
        jaxtrain.suggest(table(tmp_path / "a.csv", **french))
    config = jaxtrain.suggest(table(tmp_path / "b.csv", **french, locale=["fr-CA"] * 10))
    assert config["data"]["language"] == "fr"

    pairs, out = table(tmp_path / "c.csv", en=TEXTS, de=SUMMARIES), tmp_path / "c.yaml"
    given = ["--set", "model.pretrained=google-t5/t5-small", "--set", "data.prefix=to German: "]
    assert run_command(["init", pairs, "--target", "de", *given, "--out", str(out)]) == 0
    config = yaml.safe_load(out.read_text())
    assert (config["task"], config["data"]["prefix"]) == ("seq2seq", "to German: ")


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("t5", {"model.freeze": "backbone"}, r"write it as a list: \[backbone\]"),
        ("t5", {"data.language": "fr"}, "data.language is for speech_recognition"),
        ("t5", {"data.max_length": 4}, "data.prefix fills all 4 tokens"),
        ("t5", {"data.target": ["article", "summary"]}, "data.target is one column"),
        ("t5", {"task": "causal_lm", "data.prefix": None}, "T5 model has no causal_lm head"),
        ("t5", {"model": {"name": "gpt"}}, "gpt cannot do task: seq2seq"),
        ("whisper", {"data.language": "de"}, "knows no 'de'. Choose from: en, fr"),
        ("whisper", {"data.prefix": "a"}, "data.prefix is for seq2seq"),
        (
            "whisper",
            {"task": "seq2seq", "data.language": None, "data.target": "sentence"},
            "Set task: speech_recognition",
        ),
    ],
)
def test_refusals(request, tmp_path, family, changes, message):
    with pytest.raises(UserError, match=message):
        new_job(settings(tmp_path, request.getfixturevalue(family) | changes), 1)


@pytest.mark.slow
def test_init_knows_a_t5_under_any_name(t5, tmp_path):
    base = shutil.copytree(t5["model"]["pretrained"], tmp_path / "base")
    run = train(tmp_path / "run", t5 | {"training.steps": 1, "model.lora": {"rank": 2}})
    pairs = table(tmp_path / "a.csv", en=TEXTS, de=SUMMARIES)
    for start in (base, run.folder):
        config = jaxtrain.suggest(pairs, "de", settings={"model.pretrained": start})
        assert config["task"] == "seq2seq"


def test_half_an_alpaca_prompt_and_spelled_lists_do_not_pass_unnoticed(t5, tmp_path, caplog):
    asked = {"task": "seq2seq"}
    rows = table(tmp_path / "a.csv", instruction=["Sum up"] * len(TEXTS), input=TEXTS, output=TEXTS)
    with pytest.raises(UserError, match="has both 'instruction' and 'input'"):
        jaxtrain.suggest(rows, settings=asked)
    lists = table(tmp_path / "b.csv", source=TEXTS, target=[[s, s] for s in SUMMARIES])
    for _ in range(2):  # The second is from the cache.
        new_job(settings(tmp_path / "run", t5 | {"data.train": lists}), 1)
    assert caplog.text.count("Each cell of 'target' spells a list") == 2
    rows = table(tmp_path / "c.csv", instruction=TEXTS, input=[""] * len(TEXTS), output=TEXTS)
    assert jaxtrain.suggest(rows, settings=asked)["data"]["inputs"] == ["instruction"]


def test_foreign_transcripts_need_their_language_named(whisper, tmp_path):
    data = table(tmp_path / "rows.csv", path=[recorded(tmp_path / "a.wav")], text=["déjà vu"])
    with pytest.raises(UserError, match=r"does not look like English. Set data.language"):
        new_job(
            settings(tmp_path / "run", whisper | {"data.train": data, "data.language": None}), 1
        )
