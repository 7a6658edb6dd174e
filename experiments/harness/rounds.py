"""Interleaved rounds, so that a change in the machine's load reaches every variant alike."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from random import Random
from typing import TypeVar

T = TypeVar("T")
Figure = TypeVar("Figure")
Order = Callable[[Sequence[T], int], Sequence[T]]  # Of the names in a round, counted from 1.


def rotated(names: Sequence[T], number: int) -> list[T]:
    """Each round starts one name later than the last."""
    first = (number - 1) % len(names)
    return [*names[first:], *names[:first]]


def shuffled(names: Sequence[T], number: int) -> list[T]:
    """The same on every rank."""
    return Random(number - 1).sample(names, len(names))


def interleave(
    names: Iterable[T], measure: Callable[[T], Figure], rounds: int, order: Order[T] | None = None
) -> dict[T, list[Figure]]:
    """Each name's figure in every round."""
    figures: dict[T, list[Figure]] = {name: [] for name in names}
    for number in range(1, rounds + 1):
        for name in order(list(figures), number) if order else figures:
            figures[name].append(measure(name))
    return figures
