"""Folds, groups, held-out predictions, averaging and sweeps."""

import csv
import json
import logging
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import yaml
from PIL import Image
from sklearn import metrics
from sklearn.model_selection import KFold, StratifiedKFold

import jaxtrain
from jaxtrain import compiler
from jaxtrain.cli.main import run as run_command
from jaxtrain.data.splits import choose_folds, choose_rows
from jaxtrain.errors import JaxtrainError, UserError
from jaxtrain.training import start
from tests.run import runs

pd = pytest.importorskip("pandas")

FOLDS = {"data.folds": 3, "training.epochs": 2, "training.batch_size": 16}


def write_table(path, rows=90, seed=0):
    random = np.random.default_rng(seed)
    kinds = np.array(["wren", "=gull", "owl"])[np.arange(rows) % 3]
    table = pd.DataFrame(
        {
            "wing": (np.arange(rows) % 3 + random.normal(size=rows)).round(3),
            "island": random.choice(["north", "south"], rows),
            "nest": random.integers(0, 18, rows),
            "label": kinds,
        }
    )
    table.to_csv(path, index=False)
    return table


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_table("train.csv")


def train(output, changes=None, **arguments):
    return runs.train(output, {"data.train": "train.csv"} | FOLDS | (changes or {}), **arguments)


@pytest.fixture
def command(capsys):
    def command(line, status=0):
        with runs.on_devices(1):
            found = run_command(line.split())
        out, err = capsys.readouterr()
        assert found == status, err
        return err if status == 2 else out

    return command


@pytest.fixture
def compiled():
    """The text of each program that reaches the compiler or its cache."""
    texts, real = [], compiler._compile

    def noting(lowered, options):
        texts.append(lowered.as_text())
        return real(lowered, options)

    with mock.patch.object(compiler, "_compile", noting):
        yield texts


@pytest.mark.core
@pytest.mark.parametrize("seed", range(3))
def test_folds_are_scikit_learns(seed):
    labels = np.random.default_rng(seed).choice(3, 103, p=[0.7, 0.27, 0.03])
    for strata, kind in ((labels, StratifiedKFold), (0 * labels, KFold)):
        ours = choose_folds(strata, 4, seed)
        splits = kind(4, shuffle=True, random_state=seed).split(strata, strata)
        for number, (_, held_out) in enumerate(splits, 1):
            assert np.flatnonzero(ours == number).tolist() == held_out.tolist()


@pytest.mark.core
@pytest.mark.parametrize("seed", range(8))
def test_no_split_parts_a_group(seed):
    random = np.random.default_rng(seed)
    groups = random.integers(0, 60, 600)
    strata = (groups % 4 == 0) * (seed % 2)
    folds = choose_folds(strata, 5, seed, groups)
    assert all(len(set(folds[groups == group])) == 1 for group in groups)
    assert np.ptp(np.bincount(folds)[1:]) < 30
    kept, held_out = choose_rows(strata, None, 0.3, seed, groups)
    assert not set(groups[kept]) & set(groups[held_out])
    assert sorted([*kept, *held_out]) == list(range(600))
    assert abs(len(held_out) - 180) < 20
    assert abs(strata[held_out].mean() - strata.mean()) < 0.08
    assert (folds != choose_folds(strata, 5, seed + 1, groups)).any()


@pytest.mark.core
def test_out_of_fold_predictions_and_their_average(table, command):
    table.loc[4, "label"] = None
    table.to_csv("train.csv", index=False)
    test = write_table("test.csv", 30, seed=1)
    run = train("run", {"data.test": "test.csv"})
    found = pd.read_csv("run/out_of_fold.csv")
    assert found["row"].tolist() == [row for row in range(90) if row != 4]
    assert [*found][:4] == ["row", "fold", "label", "prediction"]
    assert found["label"].str.lstrip("'").tolist() == table["label"].dropna().tolist()
    odds = found.filter(like="probability_").to_numpy()
    for number, fold in enumerate(run.folds, 1):
        own = (found["fold"] == number).to_numpy()
        expected = fold.predict(table.iloc[found["row"][own]], probabilities=True)
        np.testing.assert_allclose(odds[own], expected, atol=1e-6)
        assert run.summary["folds"][number - 1] == {"fold": number} | fold.summary["validation"]
    scores, labels = run.summary["validation"], run.summary["labels"]
    truth = table["label"].dropna().map(labels.index)
    assert scores["examples"] == 89
    assert scores["accuracy"] == metrics.accuracy_score(found["label"], found["prediction"])
    assert scores["loss"] == pytest.approx(metrics.log_loss(truth, odds))

    mean = np.mean([fold.predict(test, probabilities=True) for fold in run.folds], axis=0)
    np.testing.assert_allclose(jaxtrain.load("run").predict(test, probabilities=True), mean)
    loss = metrics.log_loss(test["label"].map(labels.index), mean)
    assert run.summary["test"]["loss"] == pytest.approx(loss)
    assert run.evaluate()["loss"] == pytest.approx(loss) == run.evaluate(test)["loss"]

    command("predict run test.csv --with run/folds/2 --keep nest --out both.csv")
    both = pd.read_csv("both.csv")
    expected = (mean + run.folds[1].predict(test, probabilities=True)) / 2
    np.testing.assert_allclose(both.filter(like="probability_"), expected, atol=1e-6)
    assert both["nest"].tolist() == test["nest"].tolist()
    assert "Out of fold" in Path("run/report.html").read_text()
    command("report run --out again.html")
    assert "Fold 3" in Path("again.html").read_text() and "Fold 3" in run._repr_html_()
    assert "belongs to the run" in command("predict run test.csv --out run/out_of_fold.csv", 2)
    assert "run/folds/1" in command("export run --format stablehlo --out x", 2)
    assert "folds/1" in command("predict run test.csv --features --out x.csv", 2)


@pytest.mark.slow
def test_no_fold_learns_from_its_validation_rows_or_their_groups(table):
    """One nest has an absurd wing, its own island and its own target. Its fold must be, bit for
    bit, the run on a file in which that nest is ordinary."""
    settings = {"task": "regression", "data.target": "mass", "data.group": "nest"}
    table = table.assign(mass=table["wing"] * 2 + 5)
    table.to_csv("train.csv", index=False)
    clean = train("clean", settings)
    table.loc[table["nest"] == 7, ["wing", "island", "mass"]] = 1e4, "leak", -1e3
    table.to_csv("train.csv", index=False)
    planted = train("planted", settings)

    found = pd.read_csv("planted/out_of_fold.csv")
    assert (found.groupby(table["nest"])["fold"].nunique() == 1).all()
    [holder] = set(found["fold"][table["nest"] == 7])
    for number in (1, 2, 3):
        fitted = [
            Path(f"{n}/folds/{number}/model/preprocessing.json") for n in ("clean", "planted")
        ]
        assert (fitted[0].read_text() == fitted[1].read_text()) == (number == holder)
        assert ("leak" in fitted[1].read_text()) == (number != holder)
        own = table["mass"][found["fold"] != number]
        assert json.loads(fitted[1].read_text())["target"]["mean"] == pytest.approx([own.mean()])
    assert runs.records(f"clean/folds/{holder}") == runs.records(f"planted/folds/{holder}")
    assert clean.folds[0].summary["data"]["dropped_columns"] == {"nest": "the groups"}
    error = metrics.mean_absolute_error(found["mass"], found["prediction"])
    assert planted.summary["validation"]["mae"] == pytest.approx(error, rel=1e-5)
    assert planted.evaluate()["mae"] == pytest.approx(error, rel=1e-5)


@pytest.mark.slow
def test_a_stop_in_the_second_fold_continues_there_from_the_mirror(table):
    train("straight")
    mirrored, seen = {"checkpoint.mirror": "memory://folds-test/run"}, []

    def stop_in_the_second(record):
        seen.append(record["step"])
        if seen.count(4) == 3:  # Each fold has two records of that step.
            runs.interrupt_at(4)(record)

    with pytest.raises(KeyboardInterrupt):
        train("run", mirrored, callbacks=[stop_in_the_second])
    assert runs.summary("run")["status"] == "interrupted"
    with pytest.raises(UserError, match="has not trained all its folds"):
        jaxtrain.load("run").predict(table)
    shutil.rmtree("run")
    run = train("run", mirrored)
    assert [fold.summary["resumed_from"] for fold in run.folds] == [None, 4, None]
    for number in (1, 2, 3):
        runs.assert_same_run(f"run/folds/{number}", f"straight/folds/{number}")
    expected = Path("straight/out_of_fold.csv").read_bytes()
    assert Path("run/out_of_fold.csv").read_bytes() == expected
    assert (jaxtrain.load("memory://folds-test/run").predict(table) == run.predict(table)).all()

    Path("run/folds/3/validation_predictions.csv").write_text("row,label\n")
    with pytest.raises(JaxtrainError, match="Delete it"):
        train("run")
    Path("run/folds/3/validation_predictions.csv").unlink()
    train("run")
    assert Path("run/out_of_fold.csv").read_bytes() == expected


@pytest.mark.slow
def test_later_folds_keep_the_first_ones_batch_on_other_devices(table):
    each = {"training.batch_size": None, "training.per_device_batch_size": 8}
    train("run", each, devices=2)
    shutil.rmtree("run/folds/2")
    assert len({fold.summary["steps"] for fold in train("run", each).folds}) == 1


def test_a_changed_command_is_refused_before_a_missing_fold_trains(table):
    train("run")
    shutil.rmtree("run/folds/1")
    with pytest.raises(UserError, match="seed: 0 -> 7"):
        train("run", {"seed": 7})
    write_table("train.csv", seed=1)
    with pytest.raises(UserError, match=r"data\.train: has other content"):
        train("run")
    write_table("train.csv")
    assert train("run").summary["validation"]["examples"] == len(table)


def test_data_that_is_rewritten_between_folds_is_refused(table):
    with pytest.raises(UserError, match=r"(?s)folds/1 holds.*has other content"):
        train("run", callbacks=[lambda record: write_table("train.csv", seed=1) is None])


def test_folds_that_fail_while_they_grow_are_not_finished(table, command):
    train("run")
    assert "belongs to the run" in command(
        "predict run train.csv --out run/folds/1/validation_predictions.csv", 2
    )
    with pytest.raises(ZeroDivisionError):
        train("run", {"training.epochs": 3}, callbacks=[lambda record: 1 / 0])
    assert (runs.summary("run")["status"], runs.summary("run")["validation"]) == ("running", None)


@pytest.mark.slow
def test_a_restart_writes_to_the_mirror_that_it_has_moved(table, caplog):
    for restart in (False, True):
        train("run", {"checkpoint.mirror": "mirror"}, restart=restart)
    assert "Could not copy" not in caplog.text


@pytest.mark.slow
def test_the_time_limit_is_for_all_the_folds(table):
    statuses = []
    while "finished" not in statuses:
        limited = {"hardware.time_limit": "1s", "training.epochs": 1, "training.batch_size": 64}
        statuses.append(train("run", limited).summary["status"])
    assert statuses[:2] == ["paused"] * 2


@pytest.mark.slow
def test_a_folder_holds_one_kind_of_run_until_a_restart(table):
    plain, mirror = {"data.folds": None}, {"checkpoint.mirror": "mirror", "training.epochs": 1}
    train("run", plain | mirror)
    with pytest.raises(UserError, match="holds a run without folds"):
        train("run", mirror)
    train("run", mirror, restart=True)
    before = sorted(Path("run").rglob("*")), Path("run/jaxtrain_runs.json").read_bytes()
    with pytest.raises(UserError, match="holds a run with folds"):
        train("run", plain | mirror)
    with pytest.raises(UserError, match="folds: 3 -> 4"):
        train("run", mirror | {"data.folds": 4})
    with pytest.raises(UserError, match="no column 'nothing'"):
        train("run", mirror | {"data.group": "nothing"}, restart=True)
    assert before == (sorted(Path("run").rglob("*")), Path("run/jaxtrain_runs.json").read_bytes())
    train("run", plain | mirror, restart=True)
    for name in ("run", "mirror"):
        assert Path(f"{name}.old-1/model").is_dir() and Path(f"{name}/model").is_dir()
        assert len(jaxtrain.load(f"{name}.old-2").folds) == 3
    Path("theirs/folds").mkdir(parents=True)
    for restart in (False, True):
        with pytest.raises(UserError, match="holds other files"):
            train("theirs", restart=restart)
    assert [path.name for path in Path("theirs").rglob("*")] == ["folds"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.validation": 0.2}, "folds take the place of validation"),
        ({"data.fold": 4}, "needs data.folds of at least 4"),
        ({"data.folds": None, "data.group": "nest"}, "group says how train is split"),
        ({"data.group": "island"}, "2 distinct values, and this split needs 3"),
        ({"data.folds": 100}, "90 rows, too few"),
        ({"task": "causal_lm"}, "no predictions to average"),
    ],
)
def test_refusals_leave_no_folder(table, changes, message):
    with pytest.raises(UserError, match=message):
        train("run", changes)
    assert not Path("run").exists()


def test_an_ordinary_run_writes_its_validation_predictions(table, command):
    run = train("run", {"data.folds": None, "data.validation": 0.3, "data.limit": 60})
    found = pd.read_csv("run/validation_predictions.csv")
    assert len(found) == 18 and found["row"].is_monotonic_increasing
    own = table.iloc[found["row"]]
    assert found["label"].str.lstrip("'").tolist() == own["label"].tolist()
    expected = run.predict(own, probabilities=True)
    np.testing.assert_allclose(found.filter(like="probability_"), expected, atol=1e-6)
    train("other", {"data.folds": None, "data.target": "island"})
    assert "same target" in command("predict run train.csv --with other --out x.csv", 2)


@pytest.mark.product
@pytest.mark.parametrize(("source", "column"), [("photos", "path"), ("photos.csv", "file")])
def test_held_out_pictures_are_named(source, column, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    shades = {
        f"photos/{kind}/{n}.png": n * 20 for n, kind in enumerate(["dark"] * 6 + ["pale"] * 6)
    }
    for file, shade in shades.items():
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), shade).save(file)
    listed = pd.DataFrame({"file": [*shades], "label": [file.split("/")[1] for file in shades]})
    listed.to_csv("photos.csv", index=False)
    with caplog.at_level(logging.INFO, "jaxtrain"):
        run = train("run", {"data.train": source, "data.folds": 2, "model.name": "mlp"})
    assert caplog.text.count("Trainable") == 1  # The table of layers is the same for each fold.
    found = pd.read_csv("run/out_of_fold.csv")
    assert sorted(found[column]) == sorted(shades)
    assert found["label"].tolist() == [file.split("/")[1] for file in found[column]]
    own = pd.read_csv("run/folds/2/validation_predictions.csv")
    assert own[column].tolist() == found[column][found["fold"] == 2].tolist()
    expected = run.folds[1].predict(source, probabilities=True)[own["row"]]
    np.testing.assert_allclose(own.filter(like="probability_"), expected, atol=1e-6)


def test_flags_and_arrays_have_folds_too(tmp_path):
    x, labels = runs.blobs(48)
    flags = np.stack([labels, x[:, 0] > 1], axis=1).astype(np.float32)
    run = runs.train(tmp_path / "run", FOLDS, train=(x, flags))
    found = pd.read_csv(tmp_path / "run/out_of_fold.csv")
    np.testing.assert_array_equal(found.filter(like="label_"), flags)
    expected = metrics.roc_auc_score(flags, found.filter(like="probability_"))
    assert run.summary["validation"]["roc_auc"] == pytest.approx(expected)


def write_reviews(rows=150):
    texts, labels = runs.reviews(rows, longest=30)
    table = pd.DataFrame({"text": texts, "label": labels, "stars": np.arange(rows) % 7})
    table["text"] += [f" rare{row}" * (row % 10 == 0) for row in range(rows)]
    table.to_csv("train.csv", index=False)


@pytest.mark.parametrize(
    ("model", "rehearsed", "changes"),
    [
        ("bert", "", {}),
        ("bert", "t4", {"hardware.precision": "float32"}),
        ("bert", "", {"task": "regression", "data.target": "stars"}),
        ("lstm", "", {}),
    ],
)
@pytest.mark.slow
def test_five_folds_of_text_compile_no_more_than_one_run(
    tmp_path, monkeypatch, compiled, model, rehearsed, changes
):
    from tests.hf.tiny import tiny_folder

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAXTRAIN_REHEARSE", rehearsed)
    monkeypatch.setenv("JAXTRAIN_CACHE", str(tmp_path / "cache"))
    write_reviews()
    section = {"name": "lstm", "hidden": [8], "embedding": 8}
    if model == "bert":
        section = {"pretrained": str(tiny_folder(tmp_path / "bert", "bert"))}
    changes = changes | {"model": section, "training.epochs": 1}
    train("folds", changes | {"data.folds": 5})
    of_folds = len(compiled)
    tokenised = [*(tmp_path / "cache/data").glob("*/examples.inputs")]
    assert len(tokenised) == (1 if model == "bert" else 5)  # An LSTM's words are a fold's own.
    train("one", changes | {"data.folds": None, "data.validation": 0.2})
    assert 0 < of_folds <= len(compiled) - of_folds


def write_sweep_config(**changes):
    settings = {"data.train": "train.csv", "data.validation": 0.3, "training.epochs": 2} | changes
    return runs.write_config(".", runs.settings("sweep", settings))


@pytest.mark.slow
@pytest.mark.core
def test_a_sweep_outlives_a_diverged_run_and_shares_its_programs(table, command, compiled):
    write_sweep_config(**{"optimizer.name": "sgd"})
    line = "sweep --config config.yaml --try optimizer.learning_rate=[1e-4,1e30,0.1]"
    found, of_sweep = json.loads(command(f"{line} --json")), len(compiled)
    assert [run["status"] for run in found["runs"]] == ["finished", "diverged", "finished"]
    assert found["best"] == "sweep/learning_rate=0.1"
    assert "as it failed" in command(f"evaluate {found['runs'][1]['run']}", 2)
    command("train --config config.yaml --set output=one --set optimizer.learning_rate=0.1")
    assert of_sweep == len(compiled) - of_sweep
    runs.assert_same_run(found["best"], "one")
    with Path("sweep/sweep.csv").open() as file:
        losses = [row["loss"] for row in csv.DictReader(file)]
    assert losses[1:] == ["", str(runs.summary("one")["validation"]["loss"])]
    assert "diverged" in Path("sweep/report.html").read_text()

    compiled.clear()
    assert command(line).splitlines()[-1] == "Best: sweep/learning_rate=0.1"
    assert not compiled
    assert "Its best is sweep/learning_rate=0.1" in command("evaluate sweep", 2)
    assert "holds a sweep" in command("train --config config.yaml", 2)
    assert "No run has" in command(line.replace("1e-4,1e30,0.1", "1e30"), 1)


def test_a_diverged_run_is_tried_again_once_its_model_or_data_may_be_mended(table, command):
    write_sweep_config(**{"optimizer.name": "sgd"})
    line = "sweep --config config.yaml --try optimizer.learning_rate=[1e30]"
    with mock.patch.object(start, "train", wraps=start.train) as trained:
        for seed, count in (0, 1), (0, 1), (1, 2):
            write_table("train.csv", seed=seed)
            command(line, 1)
            assert trained.call_count == count
        Path("sweep_model.py").write_text(
            "from flax import nnx\n"
            "def build(spec, rngs):\n"
            "    return nnx.Linear(spec.input_shape[0], spec.outputs, rngs=rngs)\n"
        )
        own = {"model": {"factory": "sweep_model.py:build"}, "optimizer.name": "sgd"}
        write_sweep_config(**own | {"output": "own", "optimizer.clip_norm": None})
        for count in (3, 4):
            command(line.replace("1e30", "1e38"), 1)
            assert trained.call_count == count


def test_a_sweep_that_pauses_remembers_its_finished_runs(table, command):
    write_sweep_config()
    line = "sweep --config config.yaml --json --try optimizer.learning_rate="
    first = json.loads(command(f"{line}[0.01]"))
    with runs.on_devices(1):
        run_command(f"{line}[0.1,0.01] --set hardware.time_limit=1s".split())
    paused = runs.summary("sweep")
    assert paused["status"] == "paused" and paused["runs"][1] == first["runs"][0]
    assert paused["best"]


def test_a_run_of_a_sweep_never_has_the_score_of_another(table, command):
    write_sweep_config()
    for name in "abc":
        write_table(f"{name}.csv", seed=ord(name))
    line = "sweep --config config.yaml --try data.validation="
    command(f"{line}[a.csv]")
    with runs.on_devices(1):
        run_command(f"{line}[b.csv,c.csv,a.csv] --set hardware.time_limit=1s".split())
    assert [run["status"] for run in runs.summary("sweep")["runs"]][1:] == ["waiting", "finished"]


def test_a_sweep_of_a_data_setting_refuses_changed_files_before_it_trains(table, command):
    write_sweep_config()
    command("sweep --config config.yaml --try data.limit=[60]")
    write_table("train.csv", seed=1)
    assert "other content" in command("sweep --config config.yaml --try data.limit=[30,60]", 2)
    write_table("train.csv")
    command("sweep --config config.yaml --try data.limit=[30,60]")


def test_the_runs_of_a_sweep_start_from_the_same_weights(table, command):
    plain = {"data.folds": None, "data.validation": 0.3, "training.restore_best": False}
    train("start", plain)
    write_sweep_config(model={"pretrained": "start"})
    command("sweep --config config.yaml --try optimizer.learning_rate=[0.01]")
    train("start", plain | {"training.epochs": 3})
    refusal = command("sweep --config config.yaml --try optimizer.learning_rate=[0.01,0.1]", 2)
    assert "the files in start have changed" in refusal


@pytest.mark.slow
def test_a_sweep_over_folds_ranks_by_the_monitor(table, command):
    changes = {"data.validation": None, "data.folds": 2, "training.monitor": "accuracy"}
    write_sweep_config(**changes, **{"optimizer.learning_rate": 0.05})
    line = "sweep --config config.yaml --json --try model.hidden=[[1],[16]] training.epochs=[3]"
    found = json.loads(command(line))
    scores = {
        run["run"]: runs.summary(run["run"])["validation"]["accuracy"] for run in found["runs"]
    }
    assert len(set(scores.values())) == 2 and found["best"] == max(scores, key=scores.get)
    first = yaml.safe_load(Path(found["runs"][0]["run"], "folds/2/config.yaml").read_text())
    assert (first["model"]["hidden"], first["training"]["epochs"]) == ([1], 3)
    command(f"predict {found['best']} train.csv --out x.csv")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--try seed=1", "give a list"),
        ("--try training.epochs=[1,2] --set training.steps=4", "training.steps wins"),
        ("--try seed=[1,1]", "given twice"),
        ("--try seed=[1] --try seed=[2]", "given twice"),
        ("--try seed=[1] --set seed=2", "given twice"),
        ("--try seed=[1,-1]", "seed is -1"),
        ("--try optimizer.learning_rat=[1]", "Did you mean"),
        ("--try output=[a,b]", "cannot change output"),
        (
            "--try data.target_transform=[null,log1p] --set task=regression",
            "changes what the loss means",
        ),
        ("--try training.beta=[0.1]", "is for preference"),
        ("--try seed=[1] --set data.validation=null", "ranks its runs on"),
        ("--try data.target=[nothing]", "no column 'nothing'"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_run(table, command, flags, message):
    write_sweep_config()
    assert message in command(f"sweep --config config.yaml {flags}", 2)
    assert not Path("sweep").exists()


@pytest.mark.slow
def test_a_restart_on_drive_does_not_bring_back_the_folds_local_copies(table, monkeypatch):
    Path("drive/MyDrive").mkdir(parents=True)
    monkeypatch.setenv("JAXTRAIN_DRIVE", str(Path("drive").absolute()))
    changes = {"data.folds": 2, "seed": 1}
    train("drive/MyDrive/run", changes | {"seed": 0})
    again, straight = train("drive/MyDrive/run", changes, restart=True), train("plain", changes)
    assert again.summary["validation"] == straight.summary["validation"]
    assert Path("drive/MyDrive/run.old-1/folds/2/model").is_dir()


def test_a_setting_at_loading_reaches_every_fold(table):
    run = train("run", {"data.folds": 2})
    Path("other.csv").write_text("made today\n" + table.to_csv(sep="@", index=False))
    with runs.on_devices(1):
        loaded = jaxtrain.load("run", settings={"data.separator": "@", "data.header": 2})
        found = loaded.predict("other.csv", probabilities=True)
        np.testing.assert_allclose(found, run.predict(table, probabilities=True), atol=1e-6)
    for asked in (lambda: run.history, lambda: run.model, run.plot):
        with pytest.raises(UserError, match="fold"):
            asked()
