"""Turns a report into HTML, in which users' and models' text stays text."""

from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from lab.files.reading import describe_left_out
from lab.reports.formatting import numeric_columns
from lab.reports.model import Picture, shown_blocks
from lab.reports.text import visible


def render(template: str, **values: Any) -> str:
    return visible(_environment().get_template(template).render(values))


@cache
def _environment() -> Environment:
    loader = PackageLoader("lab.reports")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters.update(
        block_type=lambda block: type(block).__name__,
        describe_left_out=describe_left_out,
        image_source=_image_source,
        numeric_columns=numeric_columns,
        shown_blocks=shown_blocks,
    )
    return environment


def _image_source(picture: Picture) -> str:
    from lab.reports.charts import as_data_uri  # Matplotlib is slow to import, and some reports have no picture.

    return as_data_uri(picture.draw(), picture.browser_fonts)
