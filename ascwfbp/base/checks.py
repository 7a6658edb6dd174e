"""Validation of fields. Each check returns the plain Python value, so NumPy scalars are welcome."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Iterable
from numbers import Integral, Real
from typing import TypeVar

T = TypeVar("T")

# Far beyond any real job, and small enough that sums of them stay finite and exact.
MAX_BYTES = 2**53
MAX_SECONDS = 1e12


def whole(value: object, what: str, low: int = 0, high: int = MAX_BYTES) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and low <= int(value) <= high:
        return int(value)
    raise ValueError(f"{what} must be a whole number from {low} to {high}, not {show(value)}")


def amount(value: object, what: str, high: float = MAX_SECONDS) -> float:
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value) if value <= high and not value < 0 else math.nan
        if not math.isnan(number):
            return number
    raise ValueError(f"{what} must be a number from 0 to {high:g}, not {show(value)}")


def text(value: object, what: str) -> str:
    if isinstance(value, str) and value:
        return value
    raise ValueError(f"{what} must be a non-empty string, not {show(value)}")


def sequence(values: object, what: str) -> tuple[object, ...]:
    if isinstance(values, Iterable) and not isinstance(values, str | bytes | dict | set):
        return tuple(values)
    raise ValueError(f"{what} must be a sequence, not {show(values)}")


def instance(value: object, kind: type[T], what: str) -> T:
    if isinstance(value, kind):
        return value
    raise ValueError(f"{what} must be a {kind.__name__}, not {show(value)}")


def instances(values: object, kind: type[T], what: str) -> tuple[T, ...]:
    return tuple(instance(value, kind, f"each of {what}") for value in sequence(values, what))


def show(value: object) -> str:
    """A value as an error message quotes it: on one line, escaped, and of bounded length."""
    short = reprlib.Repr()
    short.maxstring = 120
    return short.repr(value)


def escaped(text: str) -> str:
    """With nothing that a terminal would obey, or that UTF-8 cannot hold."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def store(frozen: object, **values: object) -> None:
    """Set the checked fields of a frozen dataclass from its `__post_init__`."""
    for name, value in values.items():
        object.__setattr__(frozen, name, value)
