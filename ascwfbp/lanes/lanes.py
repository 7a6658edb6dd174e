"""A set of lanes between the same ranks, plus a control lane for the messages that agree things."""

from __future__ import annotations

import functools
import os
import socket
import time
import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from ascwfbp.deadlines import within
from ascwfbp.errors import name_ranks
from ascwfbp.lanes import cleanup
from ascwfbp.lanes.gloo import GlooLane
from ascwfbp.lanes.interface import find_interface
from ascwfbp.lanes.lane import Lane, Work, part_range
from ascwfbp.lanes.roll_call import BEAT_SECONDS, SILENCE_SECONDS, RollCall
from ascwfbp.lanes.tracer import Tracer
from ascwfbp.lanes.transports import TRANSPORTS, choose_transport
from ascwfbp.world import World

__all__ = ["TRANSPORTS", "Lanes"]

T = TypeVar("T")
WARN_SECONDS = 60.0
LISTEN_SECONDS = SILENCE_SECONDS + 2 * BEAT_SECONDS


class Lanes:
    """A method that returns `Work` only starts a collective. Every wait has a deadline.

    After one failure every call raises the same error.
    """

    def __init__(self, world: World, timeout: float, interface: str | None = None) -> None:
        self.rank, self.size, self.timeout = world.rank, world.size, timeout
        self.transports: dict[str, str] = {}
        self.waited_seconds = 0.0
        self.tracer: Tracer | None = None
        self.before_closing: Callable[[], None] | None = None  # May wait for what is in flight.
        self._error = world.error
        self._failure = ""
        self._pid = os.getpid()
        self._lanes: dict[str, list[Lane]] = {}
        self._owned: list[Lane] = []
        self._store: Any = None
        self._roll_call: RollCall | None = None
        self.interface, self._address = find_interface(interface)
        cleanup.watch(self)
        self._meet(world)
        store = dist.PrefixStore("control", self._store)
        self._control = self._connect(lambda: GlooLane(store, self.rank, self.size, self._address))
        self._owned.append(self._control)
        cleanup.set_failed(False)

    def open(self, devices: list[torch.device], count: int, transport: str | None) -> None:
        """Make sure of `count` lanes for these devices, which are all of one type."""
        kind = devices[0].type
        lanes = self._lanes.setdefault(kind, [])
        if len(lanes) >= count:
            return
        name, make = choose_transport(transport, devices, self._address, self.rank, self.gather)
        self.transports[kind] = name
        while len(lanes) < count:
            store = dist.PrefixStore(f"{kind}/{len(lanes)}", self._store)
            lanes.append(self._connect(functools.partial(make, store)))
            self._owned.append(lanes[-1])

    def all_reduce(self, lane: int, buffer: torch.Tensor, awaited: bool = False) -> Work:
        """See `Lane`, for the next two as well. All ranks must give a lane the same sequence."""
        return self._lane(lane, buffer).all_reduce(buffer, awaited)

    def reduce_scatter(self, lane: int, buffer: torch.Tensor) -> Work:
        return self._lane(lane, buffer).reduce_scatter(buffer)

    def all_gather(self, lane: int, buffer: torch.Tensor) -> Work:
        return self._lane(lane, buffer).all_gather(buffer)

    def own_part(self, buffer: torch.Tensor) -> torch.Tensor:
        mine = part_range(len(buffer), self.rank, self.size)
        return buffer[mine.start : mine.stop]

    def sum_now(self, values: torch.Tensor) -> Work:
        """Start summing a small CPU tensor on the control lane, where nothing is ahead of it."""
        self.check()
        return self._control.all_reduce(values, awaited=True)

    def combine(self, values: torch.Tensor, what: str, op: Any = dist.ReduceOp.SUM) -> torch.Tensor:
        """Reduce a small CPU tensor in place on the control lane."""
        self.check()
        self.wait(self._control.combine(values, op), what)
        return values

    def broadcast(self, message: bytes, root: int, what: str) -> bytes:
        """The root's message, on every rank."""
        length = torch.tensor([len(message) if self.rank == root else 0], device="cpu")
        data = _padded(message if self.rank == root else b"", int(self.combine(length, what)))
        self.broadcast_into(data, root, what)
        return data.numpy().tobytes()[: int(length)]

    def broadcast_into(self, buffer: torch.Tensor, root: int, what: str) -> None:
        self.check()
        self.wait(self._control.broadcast(buffer, root), what)

    def gather(self, message: bytes, what: str) -> list[bytes]:
        """Every rank's message, on every rank."""
        lengths = torch.zeros(self.size, dtype=torch.int64, device="cpu")
        lengths[self.rank] = len(message)
        mine = _padded(message, int(self.combine(lengths, what).max()))
        parts = [torch.empty_like(mine) for _ in range(self.size)]
        self.wait(self._control.gather_into(parts, mine), what)
        return [part[:n].numpy().tobytes() for part, n in zip(parts, lengths, strict=True)]

    def wait(self, work: Work, what: str) -> None:
        """Wait for an operation, or raise an error that says what it was and who is missing."""
        began, entered = time.monotonic(), time.perf_counter()
        try:
            reason = self._watch(work, what, began)
        except RuntimeError as error:
            reason = self._explain(error, began + self.timeout - 2 * BEAT_SECONDS)
        except BaseException as error:  # Ctrl-C: the other ranks cannot finish without this one.
            self.close(f"was interrupted by {type(error).__name__}")
            raise
        if reason:
            self._fail(what, reason)
        now = time.perf_counter()
        self.waited_seconds += now - entered
        if self.tracer is not None:
            self.tracer.waits.append((entered, now))

    def busy_clock(self) -> float:
        """A clock that stands still during waits."""
        return time.perf_counter() - self.waited_seconds

    def note(self, key: tuple[str, int], work: Work) -> None:
        if self.tracer is not None:
            self.tracer.issued(key, work)

    def end_trace(self, abandon: bool = False) -> None:
        tracer, self.tracer = self.tracer, None
        if tracer is not None:
            tracer.end(abandon)

    def check(self) -> None:
        if self._failure:
            raise self._error(self._failure)

    def close(self, reason: str = "") -> None:
        """Free the lanes without waiting for other ranks, and tell them the reason if any."""
        if os.getpid() != self._pid:
            return
        drain, self.before_closing = self.before_closing, None
        if drain is not None and not (reason or self._failure):
            try:
                drain()
            except RuntimeError as error:
                warnings.warn(f"The last update could not be finished. {error}", stacklevel=2)
        roll_call, self._roll_call = self._roll_call, None
        if roll_call is None:
            return
        self.end_trace(abandon=True)
        if reason:
            roll_call.announce(f"Rank {self.rank} {reason}")
        roll_call.leave()
        owned, self._owned, self._lanes = self._owned, [], {}
        cleanup.retire(owned, seconds=0 if reason or self._failure else 1)
        if self.rank == 0 and (reason or self._failure):
            cleanup.linger(self._store, 3 * BEAT_SECONDS)  # Until the others have read why.
        self._failure = (
            self._failure or f"These lanes are closed: rank {self.rank} {reason or 'closed them'}."
        )
        self._store = None

    def _lane(self, lane: int, buffer: torch.Tensor) -> Lane:
        self.check()
        return self._lanes[buffer.device.type][lane]

    def _meet(self, world: World) -> None:
        """Start a store on rank 0, listening on the job's interface alone, and bring all to it."""
        patience = timedelta(seconds=self.timeout)
        store, message = None, b""
        if self.rank == 0:
            listener = socket.create_server((self._address, 0), backlog=4096)
            port = listener.getsockname()[1]
            store = dist.TCPStore(
                self._address,
                port,
                is_master=True,
                timeout=patience,
                wait_for_workers=False,
                master_listen_fd=listener.detach(),
                use_libuv=torch.__version__ >= "2.13",  # Older ones may refuse a ready socket.
            )
            message = f"{self._address} {port}".encode()
        fix = "Every rank must build its optimizers, and call broadcasts, in the same order."
        try:
            host, number = world.share(message, self.timeout).decode().split()
        except TimeoutError:
            self._fail("Connecting", f"Not every rank came within {self.timeout:g} s. {fix}")
        store = store or self._connect(lambda: dist.TCPStore(host, int(number), timeout=patience))
        self._store = store
        roll_call = self._roll_call = RollCall(store, self.rank, self.size)
        if absent := self._connect(lambda: roll_call.assemble(self.timeout), extra=2):
            self._fail("Connecting", f"No word from {name_ranks(absent)}. {fix}")

    def _connect(self, call: Callable[[], T], extra: float = 0) -> T:
        try:
            return within(self.timeout + extra, call)
        except (TimeoutError, RuntimeError) as error:
            self._fail(
                f"Connecting over {self.interface} ({self._address})",
                f"{error}. If the ranks cannot reach each other there, set interface=.",
            )

    def _watch(self, work: Work, what: str, began: float) -> str:
        warn_at = min(WARN_SECONDS, self.timeout / 2)
        while not work.wait(BEAT_SECONDS):
            if (roll_call := self._roll_call) is None:
                return self._failure
            waited = time.monotonic() - began
            roll_call.beat(listen=waited > min(warn_at, self.timeout) - LISTEN_SECONDS)
            if roll_call.verdict:
                return roll_call.verdict
            if waited + 2 * BEAT_SECONDS >= self.timeout:  # Leaves time to tell the others.
                return f"No answer within timeout={self.timeout:g} s. {roll_call.missing()}"
            if waited > max(warn_at, LISTEN_SECONDS):
                warn_at = 2 * waited
                warnings.warn(
                    f"{what} has waited {waited:.0f} s on rank {self.rank}, and gives up at "
                    f"{self.timeout:g} s. {roll_call.missing()}",
                    stacklevel=2,
                )
        return ""

    def _explain(self, error: RuntimeError, deadline: float) -> str:
        """A broken connection may be to a rank that only gave up first, so ask who is missing."""
        if (roll_call := self._roll_call) is None:
            return self._failure
        deadline = min(deadline, time.monotonic() + LISTEN_SECONDS)
        while time.monotonic() < deadline:
            roll_call.beat(listen=True)
            if roll_call.verdict:
                return roll_call.verdict
            time.sleep(BEAT_SECONDS / 2)
        return f"A connection broke. {roll_call.missing()} ({str(error).splitlines()[0][:200]})"

    def _fail(self, what: str, reason: str) -> NoReturn:
        self._failure = f"{what} failed on rank {self.rank}. {reason}"
        cleanup.set_failed(True)
        if self._roll_call is not None:
            self._roll_call.announce(reason)
        self.close()
        raise self._error(self._failure)


def _padded(message: bytes, length: int) -> torch.Tensor:
    return torch.frombuffer(bytearray(message.ljust(max(length, 1))), dtype=torch.uint8)
