"""A lane on a Gloo group. Gloo's own threads do the work, so it never waits for the GIL."""

from __future__ import annotations

import contextlib
import functools
import os
from collections import deque
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ascwfbp import torch_private
from ascwfbp.lanes import halves
from ascwfbp.lanes.lane import LIBRARY_TIMEOUT, TorchWork, Work

DIRECT_BYTES = 512 << 10
DIRECT_RANKS = 16


class GlooWork(TorchWork):
    def _finishes(self, seconds: float) -> bool:
        try:
            self._work.wait(timedelta(seconds=max(seconds, 1e-3)))  # Zero would mean forever.
        except RuntimeError:
            if not self._work.is_completed():
                return False
            self._work.wait()  # Raises unless the operation finished just after the timeout.
        return True


class GlooLane:
    """Takes CPU and CUDA buffers. Gloo stages the latter through pinned memory."""

    def __init__(self, store: dist.Store, rank: int, size: int, address: str) -> None:
        with _threads_that_do_not_preempt():
            self._group = torch_private.gloo_group(store, rank, size, address, LIBRARY_TIMEOUT)
        # If Gloo's worker dropped the last reference to an operation, it would need the GIL
        # for its tensors, and asking for the GIL during the interpreter's exit aborts.
        self._started: deque[Any] = deque()

    def combine(self, buffer: torch.Tensor, op: Any) -> Work:
        return self._keep(self._group.allreduce([buffer], op))

    def all_reduce(self, buffer: torch.Tensor, awaited: bool = False) -> Work:
        """A small awaited buffer goes straight to every rank: one hop, not the ring's 2 (N - 1)."""
        size = self._group.size()
        small = size <= DIRECT_RANKS and buffer.nbytes * (size - 1) <= DIRECT_BYTES
        if not (awaited and small) or buffer.is_cuda:
            return self.combine(buffer, dist.ReduceOp.SUM)
        copies = buffer.expand(size, -1).contiguous()
        parts = torch.empty_like(copies)
        work = halves.exchange(self._group, copies, [], parts, [])

        def add_up() -> None:  # One by one, so that every rank rounds alike.
            buffer.copy_(functools.reduce(torch.Tensor.add_, parts))

        return self._keep(work, add_up)

    def reduce_scatter(self, buffer: torch.Tensor) -> Work:
        return self._keep(*halves.reduce_scatter(self._group, buffer))

    def all_gather(self, buffer: torch.Tensor) -> Work:
        return self._keep(halves.all_gather(self._group, buffer))

    def exchange(
        self, outgoing: torch.Tensor, sent: list[int], incoming: torch.Tensor, received: list[int]
    ) -> Work:
        return self._keep(halves.exchange(self._group, outgoing, sent, incoming, received))

    def broadcast(self, buffer: torch.Tensor, root: int) -> Work:
        return self._keep(self._group.broadcast(buffer, root))

    def gather_into(self, outputs: list[torch.Tensor], buffer: torch.Tensor) -> Work:
        return self._keep(self._group.allgather([outputs], [buffer]))

    def release(self) -> bool:
        # Gloo cannot cancel an operation, and dropping a busy group blocks.
        if self._started and not self._started[-1].is_completed():
            return False
        self._group = None
        self._started.clear()
        return True

    def _keep(self, work: Any, then: Callable[[], object] | None = None) -> Work:
        started = self._started
        started.append(work)

        def finish() -> None:
            while started and started[0].is_completed():  # They would keep their buffers alive.
                started.popleft()
            if then is not None:
                then()

        return GlooWork(work, finish)


@contextlib.contextmanager
def _threads_that_do_not_preempt() -> Iterator[None]:
    """Threads started in this block get Linux's batch policy, which keeps their share of the CPU.

    Gloo's socket thread spins while its worker holds a lock. Under the usual policy it wakes,
    takes the core from that very worker, and spins for a whole time slice.
    """
    changed = False
    with contextlib.suppress(AttributeError, OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
