import json
import re
import shutil
import subprocess
import sys

import pytest

from jaxtrain.errors import UserError
from jaxtrain.reporting.curves import Curves
from jaxtrain.reporting.report import plot, run_html, write_report
from tests.reporting.browser import open_tab
from tests.reporting.runs import png, train, validation, write_run

LABEL = '"><img src=x>'
TEXT = "</p><script>console.error(1)</script><img src=missing.png> &amp;"
CURVE = 'path[style*="stroke: #2f6fde"]'


def page(tmp_path, *folders):
    write_report(folders, tmp_path / "report.html")
    return (tmp_path / "report.html").read_text()


def rows(html):
    cells = (re.findall(r"<td[^>]*>(.*?)</td>", row) for row in html.split("<tr"))
    return {row[0]: row[1:] for row in cells if row}


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_in_a_browser_nothing_is_fetched_and_markup_stays_text(tmp_path):
    mistakes = [
        {"label": LABEL, "prediction": "b", "confidence": 0.99, "text": TEXT},
        {"label": "b", "prediction": LABEL, "confidence": 0.9, "image": png(), "place": TEXT},
        {"label": "b", "prediction": "b", "confidence": None, "image": '" onerror="alert(1)'},
    ]
    first = write_run(tmp_path / "<u>first", labels=[LABEL, "b"], mistakes=mistakes)
    second = write_run(tmp_path / "second", batch_size=64, devices={"kind": TEXT})
    cases = [([first], [LABEL, TEXT, "<u>first"], [8]), ([first, second], [TEXT, "<u>first"], [])]
    with open_tab(shutil.which("chromium"), tmp_path / "profile") as tab:
        for folders, texts, image_widths in cases:
            out = tmp_path / f"{len(folders)}.html"
            write_report(folders, out)
            tab.open(out)
            shown = tab.evaluate("document.body.innerText")
            assert all(text in shown for text in texts)
            assert tab.evaluate("document.querySelectorAll('script, u').length") == 0
            assert tab.evaluate("[...document.images].map(i => i.naturalWidth)") == image_widths
            assert tab.evaluate(f"document.querySelector('{CURVE}').getBBox().width") > 100
            urls = [event["request"]["url"] for event in tab.seen("Network.requestWillBeSent")]
            assert [url for url in urls if not url.startswith("data:")] == [out.as_uri()]
            errors = ("Log.entryAdded", "Runtime.consoleAPICalled", "Runtime.exceptionThrown")
            assert not tab.seen(*errors)


@pytest.mark.core
def test_one_run(tmp_path):
    html = page(tmp_path, write_run(tmp_path / "run"))
    assert rows(html)["Validation"] == ["0.3123", "0.8912", "0.8871", "1,000"]
    assert rows(html)["Time per epoch"] == ["15 s"]
    assert "Peak per device" not in html
    for part in ("Learning rate", "Confusion matrix", "Compiling 9 s", "Tesla T4", "overfitting"):
        assert part in html


def test_comparison_tables_only_the_settings_that_differ(tmp_path):
    folders = [write_run(tmp_path / str(size) / "run", batch_size=size) for size in (32, 64)]
    html = page(tmp_path, *folders)
    differing = html.split("Settings that differ")[1].split("</section>")[0]
    assert rows(differing) == {"training.batch_size": ["32", "64"]}
    assert "32/run" in differing and "64/run" in differing
    assert rows(html)["Planned per device"] == ["3.2 GB", "6.4 GB"]


@pytest.mark.parametrize(
    "records",
    [
        [],
        [train(1, 0.0)],
        [train(1, 1.0), train(2, 3e38), train(3, None), validation(3, None, perplexity=1e300)],
        [validation(0, 1.0)],
    ],
)
@pytest.mark.parametrize("status", [None, "paused", "failed"])
def test_unfinished_runs(tmp_path, records, status):
    folder = tmp_path / "run"
    folder.mkdir()
    (folder / "metrics.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records) + '{"st')
    if status:
        empty = dict.fromkeys(["train", "validation", "test", "seconds", "devices", "labels"])
        (folder / "summary.json").write_text(json.dumps({"status": status} | empty))
    other = write_run(tmp_path / "other", steps=8)
    for html in (page(tmp_path, folder), run_html(folder), page(tmp_path, folder, other)):
        assert (status or "running") in html.lower() or "2 runs compared" in html
        assert not re.search(r"\b(None|nan|inf)\b", html)


def test_a_long_run_with_many_classes_stays_small(tmp_path):
    labels = [f"class {n}" for n in range(1000)]
    html = page(tmp_path, write_run(tmp_path / "run", labels=labels, steps=100_000))
    assert "Most frequent confusions" in html and "the weakest of 1,000" in html
    assert len(html) < 60_000


def test_bad_input_is_explained(tmp_path):
    with pytest.raises(UserError, match="is not a run"):
        page(tmp_path, tmp_path / "missing")
    folder = write_run(tmp_path / "run", steps=8)
    with pytest.raises(UserError, match="is a folder"):
        write_report([folder], tmp_path)
    (folder / "summary.json").write_text("{")
    with pytest.raises(UserError, match=r"summary\.json is damaged"):
        page(tmp_path, folder)


def test_a_report_imports_no_heavy_library():
    script = "import sys, jaxtrain.reporting.report; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"jax", "numpy", "matplotlib", "torch"} & set(loaded)


@pytest.mark.parametrize(
    ("summary", "shown"),
    [
        ({"monitor": "loss", "maximize": True}, "highest loss"),
        ({"monitor": "accuracy", "maximize": False}, "lowest accuracy"),
        ({"monitor": "accuracy"}, "accuracy"),
    ],
)
def test_only_the_summary_says_which_way_is_better(tmp_path, summary, shown):
    html = page(tmp_path, write_run(tmp_path / "run", steps=8, **summary))
    assert rows(html)["Best chosen by"] == [shown]


@pytest.mark.core
def test_the_page_neither_follows_nor_changes_the_users_matplotlib_settings(tmp_path):
    import matplotlib

    folder = write_run(tmp_path / "run", steps=8)
    plain = run_html(folder)
    with matplotlib.rc_context({"text.usetex": True, "lines.linestyle": ":"}):
        before = dict(matplotlib.rcParams.copy())
        assert run_html(folder) == plain
        assert dict(matplotlib.rcParams.copy()) == before


@pytest.mark.core
def test_a_metrics_name_is_not_read_as_mathematics(tmp_path):
    name = r"$\unknown{$ <u>"
    records = [train(1, 1.0) | {name: 0.5}]
    assert plot(records)._repr_png_()
    (tmp_path / "metrics.jsonl").write_text(json.dumps(records[0]))
    assert r"<b>$\unknown{$ &lt;u&gt;</b>" in run_html(tmp_path)


@pytest.mark.slow
@pytest.mark.core  # The core environments lack the notebook's backend.
def test_a_command_started_from_a_notebook_draws_charts(monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "module://matplotlib_inline.backend_inline")
    subprocess.run([sys.executable, "-c", "import jaxtrain.reporting.charts"], check=True)


def test_tick_labels_keep_their_digits(tmp_path):
    records = [train(1, 0.00125), train(2, 0.00135)]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    assert ">0.00128</text>" in run_html(tmp_path)


@pytest.mark.core
def test_plot():
    figure = plot([train(5, 2.0), train(10, 1.0), validation(10, 1.5, accuracy=0.5)])
    assert [axes.get_title() for axes in figure.axes] == ["Loss", "Accuracy", "Learning rate"]
    drawn = {line.get_label(): line.get_xydata().tolist() for line in figure.axes[0].lines}
    assert drawn == {"train": [[0.5, 2.0], [1.0, 1.0]], "validation": [[1.0, 1.5]]}
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_a_short_logging_window_draws_no_spike():
    windows = [(50, 1600, 0.5), (51, 3, 9.0), (100, 1568, 0.4), (102, 35, 0.0), (150, 1536, 3.0)]
    records = [
        {
            "split": "train",
            "epoch": step / 51,
            "weight": weight,
            "loss": loss,
            "learning_rate": step,
        }
        for step, weight, loss in windows
    ]
    curves = Curves(records)
    epochs, losses = zip(*curves.points("train", "loss"), strict=True)
    assert epochs == (1, 2, 150 / 51)
    assert losses == pytest.approx([827 / 1603, 627.2 / 1603, 3.0])  # A real spike stays.
    assert len(curves.points("train", "learning_rate")) == 5
