"""The two halves of an all-reduce, on a Gloo group. Each sends (N - 1) / N of the buffer.

Gloo's own reduce-scatter is a whole all-reduce underneath, so both halves are an all-to-all.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ascwfbp.lanes.lane import part_range


class Runs(NamedTuple):
    """An all-to-all: two flat buffers, and the length of each rank's run in them."""

    outgoing: torch.Tensor
    sent: list[int]
    incoming: torch.Tensor
    received: list[int]

    def start(self, group: Any) -> Any:
        return group.alltoall_base(
            self.incoming, self.outgoing, self.received, self.sent, dist.AllToAllOptions()
        )

    def as_bytes(self) -> Runs:
        """NCCL takes only some types, even where it merely moves them."""
        width = self.incoming.element_size()
        outgoing, incoming = self.outgoing.view(torch.uint8), self.incoming.view(torch.uint8)
        sent, received = ([n * width for n in lengths] for lengths in (self.sent, self.received))
        return Runs(outgoing, sent, incoming, received)

    def by_direction(self, rank: int) -> tuple[Runs, Runs]:
        """What goes to the same or a higher rank, and what goes to a lower one."""
        sent, received, size = self.sent, self.received, len(self.sent)
        down, up = self.outgoing.tensor_split([sum(sent[:rank])])
        edge = rank + 1
        from_below, from_above = self.incoming.tensor_split([sum(received[:edge])])
        return (
            Runs(up, [0] * rank + sent[rank:], from_below, received[:edge] + [0] * (size - edge)),
            Runs(down, sent[:rank] + [0] * (size - rank), from_above, [0] * edge + received[edge:]),
        )


def reduce_scatter(
    group: Any, buffer: torch.Tensor, scratch: torch.Tensor | None
) -> tuple[Runs, Callable[[], object]]:
    """What to exchange, and what to call once that has finished."""
    lengths, mine = _parts(group, buffer)
    if scratch is None or not buffer.is_cpu:
        copies = buffer.new_empty((len(lengths), len(mine)))
    else:
        flat = scratch[: len(lengths) * mine.nbytes].view(buffer.dtype)
        copies = flat.view(len(lengths), len(mine))
    runs = Runs(buffer, lengths, copies.view(-1), [len(mine)] * len(lengths))
    return runs, lambda: torch.sum(copies, 0, out=mine)


def all_gather(group: Any, buffer: torch.Tensor) -> Runs:
    lengths, mine = _parts(group, buffer)
    return Runs(torch.cat([mine] * len(lengths)), [len(mine)] * len(lengths), buffer, lengths)


def all_gather_in_place(group: Any, buffer: torch.Tensor) -> Iterator[Runs]:
    """With no copy, since each exchange sends this rank's part to one other rank."""
    lengths, mine = _parts(group, buffer)
    rank, size, parts = group.rank(), group.size(), buffer.split(lengths)
    for distance in range(1, size):
        target, source = (rank + distance) % size, (rank - distance) % size
        sent, received = [0] * size, [0] * size
        sent[target], received[source] = len(mine), lengths[source]
        yield Runs(mine, sent, parts[source], received)


def _parts(group: Any, buffer: torch.Tensor) -> tuple[list[int], torch.Tensor]:
    parts = [part_range(len(buffer), rank, group.size()) for rank in range(group.size())]
    mine = parts[group.rank()]
    return list(map(len, parts)), buffer[mine.start : mine.stop]
