"""The exception that every interface raises for invalid input, and value formatting for it."""

from collections.abc import Iterable
from itertools import islice
from typing import Any


class InputError(ValueError):
    """Input or settings that cannot give a correct result. The message names the cause and fix."""


def format_value(value: Any) -> str:
    """Return the `repr` of `value` in at most 60 characters, without a numpy type name."""
    text = repr(value.item() if getattr(value, "ndim", None) == 0 else value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def format_values(values: Iterable[object], limit: int = 3) -> str:
    """Return the first `limit` of `values` separated by commas, then "..." if there are more."""
    texts = [format_value(value) for value in islice(values, limit + 1)]
    return ", ".join(texts[:limit] + ["..."] * (len(texts) > limit))
