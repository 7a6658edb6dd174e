"""A lane on an MPI communicator."""

from __future__ import annotations

import time
from typing import Any

import torch
from mpi4py import MPI

from ascwfbp.lanes.lane import Runs, Work, part_of
from ascwfbp.lanes.threaded import LaneThread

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


class MpiLane:
    def __init__(self, world_ranks: list[int]) -> None:
        everyone = MPI.COMM_WORLD.Get_group()
        members = everyone.Incl(world_ranks)
        self._comm = MPI.COMM_WORLD.Create_group(members)
        members.Free()
        everyone.Free()
        self._scratch = torch.empty(SCRATCH_BYTES, dtype=torch.uint8, device="cpu")
        self._requests: list[Any] = []
        self._thread = LaneThread("ascwfbp-mpi")

    def all_reduce(self, buffer: torch.Tensor, awaited: bool = False) -> Work:
        return self._thread.start(self._sum, buffer)

    def reduce_scatter(self, buffer: torch.Tensor, scratch: torch.Tensor | None = None) -> Work:
        return self._thread.start(self._scatter, buffer)

    def all_gather(self, buffer: torch.Tensor) -> Work:
        return self._thread.start(self._gather, buffer)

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

        return self._thread.start(swap, incoming)

    def release(self) -> bool:
        if not self._thread.stop() or any(self._requests):
            return False  # MPI cannot cancel a request, and may yet write to its buffer.
        if self._comm and not MPI.Is_finalized():
            self._comm.Free()
        return True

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
        return [part_of(data, rank, self._comm.size) for rank in range(self._comm.size)]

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
            self._thread.check()
            time.sleep(min((time.monotonic() - began) / 20, 0.002))
        self._requests = []
