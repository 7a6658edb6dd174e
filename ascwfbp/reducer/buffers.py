"""The flat memory that gradients travel in: one block for each type and device."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch

from ascwfbp.compat import torch_private
from ascwfbp.compat.devices import Streams
from ascwfbp.reducer.entries import Entry
from ascwfbp.solver import Schedule

Key = tuple[torch.dtype, torch.device]
Span = tuple[Key, int, int]  # A block, and a range of its elements.
SHARDED_BYTES = 16 << 20  # Longer messages are cut, since moving their state copies one whole.


@dataclass(frozen=True)
class Batch:
    """Consecutive gradients that are packed together, and the memory that they fill."""

    indices: range
    regions: list[torch.Tensor]


@dataclass(frozen=True)
class Run:
    """`length` elements of one gradient from its `start`th, at `offset` in one of the messages."""

    index: int
    start: int
    length: int
    message: int
    offset: int

    def within(self, part: range) -> Run | None:
        """What of it lies in a part of its message."""
        low, high = max(self.offset, part.start), min(self.offset + self.length, part.stop)
        if low >= high:
            return None
        return Run(self.index, self.start + low - self.offset, high - low, self.message, low)

    def cut(self, most: int) -> Iterator[Run]:
        for done in range(0, self.length, most):
            length = min(most, self.length - done)
            yield Run(self.index, self.start + done, length, self.message, self.offset + done)


@dataclass(frozen=True)
class Group:
    """A transfer laid out in memory. It packs the tensors that no earlier transfer touches."""

    lane: int
    batch: Batch
    messages: list[torch.Tensor]
    label: str
    carries: list[int] = field(default_factory=list)  # The gradients that it has a slice of.
    runs: list[list[Run]] = field(default_factory=list)  # For each message, if it is sharded.
    deferred: bool = False
    weights_lane: int = 0


def lanes_needed(schedule: Schedule) -> int:
    """New weights have lanes of their own, so a rank that skips an update cannot mix the two up."""
    return schedule.lanes * (2 if schedule.sharded else 1)


class Buffers:
    """Tensors lie in the order of the schedule, so that a transfer is one message for each type."""

    def __init__(self, entries: list[Entry], schedule: Schedule) -> None:
        self.entries, self.sharded = entries, schedule.sharded
        self.splits_update = schedule.overlaps or schedule.sharded
        lengths: dict[Key, int] = {}

        def reserve(key: Key, length: int) -> Span:
            start = lengths.get(key, 0)
            lengths[key] = start + length
            return key, start, start + length

        self._spans = [
            reserve((entry.template.dtype, entry.device), entry.template.numel())
            for entry in entries
        ]
        self._blocks = {
            key: torch.empty(length, dtype=key[0], device=key[1]) for key, length in lengths.items()
        }
        self.nbytes = sum(block.nbytes for block in self._blocks.values())
        self.streams = Streams(self._blocks.values())
        self.views = [
            self._blocks[key].as_strided(entry.template.shape, entry.template.stride(), start)
            for entry, (key, start, _) in zip(entries, self._spans, strict=True)
        ]
        self.groups = self._lay_out(entries, schedule)
        self._own_users = self._users()

    def batch(self, indices: range) -> Batch:
        return Batch(indices, self._regions(_merged(self._spans[index] for index in indices)))

    def is_shared(self) -> bool:
        """Whether any tensor but our own views can reach this memory."""
        return self._users() != self._own_users

    def free(self) -> None:
        """Give the memory back. The views keep their shapes, and must not be read."""
        for block in self._blocks.values():
            if (storage := block.untyped_storage()).resizable():  # Not once MPI has had it.
                storage.resize_(0)

    def holds(self, tensor: torch.Tensor) -> bool:
        storage = tensor.untyped_storage()
        return any(storage is block.untyped_storage() for block in self._blocks.values())

    def _users(self) -> int:
        return sum(map(torch_private.storage_users, self._blocks.values()))

    def _lay_out(self, entries: list[Entry], schedule: Schedule) -> list[Group]:
        index = {entry.name: position for position, entry in enumerate(entries)}
        count = len(schedule.transfers)
        groups, packed = [], 0
        for number, transfer in enumerate(schedule.transfers, 1):
            spans = []
            for part in transfer.slices:
                key, start, _ = self._spans[index[part.tensor]]
                width = key[0].itemsize
                spans.append(
                    (key, start + part.start_byte // width, start + part.stop_byte // width)
                )
            stop = max(packed, *(index[name] + 1 for name in transfer.tensors))
            label = f"group {number} of {count} (from {transfer.tensors[0]!r})"
            indices = [index[part.tensor] for part in transfer.slices]
            messages = _cut(_merged(spans)) if self.sharded else _merged(spans)
            groups.append(
                Group(
                    lane=2 * transfer.lane if self.sharded else transfer.lane,
                    batch=self.batch(range(packed, stop)),
                    messages=[as_message(region) for region in self._regions(messages)],
                    label=label,
                    carries=list(dict.fromkeys(indices)),
                    runs=self._runs(indices, spans, messages) if self.sharded else [],
                    deferred=transfer.needed_at == "forward",
                    weights_lane=2 * transfer.lane + 1,
                )
            )
            packed = stop
        return groups

    def _runs(self, indices: list[int], spans: list[Span], messages: list[Span]) -> list[list[Run]]:
        runs: list[list[Run]] = [[] for _ in messages]
        for index, (key, start, stop) in zip(indices, spans, strict=True):
            for number, (block, first, last) in enumerate(messages):
                low, high = max(start, first), min(stop, last)
                if block == key and low < high:
                    inside = low - self._spans[index][1]
                    runs[number].append(Run(index, inside, high - low, number, low - first))
        return runs

    def _regions(self, spans: Iterable[Span]) -> list[torch.Tensor]:
        return [self._blocks[key][start:stop] for key, start, stop in spans]


def _merged(spans: Iterable[Span]) -> list[Span]:
    """The spans with neighbours joined, in an order that is the same on all ranks."""
    merged: list[Span] = []
    latest: dict[Key, int] = {}
    for key, start, stop in spans:
        if key in latest and merged[latest[key]][2] == start:
            merged[latest[key]] = (key, merged[latest[key]][1], stop)
        else:
            latest[key] = len(merged)
            merged.append((key, start, stop))
    return [(key, start, stop) for key, start, stop in merged if stop > start]


def _cut(spans: list[Span]) -> list[Span]:
    pieces = []
    for key, start, stop in spans:
        count = -(-(stop - start) * key[0].itemsize // SHARDED_BYTES)
        edges = [start + (stop - start) * number // count for number in range(count + 1)]
        pieces += [(key, low, high) for low, high in itertools.pairwise(edges)]
    return pieces


def as_message(region: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(region).view(-1) if region.is_complex() else region
