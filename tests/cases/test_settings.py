"""Settings that are honoured or refused, and limits of memory and disk."""

import json
import os
import shutil
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from flax import nnx

from jaxtrain.checkpoints.drive import Backlog
from jaxtrain.config import cache
from jaxtrain.config.load import parse_overrides
from jaxtrain.errors import UserError
from tests.checkpoints.faults import full_disk
from tests.data.encoders.helpers import prepared, source, write_csv
from tests.hf.tiny import tiny_folder
from tests.run.runs import blobs, command, finish, on_devices, settings, train, write_config


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXTRAIN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("task", ["custom", "regression"])
def test_augmenting_images_whose_masks_are_flattened_is_refused(task):
    pair = np.zeros((4, 6, 6, 1), np.uint8), np.random.default_rng(0).random((4, 36))
    loss = {"loss": lambda model, batch: batch["targets"].sum(1)} if task == "custom" else {}
    with pytest.raises(UserError, match=r"data\.augment .* masks"):
        train(
            "run",
            {"task": task, "data.augment": ["flip"]},
            train=pair,
            model=lambda spec, rngs: nnx.Linear(1, 1, rngs=rngs),
            **loss,
        )


@pytest.mark.parametrize(
    ("family", "shape", "message"),
    [
        ("vit", [32, 32, 1], r"data\.shape is \[32, 32, 1\].* \[16, 16, 3\]"),
        ("vit", [32, 7], r"at least \[8, 8\].* data\.shape"),
        ("dinov2", [3, 32], r"at least \[4, 4\].* data\.shape"),
        ("convnext", [7, 7], r"at least \[8, 8\].* data\.shape"),
    ],
)
def test_a_shape_that_a_pretrained_model_cannot_read_is_refused(family, shape, message):
    sections = {"model": {"pretrained": str(tiny_folder(Path("base"), family))}}
    with pytest.raises(UserError, match=message):
        train("run", {"data.train": "labels/photos", "data.shape": shape}, sections=sections)


@pytest.mark.parametrize("second", [np.ones((8, 2)), np.arange(8.0)])
def test_a_second_input_is_not_dropped(second):
    x, y = blobs(8)
    with pytest.raises(UserError, match="'a' and 'b' would be several inputs"):
        train("run", train=({"a": x, "b": second}, y))


@pytest.mark.parametrize(
    "setting",
    [
        *(
            "optimizer.warmup=1e12",
            "data.shape=[100000,100000,3]",
            "model.name=lstm model.vocabulary=10000000000",
        ),
        *("training.steps=10000000000", "training.epochs=2000000000", "model.hidden=10000000000"),
        *(
            "model.hidden=null model.name=gpt data.train=labels/fasttext.txt "
            "data.max_length=10000000000",
            "task=regression data.labels=[a,b]",
        ),
    ],
)
def test_absurd_values_are_refused(cli, setting):
    write_config(".", settings("run"))
    said = cli(f"train --config config.yaml --set {setting.replace(' ', ' --set ')}", status=2)
    assert setting.split()[-1].partition("=")[0] in said


@pytest.mark.parametrize("mark", ",|;-#")
def test_a_lone_mark_is_itself(mark):
    assert parse_overrides([f"data.decimal={mark}"]) == {"data.decimal": mark}


def test_a_setting_that_does_nothing_is_said(caplog):
    prepared("words", "labels/fasttext.txt", shape=[2, 2])
    assert "data.shape has no effect" in caplog.text and "mask_probability" not in caplog.text
    prepared("words", "labels/fasttext.txt", mask_probability=0.3)
    assert "data.mask_probability has no effect on classification" in caplog.text


@pytest.mark.parametrize(
    ("name", "followed"),
    [
        ("a.csv", {"separator", "quotes", "encoding", "header"}),
        ("a.xlsx", {"sheet", "header"}),
        ("a.jsonl", {"encoding"}),
        ("a.parquet", set()),
        (None, set()),
    ],
)
def test_a_way_of_reading_that_the_source_has_no_use_for_is_said(caplog, name, followed):
    frame = pytest.importorskip("pandas").DataFrame({"x": np.arange(8) / 2, "label": [0, 1] * 4})
    frame.to_csv("a.csv", index=False)
    frame.to_excel("a.xlsx", index=False, sheet_name="rows")
    frame.to_json("a.jsonl", orient="records", lines=True)
    frame.to_parquet("a.parquet")
    options = {"separator": ",", "quotes": False, "encoding": "utf-8", "header": 1, "sheet": "rows"}
    prepared("numbers", name or frame, **options)
    assert {key for key in options if f"data.{key} has no effect" not in caplog.text} == followed


def warnings_of(caplog, changes, **arguments):
    caplog.clear()
    train("next", {"training.steps": 1} | changes, restart=True, **arguments)
    return " ".join(r.getMessage() for r in caplog.records if r.levelname == "WARNING")


def linear(spec, rngs):
    return nnx.Linear(spec.input_shape[-1], spec.outputs, rngs=rngs)


@pytest.mark.slow
def test_what_an_earlier_run_has_settled_is_said(caplog):
    data = np.arange(32, dtype=np.float32).reshape(8, 4), np.arange(8) % 2
    train("mlp", {"training.steps": 1, "data.shape": [2, 2]}, train=data)
    train("own", {"training.steps": 1}, train=data, model=linear)
    mlp = {"model": {"pretrained": "mlp", "dropout": 0.1}, "data.shape": [2, 2]}
    assert not warnings_of(caplog, mlp, train=data)
    said = warnings_of(
        caplog, mlp | {"data.shape": [4, 1], "model.revision": "v2"}, train=data, model=linear
    )
    for setting in ("data.shape", "model.revision", "model="):
        assert f"{setting} has no effect" in said
    own = {"model": {"pretrained": "own", "dropout": 0.1}}
    assert "model.dropout has no effect" in warnings_of(caplog, own, train=data, model=linear)
    with pytest.raises(UserError, match=r"model\.pooling needs a Hugging Face model"):
        train("refused", mlp | {"model.pooling": "mean"}, train=data)


@pytest.mark.slow
def test_a_dropout_that_a_decoder_has_no_place_for_is_said(caplog):
    model = {"pretrained": str(tiny_folder(Path("base"), "llama")), "lora": {"dropout": 0.1}}
    changes = {"task": "causal_lm", "data.train": "labels/fasttext.txt"}
    changes |= {"model": model | {"dropout": 0.1}}
    assert "model.dropout" not in warnings_of(caplog, changes)  # Its attention takes it.
    said = warnings_of(caplog, changes | {"model.attention_dropout": 0})
    assert "model.dropout has no effect" in said and "model.lora.dropout" in said


def test_what_your_own_module_replaces_is_said(caplog):
    own = {"train": blobs(8), "model": linear}
    assert not warnings_of(caplog, {}, **own)  # The config names a built-in model.
    said = warnings_of(caplog, {"model": {"pretrained": "runs/mistyped", "lora": {}}}, **own)
    assert "fresh weights" in said and "model.pretrained, model.lora" in said


def test_a_column_that_arrays_do_not_have_is_said(caplog):
    x, y = blobs(8)
    np.savez("a.npz", x=x, y=y, coarse=1 - y)
    assert not warnings_of(caplog, {"data.train": "a.npz", "data.target": "label"})
    changes = {"data.train": "a.npz", "data.target": "coarse", "data.inputs": "pixels"}
    said = warnings_of(caplog, changes)
    assert "data.target has no effect" in said and "data.inputs has no effect" in said


def test_a_length_or_an_interval_that_is_not_used_is_said(cli, caplog):
    write_config(".", settings("run", {"training.steps": 1}))
    command = "plan --config config.yaml --set training.epochs=9"
    assert "training.epochs has no effect" in cli(command)
    assert "no effect" not in cli(f"{command} --set training.steps=null")
    assert "without data.validation" in warnings_of(caplog, {"training.evaluate_every": 2})


@pytest.mark.slow
@pytest.mark.parametrize("several", [False, True])
def test_memory_does_not_grow_with_rows_times_classes(monkeypatch, several):
    monkeypatch.setattr("jaxtrain.tasks.classification._MOST_LOGITS_KEPT", 0)
    classes = 2000
    names = [f"c{n}" for n in range(classes)]
    write_csv(Path("a.csv"), x=np.arange(classes), label=names)
    changes = {"data.train": "a.csv", "data.label_separator": "|" if several else None}
    run, peaks = train("run", changes | {"training.steps": 1}), []
    for times in (3, 9):
        write_csv(Path("b.csv"), x=np.arange(classes * times), label=names * times)
        with on_devices(1):
            # In a run, encoded targets are mapped from the disk.
            scored = run._predictor.encoder.encode(source("b.csv"), targets=True)[0]
        tracemalloc.start()
        assert run._predictor.evaluate(scored)["examples"] == classes * times
        if not several:  # An untrained model would list half of all the labels for each row.
            assert len(run.predict("b.csv")) == classes * times
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 6 * classes * classes  # Under a byte for each added logit.


@pytest.mark.slow
@pytest.mark.parametrize("task", ["classification", "token_classification"])
def test_predictions_are_the_same_in_blocks(cli, monkeypatch, task):
    path = "labels/ner_lists.csv" if task == "token_classification" else "labels/multi_list.csv"
    model = {"pretrained": str(tiny_folder(Path("base"), "bert"))}
    train("run", {"task": task, "training.steps": 1, "data.train": path}, sections={"model": model})
    cli(f"predict run {path} --out whole.parquet")
    monkeypatch.setattr("jaxtrain.inference.predictor._OUTPUTS_AT_ONCE", 30)
    cli(f"predict run {path} --out blocks.parquet")
    whole, blocks = (pq.read_table(f"{name}.parquet").to_pydict() for name in ("whole", "blocks"))
    assert pq.ParquetFile("blocks.parquet").num_row_groups > 2
    assert whole.pop("prediction") == blocks.pop("prediction")
    for name in whole:
        np.testing.assert_allclose(blocks[name], whole[name], atol=1e-6)


@pytest.mark.parametrize(
    ("line", "place"),
    [
        ("train --config config.yaml --set output=other", "other"),
        ("export run --format stablehlo --out model.bin", "model.bin"),
        ("predict run sklearn:digits --out out.parquet", "out.parquet"),
        ("report run --out page.html", "page.html"),
        ("init labels/photos --out new.yaml", "new.yaml"),
    ],
)
def test_a_full_disk_gives_the_place_and_the_fix(cli, line, place):
    write_config(".", settings("run", {"training.steps": 1}))
    cli("train --config config.yaml")
    with full_disk(200):
        said = cli(line, status=1).rpartition("Error: ")[2]
    assert place in said and "ree some room" in said and "Traceback" not in said


def test_photos_of_many_sizes_share_one_cache_between_seeds(own_cache):
    from PIL import Image

    for number in range(40):
        Path(f"photos/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (20 + number, 70)).save(f"photos/{number % 2}/{number}.png")
    for seed in range(3):
        prepared("images", "photos", seed=seed, validation=0.5)
    assert len(list(own_cache.glob("data/*/examples.inputs"))) == 1


def test_the_cache_warns_before_it_fills_the_disk(own_cache, monkeypatch, caplog):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=100))
    prepared("images", "labels/photos")
    assert "The encoded data will take" in caplog.text


def test_old_entries_are_pruned_and_recent_ones_stay(own_cache, monkeypatch):
    def entry(name, hours):
        (folder := own_cache / "data" / name).mkdir(parents=True)
        (folder / "manifest.json").write_bytes(b"x" * 1000)
        os.utime(folder, (time.time() - 3600 * hours,) * 2)
        return folder

    ages = {"a" * 32: 0.1, "b" * 32: 2, "c" * 32: 3, "d" * 32: 24 * 40, "mine": 24 * 400}
    folders = [entry(name, hours) for name, hours in ages.items()]
    prepared("numbers", "tables/category_na.csv")
    assert [folder.exists() for folder in folders] == [True, True, True, False, True]
    monkeypatch.setattr(cache, "MOST_BYTES", sum(each.size for each in cache.entries("data")) - 1)
    prepared("numbers", "tables/units.csv")
    assert folders[0].exists() and not folders[2].exists()
    assert folders[4].exists()


def test_the_cache_command_clears_only_what_can_be_made_again(cli, own_cache, monkeypatch):
    (Path("drive") / "MyDrive").mkdir(parents=True)
    monkeypatch.setenv("JAXTRAIN_DRIVE", str(Path("drive").absolute()))
    for name in ("safe", "behind"):
        train(f"drive/MyDrive/{name}", {"training.steps": 1, "data.train": "tables/units.csv"})
    Backlog(Path("drive").resolve()).clear()  # As after a flush.
    [behind] = own_cache.glob("staged/behind-*")
    Path("drive/MyDrive/behind/model/model.safetensors").write_text("cut short")
    (own_cache / "data" / "notes.txt").write_text("mine")
    before = json.loads(cli("cache --json"))["caches"]
    assert before["data"]["bytes"] > 0 and before["staged"]["entries"] == 2
    assert "Drive may have no whole copy" in cli("cache --clear")
    left = {
        name: kind["entries"] for name, kind in json.loads(cli("cache --json"))["caches"].items()
    }
    assert left == dict.fromkeys(left, 0) | {"staged": 1}
    assert behind.exists() and (own_cache / "data" / "notes.txt").read_text() == "mine"


def test_a_zeroed_cache_file_is_built_again_once(own_cache):
    expected = prepared("numbers", "tables/units.csv").train.column("inputs").copy()
    [file] = own_cache.glob("data/*/examples.inputs")
    file.write_bytes(bytes(file.stat().st_size))
    np.testing.assert_array_equal(
        prepared("numbers", "tables/units.csv").train.column("inputs"), expected
    )
    rebuilt = file.stat().st_mtime_ns
    prepared("numbers", "tables/units.csv")
    assert file.stat().st_mtime_ns == rebuilt


@pytest.mark.slow
def test_a_save_that_fails_prints_no_traceback(cli):
    write_config(".", settings("run", {"training.steps": 1, "model.hidden": [256] * 8}))
    cli("train --config config.yaml")
    with full_disk(200_000):
        process = command("train", "--config", "config.yaml", "--set", "output=other")
    said = finish(process, status=1)[1]
    assert "If the disk is full" in said and "Traceback" not in said
