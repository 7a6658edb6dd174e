"""The two halves of an all-reduce, on a Gloo group. Each sends (N - 1) / N of the buffer.

Gloo's own reduce-scatter is a whole all-reduce underneath, so both halves are an all-to-all.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ascwfbp.lanes.lane import Runs, part_range


def reduce_scatter(
    group: Any, buffer: torch.Tensor, scratch: torch.Tensor | None
) -> tuple[Runs, Callable[[], object]]:
    """What to exchange, and what to call once that has finished."""
    lengths, mine = _parts(group, buffer)
    copies = _room(len(lengths), mine, scratch)
    runs = Runs(buffer, lengths, copies.view(-1), [len(mine)] * len(lengths))
    return runs, lambda: torch.sum(copies, 0, out=mine)


def reduce_scatter_in_place(
    group: Any, buffer: torch.Tensor, scratch: torch.Tensor | None
) -> tuple[Runs, Runs, Callable[[], object]]:
    """With no copy of this rank's own part. What goes to higher ranks, and what to lower ones."""
    (lengths, mine), rank = _parts(group, buffer), group.rank()
    copies, above = _room(len(lengths) - 1, mine, scratch), len(lengths) - rank - 1
    lower, _, higher = buffer.split([sum(lengths[:rank]), len(mine), sum(lengths[rank + 1 :])])
    sent_up, sent_down = [0] * (rank + 1) + lengths[rank + 1 :], lengths[:rank] + [0] * (above + 1)
    return (
        Runs(higher, sent_up, copies[:rank].view(-1), [len(mine)] * rank + [0] * (above + 1)),
        Runs(lower, sent_down, copies[rank:].view(-1), [0] * (rank + 1) + [len(mine)] * above),
        lambda: functools.reduce(torch.Tensor.add_, copies, mine),
    )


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


def _room(count: int, like: torch.Tensor, scratch: torch.Tensor | None) -> torch.Tensor:
    if scratch is None or not like.is_cpu:
        return like.new_empty((count, len(like)))
    return scratch[: count * like.nbytes].view(like.dtype).view(count, len(like))


def _parts(group: Any, buffer: torch.Tensor) -> tuple[list[int], torch.Tensor]:
    parts = [part_range(len(buffer), rank, group.size()) for rank in range(group.size())]
    mine = parts[group.rank()]
    return list(map(len, parts)), buffer[mine.start : mine.stop]
