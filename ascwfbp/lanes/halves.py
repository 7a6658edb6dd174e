"""The two halves of an all-reduce, on a torch group. Each sends (N - 1) / N of the buffer.

Gloo's own reduce-scatter is a whole all-reduce underneath, and neither it nor NCCL's takes parts
of unequal length. So both halves are an all-to-all.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ascwfbp.lanes.lane import part_range


def exchange(
    group: Any, outgoing: torch.Tensor, sent: list[int], incoming: torch.Tensor, received: list[int]
) -> Any:
    return group.alltoall_base(incoming, outgoing, received, sent, dist.AllToAllOptions())


def reduce_scatter(group: Any, buffer: torch.Tensor) -> tuple[Any, Callable[[], object]]:
    """torch's operation, and what to call once it has finished."""
    lengths, mine = _parts(group, buffer)
    copies = buffer.new_empty((len(lengths), len(mine)))
    work = exchange(group, buffer, lengths, copies.view(-1), [len(mine)] * len(lengths))
    return work, lambda: torch.sum(copies, 0, out=mine)


def all_gather(group: Any, buffer: torch.Tensor) -> Any:
    lengths, mine = _parts(group, buffer)
    copies = torch.cat([mine] * len(lengths))
    return exchange(group, copies, [len(mine)] * len(lengths), buffer, lengths)


def _parts(group: Any, buffer: torch.Tensor) -> tuple[list[int], torch.Tensor]:
    parts = [part_range(len(buffer), rank, group.size()) for rank in range(group.size())]
    mine = parts[group.rank()]
    return list(map(len, parts)), buffer[mine.start : mine.stop]
