"""Has a helper draw the charts, so that matplotlib can neither end nor hang a run."""

import atexit
import logging
from typing import Any

from jaxtrain.helper import Helper, HelperError
from jaxtrain.reporting.curves import Chart, Line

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
            # An exception from one odd chart says nothing about the next.
            self._has_failed = not error.raised or "ImportError" in error.raised
            return ""

    def close(self) -> None:
        self._helper.close()


def _draw(title: str, lines: list[list[Any]], *rest: Any) -> str:
    from jaxtrain.reporting.charts import svg

    return svg(Chart(title, [Line(*line) for line in lines], *rest))


PAINTER = Painter()
atexit.register(PAINTER.close)
