"""A lane's twin runs the collectives that take several moves: by hosts, or in a codec's format."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

from ascwfbp.lanes.hosts import Hosts, Teams
from ascwfbp.lanes.lane import Lane, Moves, Work
from ascwfbp.lanes.nccl import LaneStream
from ascwfbp.lanes.team import Coding, Team
from ascwfbp.lanes.threaded import LaneThread
from ascwfbp.lanes.transports import Transport
from ascwfbp.wire import Codec, codec_for, is_coded

PIECE_BYTES = {"cpu": 4 << 20, "cuda": 32 << 20}  # A GPU needs more to be worth its launches.
LEAST_PIECE_BYTES = 64 << 10


class Route(NamedTuple):
    """A lane, and how a collective travels on it. What a job cannot do of that, it does without.

    A coded one goes by hosts wherever it can, so that only the slow link is narrowed.
    """

    lane: int
    by_hosts: bool = False
    wire: str | None = None
    memory_bytes: int = 1 << 40  # The most that coding may take.

    def exactly(self) -> Route:
        """For weights and the optimizer's state."""
        return self if self.wire in (None, "lossless") else Route(self.lane, by_hosts=True)


class Twin:
    """On a thread. Or, given a GPU, on a stream of its own, from the caller's thread."""

    def __init__(
        self,
        teams: Teams,
        rank: int,
        size: int,
        connect: Callable[[list[int], bool], Lane],
        gpu: torch.device | None,
        seed: int,
    ) -> None:
        """`connect(ranks, two_way)` makes a lane among some ranks."""
        self._lanes: list[Lane] = []
        self._device, self._seed = gpu or torch.device("cpu"), seed
        self._codecs: dict[str, Codec] = {}

        def team(ranks: list[int], two_way: bool) -> Team:
            self._lanes.append(connect(ranks, two_way))
            return Team(self._lanes[-1], ranks.index(rank), len(ranks), not (teams or gpu))

        self._mover = Hosts(teams, rank, team) if teams else team(list(range(size)), True)
        self._runner = LaneStream(gpu) if gpu else LaneThread("ascwfbp-twin")

    def on(self, route: Route) -> Routed:
        if route.wire is None:
            return Routed(self._mover, self._runner.start, None)
        if route.wire not in self._codecs:
            self._codecs[route.wire] = codec_for(route.wire, self._device, self._seed)
        # A piece takes room to leave and to arrive, and as much again for staging or the next.
        piece = min(route.memory_bytes // 4, PIECE_BYTES[self._device.type])
        coding = Coding(self._codecs[route.wire], max(piece, LEAST_PIECE_BYTES))
        return Routed(self._mover, self._runner.start, coding)

    def release(self) -> bool:
        return self._runner.stop() and all([lane.release() for lane in self._lanes])


class Twins:
    """Those of one transport's first lanes."""

    def __init__(
        self, transport: Transport, teams: Teams, rank: int, size: int, has_lossless: bool
    ) -> None:
        self._transport, self._teams, self._rank, self._size = transport, teams, rank, size
        self._has_lossless = has_lossless and transport.gpu is None
        self._twins: list[Twin] = []

    def __len__(self) -> int:
        return len(self._twins)

    def connect(self, store: dist.Store, lane: Lane) -> Twin:
        """A collective. The next twin, which is that of `lane`."""
        gpu, seed = self._transport.gpu, self._size * len(self) + self._rank

        def among(ranks: list[int], two_way: bool) -> Lane:
            if gpu is not None and not self._teams:  # With no thread, it needs no lane of its own.
                return lane
            return self._transport.among(store, ranks, two_way)

        return Twin(self._teams, self._rank, self._size, among, gpu, seed)

    def add(self, twin: Twin) -> None:
        self._twins.append(twin)

    def serving(self, route: Route, dtype: torch.dtype) -> Routed | None:
        """None if the lane itself will do."""
        if route.lane >= len(self):
            return None
        wire, twin = route.wire, self._twins[route.lane]
        if (
            wire is not None
            and is_coded(wire, dtype)
            and (wire != "lossless" or self._has_lossless)
        ):
            return twin.on(route)
        return twin.on(Route(route.lane)) if route.by_hosts and self._teams else None

    def release(self) -> bool:
        return all([twin.release() for twin in self._twins])


class Routed(NamedTuple):
    """A twin's `Collectives`. Those that are under way together must not share a buffer."""

    mover: Hosts | Team
    start: Callable[[Callable[[torch.Tensor], Moves], torch.Tensor], Work]
    coding: Coding | None

    def all_reduce(self, buffer: torch.Tensor, awaited: bool = False) -> Work:
        return self.start(functools.partial(self.mover.sum, coding=self.coding), buffer)

    def reduce_scatter(self, buffer: torch.Tensor, scratch: torch.Tensor | None = None) -> Work:
        return self.start(functools.partial(self.mover.scatter, coding=self.coding), buffer)

    def all_gather(self, buffer: torch.Tensor) -> Work:
        return self.start(functools.partial(self.mover.gather, coding=self.coding), buffer)
