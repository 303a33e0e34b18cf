"""Fills in the HTML templates, which escape every value."""

import functools
from typing import TYPE_CHECKING, Any

from jaxtrain.reporting import wording
from jaxtrain.reporting.drawing import PAINTER
from jaxtrain.reporting.metrics_file import is_number

if TYPE_CHECKING:
    from jinja2 import Environment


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
