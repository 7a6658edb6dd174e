"""How a tensor lies on a group of ranks, and which elements each of them holds."""

from __future__ import annotations

from dataclasses import dataclass

import torch

Span = tuple[int, int]
Box = tuple[Span, ...]
"""A start and a stop in each dimension of a whole tensor."""


class ProgramError(ValueError):
    """A program is illegal, or a schedule does not apply to it."""


@dataclass(frozen=True, repr=False)
class Unsliced:
    name: str

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, repr=False)
class Sliced:
    """Each rank holds its `torch.chunk` part along `dim`. The last parts may be empty."""

    dim: int

    def __repr__(self) -> str:
        return f"Sliced({self.dim})"

    def part(self, whole: torch.Tensor, rank: int, size: int) -> torch.Tensor:
        """What one of `size` ranks holds, as a contiguous copy."""
        start, stop = chunk((0, whole.shape[self.dim]), rank, size)
        view = whole.narrow(self.dim, start, stop - start)
        return view.clone(memory_format=torch.contiguous_format)


Layout = Unsliced | Sliced
Replicated = Unsliced("Replicated")
Local = Unsliced("Local")


def chunk(span: Span, index: int, count: int) -> Span:
    start, stop = span
    step = -((start - stop) // count)
    return min(start + index * step, stop), min(start + (index + 1) * step, stop)


def box_of(shape: tuple[int, ...], layout: Layout, rank: int, size: int) -> Box:
    return tuple(
        chunk((0, length), rank, size) if layout == Sliced(dim) else (0, length)
        for dim, length in enumerate(shape)
    )


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def with_span(box: Box, dim: int, span: Span) -> Box:
    return (*box[:dim], span, *box[dim + 1 :])


def contains(outer: Box, inner: Box) -> bool:
    return all(a[0] <= b[0] and b[1] <= a[1] for a, b in zip(outer, inner, strict=True))


def intersect(first: Box, second: Box) -> bool:
    return all(max(a[0], b[0]) < min(a[1], b[1]) for a, b in zip(first, second, strict=True))


def is_contiguous(outer: Box, inner: Box) -> bool:
    """Whether `inner` is one run of a contiguous tensor that holds `outer`."""
    cut = [dim for dim in range(len(outer)) if outer[dim] != inner[dim]]
    return not cut or all(length == 1 for length in shape_of(inner[: cut[-1]]))
