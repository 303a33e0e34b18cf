"""Line charts as inline SVG. Drawing one takes a millisecond, and needs no script to view."""

import math
from collections.abc import Callable, Sequence

from jaxtrain.reporting.curves import Line
from jaxtrain.reporting.markup import Html, tag

WIDTH, HEIGHT = 480, 250
LEFT, RIGHT, TOP, BOTTOM = 54, 466, 10, 212
MOST_MARKS = 40

Scale = Callable[[float], float]


def line_chart(lines: Sequence[Line], title: str, x_title: str = "epoch") -> Html:
    """`lines` must hold a point between them."""
    xs, ys = zip(*(point for line in lines for point in line.points), strict=True)
    x_end = max(xs) or 1
    x_ticks = [tick for tick in ticks(0, x_end) if tick <= x_end * 1.0001]
    y_ticks = ticks(min(ys), max(ys))
    x = _scale(0, x_end, LEFT, RIGHT)
    y = _scale(y_ticks[0], y_ticks[-1], BOTTOM, TOP)

    grid = "".join(f"M{LEFT} {y(tick)}H{RIGHT}" for tick in y_ticks)
    labels = [
        *(tag("text", _label(t), x=LEFT - 8, y=y(t), dy=4, text_anchor="end") for t in y_ticks),
        *(tag("text", _label(t), x=x(t), y=BOTTOM + 18) for t in x_ticks),
        tag("text", x_title, x=(LEFT + RIGHT) / 2, y=HEIGHT - 4),
    ]
    # `currentColor` follows the page, so the chart also suits a dark notebook.
    return tag(
        "svg",
        tag("path", d=grid, stroke="currentColor", opacity=0.12),
        tag("g", *labels, fill="currentColor", opacity=0.65, font_size=12, text_anchor="middle"),
        *(_draw(line, x, y) for line in lines if line.points),
        viewBox=f"0 0 {WIDTH} {HEIGHT}",
        role="img",
        aria_label=title,
    )


def figure(lines: Sequence[Line], title: str, x_title: str = "epoch", legend: bool = True) -> Html:
    """A chart under its title and legend."""
    keys = [swatch(line.colour, line.name) for line in lines] if legend else []
    caption = tag("figcaption", tag("b", title), *keys)
    return tag("figure", caption, line_chart(lines, title, x_title))


def swatch(colour: str, name: str) -> Html:
    return tag("span", tag("i", style=f"background:{colour}"), name, class_="key")


def ticks(low: float, high: float) -> list[float]:
    """About five round numbers that span the range."""
    if high - low <= 1e-6 * abs(high) + 1e-300:  # A flat line is drawn against zero.
        low, high = (min(0, low), max(0, high)) if abs(high) > 1e-300 else (0, 1)
    rough = high / 5 - low / 5
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * 0.999)
    first, last = math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9)
    return [index * gap for index in range(first, last + 1)]


def _label(value: float) -> str:
    for size, suffix in ((1e9, ""), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:g}{suffix}" if suffix else f"{value:.3g}"
    return f"{value:g}".replace("e-0", "e-")


def _scale(low: float, high: float, start: float, end: float) -> Scale:
    return lambda value: round(start + (value - low) / (high - low) * (end - start), 1)


def _draw(line: Line, x: Scale, y: Scale) -> Html:
    path = tag(
        "polyline",
        points=" ".join(f"{x(a)},{y(b)}" for a, b in line.points),
        fill="none",
        stroke=line.colour,
        stroke_width=2 if line.marked else 1.5,
        stroke_linejoin="round",
    )
    has_marks = len(line.points) <= (MOST_MARKS if line.marked else 1)
    marks = [
        tag("circle", tag("title", f"{line.name}: {b:.4g} at {a:.4g}"), cx=x(a), cy=y(b), r=3)
        for a, b in (line.points if has_marks else [])
    ]
    return tag("g", path, *marks, fill=line.colour, opacity=0.35 if line.faint else None)
