"""Validation of scalar arguments. Each function returns the value or raises `InputError`."""

import math
from collections.abc import Sequence
from numbers import Integral, Real

from rerank.errors import InputError, format_value


def validate_integer(name: str, value: object, low: int, high: int) -> int:
    """Return the argument `name` as an int from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InputError(
            f"{name} is {format_value(value)}. Give a whole number from {low:,} to {high:,}."
        )
    return int(value)


def validate_number(name: str, value: object, high: float, *, finite: bool = True) -> float:
    """Return the argument `name` as a float from 0 to `high`, which may be inf unless `finite`."""
    if isinstance(value, Real) and not isinstance(value, bool):
        result = float(value)
        if 0 <= result <= high and not (finite and math.isinf(result)):
            return result
    allowed = f"from 0 to {high:g}" if math.isfinite(high) else "of 0 or more"
    raise InputError(f"{name} is {format_value(value)}. Give a number {allowed}.")


def validate_choice(name: str, value: object, allowed: Sequence[str]) -> str:
    """Return the argument `name` as one of the `allowed` strings."""
    if not isinstance(value, str) or value not in allowed:
        choices = " or ".join(map(repr, allowed))
        raise InputError(f"{name} is {format_value(value)}. Give {choices}.")
    return str(value)
