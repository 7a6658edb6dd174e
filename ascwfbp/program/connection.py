"""The lanes that all programs of a process share, and what the ranks agree on them."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ascwfbp.base.errors import CommunicationError
from ascwfbp.compat import devices
from ascwfbp.engine.config import check_timeout
from ascwfbp.lanes import TRANSPORTS, Lanes
from ascwfbp.lanes.agreement import require_same
from ascwfbp.lanes.world import find_world
from ascwfbp.program.layouts import Local, Replicated
from ascwfbp.program.links import LANES, Link
from ascwfbp.program.nodes import Node
from ascwfbp.spread import clipping, marks
from ascwfbp.spread.lockstep import Lockstep
from ascwfbp.spread.marks import Kind, Mark

GRACE_SECONDS = 2.0
_open: dict[tuple[Any, ...], Connection] = {}


def connect(
    device: Any, transport: str | None, interface: str | None, timeout: float
) -> Connection:
    check_timeout(timeout)
    if transport is not None and transport not in TRANSPORTS:
        raise ValueError(f"transport is {transport!r}. Use one of {TRANSPORTS}.")
    try:
        place = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        reason = str(error).splitlines()[0]
        raise ValueError(f"device is {device!r}, which torch cannot use: {reason}") from None
    key = (place, transport, interface, timeout)
    if key not in _open or not _open[key].is_sound():
        _open[key] = Connection(*key)
    return _open[key]


class Connection:
    """In one process there are no lanes, and each agreement is with itself."""

    def __init__(
        self, device: torch.device, transport: str | None, interface: str | None, timeout: float
    ) -> None:
        self._world = world = find_world()
        self.rank, self.size, self.device = world.rank, world.size, device
        self.lanes = Lanes(world, timeout, interface) if world.size > 1 else None
        self.measured: dict[str, Any] = {}  # The tuner's, kept for the next program.
        self.numbers = itertools.count(1)  # For its executables.
        self._transport = transport
        self._trained: Any = WeakIdKeyDictionary()
        self._links: dict[tuple[int, ...], Link] = {}
        self.require_same({"device": device.type, "transport": str(transport)})
        self._lockstep = self.link(tuple(range(self.size))).lockstep
        marks.register(self)
        if self.lanes is not None and devices.is_gpu(device):  # A program's backward waits.
            devices.backward_on_callers_thread(self, True)

    def is_sound(self) -> bool:
        try:
            if self.lanes is not None:
                self.lanes.check()
        except CommunicationError:
            return False
        return self._world.is_current() and find_world().size == self.size

    def link(self, ranks: tuple[int, ...]) -> Link:
        """The first call is a collective among these ranks."""
        if ranks not in self._links:
            lanes = self.lanes.among(ranks) if self.lanes and len(ranks) > 1 else None
            count, lockstep = 1, None
            if self.lanes and lanes:
                count = lanes.open_up_to(self.device, LANES, self._transport, two_way=True)
                # Its own lane, as a rank that refuses a call votes instead.
                lockstep = Lockstep(Lanes(self.lanes.world_among(ranks), self.lanes.timeout))
            self._links[ranks] = Link(lanes, lockstep, count)
        return self._links[ranks]

    def note_trained(self, parameter: torch.Tensor, node: Node) -> None:
        """This input is the parameter, so the program makes its gradient."""
        if self._lockstep is None:
            return
        copies = len(node.ranks or range(self.size)) if node.layout == Replicated else 1
        kind = Kind.OWN if node.layout == Local else Kind.COPY if copies == self.size else Kind.PART
        self._trained[parameter] = kind, copies, self._lockstep
        clipping.help_torch()

    def marks(self) -> list[Mark]:
        return [Mark(parameter, *rest) for parameter, rest in self._trained.items()]

    def require_same(self, facts: dict[str, str]) -> None:
        if self.lanes is not None:
            require_same(self.lanes, facts, "Build the same programs on every rank, in one order.")

    def gather(self, value: Any, what: str) -> list[Any]:
        """Every rank's JSON value."""
        if self.lanes is None:
            return [value]
        return self.lanes.pool(value, what)

    def slowest(self, seconds: float) -> float:
        """Also a barrier."""
        return self.lanes.slowest(seconds, "Timing a program") if self.lanes else seconds

    def refuse(self, problem: str) -> ValueError:
        """This rank will not make a call. Unless all refuse it, the others must not wait for it."""
        if self.lanes is not None:
            try:
                vote = self.lanes.sum_now(torch.zeros(1, dtype=torch.int32, device="cpu"))
                unanimous = vote.wait(GRACE_SECONDS)
            except RuntimeError:
                unanimous = False
            if not unanimous:
                self.lanes.close(f"refused its inputs to a program: {problem}")
        return ValueError(problem)
