"""The steps that take a tensor from one layout to another. They are priced and run as they are.

A layout has a label for each mesh axis: the dimension that the axis splits, BROADCAST or PARTIAL.
Axes that split one dimension nest, the outer axis first. Devices are numbered row by row.

Every step but an all-reduce and a mask runs in one way. Among the devices that differ only along
its `axes`, each sends to each the part of its `box` before that lies in the other's `box` after.
Parts that land on the same place are summed, which happens only in a reduce-scatter.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

BROADCAST, PARTIAL = -1, -2
SLICE, MASK = "slice", "mask"
ALL_REDUCE, REDUCE_SCATTER = "all-reduce", "reduce-scatter"
ALL_GATHER, ALL_TO_ALL = "all-gather", "all-to-all"

Labels = tuple[int, ...]
Mesh = tuple[int, ...]


@dataclass(frozen=True)
class Step:
    """A slice has no axes. A mask zeroes the tensor unless the device is first along all `axes`.

    `busiest` is the share of the whole tensor that the busiest device sends or receives. Where a
    step is not `even`, because it changes how axes nest, that is an upper bound.
    """

    kind: str
    mesh: Mesh
    axes: tuple[int, ...]
    before: Labels
    after: Labels
    busiest: float = 0.0
    even: bool = True

    @property
    def devices(self) -> int:
        return extent(self.mesh, self.axes)

    @cached_property
    def sent(self) -> float:
        """The share of the whole tensor that a device sends, as the mean over devices."""
        if self.even:
            return self.busiest
        coordinates = np.indices(self.mesh).reshape(len(self.mesh), -1)
        kept = np.ones(coordinates.shape[1])
        for dimension in {label for label in self.before + self.after if label >= 0}:
            starts, ends = [], []
            for labels in (self.before, self.after):
                start, width = np.zeros_like(kept), 1.0
                for axis in _axes_of(labels, dimension):
                    width /= self.mesh[axis]
                    start += coordinates[axis] * width
                starts.append(start)
                ends.append(start + width)
            kept *= np.maximum(np.minimum(*ends) - np.maximum(*starts), 0)
        terms = extent(self.mesh, (a for a in self.axes if self.before[a] == PARTIAL))
        return terms * share(self.mesh, self.after) - float(kept.mean())


def extent(mesh: Mesh, axes: Iterable[int]) -> int:
    return math.prod(mesh[axis] for axis in axes)


@lru_cache(maxsize=1 << 16)
def share(mesh: Mesh, labels: Labels) -> float:
    """The share of a tensor that one device holds."""
    return 1 / math.prod(size for size, label in zip(mesh, labels, strict=True) if label >= 0)


def box(
    shape: Sequence[int], mesh: Mesh, labels: Labels, coordinates: Sequence[int]
) -> tuple[slice, ...]:
    """The part of a tensor that the device at `coordinates` holds."""
    starts, sizes = [0] * len(shape), list(shape)
    for parts, label, index in zip(mesh, labels, coordinates, strict=True):
        if label >= 0:
            sizes[label] //= parts
            starts[label] += index * sizes[label]
    return tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))


@lru_cache(maxsize=1 << 17)
def move(mesh: Mesh, source: Labels, target: Labels) -> tuple[Step, ...]:
    """Sums are taken where the tensor is smallest: after it is cut, before it is gathered."""
    if source == target:
        return ()
    pairs = list(zip(source, target, strict=True))
    masked = tuple(a for a, (old, new) in enumerate(pairs) if new == PARTIAL and old != PARTIAL)
    goal = _relabel(target, masked, BROADCAST)
    steps, now = [], source
    if any(old == PARTIAL and new != PARTIAL for old, new in pairs):
        # A dimension that some axis still has to leave may be too short to be cut further.
        busy = {old for old, new in pairs if old != new}
        cut = tuple(new if old < 0 <= new and new not in busy else old for old, new in pairs)
        if cut != source:
            steps.append(_exchange(mesh, source, cut))
        now = cut
        if summed := tuple(a for a, pair in enumerate(pairs) if pair == (PARTIAL, BROADCAST)):
            now = _relabel(cut, summed, BROADCAST)
            ring = 2 * (1 - 1 / extent(mesh, summed)) * share(mesh, cut)
            steps.append(Step(ALL_REDUCE, mesh, summed, cut, now, ring))
    if now != goal:
        steps.append(_exchange(mesh, now, goal))
    if masked:
        steps.append(Step(MASK, mesh, masked, goal, target))
    return tuple(steps)


def _exchange(mesh: Mesh, before: Labels, after: Labels) -> Step:
    # An axis keeps its part only while every axis outside it on that dimension does too.
    disturbed: set[int] = set()
    axes, terms, copies = [], 1, 1
    for axis, (old, new) in enumerate(zip(before, after, strict=True)):
        if old == new and old not in disturbed:
            continue
        if old >= 0:
            axes.append(axis)
            copies *= mesh[axis] if new == BROADCAST else 1
        elif old == PARTIAL:
            axes.append(axis)
            terms *= mesh[axis]
        disturbed.update(label for label in (old, new) if label >= 0)
    if not axes:
        return Step(SLICE, mesh, (), before, after)
    even = not {before[a] for a in axes if before[a] >= 0} & {
        new for a, new in enumerate(after) if new != before[a] or a in axes
    }
    devices, held, wanted = extent(mesh, axes), share(mesh, before), share(mesh, after)
    if even:
        busiest = terms * wanted * (1 - 1 / devices)
    else:
        busiest = max(terms * wanted, min(held * copies, devices * wanted))
    kind = REDUCE_SCATTER if terms > 1 else ALL_GATHER if copies > 1 else ALL_TO_ALL
    return Step(kind, mesh, tuple(axes), before, after, busiest, even)


def _relabel(labels: Labels, axes: tuple[int, ...], label: int) -> Labels:
    return tuple(label if axis in axes else old for axis, old in enumerate(labels))


def _axes_of(labels: Labels, dimension: int) -> list[int]:
    return [axis for axis, label in enumerate(labels) if label == dimension]
