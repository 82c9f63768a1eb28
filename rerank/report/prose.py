"""Prose from Jinja templates. Any package keeps its sentences in a `.jinja` file of macros."""

import math
import re
from functools import cache
from typing import TYPE_CHECKING, Any

from rerank.errors import format_value
from rerank.report.comparison import METRICS
from rerank.report.text import format_number, truncate_text

if TYPE_CHECKING:
    import jinja2


def render_paragraphs(template: str, macro: str, /, **arguments: Any) -> list[str]:
    """Call `macro` of `template`, a path inside the package, and split its output at blank lines.

    The paragraphs are plain text on one line each. A text block escapes them for display.
    """
    text = getattr(_create_environment().get_template(template).module, macro)(**arguments)
    return [_join_lines(paragraph) for paragraph in re.split(r"\n\s*\n", text) if paragraph.strip()]


def render_text(template: str, macro: str, /, **arguments: Any) -> str:
    """Return the output of `render_paragraphs` as one paragraph, which may be empty."""
    return " ".join(render_paragraphs(template, macro, **arguments))


def _join_lines(value: object) -> str:
    return " ".join(filter(None, (line.strip(" ") for line in str(value).split("\n"))))


def _pluralize(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or f'{noun}s'}"


@cache
def _create_environment() -> jinja2.Environment:
    import jinja2  # slow to load, and only needed for display

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rerank", "."),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # A line break in a value, such as a title, must not start a paragraph.
        finalize=lambda value: _join_lines(value) if "\n" in str(value) else value,
    )
    environment.globals.update(METRICS=METRICS, isnan=math.isnan)
    environment.filters.update(
        metric=lambda value, name: METRICS[name].format(value),
        change=lambda value: format_number(value, "+z.1%"),
        percent=lambda value, digits=1: format_number(value, f"z.{digits}%"),
        thousands=lambda value: format_number(value, ",.0f"),
        number=format_number,
        quote=format_value,
        shorten=truncate_text,
        plural=_pluralize,
    )
    return environment
