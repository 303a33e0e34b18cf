"""A run takes a table as a file, a DataFrame or an array."""

import numpy as np
import pytest
from PIL import Image

import jaxtrain
from jaxtrain import UserError
from tests.run.runs import assert_same_weights, train, weights

pd = pytest.importorskip("pandas")

SHORT = {"training.epochs": 2}
X = np.random.default_rng(0).normal(size=(64, 3)) * [1, 100, 1]
Y = np.where(X[:, 0] > 0, "up", "down")
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])


@pytest.mark.parametrize(("own", "other"), [(X, FRAME), (FRAME, X)], ids=["array", "table"])
def test_arrays_and_tables_of_numbers_are_matched_by_position(tmp_path, caplog, own, other):
    run = train(tmp_path / "run", SHORT, train=(own, Y), validation=(own, Y), test=(other, Y))
    assert run.summary["test"]["loss"] == pytest.approx(run.evaluate((own, Y))["loss"])
    caplog.clear()
    expected = run.predict(own, probabilities=True)
    assert "The model was trained on" not in caplog.text
    np.testing.assert_array_equal(run.predict(other, probabilities=True), expected)
    assert ": a, b, c." in caplog.text
    assert run.evaluate((other, Y)) == run.evaluate((own, Y))


def test_a_table_is_matched_by_name_and_an_array_of_another_width_is_refused(tmp_path):
    pl = pytest.importorskip("polars")
    run = train(tmp_path / "run", SHORT, train=(pl.from_pandas(FRAME), Y))
    shuffled = run.predict(pl.from_pandas(FRAME[["c", "a", "b"]]), probabilities=True)
    np.testing.assert_array_equal(shuffled, run.predict(FRAME, probabilities=True))
    with pytest.raises(UserError, match=r"shape \[64, 2\], but the model reads a table: a, b, c"):
        run.predict(X[:, :2])


@pytest.mark.slow
def test_a_frame_of_pictures_trains_as_its_file_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pixels = np.random.default_rng(0).integers(256, size=(24, 8, 8, 3), dtype=np.uint8)
    for index, picture in enumerate(pixels):
        Image.fromarray(picture).save(f"{index}.png")
    frame = pd.DataFrame({"file": [f"{index}.png" for index in range(24)], "label": Y[:24]})
    frame.to_csv("a.csv", index=False)
    train("file", SHORT, train="a.csv")
    train("frame", SHORT, train=frame)
    np.testing.assert_equal(weights(tmp_path / "frame"), weights(tmp_path / "file"))


@pytest.mark.product
@pytest.mark.parametrize("x", [FRAME, FRAME.assign(way=Y[::-1])], ids=["absent", "present"])
def test_y_is_the_target_that_the_config_names(tmp_path, caplog, x):
    settings, whole = SHORT | {"data.target": "way"}, FRAME.assign(way=Y)
    run = train(tmp_path / "pair", settings, train=(x, Y), validation=(x, Y))
    plain = train(tmp_path / "whole", settings, train=whole, validation=whole)
    assert_same_weights(tmp_path / "pair", tmp_path / "whole")
    assert run.evaluate(whole) == plain.evaluate((x, Y)) == plain.evaluate(whole)
    assert "both y and an input" not in caplog.text


def test_folds_are_scored_against_y(tmp_path):
    settings = SHORT | {"data.target": "way", "data.folds": 2, "data.validation": None}
    run = train(tmp_path / "run", settings, train=(FRAME.assign(way=Y[::-1]), Y))
    scored = pd.read_csv(tmp_path / "run/out_of_fold.csv")
    assert scored.way.tolist() == Y.tolist()
    assert run.summary["validation"]["accuracy"] == pytest.approx((scored.prediction == Y).mean())


def test_a_target_called_weight_is_not_the_weights(tmp_path):
    settings, counts = SHORT | {"task": "regression"}, np.arange(1.0, 65)
    train(tmp_path / "named", settings | {"data.target": "weight"}, train=(FRAME, X[:, 0], counts))
    train(tmp_path / "plain", settings, train=(FRAME, X[:, 0], counts))
    assert_same_weights(tmp_path / "named", tmp_path / "plain")


def test_a_target_that_was_left_in_x_is_said(tmp_path, caplog):
    whole = FRAME.assign(way=Y)
    train(tmp_path / "run", SHORT, train=(whole, whole.way))
    assert "'way' is the name of both y and an input" in caplog.text


@pytest.mark.slow
def test_a_table_of_targets_is_matched_by_name_or_said_not_to_be(tmp_path, caplog):
    flags = (FRAME > 0).astype(int).add_prefix("big_")
    turned = flags[flags.columns[::-1]]
    target = jaxtrain.suggest((FRAME, flags))["data"]["target"]
    run = train(tmp_path / "named", SHORT | {"data.target": target}, train=(FRAME, turned))
    assert run.summary["labels"] == [*flags]
    expected = run.evaluate(FRAME.join(flags))
    assert run.evaluate((FRAME, turned)) == run.evaluate((FRAME, flags.to_numpy())) == expected
    assert "by position" not in caplog.text

    with pytest.raises(UserError, match="y has no column 'big_c'"):
        run.evaluate((FRAME, turned.rename(columns={"big_c": "c"})))

    bare = train(tmp_path / "bare", SHORT, train=(FRAME, flags))
    assert bare.summary["labels"] == [0, 1, 2]
    assert "taken by position: big_a, big_b, big_c" in caplog.text
    bare.evaluate((FRAME, turned))
    assert "taken by position: big_c, big_b, big_a" in caplog.text
    with pytest.raises(UserError, match=r"data\.validation: y has its columns in another order"):
        train(tmp_path / "turned", SHORT, train=(X, flags), validation=(X, turned))


@pytest.mark.parametrize("x", [X, FRAME], ids=["array", "table"])
def test_a_submission_finds_its_ids_in_the_index(tmp_path, x):
    run = train(tmp_path / "run", SHORT | {"task": "regression"}, train=(x, X[:, 0]))
    sample, out = tmp_path / "sample.csv", tmp_path / "out.csv"
    pd.DataFrame({"id": range(64), "y": 0}).to_csv(sample, index=False)
    shuffled = FRAME.rename_axis("id").sort_values("b")
    for name in ("id", "row", None):
        run.predict_to_file(shuffled.rename_axis(name), out, like=sample)
        np.testing.assert_allclose(pd.read_csv(out).y, run.predict(x), atol=1e-5)
    run.predict_to_file(shuffled, tmp_path / "kept.csv", keep=["id"])
    assert pd.read_csv(tmp_path / "kept.csv").id.tolist() == shuffled.index.tolist()
    with pytest.raises(UserError, match="Give the sample file's path"):
        run.predict_to_file(shuffled, out, like=pd.read_csv(sample))


@pytest.mark.parametrize("target", [0, 2])
def test_suggest_takes_a_numbered_column(target):
    assert jaxtrain.suggest(pd.DataFrame(X), target)["data"]["target"] == str(target)


def test_a_column_means_the_same_however_it_is_spelled(tmp_path, caplog):
    datasets = pytest.importorskip("datasets")
    bins = pd.cut(FRAME.a.mask(FRAME.index == 0), [-9, 0, 1, 9])
    frame = pd.DataFrame({"bin": bins, "flag": FRAME.b > 0, "way": Y})[1:]
    frame["wait"] = pd.to_timedelta((FRAME.c * 1e5).round(), unit="s")
    run = train(tmp_path / "run", SHORT, train=(frame, Y[1:]))
    expected = run.predict(frame, probabilities=True)
    spelled = frame.assign(
        bin=frame.bin.astype(str).str.replace(r"(\d)(?=[,\]])", r"\1.0", regex=True),
        flag=frame.flag.astype(int),
        wait=[str(wait.to_pytimedelta()) for wait in frame.wait],
    )
    stored = datasets.Dataset.from_pandas(spelled).class_encode_column("way")
    stored.to_parquet(tmp_path / "a.parquet")
    frame.to_csv(tmp_path / "a.csv")
    caplog.clear()
    for form in (spelled, stored, tmp_path / "a.parquet", tmp_path / "a.csv"):
        np.testing.assert_array_equal(run.predict(form, probabilities=True), expected)
    assert "unseen" not in caplog.text
