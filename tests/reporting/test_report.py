import json
import random
import re
import shutil
import subprocess
import sys

import pytest

from jaxtrain.errors import UserError
from jaxtrain.reporting.charts import ticks
from jaxtrain.reporting.report import plot, run_html, write_report
from tests.reporting.browser import open_tab
from tests.reporting.runs import png, train, validation, write_run

LABEL = '"><img src=x>'
TEXT = "</p><script>console.error(1)</script><img src=missing.png> &amp;"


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
        {"label": "b", "prediction": LABEL, "confidence": 0.9, "image": png()},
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
            assert tab.evaluate("document.querySelector('polyline').getBBox().width") > 100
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


def test_ticks_span_any_range():
    rng = random.Random(0)
    for _ in range(1000):
        low = rng.uniform(-1, 1) * 10 ** rng.randint(-12, 12)
        high = low + rng.choice([0, abs(low) * 10 ** rng.uniform(-9, 3)])
        found = ticks(low, high)
        slack = (found[-1] - found[0]) * 1e-6
        assert found[0] - slack <= low <= high <= found[-1] + slack
        assert 2 <= len(found) <= 8


@pytest.mark.core
def test_plot():
    figure = plot([train(5, 2.0), train(10, 1.0), validation(10, 1.5, accuracy=0.5)])
    assert [axes.get_title() for axes in figure.axes] == ["Loss", "Accuracy", "Learning rate"]
    drawn = {line.get_label(): line.get_xydata().tolist() for line in figure.axes[0].lines}
    assert drawn == {"train": [[0.5, 2.0], [1.0, 1.0]], "validation": [[1.0, 1.5]]}
    assert figure._repr_png_().startswith(b"\x89PNG")
