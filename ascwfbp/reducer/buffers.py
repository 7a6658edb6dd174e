"""The flat memory that gradients travel in: one block for each type and device."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch.utils.dlpack import from_dlpack

from ascwfbp.compat import torch_private
from ascwfbp.compat.devices import Streams
from ascwfbp.lanes import Lanes, Route, part_range
from ascwfbp.reducer.entries import Entry
from ascwfbp.solver import Schedule, Slice
from ascwfbp.wire.formats import BLOCK

Key = tuple[torch.dtype, torch.device]
Span = tuple[Key, int, int]  # A block, and a range of its elements.
SHARDED_BYTES = 16 << 20  # Longer messages are cut, since moving their state copies one whole.


@dataclass(frozen=True)
class Batch:
    """Consecutive gradients that are packed together, and the memory that they fill."""

    indices: range
    regions: list[torch.Tensor]
    gaps: list[torch.Tensor] = field(default_factory=list)  # These must be zeros. See `Buffers`.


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


@dataclass
class Group:
    """A transfer laid out in memory. It packs the tensors that no earlier transfer touches."""

    number: int
    label: str
    collective: str
    lane: Route
    deferred: bool
    awaited: bool  # Whether a wait for it follows soon after its start.
    is_sparse: bool
    batch: Batch
    slices: list[tuple[int, Span]] = field(default_factory=list)  # With their entries' indices.
    messages: list[torch.Tensor] = field(default_factory=list)
    runs: list[list[Run]] = field(default_factory=list)  # For each message, in a sharded schedule.
    capacity: int = 0  # How many rows a rank may send.

    @property
    def is_tied(self) -> bool:
        return self.collective == "tied_rows"

    @property
    def is_scattered(self) -> bool:
        return self.collective in ("reduce_scatter", "halves")

    @property
    def carries(self) -> list[int]:
        """The entries that it has a slice of."""
        return list(dict.fromkeys(index for index, _ in self.slices))

    def part(self, message: torch.Tensor, lanes: Lanes) -> range:
        """The elements whose sums this rank gets."""
        whole = len(message)
        return part_range(whole, lanes.rank, lanes.size) if self.is_scattered else range(whole)

    def own(self, message: torch.Tensor, lanes: Lanes) -> torch.Tensor:
        return lanes.own_part(message) if self.is_scattered else message


class Buffers:
    """Tensors lie in the order of the schedule, so that a transfer is one message for each type.

    If values are rounded in blocks, a gap follows each tensor, and travels with its end. Otherwise
    a bias could share a block with far larger gradients, and be rounded to nothing in most steps.
    """

    def __init__(self, entries: list[Entry], schedule: Schedule) -> None:
        """`entries` ends with those that stay sparse, and so have no place here."""
        self.entries = [entry for entry in entries if not entry.gathered]
        self.sharded = schedule.sharded
        self.splits_update = schedule.overlaps or schedule.sharded
        self._gap = BLOCK if schedule.formats.keys() & {"int8", "int4"} else 0
        lengths: dict[Key, int] = {}

        def reserve(key: Key, length: int) -> Span:
            start = lengths.get(key, 0)
            lengths[key] = start + length + self._gap
            return key, start, lengths[key]

        self._spans = [
            reserve((entry.template.dtype, entry.device), entry.template.numel())
            for entry in self.entries
        ]
        self._blocks = {
            key: torch.empty(length, dtype=key[0], device=key[1]) for key, length in lengths.items()
        }
        self.streams = Streams(self._blocks.values())
        self.views = [
            self._blocks[key].as_strided(entry.template.shape, entry.template.stride(), start)
            for entry, (key, start, _) in zip(self.entries, self._spans, strict=True)
        ]
        self.groups = list(self._lay_out(entries, schedule))
        tied = {group.batch.indices.start for group in self.groups if group.is_tied}
        self.with_tables = [  # These must have arrived before a round can close.
            group.number
            for group, transfer in zip(self.groups, schedule.transfers, strict=True)
            if transfer.is_rows or not tied.isdisjoint(group.carries)
        ]
        self._own_users = self._users()

    def batch(self, indices: range) -> Batch:
        spans = [self._spans[index] for index in indices]
        gaps = ((key, stop - self._gap, stop) for key, _, stop in spans if self._gap)
        return Batch(indices, self._regions(_merged(spans)), self._regions(gaps))

    def messages(self, spans: Iterable[Span]) -> list[torch.Tensor]:
        return list(map(as_message, self._regions(_merged(spans))))

    def is_shared(self) -> bool:
        """Whether any tensor but our own views can reach this memory."""
        return self._users() != self._own_users

    def free(self) -> None:
        """Give the memory back. The views keep their shapes, and must not be read."""
        for block in self._blocks.values():
            if (storage := block.untyped_storage()).resizable():  # Not once MPI has had it.
                storage.resize_(0)

    def set_apart(self, grads: Iterable[torch.Tensor], copies: bool = False) -> None:
        """A gradient that was lent this memory would be saved with all of it."""
        blocks = [block.untyped_storage() for block in self._blocks.values() if block.is_cpu]
        for grad in grads if blocks else ():
            if not grad.is_sparse and any(grad.untyped_storage() is block for block in blocks):
                own = grad.detach()
                grad.data = own.clone() if copies or not own.numel() else from_dlpack(own)

    def _users(self) -> int:
        return sum(map(torch_private.storage_users, self._blocks.values()))

    def _lay_out(self, entries: list[Entry], schedule: Schedule) -> Iterator[Group]:
        index = {entry.name: position for position, entry in enumerate(entries)}
        count, packed = len(schedule.transfers), 0
        memory = sum(block.nbytes for block in self._blocks.values()) // schedule.lanes
        for number, transfer in enumerate(schedule.transfers):
            first = index[transfer.tensors[0]]
            group = Group(
                number,
                label=f"group {number + 1} of {count} (from {transfer.tensors[0]!r})",
                collective=transfer.collective,
                lane=Route(transfer.lane, transfer.algorithm == "hosts", transfer.wire, memory),
                deferred=transfer.needed_at == "forward",
                awaited=self.splits_update or number == count - 1,
                is_sparse=entries[first].gathered,
                batch=Batch(range(first, first + 1), []),
            )
            if transfer.sent_bytes is not None:
                rows = transfer.sent_bytes // entries[first].row_bytes
                group.capacity = min(rows, entries[first].row_count)
            if not (group.is_sparse or group.is_tied):
                stop = max(packed, *(index[name] + 1 for name in transfer.tensors))
                group.batch, packed = self.batch(range(packed, stop)), stop
                self._place(group, [(index[part.tensor], part) for part in transfer.slices])
            yield group

    def _place(self, group: Group, slices: list[tuple[int, Slice]]) -> None:
        for index, part in slices:
            key, start, stop = self._spans[index]
            low, high = (start + at // key[0].itemsize for at in (part.start_byte, part.stop_byte))
            group.slices.append((index, (key, low, stop if high == stop - self._gap else high)))
        spans = _merged(span for _, span in group.slices)
        if self.sharded:
            spans = _cut(spans)
            group.runs = self._runs(group.slices, spans)
        group.messages = list(map(as_message, self._regions(spans)))

    def _runs(self, slices: list[tuple[int, Span]], messages: list[Span]) -> list[list[Run]]:
        runs: list[list[Run]] = [[] for _ in messages]
        for index, (key, start, stop) in slices:
            for number, (block, first, last) in enumerate(messages):
                low, high = max(start, first), min(stop, last, self._spans[index][2] - self._gap)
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
