"""Fills in the HTML templates, which escape every value.

A helper draws their charts, so that matplotlib can neither end nor hang a run.
"""

import atexit
import functools
import logging
from typing import TYPE_CHECKING, Any

from jaxtrain.helper import Helper, HelperError
from jaxtrain.reporting import wording
from jaxtrain.reporting.curves import Chart, Line
from jaxtrain.reporting.metrics_file import is_number

if TYPE_CHECKING:
    from jinja2 import Environment

log = logging.getLogger(__name__)

CHART_SECONDS = 60.0
"""The first chart on a machine also lists its fonts."""


class Painter:
    """Keeps its helper, since importing matplotlib takes ten times as long as a chart."""

    def __init__(self) -> None:
        self._helper = Helper()
        self._has_failed = False

    def svg(self, chart: Chart) -> str:
        """An element for a page, or nothing if it cannot be drawn."""
        if self._has_failed:
            return ""
        if self._helper.is_closed:  # Ctrl-C came during the last chart.
            self._helper = Helper()
        try:
            return self._helper.call(_draw, *chart, seconds=CHART_SECONDS)
        except HelperError as error:
            log.warning(
                "Charts are left out; nothing else is affected. matplotlib failed: %s.", error
            )
            self._has_failed = error.is_lasting  # Otherwise the next chart may still be drawn.
            return ""

    def close(self) -> None:
        self._helper.close()


def _draw(title: str, lines: list[list[Any]], *rest: Any) -> str:
    from jaxtrain.reporting.charts import svg

    return svg(Chart(title, [Line(*line) for line in lines], *rest))


PAINTER = Painter()
atexit.register(PAINTER.close)


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


@functools.cache
def _environment() -> "Environment":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxtrain.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(duration=wording.duration, shortened=wording.shortened)
    environment.filters["svg"] = PAINTER.svg
    environment.tests["finite"] = is_number
    return environment
