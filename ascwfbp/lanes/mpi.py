"""A lane on an MPI communicator, driven by a thread that sleeps while the lane is idle."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from mpi4py import MPI

from ascwfbp.compat.devices import Handover
from ascwfbp.lanes.lane import Runs, Work, part_range

SCRATCH_BYTES = 4 << 20
MESSAGE_BYTES = 1 << 30  # MPI counts in 32 bits.
# Above this size Open MPI's own Iallreduce is up to three times slower on TCP than a ring.
# It also refuses float16 and sums bfloat16 wrongly, so those always take the ring.
LIBRARY_BYTES = 64 << 10
LIBRARY_TYPES = (torch.float32, torch.float64)


def world_rank() -> int:
    """This process's place in MPI's world, or -1 if threads may not use MPI."""
    usable = not MPI.Is_finalized() and MPI.Query_thread() == MPI.THREAD_MULTIPLE
    return int(MPI.COMM_WORLD.rank) if usable else -1


class MpiWork:
    def __init__(self, collective: Callable[[torch.Tensor], None], buffer: torch.Tensor) -> None:
        self.collective, self.buffer = collective, buffer
        self.packed = Handover(buffer.device) if buffer.is_cuda else None
        self.finished = threading.Event()
        self.error: Exception | None = None

    def wait(self, seconds: float) -> bool:
        finished = self.finished.wait(seconds)
        if self.error is not None:
            raise RuntimeError(f"MPI failed: {self.error}") from self.error
        return finished

    def is_done(self) -> bool:
        return self.finished.is_set()


class MpiLane:
    def __init__(self, world_ranks: list[int]) -> None:
        everyone = MPI.COMM_WORLD.Get_group()
        members = everyone.Incl(world_ranks)
        self._comm = MPI.COMM_WORLD.Create_group(members)
        members.Free()
        everyone.Free()
        self._scratch = torch.empty(SCRATCH_BYTES, dtype=torch.uint8, device="cpu")
        self._requests: list[Any] = []
        self._stopping = False
        self._queue: queue.SimpleQueue[MpiWork | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="ascwfbp-mpi", daemon=True)
        self._thread.start()

    def all_reduce(self, buffer: torch.Tensor, awaited: bool = False) -> Work:
        return self._start(MpiWork(self._sum, buffer))

    def reduce_scatter(self, buffer: torch.Tensor, scratch: torch.Tensor | None = None) -> Work:
        return self._start(MpiWork(self._scatter, buffer))

    def all_gather(self, buffer: torch.Tensor) -> Work:
        return self._start(MpiWork(self._gather, buffer))

    def exchange(self, runs: Runs, run_bytes: int) -> Work:
        outgoing, sent, incoming, received = runs

        def swap(target: torch.Tensor) -> None:
            requests = [
                start(piece.view(torch.uint8).numpy(), rank)
                for start, parts in (
                    (self._comm.Irecv, target.split(received)),
                    (self._comm.Isend, outgoing.cpu().split(sent)),
                )
                for rank, run in enumerate(parts)
                for piece in run.split(MESSAGE_BYTES // run.element_size())
                if len(piece)
            ]
            self._finish(*requests)

        return self._start(MpiWork(swap, incoming))

    def release(self) -> bool:
        self._stopping = True
        self._queue.put(None)
        self._thread.join(1)
        if self._thread.is_alive() or any(self._requests):
            return False  # MPI cannot cancel a request, and may yet write to its buffer.
        if self._comm and not MPI.Is_finalized():
            self._comm.Free()
        return True

    def _start(self, work: MpiWork) -> Work:
        self._queue.put(work)
        return work

    def _serve(self) -> None:
        failure = None
        while (work := self._queue.get()) is not None:
            try:
                if failure is None:
                    self._run(work)
            except Exception as error:
                failure = error
            work.error = failure
            work.finished.set()
            del work  # An idle lane must not keep a buffer alive.

    def _run(self, work: MpiWork) -> None:
        if work.packed is None:
            work.collective(work.buffer)
            return
        with work.packed.taken():  # MPI may not know CUDA.
            staged = work.buffer.cpu()
            work.collective(staged)
            work.buffer.copy_(staged)

    def _sum(self, data: torch.Tensor) -> None:
        if data.nbytes <= LIBRARY_BYTES and data.dtype in LIBRARY_TYPES:
            self._finish(self._comm.Iallreduce(MPI.IN_PLACE, data.numpy()))
        else:
            self._scatter(data)
            self._gather(data)

    def _scatter(self, data: torch.Tensor) -> None:
        rank, size, parts = self._comm.rank, self._comm.size, self._parts(data)
        most = SCRATCH_BYTES // data.element_size()
        for start in range(0, max(map(len, parts)), most):
            chunks = [part[start : start + most] for part in parts]
            for turn in range(1, size):
                mine = chunks[(rank - turn - 1) % size]
                theirs = self._scratch[: mine.nbytes].view(data.dtype)
                self._pass_on(chunks[(rank - turn) % size], theirs)
                mine.add_(theirs)

    def _gather(self, data: torch.Tensor) -> None:
        rank, size, parts = self._comm.rank, self._comm.size, self._parts(data)
        most = MESSAGE_BYTES // data.element_size()
        for start in range(0, max(map(len, parts)), most):
            chunks = [part[start : start + most] for part in parts]
            for turn in range(size - 1):
                self._pass_on(chunks[(rank - turn) % size], chunks[(rank - turn - 1) % size])

    def _parts(self, data: torch.Tensor) -> list[torch.Tensor]:
        ranges = (part_range(len(data), rank, self._comm.size) for rank in range(self._comm.size))
        return [data[part.start : part.stop] for part in ranges]

    def _pass_on(self, outgoing: torch.Tensor, incoming: torch.Tensor) -> None:
        rank, size = self._comm.rank, self._comm.size
        self._finish(
            self._comm.Irecv(incoming.view(torch.uint8).numpy(), (rank - 1) % size),
            self._comm.Isend(outgoing.view(torch.uint8).numpy(), (rank + 1) % size),
        )

    def _finish(self, *requests: Any) -> None:
        """Poll, since MPI's own wait spins on a core and cannot be interrupted."""
        self._requests = list(requests)
        began = time.monotonic()
        while not MPI.Request.Testall(self._requests):
            if self._stopping:
                raise RuntimeError("the lane was closed")
            time.sleep(min((time.monotonic() - began) / 20, 0.002))
        self._requests = []
