"""The settings that every interface shares, and their TOML file.

A field of `Settings` is the one declaration of a setting. The file format, the command line, the
signatures and their docstrings are all made from it.
"""

import inspect
import math
import textwrap
import tomllib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self, TypedDict, get_args, get_type_hints

import tomli_w

from rerank.atomic import FilePath, open_atomic
from rerank.errors import InputError, format_value, format_values
from rerank.limits import MAX_DEPTH, MAX_ORDER, MAX_SEED
from rerank.validation import validate_choice, validate_integer, validate_number

FORMAT_VERSION = 2

# Not `type` statements: the validation and the command line read their values with `get_args`.
Units = Literal["relative", "score"]
Target = Literal["even", "population"]


class _Default(float):
    """A default value, distinguishable from the same number passed explicitly."""


def validate_hill_order(q: object) -> float:
    """Return `q` as a float. Values near 1, where the general formula is unstable, become 1."""
    order = validate_number("q", q, MAX_ORDER)
    return 1.0 if abs(order - 1) < 1e-6 else order


def _declare_setting(default: Any, validate: Callable[[str, Any], Any], description: str) -> Any:
    """Declare a setting. `validate(name, value)` returns the value to store, or raises."""
    return field(default=default, metadata={"validate": validate, "description": description})


def _validate_positions(name: str, value: object) -> tuple[int, ...]:
    values = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    positions = sorted(
        {validate_integer(f"One of {name}", element, 1, MAX_DEPTH) for element in values}
    )
    if not 0 < len(positions) == len(values):
        raise InputError(f"{name} is {format_value(value)}. Give one or more different positions.")
    return tuple(positions)


_validate_length = partial(validate_integer, low=1, high=MAX_DEPTH)
_validate_fraction = partial(validate_number, high=1)
_validate_loss_limit = partial(validate_number, high=math.inf, finite=False)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The objective of a re-ranking, and the limits on its loss.

    A user's loss is the mean score of their top `n` minus the mean score of their list.

    Examples
    --------
    >>> Settings(loss=0.25, units="score").user_ceiling
    0.75
    """

    n: int = _declare_setting(10, _validate_length, "The length of a list.")
    keep: int = _declare_setting(
        3, partial(_validate_length, low=0), "How many of a user's best candidates always stay."
    )
    depth: int = _declare_setting(
        60, _validate_length, "How many of a user's best candidates count."
    )
    loss: float = _declare_setting(
        _Default(0.05),
        partial(validate_number, high=math.inf),
        "The limit on the mean loss over users: the trade-off. It is not an nDCG drop.",
    )
    max_segment_loss: float | None = _declare_setting(
        None,
        _validate_loss_limit,
        "The limit on each segment's mean loss. By default the same as loss.",
    )
    max_user_loss: float | None = _declare_setting(
        None, _validate_loss_limit, "The limit on each user's loss. By default three times loss."
    )
    units: Units = _declare_setting(
        "relative",
        partial(validate_choice, allowed=get_args(Units)),
        "'relative' divides a user's loss by the spread of their scores. 'score' leaves it in "
        "the model's units, and needs an explicit loss.",
    )
    min_reach: float = _declare_setting(
        0.8, _validate_fraction, "The share of its audience in the top n that every item keeps."
    )
    head_weight: float = _declare_setting(
        0.8,
        _validate_fraction,
        "At 0 all items count alike, and at 1 each counts by the size of its audience in the "
        "top n.",
    )
    target: Target = _declare_setting(
        "even",
        partial(validate_choice, allowed=get_args(Target)),
        "The best audience is spread over the segments evenly, or as the whole population is.",
    )
    q: float = _declare_setting(
        1.0,
        lambda _, q: validate_hill_order(q),
        "The order of the Hill number: 0 richness, 1 Shannon, 2 Simpson, or any value up to 20.",
    )
    slots: Sequence[int] | None = _declare_setting(
        None,
        _validate_positions,
        "The positions, counted from 1, that promoted items take. A list has at most that many.",
    )
    max_per_category: int | None = _declare_setting(
        None,
        _validate_length,
        "No swap takes a list above this many items of one catalogue category.",
    )
    seed: int = _declare_setting(
        0, partial(validate_integer, low=0, high=MAX_SEED), "The seed of every random draw."
    )

    def __post_init__(self) -> None:
        if isinstance(self.loss, _Default) and self.units == "score":
            raise InputError(
                "units='score' needs an explicit loss in your model's units, such as loss=0.1 "
                "for a tenth of a star."
            )
        for setting in fields(self):
            value = getattr(self, setting.name)
            if value is not None or setting.default is not None:
                vars(self)[setting.name] = setting.metadata["validate"](setting.name, value)
        n, keep, depth = self.n, self.keep, self.depth
        if n > depth:
            raise InputError(f"n={n} is more than depth={depth}. Raise depth, or lower n.")
        if keep >= n:
            raise InputError(f"keep={keep} leaves no slot free when n={n}. Set keep below {n}.")
        if self.slots and not keep < self.slots[0] <= self.slots[-1] <= n:
            raise InputError(
                f"slots is {list(self.slots)}. With keep={keep} and n={n}, give positions from "
                f"{keep + 1} to {n}."
            )

    @property
    def segment_ceiling(self) -> float:
        """The limit on each segment's mean loss, with its default resolved."""
        return self.loss if self.max_segment_loss is None else self.max_segment_loss

    @property
    def user_ceiling(self) -> float:
        """The limit on each user's loss, with its default resolved."""
        return 3 * self.loss if self.max_user_loss is None else self.max_user_loss

    def save(self, path: FilePath) -> None:
        """Write the settings as TOML, atomically."""
        values = {name: value for name, value in asdict(self).items() if value is not None}
        with open_atomic(path) as file:
            tomli_w.dump({"format_version": FORMAT_VERSION, **values}, file)

    @classmethod
    def load(cls, path: FilePath) -> Self:
        """Read settings that `save` wrote, or that were typed in the same form."""
        try:
            values = tomllib.loads(Path(path).expanduser().read_text(encoding="utf-8-sig"))
        except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
            raise InputError(f"{path} is not a TOML settings file: {error}.") from None
        if not values:
            raise InputError(f"{path} holds no settings. Check the step that produced it.")
        version = values.pop("format_version", FORMAT_VERSION)
        if version not in range(1, FORMAT_VERSION + 1):
            raise InputError(
                f"{path} has format version {format_value(version)}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade audience-rerank."
            )
        return cls.from_stored(values)

    @classmethod
    def from_stored(cls, values: Mapping[str, Any]) -> Self:
        """Make settings from stored values. Those that were added since get their defaults."""
        _reject_unknown_settings(values)
        return cls(**values)


SETTING_DESCRIPTIONS: dict[str, str] = {
    element.name: element.metadata["description"] for element in fields(Settings)
}


# Editors and type checkers run no code, so they need these names. A test compares them.
class UntunedKeywords(TypedDict, total=False):
    """The settings that `tune` holds fixed."""

    n: int
    depth: int
    max_user_loss: float | None
    max_segment_loss: float | None
    units: Units
    min_reach: float
    target: Target
    slots: Sequence[int] | None
    max_per_category: int | None
    seed: int


class SettingKeywords(UntunedKeywords, total=False):
    """Every setting, as a keyword. `Settings` describes them."""

    keep: int
    q: float
    loss: float
    head_weight: float


def resolve_settings(settings: Settings | None, overrides: Mapping[str, Any]) -> Settings:
    """Return `settings`, or the defaults, with the values of `overrides` replacing theirs."""
    _reject_unknown_settings(overrides)
    if settings is None:
        return Settings(**overrides)
    if not isinstance(settings, Settings):
        raise InputError(
            f"settings is a {type(settings).__name__}. Give a rerank.Settings; "
            "Settings.load(path) reads one from a file."
        )
    values = asdict(settings)
    if overrides.get("units", settings.units) != settings.units:
        # Loss limits do not carry over to other units.
        del values["loss"], values["max_segment_loss"], values["max_user_loss"]
    return Settings(**{**values, **overrides})


def reject_unsupported_settings(settings: Settings, names: Iterable[str], interface: str) -> None:
    """Raise `InputError` if any of the optional settings `names` is set for `interface`."""
    for name in names:
        if (value := getattr(settings, name)) is not None:
            raise InputError(
                f"{interface} does not support {name}; got {name}={value!r}, expected None."
            )


def expand_settings_signature[Function: Callable[..., Any]](function: Function) -> Function:
    """Spell out the settings in a function's `**overrides`, for `help` and `inspect.signature`."""
    signature = inspect.signature(function)
    *parameters, overrides = signature.parameters.values()
    names = get_type_hints(get_args(overrides.annotation)[0])
    added = [p for p in inspect.signature(Settings).parameters.values() if p.name in names]
    function.__signature__ = signature.replace(parameters=parameters + added)  # type: ignore[attr-defined]
    _add_docstring_section(function, "Other Parameters", [parameter.name for parameter in added])
    return function


def _add_docstring_section(documented: Any, heading: str, names: list[str]) -> None:
    """Insert a section on the settings `names` into a docstring, before its examples."""
    entries = "".join(
        f"{name}\n{textwrap.indent(textwrap.fill(SETTING_DESCRIPTIONS[name], 84), '    ')}\n"
        for name in names
    )
    text, *examples = inspect.cleandoc(documented.__doc__ or "").partition("\n\nExamples\n")
    documented.__doc__ = f"{text}\n\n{heading}\n{'-' * len(heading)}\n{entries[:-1]}"
    documented.__doc__ += "".join(examples)


def _reject_unknown_settings(values: Mapping[str, object]) -> None:
    if unknown := [name for name in values if name not in SETTING_DESCRIPTIONS]:
        known = ", ".join(SETTING_DESCRIPTIONS)
        raise InputError(f"Unknown setting {format_values(unknown)}. The settings are {known}.")


_add_docstring_section(Settings, "Parameters", list(SETTING_DESCRIPTIONS))
