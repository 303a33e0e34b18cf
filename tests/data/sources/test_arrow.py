"""The types that pandas stores in Arrow are read as pandas writes them to a CSV file."""

import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

from tests.data.sources.reading import column, opened

pd = pytest.importorskip("pandas")
pytestmark = pytest.mark.core


def typed_table(seed):
    random = np.random.default_rng(seed)
    moments = pd.Timestamp("1960-01-01") + pd.to_timedelta(random.integers(10**9, size=12), "s")
    moments = moments.where(np.arange(12) != 3)
    ends = random.integers(9, size=12)
    return pd.DataFrame(
        {
            **{freq: moments.to_period(freq) for freq in ("Y", "Q-MAR", "M", "W", "D", "h", "s")},
            "never": pd.array([None] * 12, "period[M]"),
            "band": pd.IntervalIndex.from_arrays(ends, ends + 2, "left"),
            "share": pd.IntervalIndex.from_tuples([None, *((n / 4, 3) for n in ends[1:])]),
            "stay": pd.IntervalIndex.from_arrays(moments, moments + pd.Timedelta(36, "h")),
        }
    )


def texts(data):
    source = opened(data)
    return {name: column(source, name) for name in source.columns}


@pytest.mark.parametrize("seed", range(3))
def test_periods_and_intervals_are_what_pandas_prints(tmp_path, seed):
    table = typed_table(seed)
    table.to_csv(tmp_path / "a.csv", index=False)
    table.to_parquet(tmp_path / "a.parquet")
    arrow = pa.Table.from_pandas(table)
    for form in (tmp_path / "a.parquet", arrow, {name: arrow[name] for name in table}):
        assert texts(form) == texts(tmp_path / "a.csv")


def test_they_are_read_before_pandas_has_registered_them(tmp_path):
    table = typed_table(0)
    table.to_parquet(tmp_path / "a.parquet")
    program = """
import json, sys, pyarrow.parquet as pq
from jaxtrain.config.reading import ReadOptions
from jaxtrain.data.sources import open_source
for data in (pq.ParquetFile(sys.argv[1]).read(), sys.argv[1]):
    rows = next(open_source(data, ReadOptions()).chunks([]))
    print(json.dumps({name: rows.texts(name) for name in rows.cells}))
"""
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path / "a.parquet"])
    assert [*map(json.loads, printed.splitlines())] == [texts(table)] * 2


def test_the_bins_of_cut_keep_their_names():
    table = pd.DataFrame({"age": pd.cut([4, 30, np.nan, 71], [0, 18, 65, 100])})
    assert column(opened(pa.Table.from_pandas(table)), "age") == [
        *("(0, 18]", "(18, 65]", "", "(65, 100]")
    ]


def test_polars_keeps_them_too():
    polars = pytest.importorskip("polars")
    if not hasattr(polars, "Extension"):
        pytest.skip("this polars drops the type, and keeps the ordinals")
    table = typed_table(0)[["M", "band"]]
    assert texts(polars.from_pandas(table)) == texts(table)


def test_a_run_of_format_1_still_gets_the_ordinals(tmp_path):
    months = pd.period_range("1970-02", periods=2, freq="M")
    pd.DataFrame({"month": months}).to_parquet(tmp_path / "a.parquet")
    assert column(opened(tmp_path / "a.parquet").in_format_1(), "month") == ["1", "2"]


def test_a_period_that_pandas_does_not_know_stays_as_stored(caplog):
    marks = {"ARROW:extension:name": "pandas.period", "ARROW:extension:metadata": '{"freq": "X"}'}
    schema = pa.schema([pa.field("when", pa.int64(), metadata=marks)])
    assert texts(pa.table([[1, 2]], schema=schema)) == {"when": ["1", "2"]}
    assert "'when' is a pandas.period, which pandas cannot read" in caplog.text
