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


def reduce_scatter(group: Any, buffer: torch.Tensor) -> tuple[Any, Callable[[], object]]:
    """torch's operation, and what to call once it has finished."""
    lengths, mine = _parts(group, buffer)
    copies = buffer.new_empty((len(lengths), len(mine)))
    work = group.alltoall_base(
        copies.view(-1), buffer, [len(mine)] * len(lengths), lengths, dist.AllToAllOptions()
    )
    return work, lambda: torch.sum(copies, 0, out=mine)


def all_gather(group: Any, buffer: torch.Tensor) -> Any:
    lengths, mine = _parts(group, buffer)
    copies = torch.cat([mine] * len(lengths))
    return group.alltoall_base(
        buffer, copies, lengths, [len(mine)] * len(lengths), dist.AllToAllOptions()
    )


def _parts(group: Any, buffer: torch.Tensor) -> tuple[list[int], torch.Tensor]:
    parts = [part_range(len(buffer), rank, group.size()) for rank in range(group.size())]
    mine = parts[group.rank()]
    return list(map(len, parts)), buffer[mine.start : mine.stop]
