"""A lane on an NCCL group. Each group launches its kernels on a CUDA stream of its own."""

from __future__ import annotations

import torch
import torch.distributed as dist

from ascwfbp import torch_private
from ascwfbp.deadlines import poll
from ascwfbp.lanes import halves
from ascwfbp.lanes.lane import LIBRARY_TIMEOUT, TorchWork, Work


class NcclWork(TorchWork):
    def _finishes(self, seconds: float) -> bool:
        if not poll(self._work.is_completed, seconds):
            return False
        self._work.wait()
        return True


class NcclLane:
    """Launches from the caller's thread: NCCL deadlocks unless all ranks launch in one order."""

    def __init__(self, store: dist.Store, rank: int, size: int, device: torch.device) -> None:
        self._group = torch_private.nccl_group(store, rank, size, LIBRARY_TIMEOUT)
        with torch.cuda.device(device):  # The first operation connects, and blocks to do so.
            self._group.allreduce([torch.zeros(1, device=device)]).wait()
            torch.cuda.current_stream().synchronize()

    def all_reduce(self, buffer: torch.Tensor, awaited: bool = False) -> Work:
        # The group's stream first waits for the current one, which packed the buffer.
        return NcclWork(self._group.allreduce([buffer]))

    def reduce_scatter(self, buffer: torch.Tensor) -> Work:
        runs, add_up = halves.reduce_scatter(self._group, buffer)
        return NcclWork(runs.start(self._group), add_up)

    def all_gather(self, buffer: torch.Tensor) -> Work:
        return NcclWork(halves.all_gather(self._group, buffer).start(self._group))

    def exchange(self, runs: halves.Runs, run_bytes: int) -> Work:
        return NcclWork(runs.start(self._group))

    def release(self) -> bool:
        if self._group is not None:
            torch_private.end_nccl_group(self._group)
            self._group = None
        return True
