"""A set of lanes between the same ranks, plus a control lane for the messages that agree things."""

from __future__ import annotations

import functools
import json
import os
import time
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any, NoReturn, TypeVar, cast

import torch
import torch.distributed as dist

from ascwfbp.base.deadlines import in_background, within
from ascwfbp.base.errors import name_ranks
from ascwfbp.compat import horovod_support, torch_private
from ascwfbp.compat.devices import Clock, paused
from ascwfbp.lanes import cleanup, nccl_settings
from ascwfbp.lanes.gloo import GlooLane
from ascwfbp.lanes.hosts import Teams, teams_of
from ascwfbp.lanes.interface import host_identity
from ascwfbp.lanes.lane import AllOf, Collectives, Lane, Releasable, Runs, Work, part_of
from ascwfbp.lanes.meeting import SAME_ORDER, MeetingError, meet
from ascwfbp.lanes.nccl import NcclWork, StreamWork
from ascwfbp.lanes.roll_call import BEAT_SECONDS, RollCall
from ascwfbp.lanes.tracer import Tracer
from ascwfbp.lanes.transports import TRANSPORTS, Transport, choose_transport
from ascwfbp.lanes.twins import Route, Twins
from ascwfbp.lanes.watch import Watch
from ascwfbp.lanes.world import World
from ascwfbp.wire import has_kernels

__all__ = ["TRANSPORTS", "Lanes"]

T = TypeVar("T")


class Lanes:
    """A method that returns `Work` only starts a collective. Every wait has a deadline.

    After one failure every call raises the same error.
    """

    def __init__(self, world: World, timeout: float, interface: str | None = None) -> None:
        self.rank, self.size = world.rank, world.size
        self.concurrent = True  # Whether the open lanes may safely run at once.
        self.gpu_waits = 0  # How often the host has stopped for transfers on a GPU.
        self.clocks: dict[str, Clock] = {}  # They stand still during waits.
        self.tracer: Tracer | None = None
        self.before_closing: Callable[[], None] | None = None  # May wait for what is in flight.
        self._followed: list[tuple[Work, str]] = []
        self._error = world.error
        self._failure = ""
        self._pid = os.getpid()
        self._lanes: dict[str, list[Lane]] = {}
        self._chosen: dict[str, Transport] = {}
        self._twins: dict[str, Twins] = {}
        self._owned: list[Releasable] = []
        self._store: Any = None
        self._parent: Lanes | None = world.parent
        self._children: weakref.WeakSet[Lanes] = weakref.WeakSet()
        self._subsets: dict[tuple[int, ...], Lanes] = {}
        self._meetings: Counter[tuple[int, ...]] = Counter()
        self._watch: Watch = self._parent._watch if self._parent else Watch(self.rank, timeout)
        self.interface: str
        self._address: str
        cleanup.watch(self)
        if self._parent is None:
            nccl_settings.prepare(interface)
            self._meet(world, interface)
        else:
            self.interface, self._address = self._parent.interface, self._parent._address
            self._store = self._parent._adopt(self, world.members)
        store = self.store_for("control")
        self._control = self._connect(lambda: GlooLane(store, self.rank, self.size, self._address))
        self._owned.append(self._control)
        cleanup.set_failed(False)

    @property
    def timeout(self) -> float:
        return self._watch.timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._watch.timeout = seconds

    @property
    def speaks(self) -> bool:
        """Whether this is the whole job's rank 0, which alone prints news and writes reports."""
        return self._watch.rank == 0

    @property
    def transports(self) -> dict[str, str]:
        """The name of the library that each type of device uses."""
        return {kind: chosen.name for kind, chosen in self._chosen.items()}

    @functools.cached_property
    def teams(self) -> Teams:
        """The ranks that can reduce by hosts. The first use is a collective."""
        return teams_of(self.pool(host_identity(), "Finding the hosts"))

    @functools.cached_property
    def has_lossless(self) -> bool:
        """Whether all ranks can code without loss. The first use is a collective."""
        return all(self.pool(has_kernels(), "Finding the codecs"))

    def open(
        self,
        devices: list[torch.device],
        count: int,
        transport: str | None,
        two_way: bool = False,
        exchanges: bool = False,
    ) -> None:
        """Make sure of `count` lanes for these devices, which are all of one type.

        `two_way` gives Gloo lanes a second connection, for large halves and exchanges.
        `exchanges` connects new NCCL lanes to every rank, and not only to their neighbours.
        """
        kind = devices[0].type
        lanes = self._lanes.setdefault(kind, [])
        if len(lanes) >= count and not (two_way and any(map(_is_one_way, lanes))):
            return
        chosen = choose_transport(
            transport, devices, self._address, self.rank, self._watch, self.pool
        )
        self._chosen[kind] = chosen
        self.concurrent &= chosen.concurrent
        while len(lanes) < count:
            store = self.store_for(f"{kind}/{len(lanes)}")
            lane = self._connect_all(functools.partial(chosen.connect, store, exchanges))
            lanes.append(lane)
            self._owned.append(lane)
        for number, lane in enumerate(lanes):
            if two_way and _is_one_way(lane):
                store = self.store_for(f"{kind}/{number}/down")
                second = self._connect_all(functools.partial(chosen.connect, store, True))
                cast(GlooLane, lane).downward = cast(GlooLane, second)

    def open_twins(self, kind: str, count: int, coded: bool = False) -> bool:
        """After `open`: make sure of the first lanes' twins. False if they would be of no use.

        NCCL finds the hosts by itself, so there only `coded` collectives need twins.
        """
        chosen = self._chosen[kind]
        teams = self.teams if chosen.gpu is None or (coded and self.concurrent) else []
        if not (teams or (coded and self.size > 1)):
            return False
        if kind not in self._twins:
            self._twins[kind] = Twins(chosen, teams, self.rank, self.size, self.has_lossless)
            self._owned.append(self._twins[kind])
        twins = self._twins[kind]
        for number in range(len(twins), count):
            store, lane = self.store_for(f"{kind}/{number}/twin"), self._lanes[kind][number]
            twins.add(self._connect_all(functools.partial(twins.connect, store, lane)))
        return True

    def coding_device(self, device: torch.device) -> torch.device:
        """Where the codecs run for a device's gradients."""
        return self._chosen[device.type].gpu or torch.device("cpu")

    def open_up_to(
        self, device: torch.device, most: int, transport: str | None, two_way: bool = False
    ) -> int:
        """Open lanes that may exchange: `most`, or one if that is all that may safely run."""
        self.open([device], 1, transport, two_way, exchanges=True)
        count = most if self.concurrent else 1
        self.open([device], count, transport, two_way, exchanges=True)
        return count

    def route(self, device: torch.device) -> str:
        """The interface that a device's open lanes use, in words."""
        on_nccl = self.transports.get(device.type) == "nccl"
        return nccl_settings.interface_name() if on_nccl else self.interface

    def is_kin(self, other: Lanes) -> bool:
        """Whether both are the same job's lanes, or lanes among some of its ranks."""
        return self._watch is other._watch

    def foreign_launches(self) -> int:
        """Grows with each NCCL launch in this process, other than by these lanes and their kin."""
        theirs = torch_private.launches("nccl") + horovod_support.nccl_launches()
        return theirs + self._watch.others_launches()

    def among(self, ranks: Sequence[int]) -> Lanes:
        """Lanes between these ranks, which count from 0 in the order given.

        The first call is a collective among them alone. The result fails and closes with these.
        """
        members = tuple(ranks)
        if members == tuple(range(self.size)):
            return self
        if members not in self._subsets:
            self._subsets[members] = Lanes(self.world_among(members), self.timeout)
        return self._subsets[members]

    def world_among(self, ranks: Sequence[int]) -> World:
        """A world in which some of these ranks can open lanes of their own."""
        members = tuple(ranks)
        if self.rank not in members or len(set(members) & set(range(self.size))) < len(members):
            raise ValueError(
                f"{members} must be different ranks below {self.size}, with {self.rank} among them."
            )
        place = members.index(self.rank)
        return World(place, len(members), error=self._error, parent=self, members=members)

    def store_for(self, name: str) -> dist.Store:
        """A part of the store where these ranks met. Rank 0 serves it for as long as it is held."""
        self.check()
        return dist.PrefixStore(name, self._store)

    def all_reduce(self, lane: int | Route, buffer: torch.Tensor, awaited: bool = False) -> Work:
        """See `Lane`, for the next three as well. All ranks must give a lane the same sequence."""
        return self._lane(lane, buffer).all_reduce(buffer, awaited)

    def reduce_scatter(
        self, lane: int | Route, buffer: torch.Tensor, scratch: torch.Tensor | None = None
    ) -> Work:
        return self._lane(lane, buffer).reduce_scatter(buffer, scratch)

    def all_gather(self, lane: int | Route, buffer: torch.Tensor) -> Work:
        return self._lane(lane, buffer).all_gather(buffer)

    def exchange(
        self,
        lane: int,
        outgoing: torch.Tensor,
        send_lengths: Sequence[int],
        incoming: torch.Tensor,
        receive_lengths: Sequence[int],
        run_bytes: int = 0,
    ) -> Work:
        """The lengths are in the ranks' order, and may be zero: a send is an exchange too."""
        runs = Runs(outgoing, list(send_lengths), incoming, list(receive_lengths))
        self.check()
        return self._lanes[incoming.device.type][lane].exchange(runs, run_bytes)

    def own_part(self, buffer: torch.Tensor) -> torch.Tensor:
        return part_of(buffer, self.rank, self.size)

    def scratch_bytes(self, lane: int | Route, buffer: torch.Tensor) -> int:
        """What a reduce-scatter of this buffer takes until it has been waited for."""
        on_gloo = isinstance(self._lane(lane, buffer), GlooLane)
        return self.size * self.own_part(buffer).nbytes if on_gloo else 0

    def sum_now(self, values: torch.Tensor) -> Work:
        """Start summing a small CPU tensor on the control lane, where nothing is ahead of it."""
        self.check()
        return self._control.all_reduce(values, awaited=True)

    def combine(self, values: torch.Tensor, what: str, op: Any = dist.ReduceOp.SUM) -> torch.Tensor:
        """Reduce a small CPU tensor in place on the control lane."""
        self.check()
        self.wait(self._control.combine(values, op), what)
        return values

    def slowest(self, seconds: float, what: str) -> float:
        """The longest of the ranks' times. Also a barrier."""
        mine = torch.tensor([seconds], dtype=torch.float64, device="cpu")
        return float(self.combine(mine, what, dist.ReduceOp.MAX))

    def broadcast(self, message: bytes, root: int, what: str) -> bytes:
        """The root's message, on every rank."""
        length = torch.tensor([len(message) if self.rank == root else 0], device="cpu")
        data = _padded(message if self.rank == root else b"", int(self.combine(length, what)))
        self.broadcast_into(data, root, what)
        return data.numpy().tobytes()[: int(length)]

    def broadcast_into(self, tensor: torch.Tensor, root: int, what: str) -> None:
        """Overwrite a tensor of any type and device with the root's."""
        self.check()
        if tensor.numel():
            staged = tensor.detach().cpu().contiguous()
            self.wait(self._control.broadcast(staged.view(-1).view(torch.uint8), root), what)
            with torch.no_grad():
                tensor.copy_(staged)

    def gather(self, message: bytes, what: str) -> list[bytes]:
        """Every rank's message, on every rank."""
        lengths = torch.zeros(self.size, dtype=torch.int64, device="cpu")
        lengths[self.rank] = len(message)
        mine = _padded(message, int(self.combine(lengths, what).max()))
        parts = [torch.empty_like(mine) for _ in range(self.size)]
        self.wait(self._control.gather_into(parts, mine), what)
        return [part[:n].numpy().tobytes() for part, n in zip(parts, lengths, strict=True)]

    def share(self, value: Any, what: str, root: int = 0) -> Any:
        """`broadcast`, for a value that suits JSON."""
        return json.loads(self.broadcast(json.dumps(value).encode(), root, what))

    def pool(self, value: Any, what: str) -> list[Any]:
        """`gather`, for values that suit JSON."""
        return list(map(json.loads, self.gather(json.dumps(value).encode(), what)))

    def wait(self, work: Work, what: str) -> None:
        """Wait for an operation, or raise an error that says what it was and who is missing."""
        self.gpu_waits += isinstance(work, NcclWork | StreamWork)
        try:
            with paused(self.clocks.values()):
                reason = self._watch.until_done(work, what)
        except BaseException as error:  # Ctrl-C: the other ranks cannot finish without this one.
            self.close(f"was interrupted by {type(error).__name__}")
            raise
        if reason:
            self._fail(what, reason)

    def follow(self, work: Work, what: str) -> None:
        """`wait`, but on NCCL only the stream waits. The result is not sound until `confirm`."""
        if isinstance(work, NcclWork | StreamWork):
            with paused(self.clocks.values()):
                if work.follow():
                    return self._followed.append((work, what))
        self.wait(work, what)

    def confirm(self) -> None:
        """Stop the host, once, until all that streams have followed has ended well."""
        followed, self._followed = self._followed, []
        if followed:
            self.gpu_waits += 1
            what = next((what for work, what in followed if not work.is_done()), followed[0][1])
            self.wait(AllOf(*(work for work, _ in followed)), what)

    @property
    def streams_can_wait(self) -> bool:
        return self.transports.get("cuda") == "nccl"

    def note(self, key: tuple[str, int], work: Work) -> None:
        if self.tracer is not None:
            self.tracer.issued(key, work)

    def end_trace(self, abandon: bool = False) -> None:
        tracer, self.tracer = self.tracer, None
        if tracer is not None:
            tracer.end(abandon)

    def check(self) -> None:
        if failure := self._failure or self._watch.failure:
            raise self._error(failure)

    def close(self, reason: str = "") -> None:
        """Free the lanes without waiting for other ranks, and tell them the reason if any."""
        if os.getpid() != self._pid:
            return
        if reason and self._parent is not None:
            return self._parent.close(reason)
        watch = self._watch
        drain, self.before_closing = self.before_closing, None
        if drain is not None and not (reason or self._failure or watch.failure):
            try:
                drain()
            except RuntimeError as error:
                warnings.warn(f"The last update could not be finished. {error}", stacklevel=2)
        store, self._store = self._store, None
        if store is None:
            return
        broken = bool(reason or watch.failure)
        closed = f"These lanes are closed: rank {watch.rank} {reason or 'closed them'}."
        self._failure = watch.failure or closed
        if broken:
            watch.failure = self._failure
            watch.abort()
        self.end_trace(abandon=True)
        for child in list(self._children):
            child.close()
        if self._parent is None and (roll_call := watch.roll_call) is not None:
            watch.roll_call, watch.failure = None, self._failure
            if reason:
                roll_call.announce(f"Rank {self.rank} {reason}")
            roll_call.leave()
            if self.rank == 0 and broken:
                cleanup.linger(store, 3 * BEAT_SECONDS)  # Until the others have read why.
        owned, self._owned, self._lanes, self._subsets = self._owned, [], {}, {}
        self._twins = {}
        cleanup.retire(owned, seconds=0 if broken else 1)

    def _lane(self, lane: int | Route, buffer: torch.Tensor) -> Collectives:
        self.check()
        route, kind = lane if isinstance(lane, Route) else Route(lane), buffer.device.type
        twins = self._twins.get(kind)
        return (twins and twins.serving(route, buffer.dtype)) or self._lanes[kind][route.lane]

    def _adopt(self, child: Lanes, members: tuple[int, ...]) -> dist.Store:
        """A part of the store where the same ranks have not met before."""
        self._children.add(child)
        self._meetings[members] += 1
        return self.store_for(f"{members}/{self._meetings[members]}")

    def _meet(self, world: World, interface: str | None) -> None:
        try:
            self._store, second, self.interface, self._address = meet(
                world, self.timeout, interface
            )
        except MeetingError as error:
            self._fail("Connecting", str(error))
        roll_call = self._watch.roll_call = RollCall(second, self.rank, self.size)
        if absent := self._connect(lambda: roll_call.assemble(self.timeout), extra=2):
            self._fail("Connecting", f"No word from {name_ranks(absent)}. {SAME_ORDER}")

    def _connect(self, call: Callable[[], T], extra: float = 0) -> T:
        try:
            return within(self.timeout + extra, call)
        except (TimeoutError, RuntimeError) as error:
            self._fail(
                f"Connecting over {self.interface} ({self._address})",
                f"{error}. If the ranks cannot reach each other there, set interface=.",
            )

    def _connect_all(self, call: Callable[[], T]) -> T:
        """Connecting waits for a dead rank until the timeout. The control lane tells at once."""
        future, deadline = in_background(call), time.monotonic() + self.timeout
        while True:
            futures.wait([future], BEAT_SECONDS)
            failed = future.exception() if future.done() else time.monotonic() > deadline
            state = torch.tensor([not future.done(), bool(failed)], dtype=torch.int32, device="cpu")
            waiting, failures = self.combine(state, "Opening a lane").tolist()
            if failures or not waiting:
                break
        return self._connect(lambda: future.result() if future.done() else _refuse_to_wait())

    def _fail(self, what: str, reason: str) -> NoReturn:
        if self._parent is not None:
            self._parent._fail(what, reason)
        watch = self._watch
        self._failure = watch.failure = f"{what} failed on rank {self.rank}. {reason}"
        cleanup.set_failed(True)
        if watch.roll_call is not None:
            watch.roll_call.announce(reason)
        self.close()
        raise self._error(self._failure)


def _is_one_way(lane: Lane) -> bool:
    return isinstance(lane, GlooLane) and lane.downward is None


def _refuse_to_wait() -> NoReturn:
    raise TimeoutError("A lane did not open in time, or failed on another rank")


def _padded(message: bytes, length: int) -> torch.Tensor:
    return torch.frombuffer(bytearray(message.ljust(max(length, 1))), dtype=torch.uint8)
