"""Builds HTML in which text is escaped unless it was built here."""

import html
from collections.abc import Iterable, Sequence
from typing import Any


class Html(str):
    """Markup that is safe as it stands."""


def tag(name: str, *children: Any, **attributes: Any) -> Html:
    """`class_` gives `class`, and `stroke_width` gives `stroke-width`. None is left out."""
    settings = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    if name in ("img", "meta", "link"):
        return Html(f"<{name}{settings}>")
    inner = "".join(
        child if isinstance(child, Html) else html.escape(str(child))
        for child in children
        if child is not None
    )
    return Html(f"<{name}{settings}>{inner}</{name}>")


def table(header: Sequence[Any] | None, rows: Iterable[Sequence[Any]], style: str = "") -> Html:
    head = tag("tr", *(tag("th", cell) for cell in header)) if header else None
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", head, *body, class_=style or None), class_="scroll")
