"""A lane that reduces inside each host first, so that a byte crosses the network once each way.

A host's ranks each take a part of the buffer, and share it only with the ranks that have the same
place on the other hosts. So all of a host's ranks add, and each has connections of its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from ascwfbp.lanes.lane import Lane, Work, part_of
from ascwfbp.lanes.threaded import LaneThread

PIECE_BYTES = 8 << 20  # A longer buffer goes piece by piece, which bounds the scratch memory.
POLL_SECONDS = 0.1

Teams = list[list[int]]


class ByHosts(NamedTuple):
    """In place of a lane's number: its twin that reduces by hosts, if the job has one."""

    lane: int


def teams_of(hosts: Sequence[str]) -> Teams:
    """Equal teams of ranks that share a host, given each rank's. No teams if they cannot help.

    Hosts of unlike sizes are divided into teams of the largest size that fits them all.
    """
    ranks: dict[str, list[int]] = {}
    for rank, host in enumerate(hosts):
        ranks.setdefault(host, []).append(rank)
    size = math.gcd(*map(len, ranks.values()))
    if size == 1 or len(ranks) == 1:
        return []
    return [own[at : at + size] for own in ranks.values() for at in range(0, len(own), size)]


class HostsLane:
    def __init__(self, teams: Teams, rank: int, connect: Callable[[list[int], bool], Lane]) -> None:
        """`connect(ranks, two_way)` makes a lane among some ranks."""
        own = next(team for team in teams if rank in team)
        self._place, self._places = own.index(rank), len(own)
        self._inside = connect(own, False)
        self._across = connect([team[self._place] for team in teams], True)
        self._owners = [team[place] for place in range(len(own)) for team in teams]
        self._row = self._owners.index(rank)
        self._staging, self._scratch = torch.empty(
            (2, 2 * PIECE_BYTES), dtype=torch.uint8, device="cpu"
        )
        self._thread = LaneThread("ascwfbp-hosts")

    def all_reduce(self, buffer: torch.Tensor, awaited: bool = False) -> Work:
        return self._thread.start(self._sum, buffer)

    def reduce_scatter(self, buffer: torch.Tensor, scratch: torch.Tensor | None = None) -> Work:
        return self._thread.start(self._scatter, buffer)

    def all_gather(self, buffer: torch.Tensor) -> Work:
        return self._thread.start(self._gather, buffer)

    def release(self) -> bool:
        return self._thread.stop() and self._inside.release() and self._across.release()

    def _sum(self, buffer: torch.Tensor) -> None:
        for piece in buffer.split(PIECE_BYTES // buffer.element_size()):
            self._finish(self._inside.reduce_scatter(piece, self._scratch))
            if len(mine := self._own(piece)):
                self._finish(self._across.all_reduce(mine, awaited=True))
            self._finish(self._inside.all_gather(piece))

    def _scatter(self, buffer: torch.Tensor) -> None:
        for staged, pairs in self._staged(buffer):
            for row, part in pairs:
                row.copy_(part)
            self._finish(self._inside.reduce_scatter(staged, self._scratch))
            self._finish(self._across.reduce_scatter(self._own(staged), self._scratch))
            row, part = pairs[self._row]
            part.copy_(row)

    def _gather(self, buffer: torch.Tensor) -> None:
        for staged, pairs in self._staged(buffer):
            row, part = pairs.pop(self._row)
            row.copy_(part)
            self._finish(self._across.all_gather(self._own(staged)))
            self._finish(self._inside.all_gather(staged))
            for row, part in pairs:
                part.copy_(row)

    def _staged(
        self, buffer: torch.Tensor
    ) -> Iterator[tuple[torch.Tensor, list[tuple[torch.Tensor, torch.Tensor]]]]:
        """Room for a piece of every rank's part, in rows of one length and by place on the host.

        Halving it by place and then by host leaves each rank its own row.
        """
        size = len(self._owners)
        parts = [part_of(buffer, owner, size) for owner in self._owners]
        most = PIECE_BYTES // buffer.element_size() // size
        for start in range(0, max(map(len, parts)), most):
            pieces = [part[start : start + most] for part in parts]
            staged = self._staging.view(buffer.dtype)[: size * max(map(len, pieces))]
            rows = zip(staged.view(size, -1), pieces, strict=True)
            yield staged, [(row[: len(piece)], piece) for row, piece in rows]

    def _own(self, buffer: torch.Tensor) -> torch.Tensor:
        return part_of(buffer, self._place, self._places)

    def _finish(self, work: Work) -> None:
        while not work.wait(POLL_SECONDS):
            self._thread.check()
