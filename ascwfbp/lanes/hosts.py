"""Reduces inside each host first, so that a byte crosses the network once each way.

A host's ranks each take a part of the buffer, and share it only with the ranks that have the same
place on the other hosts. So all of a host's ranks add, and each has connections of its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import torch

from ascwfbp.lanes.lane import Moves, part_of
from ascwfbp.lanes.team import Coding, Room, Team

PIECE_BYTES = 8 << 20  # A longer buffer goes piece by piece, which bounds the scratch memory.

Teams = list[list[int]]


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


class Hosts:
    """As `Team`. Only what crosses between the hosts is coded."""

    def __init__(self, teams: Teams, rank: int, connect: Callable[[list[int], bool], Team]) -> None:
        """`connect(ranks, two_way)` joins some ranks."""
        own = next(team for team in teams if rank in team)
        self._inside = connect(own, False)
        self._across = connect([team[own.index(rank)] for team in teams], True)
        self._owners = [team[place] for place in range(len(own)) for team in teams]
        self._row = self._owners.index(rank)
        self._staging = Room()

    def sum(self, buffer: torch.Tensor, coding: Coding | None = None) -> Moves:
        for piece in buffer.split(_most(buffer, coding)):
            yield from self._inside.scatter(piece)
            if len(mine := self._inside.own(piece)):
                yield from self._across.sum(mine, coding)
            yield from self._inside.gather(piece)

    def scatter(self, buffer: torch.Tensor, coding: Coding | None = None) -> Moves:
        for staged, pairs in self._staged(buffer, coding):
            for row, part in pairs:
                row.copy_(part)
            yield from self._inside.scatter(staged)
            yield from self._across.scatter(self._inside.own(staged), coding)
            row, part = pairs[self._row]
            part.copy_(row)

    def gather(self, buffer: torch.Tensor, coding: Coding | None = None) -> Moves:
        for staged, pairs in self._staged(buffer, coding):
            row, part = pairs[self._row] if coding else pairs.pop(self._row)
            row.copy_(part)
            yield from self._across.gather(self._inside.own(staged), coding)
            yield from self._inside.gather(staged)
            for row, part in pairs:
                part.copy_(row)

    def _staged(
        self, buffer: torch.Tensor, coding: Coding | None
    ) -> Iterator[tuple[torch.Tensor, list[tuple[torch.Tensor, torch.Tensor]]]]:
        """Room for a piece of every rank's part, in rows of one length and by place on the host.

        Halving it by place and then by host leaves each rank its own row.
        """
        size = len(self._owners)
        parts = [part_of(buffer, owner, size) for owner in self._owners]
        most = max(_most(buffer, coding) // size, 1)
        for start in range(0, max(map(len, parts)), most):
            pieces = [part[start : start + most] for part in parts]
            longest = max(pieces, key=len)
            staged = self._staging.take(size * longest.nbytes, buffer.device).view(buffer.dtype)
            rows = list(zip(staged.view(size, -1), pieces, strict=True))
            for row, piece in rows if coding else ():
                row[len(piece) :].zero_()  # Or it would set the step of the last block.
            yield staged, [(row[: len(piece)], piece) for row, piece in rows]


def _most(buffer: torch.Tensor, coding: Coding | None) -> int:
    return (coding.piece_bytes if coding else PIECE_BYTES) // buffer.element_size()
