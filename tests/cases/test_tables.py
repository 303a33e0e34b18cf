"""A column's type and spelling are settled on train, whatever holds the table."""

import datetime
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import yaml

from jaxtrain.data.encoders.dates import parse_date
from jaxtrain.errors import UserError
from tests.data.encoders.helpers import prepared, source, write_csv
from tests.run.runs import train

pd = pytest.importorskip("pandas")


def vectors(data, other):
    return np.asarray(data.encoder.encode(source(other), targets=False)[0].column("inputs"))


def in_units(data, other):
    """The first column's values, as they were read."""
    feature = data.encoder.inputs.features[0]
    return vectors(data, other)[:, 0].astype(float) * feature.std + feature.mean


def random_table(random, rows):
    def gaps(cells):
        return pd.Series(list(cells)).mask(random.random(rows) < 0.15)

    moments = pd.Timestamp("2021-03-01") + pd.to_timedelta(random.integers(10**8, size=rows), "s")
    return pd.DataFrame(
        {
            "price": gaps(random.normal(1e5, 1e5, rows).round(random.integers(4))),
            "rooms": gaps(random.integers(9, size=rows)).astype("Int64"),
            "pool": gaps(random.choice(["NA", "None", "Gd", " Ex", "é", "7"], rows)),
            "grade": pd.Categorical(random.choice(["a", "b", "B"], rows)),
            "sold": gaps(moments),
            "built": gaps(moments.date),
            "new": random.random(rows) < 0.5,
            "garden": gaps(random.random(rows) < 0.5),
            "area": gaps(f"{n:,} sq ft" for n in random.integers(5000, size=rows)),
            "label": gaps(random.normal(size=rows).round(3)),
        }
    )


def in_every_format(table, name):
    table.to_csv(f"{name}.csv", index=False)
    european = table.assign(built=pd.to_datetime(table["built"]).dt.strftime("%d.%m.%Y"))
    european.to_csv(f"{name}-eu.csv", index=False, sep=";", decimal=",")
    table.to_excel(f"{name}.xlsx", index=False)
    table.to_parquet(f"{name}.parquet")
    files = [f"{name}{end}" for end in (".csv", "-eu.csv", ".xlsx", ".parquet")]
    return [*files, table, pd.read_csv(f"{name}.csv")]


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.parametrize("seed", range(6))
def test_one_table_gives_the_same_arrays_in_every_format(seed):
    random = np.random.default_rng(seed)
    trains = in_every_format(random_table(random, random.integers(30, 150)), "train")
    tests = in_every_format(random_table(random, random.integers(1, 9)), "test")
    first, *others = (prepared("numbers", each, "regression", validation=0.2) for each in trains)
    kinds = [kind.split()[0] for kind in first.report.column_types.values()]
    assert kinds == [
        *["number"] * 2,
        *["category"] * 2,
        *["date"] * 2,
        *["category"] * 2,
        *["number"] * 2,
    ]
    for data in (first, *others):
        for column in ("inputs", "targets"):
            np.testing.assert_array_equal(data.train.column(column), first.train.column(column))
        for test in tests:
            np.testing.assert_array_equal(vectors(data, test), vectors(first, tests[0]))


@pytest.mark.product
@pytest.mark.parametrize("named", [None, ["ticked", "built"]])
def test_a_column_of_one_number_and_blanks_tells_them_apart(named):
    ticked = np.arange(12) % 3 == 0
    built = pd.date_range("2020-01-01", periods=12).date
    columns = {"ticked": np.where(ticked, 1, np.nan), "built": built, "same": 5, "label": ticked}
    forms = in_every_format(pd.DataFrame(columns), "train")
    for data in (prepared("numbers", form, inputs=named) for form in forms):
        assert data.report.inputs == ["ticked", "built"]
        for form in forms:
            np.testing.assert_array_equal(vectors(data, form)[:, :2], np.c_[~ticked, ticked])


def test_a_price_with_one_gap_is_a_regression(cli):
    cli("init tables/price_with_one_NA.csv --out a.yaml")
    assert yaml.safe_load(Path("a.yaml").read_text())["task"] == "regression"
    assert "Dropped rows in train: 1 (there is no target)" in cli(
        "train --config a.yaml --set training.epochs=1"
    )
    scores = json.loads(cli("evaluate runs/a --data tables/price_with_one_NA.csv --json"))
    assert (scores["examples"], scores["dropped_rows"]) == (299, {"there is no target": 1})
    with pytest.raises(UserError, match="task: regression"):
        prepared("numbers", "tables/price_with_one_NA.csv")


def test_dates_are_numbers():
    sections = {
        "data": {"train": "tables/dates.csv", "validation": 0.2},
        "training": {"epochs": 12},
    }
    run = train("run", {"optimizer.learning_rate": 0.01}, sections=sections)
    assert run.summary["data"]["column_types"]["date"] == "date"
    assert run.summary["validation"]["accuracy"] >= 0.99


@pytest.mark.parametrize(
    "spelling",
    [
        *("%Y-%m-%d", "%Y/%m/%d %H:%M", "%Y-%m-%dT%H:%M:%S.%fZ", "%Y-%m-%d %H:%M:%S+05:30"),
        *("%d/%m/%Y", "%m/%d/%Y %I:%M %p", "%d.%m.%y", "%d-%b-%y", "%B %d, %Y", "%b-%Y", "%Y-%m"),
        "%a %b %d %H:%M:%S -0700 %Y",
    ],
)
def test_each_spelling_of_a_date_is_read_as_pandas_reads_it(spelling):
    moments = pd.date_range("1999-12-20 03:04:05", periods=40, freq="1001h")
    texts = list(moments.strftime(spelling))
    theirs = pd.to_datetime(
        texts, format=spelling.replace("+05:30", "%z").replace("-0700", "%z"), utc=True
    )
    order = "day_first" if spelling.startswith("%d") else "month_first"
    assert [parse_date(text, order) for text in texts] == [each.timestamp() for each in theirs]
    data = prepared("numbers", write_csv(Path("a.csv"), when=texts, label="ab" * 20))
    np.testing.assert_allclose(in_units(data, "a.csv"), [t.timestamp() for t in theirs], atol=30)


@pytest.mark.parametrize(
    "text", ["1.2.3", "3-4", "May", "mayor 2020", "10.0.0.1", "2012-13", "12/40/2020"]
)
def test_what_only_resembles_a_date_is_not_one(text):
    assert parse_date(text, "day_first") is None and parse_date(text, "month_first") is None


def test_the_order_of_day_and_month_is_asked_for_or_taken_from_train():
    path = write_csv(Path("a.csv"), when=["03/04/2020", "05/06/2020"], label="ab")
    with pytest.raises(UserError, match=r"data\.date_order"):
        prepared("numbers", path)
    april = datetime.datetime(2020, 4, 3, tzinfo=datetime.UTC).timestamp()
    told = prepared("numbers", path, date_order="day_first")
    shown = prepared(
        "numbers", write_csv(Path("b.csv"), when=["30/04/2020", "05/06/2020"], label="ab")
    )
    for data in (told, shown):
        assert in_units(data, path)[0] == pytest.approx(april)
    with pytest.raises(UserError, match="line 2: 'when' holds '04/30/2020'"):
        vectors(shown, write_csv(Path("c.csv"), when=["04/30/2020"]))


def test_init_takes_timestamps_for_a_column_of_a_table(cli):
    cli("init tables/timestamps.csv --out a.yaml")
    assert "date (month first): when" in cli("plan --config a.yaml")


def test_categories_match_whatever_their_case_and_the_unseen_are_counted(cli):
    sections = {"data": {"train": "tables/category_case_train.csv"}, "training": {"epochs": 5}}
    run = train("run", {"optimizer.learning_rate": 0.01}, sections=sections)
    scores = run.evaluate("tables/category_case_test.csv")
    assert scores["accuracy"] == 1 and "unseen" not in scores
    write_csv(
        Path("new.csv"), plan=["gold", "Premium", "gold", ""], x=[0, "", "", 1], label=["stay"] * 4
    )
    scores = run.evaluate("new.csv")
    assert (scores["unseen"], scores["missing"]) == ({"plan": 2}, {"plan": 1, "x": 2})
    said = cli("predict run new.csv --out out.csv")
    assert "Unseen categories in new.csv: plan 2" in said
    assert "Warning: 'plan' has a value unseen in training in 2 of 4 rows" in said
    assert "Warning: 'x' is missing in 2 of 4 rows" in said


def test_a_category_spelled_na_is_the_same_in_a_file_and_in_pandas():
    forms = "tables/category_na.csv", pd.read_csv("tables/category_na.csv")
    for data in (prepared("numbers", form) for form in forms):
        for form in forms:
            np.testing.assert_array_equal(vectors(data, form), data.train.column("inputs"))


@pytest.mark.parametrize(
    ("name", "expected"),
    [("dot_thousands", [950_000, 900_000, 1250]), ("thousands", [1250, 950_000])],
)
def test_train_settles_the_decimal_mark(name, expected):
    data = prepared("numbers", f"tables/{name}_train.csv")
    np.testing.assert_allclose(in_units(data, f"tables/{name}_test.csv"), expected, atol=0.5)
    target = prepared(
        "numbers",
        f"tables/{name}_train.csv",
        "regression",
        target="amount",
        test=f"tables/{name}_test.csv",
    )
    read = (
        target.test.column("targets")[:, 0] * target.encoder.target_std + target.encoder.target_mean
    )
    np.testing.assert_allclose(read, expected, atol=0.5)


@pytest.mark.parametrize(
    ("column", "value"),
    [("weight", 106), ("salary", 24_000), ("term", 48), ("fee", 142), ("lakh", 1_040_599)],
)
def test_numbers_with_one_unit_are_numbers(caplog, column, value):
    data = prepared("numbers", "tables/units.csv", inputs=[column])
    assert in_units(data, "tables/units.csv")[0] == pytest.approx(value, rel=1e-5)
    assert not caplog.records


@pytest.mark.parametrize(
    "values",
    [
        {"85,000": 85e3, "1.2 Lakh": 1.2e5, "2 Lakhs": 2e5},
        {"950,000": 95e4, "1.2M": 1.2e6, "0": 0},
        {"400.000": 4e5, "2,5 million": 2.5e6, "3 million": 3e6},
        {"950K": 95e4, "1.2M": 1.2e6, "12": 12},
        {"6.5": 6.5, "1.2 Lakh": 1.2, "2 Lakh": 2},
        {"1500": 1500, "100 m": 100, "400 m": 400},
        {"0": 0, "100 m": 100, "400 m": 400},
    ],
)
def test_a_suffix_multiplies_where_the_bare_numbers_are_written_in_full(values):
    path = write_csv(Path("a.csv"), amount=list(values) * 10, label="ab" * 15)
    read = in_units(prepared("numbers", path), path)
    np.testing.assert_allclose(read[:3], list(values.values()), atol=0.1)


@pytest.mark.parametrize(
    ("values", "settings"),
    [
        ({"$3.459": 3.459, "$2.990": 2.99, "$4.119": 4.119}, {}),
        ({"€1.659": 1.659, "€1.709": 1.709, "€2.019": 2.019}, {}),
        ({"€1.250": 1250, "€1.100": 1100, "€2.495": 2495}, {}),
        ({"$3.459": 3459, "$12.999": 12_999, "$4.119": 4119}, {}),
        ({"$3.459": 3459, "$999": 999, "$4.119": 4119}, {}),
        ({"€1.299": 1299, "€1.499": 1499, "€2.099": 2099}, {}),
        ({"€1.659": 1659, "€1.709": 1709, "€2.019": 2019}, {"decimal": ","}),
    ],
)
def test_a_price_with_three_digits_after_a_point(caplog, values, settings):
    path = write_csv(Path("a.csv"), price=list(values) * 10, label="ab" * 15)
    read = in_units(prepared("numbers", path, **settings), path)
    np.testing.assert_allclose(read[:3], list(values.values()), rtol=1e-5)
    is_guess = not settings and all(len(cell) == 6 for cell in values)
    cell, value = next(iter(values.items()))
    assert (f"{cell!r} is read as {value}." in caplog.text) == is_guess


def test_durations_are_days():
    days = {"181 days": 181, "2 days 06:00:00": 2.25, "-1 days +12:00:00": -0.5}
    days |= {"1 day, 0:00:43.2": 1.0005, "-2 days, 18:00:00": -1.25, "3:00:00": 0.125}
    path = write_csv(Path("a.csv"), wait=list(days) * 5, label="ab" * 15)
    read = in_units(prepared("numbers", path), path)
    np.testing.assert_allclose(read[:6], list(days.values()), atol=1e-4)


def test_the_example_shows_its_target_as_it_was_written():
    path = write_csv(Path("a.csv"), x=range(30), y=[0, 0.7, 1.9] * 10)
    assert prepared("numbers", path, "regression", target="y").report.example.endswith(" -> 0")


@pytest.mark.parametrize("units", [("kg", "lb"), ("m", "mm")])
def test_mixed_units_are_said_and_another_unit_is_refused(caplog, units):
    cells = [f"{n} {units[n % 3 > 0]}" for n in range(15)] * 2
    prepared("numbers", write_csv(Path("a.csv"), weight=cells, label="ab" * 15))
    assert "'weight' is mostly numbers, but is read as categories" in caplog.text
    write_csv(Path("b.csv"), weight=["0 kg", f"1 {units[1]}"])
    with pytest.raises(UserError, match=rf"line 3: 'weight' holds '1 {units[1]}'.* kg"):
        vectors(prepared("numbers", "tables/units.csv", inputs=["weight"]), "b.csv")


def test_an_open_ended_value_among_a_few_is_a_category():
    rooms = ["2 rooms", "3 rooms", "4 rooms"] * 13 + ["5+ rooms"]
    data = prepared("numbers", write_csv(Path("a.csv"), size=rooms, label="ab" * 20))
    assert data.report.column_types["size"] == "category (4)"


def test_rows_can_be_encoded_from_the_saved_file_as_the_manual_says():
    days = pd.date_range("2024-01-01", periods=200, freq="31h")
    table = pd.DataFrame({"price": [1e6, *range(199)], "day": days, "kind": [*"zzza"] * 50})
    data = prepared("numbers", table.assign(label=[0, 1] * 100))
    saved = json.loads(data.encoder.files()["preprocessing.json"])["inputs"]
    (price, day, kind), seconds = saved["features"], (days - pd.Timestamp(0)).total_seconds()

    def standardised(values, by):
        return (values - by["mean"]) / by["std"]

    log, lengths = price["log_scale"], {"day": 1, "week": 7, "year": 365.2425}
    angles = [2 * np.pi * seconds / (86400 * lengths[cycle]) for cycle in day["cycles"]]
    expected = [
        standardised(table.price, price),
        standardised(np.arcsinh((table.price - log["median"]) / log["spread"]), log),
        standardised(seconds, day),
        *np.sin(angles),
        *np.cos(angles),
        *(table.kind == name for name in ("a", "z", "any other")),
    ]
    assert (saved["columns"], kind["names"]) == ([*table], ["a", "z"])
    np.testing.assert_allclose(data.train.column("inputs"), np.stack(expected, 1), atol=1e-5)


@pytest.mark.parametrize("ids", [np.arange(8), 2**60 + np.arange(8), [7] * 8, [np.nan] * 8])
def test_an_id_beside_an_array_is_left_out(ids):
    rows = {"inputs": np.ones((8, 3)), "id": ids, "label": np.arange(8) % 2}
    for reads in ("numbers", "anything"):
        encoder = prepared(reads, rows).encoder
        assert (encoder.input_shape, [*encoder.left_out]) == ((3,), ["id"])
    encoder = prepared("anything", rows | {"store_id": np.arange(8) % 3}).encoder
    assert encoder.input_names == ["inputs", "store_id"]


def test_whether_an_id_is_an_input_does_not_depend_on_the_split():
    rows = {"x": np.ones((100, 3)), "id": np.arange(100) % 88, "label": np.arange(100) % 2}
    for seed in range(6):
        encoder = prepared("anything", rows, seed=seed, validation=0.5).encoder
        assert encoder.input_names == ["x", "id"]


@pytest.mark.parametrize("first", [2**53, 2**60, -(2**62)])
def test_classes_that_are_long_ids_keep_every_digit(first):
    y = first + np.arange(9) % 3
    data = prepared("numbers", (np.ones((9, 2)), y))
    labels = np.array([*map(int, data.encoder.target.labels)])
    np.testing.assert_array_equal(labels[data.train.column("targets")], y)


def test_an_array_with_no_columns_is_refused():
    with pytest.raises(UserError, match=r"the shape \[4, 0\], so each row is empty"):
        prepared("numbers", (np.ones((4, 0)), np.arange(4) % 2))


@pytest.mark.parametrize(("usual", "odd"), [("male", "MALE"), ("New York", "New  York")])
def test_two_spellings_of_a_category_are_said(caplog, usual, odd):
    cells = [usual, "other", usual] * 10
    prepared("numbers", write_csv(Path("a.csv"), kind=cells, label="ab" * 15))
    assert not caplog.records
    prepared("numbers", write_csv(Path("b.csv"), kind=[*cells[2:], odd, odd], label="ab" * 15))
    assert f"'kind' has both {usual!r} and {odd!r}" in caplog.text


def test_mangled_quotation_marks_do_not_hide_windows_1252(caplog):
    texts = next(source("tables/latin1_with_runs.csv").chunks(["text"])).texts("text")
    assert texts == list(pd.read_csv("tables/latin1_with_runs.csv", encoding="cp1252")["text"])
    assert "Windows-1252" in caplog.text


def test_init_takes_settings_and_says_what_it_left_out(cli):
    assert "--set data.header=false" in cli("init tables/no_header.tsv --out a.yaml", status=2)
    said = cli(
        "init tables/no_header.tsv --target column_2 --set data.header=false "
        "--set hardware.remat=true --out a.yaml"
    )
    config = yaml.safe_load(Path("a.yaml").read_text())
    assert (config["data"]["header"], config["data"]["inputs"]) == (False, ["column_3"])
    assert config["hardware"] == {"remat": True} and "Left out: column_1" in said
    assert "epoch" in cli("init tables/dates.csv --set training.epoch=1 --out b.yaml", status=2)
    cli("init labels/multi_list.csv --set model.name=lstm --out c.yaml")
    assert yaml.safe_load(Path("c.yaml").read_text())["model"] == {"name": "lstm"}


@pytest.mark.parametrize("huge", ["1e308", "3e38"])
def test_a_huge_cell_is_an_error_with_its_row(cli, huge):
    write_csv(Path("a.csv"), x=np.arange(8) / 100, label="ab" * 4)
    train("run", sections={"data": {"train": "a.csv"}})
    write_csv(Path("new.csv"), x=[1, huge], label="ab")
    assert "new.csv, line 3: 'x'" in cli("predict run new.csv --out out.csv", status=2)
    assert not Path("out.csv").exists()
    if huge == "1e308":
        with pytest.raises(UserError, match="line 3: 'x' is too large"):
            prepared("numbers", "new.csv")


def test_compact_dates_and_quarters_are_dates():
    days = pd.date_range("1958-03-29", periods=30, freq="100D")
    frame = pd.DataFrame(
        {"date": days.strftime("%Y%m%d").astype(int), "period": days.to_period("Q").astype(str)}
    )
    data = prepared("numbers", (frame, np.arange(30) % 2))
    assert [data.report.column_types[name] for name in frame] == ["date", "date"]
    typed = pd.DataFrame({"date": days, "period": days.to_period("Q").to_timestamp()})
    np.testing.assert_array_equal(vectors(data, typed), data.train.column("inputs"))


def test_a_week_is_the_date_of_its_start():
    weeks = pd.period_range("2019-12-02", periods=30, freq="W")
    data = prepared("numbers", (pd.DataFrame({"week": weeks}), np.arange(30) % 2))
    starts = [week.start_time.timestamp() for week in weeks]
    np.testing.assert_allclose(in_units(data, pd.DataFrame({"week": weeks})), starts, atol=30)


def with_codes(form):
    codes = np.resize([2134, 94110, 501], 30)
    table = pd.DataFrame({"zip": pd.Categorical(codes), "label": np.arange(30) % 2})
    if form == "ordered":
        return table.assign(zip=table["zip"].cat.as_ordered())
    if form in ("zeros", "months"):
        cells = [f"{n:05}" if form == "zeros" else f"{n % 12:02}" for n in codes]
        return write_csv(Path("a.csv"), zip=cells, label=table["label"])
    if form == "ClassLabel":
        datasets = pytest.importorskip("datasets")
        rows = datasets.Dataset.from_pandas(table.assign(zip=np.arange(30) % 3))
        rows.cast_column("zip", datasets.ClassLabel(names=[*"abc"])).to_parquet("a.parquet")
    else:
        table.to_parquet("a.parquet")
    return {"pandas": table, "arrow": pa.Table.from_pandas(table)}.get(form, "a.parquet")


@pytest.mark.parametrize(
    ("form", "sign"),
    [
        *((form, "a categorical type") for form in ("pandas", "arrow", "parquet", "ClassLabel")),
        ("zeros", "leading zeros"),
        ("ordered", None),
        ("months", None),
    ],
)
def test_numbers_that_seem_to_be_codes_are_pointed_out(caplog, form, sign):
    data = with_codes(form)
    for _ in ("encoded", "cached"):
        caplog.clear()
        assert prepared("numbers", data).report.column_types["zip"] == "number"
        told = [message.split(",")[0] for message in caplog.messages if "'zip'" in message]
        assert told == [f"'zip' has {sign}"] * bool(sign)
    caplog.clear()
    listed = prepared("numbers", data, categorical=["zip"])
    assert listed.report.column_types["zip"] == "category (3)" and "'zip'" not in caplog.text


@pytest.mark.parametrize("seed", range(3))
def test_a_long_tailed_column_is_also_given_on_a_log_scale(seed):
    random = np.random.default_rng(seed)
    ones = np.arange(400) % 2
    table = pd.DataFrame(
        {
            "staff": np.r_[random.lognormal(5, 1, 398).round(), 1e6, np.nan],
            "meets": np.r_[666, ones[1:]],
            "flag": np.arange(400) // 399,
            "label": ones,
        }
    )
    encoded = np.asarray(prepared("numbers", table).train.column("inputs"))
    plain = ((table - table.mean()) / table.std(ddof=0)).fillna(0).to_numpy()[:, :3]
    np.testing.assert_allclose(encoded[:, [0, 2, 4]], plain, atol=1e-5)
    assert encoded.shape[1] == 5 and encoded[-1, 1] == 0
    assert np.corrcoef(encoded[:-1, 1], np.log(table["staff"][:-1]))[0, 1] > 0.9
    assert encoded[1, 2] - encoded[2, 2] < 0.05 and encoded[1, 3] - encoded[2, 3] > 1
    np.testing.assert_allclose(prepared("anything", table).train.column("inputs"), plain, atol=1e-5)


def test_a_number_far_outside_the_training_data_is_pointed_out(caplog):
    rows = {"books": np.arange(100, 2100, 100), "label": list("ab" * 10)}
    test = pd.DataFrame({"books": [5000, 999_999, None], "label": list("aba")})
    splits = prepared("numbers", pd.DataFrame(rows), test=test).report.splits
    assert (splits["train"].far, splits["test"].far) == ({}, {"books": 1})
    assert "far outside the training data's range" in caplog.text


@pytest.mark.parametrize(("reads", "places"), [("numbers", 150), ("anything", 100)])
def test_a_common_category_has_a_place_past_the_first_hundred(reads, places):
    shops = [f"shop{n}" for n in range(200) for _ in range(10 if n < 150 else 9)]
    data = prepared(reads, pd.DataFrame({"shop": shops, "label": np.arange(1950) % 2}))
    pooled = np.asarray(data.train.column("inputs"))[:, -1].mean()
    assert data.encoder.input_shape == (places + 1,)
    assert pooled == pytest.approx(1 - 10 * places / 1950)
    assert f"in {pooled:.0%} of the rows" in data.report.column_types["shop"]


def test_a_full_stop_among_numbers_is_missing():
    write_csv(Path("a.csv"), arrests=["1.5", ".", "2.5", ".5"], label="abab")
    data = prepared("numbers", "a.csv")
    np.testing.assert_allclose(in_units(data, "a.csv"), [1.5, 1.5, 2.5, 0.5], atol=1e-6)
    assert data.report.splits["train"].missing == {"arrests": 1}
    assert prepared("numbers", "a.csv", target="arrests").encoder.outputs == 3
    write_csv(Path("signs.csv"), x=range(22), label="0123456789." * 2)
    signs = prepared("numbers", "signs.csv")
    assert (len(signs.train), sorted(signs.encoder.labels)) == (22, [*".0123456789"])
