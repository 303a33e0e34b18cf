"""Draws charts with matplotlib. pyplot would choose a backend and keep every figure alive."""

import functools
import io
import os
import re
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

# A command inherits its notebook's backend. matplotlib fails to import if that is not installed.
if "matplotlib_inline" in os.environ.get("MPLBACKEND", "") and not find_spec("matplotlib_inline"):
    del os.environ["MPLBACKEND"]

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxtrain.reporting.curves import Chart

MOST_MARKS = 40

_PAGE_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",  # Text stays text, which the page's style sheet colours.
    "svg.hashsalt": "jaxtrain",  # The same run gives the same page.
    "font.family": "DejaVu Sans",
    "font.size": 9,
    "axes.spines.left": False,
    "axes.spines.bottom": False,
    "xtick.bottom": False,
    "ytick.left": False,
}
# The prologue, a rule that would restyle a notebook's other pictures, and names that would repeat.
_NOT_INLINE = re.compile(r'^.*?(?=<svg)|<style.*?</style>|(?<=<g) id="[^"]*"', re.DOTALL)


def svg(chart: Chart) -> str:
    """An element for a page. The template adds the title and legend, so it has no user's text."""
    file = io.StringIO()
    with style.context(["default", _PAGE_STYLE]):
        # Fixed margins line the charts up, and take half the time of a computed layout.
        figure = Figure(figsize=(5, 2.6))
        axes = figure.add_axes((0.125, 0.16, 0.85, 0.81))
        _draw(axes, chart)
        axes.set_xlim(left=0)
        axes.locator_params(nbins=6, steps=[1, 2, 5, 10])
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:,g}")
        metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(file, format="svg", transparent=True, metadata=metadata)
    element = _NOT_INLINE.sub("", file.getvalue())
    # Coordinates come with six decimals, which doubles the size of a page.
    return " ".join(re.sub(r"(?<=\d\.\d\d)\d+(?![^<>]*</text>)", "", element).split())


def side_by_side(charts: Sequence[Chart]) -> Figure:
    """One figure, in the user's own style."""
    columns = 2 if len(charts) == 4 else min(3, len(charts))
    rows = -(-len(charts) // columns)
    figure = Figure(figsize=(4.4 * columns, 3.2 * rows), layout="constrained")
    for index, chart in enumerate(charts, start=1):
        axes = figure.add_subplot(rows, columns, index)
        _draw(axes, chart)
        axes.set_title(chart.title, parse_math=False, usetex=False)
        axes.legend(frameon=False)
    # A notebook knows how to show a figure only once pyplot has been used.
    vars(figure)["_repr_png_"] = functools.partial(_png, figure)
    return figure


def _draw(axes: Axes, chart: Chart) -> None:
    for line in chart.lines:
        has_marks = len(line.points) <= (MOST_MARKS if line.marked else 1)
        axes.plot(
            *zip(*line.points, strict=True),
            label=line.name,
            color=line.colour,
            alpha=0.35 if line.faint else None,
            linewidth=1.5 if line.marked else 1.1,
            marker="o" if has_marks else "",
            markersize=3.5,
        )
    axes.set_xlabel(chart.x_title)
    axes.grid(axis="y", color="grey", alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _png(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png")
    return file.getvalue()
