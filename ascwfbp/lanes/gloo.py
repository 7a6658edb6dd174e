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

from ascwfbp.compat import torch_private
from ascwfbp.lanes import halves
from ascwfbp.lanes.lane import LIBRARY_TIMEOUT, AllOf, Runs, Work

DIRECT_BYTES = 512 << 10
DIRECT_RANKS = 16
TWO_WAY_BYTES = 128 << 10


class GlooWork:
    """An operation, and what is left to do here once it has finished."""

    def __init__(self, work: Any, then: Callable[[], object]) -> None:
        self._work = work
        self._then: Callable[[], object] | None = then

    def wait(self, seconds: float) -> bool:
        try:
            self._work.wait(timedelta(seconds=max(seconds, 1e-3)))  # Zero would mean forever.
        except RuntimeError:
            if not self._work.is_completed():
                return False
            self._work.wait()  # Raises unless the operation finished just after the timeout.
        then, self._then = self._then, None
        if then is not None:
            then()
        return True

    def is_done(self) -> bool:
        return bool(self._work.is_completed())


class GlooLane:
    """Takes CPU and CUDA buffers. Gloo stages the latter through pinned memory."""

    def __init__(self, store: dist.Store, rank: int, size: int, address: str) -> None:
        with _threads_that_do_not_preempt():
            self._group = torch_private.gloo_group(store, rank, size, address, LIBRARY_TIMEOUT)
        # If Gloo's worker dropped the last reference to an operation, it would need the GIL
        # for its tensors, and asking for the GIL during the interpreter's exit aborts.
        self._started: deque[Any] = deque()
        self.downward: GlooLane | None = None  # See `_exchange`.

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
        lengths = [len(buffer)] * size
        runs = Runs(copies.view(-1), lengths, parts.view(-1), lengths)

        def add_up() -> None:  # One by one, so that every rank rounds alike.
            buffer.copy_(functools.reduce(torch.Tensor.add_, parts))

        return self._exchange(runs, buffer.nbytes, add_up)

    def reduce_scatter(self, buffer: torch.Tensor, scratch: torch.Tensor | None = None) -> Work:
        if self.downward is None or buffer.nbytes // self._group.size() <= TWO_WAY_BYTES:
            runs, add_up = halves.reduce_scatter(self._group, buffer, scratch)
            return self._exchange(runs, 0, add_up)
        up, down, add_up = halves.reduce_scatter_in_place(self._group, buffer, scratch)
        return AllOf(self.downward.exchange(down, 0), self._exchange(up, 0, add_up))

    def all_gather(self, buffer: torch.Tensor) -> Work:
        run_bytes = buffer.nbytes // self._group.size()
        if run_bytes <= TWO_WAY_BYTES or self._group.size() > DIRECT_RANKS:
            return self._exchange(halves.all_gather(self._group, buffer), run_bytes)
        turns = halves.all_gather_in_place(self._group, buffer)
        return AllOf(*(self._exchange(runs, run_bytes) for runs in turns))

    def exchange(self, runs: Runs, run_bytes: int) -> Work:
        return self._exchange(runs, run_bytes)

    def broadcast(self, buffer: torch.Tensor, root: int) -> Work:
        return self._keep(self._group.broadcast(buffer, root))

    def gather_into(self, outputs: list[torch.Tensor], buffer: torch.Tensor) -> Work:
        return self._keep(self._group.allgather([outputs], [buffer]))

    def release(self) -> bool:
        # Gloo cannot cancel an operation, and dropping a busy group blocks.
        if self._started and not self._started[-1].is_completed():
            return False
        if self.downward is not None and not self.downward.release():
            return False
        self._group = None
        self._started.clear()
        return True

    def _exchange(
        self, runs: Runs, run_bytes: int, then: Callable[[], object] | None = None
    ) -> Work:
        """Data for lower ranks takes the `downward` lane, if there is one.

        Gloo's all-to-all queues its "ready to receive" behind the data that it sends on the same
        socket, so that on one socket the two directions take turns.
        """
        if (downward := self.downward) is None or run_bytes <= TWO_WAY_BYTES:
            return self._keep(runs.start(self._group), then)
        up, down = runs.by_direction(self._group.rank())
        return AllOf(downward.exchange(down, 0), self._keep(up.start(self._group), then))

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
