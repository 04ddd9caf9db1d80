"""Coerces and validates option values against the dataclass fields that declare them."""

import contextlib
import dataclasses
import functools
import math
import numbers
import operator
import os
import re
import types
import typing
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, Literal

from fastadv.errors import InputError, make_unknown_choice_error, require

_NONE_TEXT = "none"


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclasses.dataclass(frozen=True)
class _Bounds:
    low: float
    high: float
    exclude_low: bool
    exclude_high: bool

    def __contains__(self, value: float) -> bool:
        above_low = value > self.low if self.exclude_low else value >= self.low
        below_high = value < self.high if self.exclude_high else value <= self.high
        return above_low and below_high and value != math.inf

    def __str__(self) -> str:
        if not (self.exclude_low or self.exclude_high):
            return f"{self.low:.10g} or more" if self.high == math.inf else f"from {self.low:.10g} to {self.high:.10g}"
        lower = f"above {self.low:.10g}" if self.exclude_low else f"at least {self.low:.10g}"
        if self.high == math.inf:
            return lower
        upper = f"under {self.high:.10g}" if self.exclude_high else f"at most {self.high:.10g}"
        return f"{lower} and {upper}"


def bounded_field(
    default: Any, low: float, high: float = math.inf, *, exclude_low: bool = False, exclude_high: bool = False
) -> Any:
    """Declare a dataclass field whose value `validate_bounds` requires to be finite and within `low` to `high`."""
    return dataclasses.field(default=default, metadata={"bounds": _Bounds(low, high, exclude_low, exclude_high)})


def validate_bounds(config: Any) -> None:
    """Raise InputError for the first `bounded_field` of the dataclass `config` that is out of range. None passes."""
    # A subclass that overrides a field's default inherits its bounds.
    bounds_by_name = {
        field.name: field.metadata["bounds"]
        for cls in reversed(type(config).__mro__)
        if dataclasses.is_dataclass(cls)
        for field in dataclasses.fields(cls)
        if "bounds" in field.metadata
    }
    for name, bounds in bounds_by_name.items():
        value = getattr(config, name)
        require(value is None or value in bounds, f"{format_flag(name)} is {value}, but must be {bounds}.")


def parse_number(text: str) -> float:
    """Parse a decimal such as `0.03` or a fraction such as `8/255`."""
    numerator, _, denominator = text.partition("/")
    try:
        return float(Fraction(numerator) / Fraction(denominator or 1))
    except (ValueError, ArithmeticError):
        raise InputError(f"{text!r} is not a number. Write it like 0.03 or 8/255.") from None


def parse_duration(text: str) -> float:
    """Parse `90s`, `1.5m` or `1h30m` into seconds. A number without a unit is ambiguous, and is rejected."""
    term_pattern = r"(\d{1,6}(?:\.\d+)?|\.\d+)\s*([smh])\s*"
    seconds_per_unit = {"s": 1, "m": 60, "h": 3600}
    normalized = text.strip().lower()
    seconds = sum(float(number) * seconds_per_unit[unit] for number, unit in re.findall(term_pattern, normalized))
    require(
        re.fullmatch(f"(?:{term_pattern})+", normalized) and seconds > 0,
        f"{text!r} is not a duration. Write it like 90s, 10m or 1h30m.",
    )
    return seconds


def _get_union_members(field_type: Any) -> tuple[Any, ...]:
    if typing.get_origin(field_type) in (types.UnionType, typing.Union):
        return typing.get_args(field_type)
    return (field_type,)


def get_field_types(*classes: type) -> dict[str, Any]:
    """Map each field of `classes` to its type, without `| None`."""
    field_types = {}
    for cls in classes:
        hints = typing.get_type_hints(cls)
        for field in dataclasses.fields(cls):
            members = [member for member in _get_union_members(hints[field.name]) if member is not types.NoneType]
            field_types[field.name] = functools.reduce(operator.or_, members)
    return field_types


def find_nullable_fields(*classes: type) -> set[str]:
    """Return the fields that take None but have another default. Flags and TOML spell their None as `none`."""
    names = set()
    for cls in classes:
        hints = typing.get_type_hints(cls)
        for field in dataclasses.fields(cls):
            if field.default is not None and types.NoneType in _get_union_members(hints[field.name]):
                names.add(field.name)
    return names


def is_sequence_type(field_type: Any) -> bool:
    return (typing.get_origin(field_type) or field_type) in (tuple, list, Sequence)


def _split_items(value: Any) -> list[Any]:
    """Return the items of a comma-separated string or an iterable. A scalar is one item."""
    if isinstance(value, str):
        value = value.split(",")
    elif not hasattr(value, "__iter__"):
        value = [value]
    return [item.strip() if isinstance(item, str) else item for item in value]


def _coerce_sequence(name: str, field_type: Any, value: Any) -> Sequence[Any]:
    items = _split_items(value)
    container = typing.get_origin(field_type) or field_type
    item_types = typing.get_args(field_type) or (int | float | str,)
    if container is tuple and len(item_types) > 1 and Ellipsis not in item_types:
        require(len(items) == len(item_types), f"{format_flag(name)} takes {len(item_types)} values, not {value!r}.")
    else:
        item_types = item_types[:1] * len(items)
    coerced = [_coerce_value(name, item_type, item) for item_type, item in zip(item_types, items, strict=True)]
    return coerced if container is list else tuple(coerced)


def _coerce_union(name: str, field_type: Any, value: Any) -> Any:
    """Use the narrowest member that accepts `value`, whatever their order: `str` would accept any flag."""
    has_commas = isinstance(value, str) and "," in value

    def get_precedence(member: Any) -> int:
        if is_sequence_type(member):
            return 2 if has_commas else 4
        return {float: 1, str: 3}.get(member, 0)

    for member in sorted(typing.get_args(field_type), key=get_precedence):
        with contextlib.suppress(InputError):
            return _coerce_value(name, member, value)
    raise InputError(f"{format_flag(name)} must be of type {field_type}, not {value!r}.")


def _coerce_literal(name: str, field_type: Any, value: Any) -> Any:
    choices = {str(choice): choice for choice in typing.get_args(field_type)}
    if str(value) not in choices:
        raise make_unknown_choice_error(format_flag(name), str(value), choices)
    return choices[str(value)]


def _parse_scalar(name: str, field_type: Any, text: str) -> Any:
    """Return `text` itself if it does not spell an int or a bool."""
    if field_type is float:
        try:
            return parse_number(text)
        except InputError as error:
            raise InputError(f"{format_flag(name)}: {error}") from None
    if field_type is int and text.removeprefix("-").isdecimal():
        return int(text)
    if field_type is bool:
        return {"true": True, "false": False}.get(text.lower(), text)
    return text


def _coerce_value(name: str, field_type: Any, value: Any) -> Any:
    origin = typing.get_origin(field_type)
    if field_type is Any:
        return value
    if origin is Literal:
        return _coerce_literal(name, field_type, value)
    if len(_get_union_members(field_type)) > 1:
        return _coerce_union(name, field_type, value)
    if is_sequence_type(field_type):
        return _coerce_sequence(name, field_type, value)
    if isinstance(value, str):
        value = _parse_scalar(name, field_type, value)
    if hasattr(value, "item"):
        value = value.item()
    accepted_types: dict[Any, Any] = {float: numbers.Real, int: numbers.Integral, str: str | os.PathLike}
    is_unexpected_bool = isinstance(value, bool) and field_type is not bool
    if is_unexpected_bool or not isinstance(value, accepted_types.get(field_type, origin or field_type)):
        raise InputError(f"{format_flag(name)} must be of type {field_type.__name__}, not {value!r}.")
    if field_type is str:
        return os.fspath(value)
    return field_type(value) if field_type in accepted_types else value


def coerce_options(options: Mapping[str, Any], *classes: type) -> dict[str, Any]:
    """Convert `options` to the field types of `classes`, omitting values that are None."""
    field_types = get_field_types(*classes)
    for name in options:
        if name not in field_types:
            raise make_unknown_choice_error("option", name, field_types)
    fields = [field for cls in classes for field in dataclasses.fields(cls)]
    object_names = {field.name for field in fields if field.metadata.get("accepts_objects")}
    nullable_names = find_nullable_fields(*classes)

    def coerce_option(name: str, value: Any) -> Any:
        if name in nullable_names and isinstance(value, str) and value == _NONE_TEXT:
            return None
        # In Python, such a field takes the object itself, as well as the path or name of one.
        if name in object_names and not isinstance(value, str | os.PathLike):
            return value
        return _coerce_value(name, field_types[name], value)

    return {name: coerce_option(name, value) for name, value in options.items() if value is not None}


def serialize_options(config: Any) -> dict[str, Any]:
    """Return the fields of the dataclass `config` in a form that `coerce_options` restores, also from TOML."""
    values = dataclasses.asdict(config)
    return values | {name: _NONE_TEXT for name in find_nullable_fields(type(config)) if values[name] is None}


def build_config(cls: type, values: Mapping[str, Any]) -> Any:
    for field in dataclasses.fields(cls):
        has_default = field.default is not dataclasses.MISSING or field.default_factory is not dataclasses.MISSING
        require(
            has_default or field.name in values,
            f"{cls.__name__} needs {format_flag(field.name)}, since that field has no default.",
        )
    return cls(**{field.name: values[field.name] for field in dataclasses.fields(cls) if field.name in values})
