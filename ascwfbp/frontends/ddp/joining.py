"""The wrapper's part in torch's `Join`: a rank without data answers each forward and round.

Everything happens on the script's thread and in the others' order, as NCCL needs.
"""

from __future__ import annotations

import enum
import functools
import gc

import torch
from torch.distributed.algorithms.join import Joinable, JoinHook

from ascwfbp.base.errors import MismatchError
from ascwfbp.frontends import catching_up
from ascwfbp.frontends.averages import refuse_stale
from ascwfbp.frontends.ddp.driver import Driver
from ascwfbp.lanes import Lanes
from ascwfbp.lanes.agreement import require_same
from ascwfbp.safeguards import neighbours

WHAT = "Standing in under join()"


class Event(enum.IntFlag):
    """What a rank with data is about to do. One that has joined says 0."""

    FORWARD = enum.auto()
    WITH_BUFFERS = enum.auto()
    SYNCS = enum.auto()
    ROUND = enum.auto()


def announce(lanes: Lanes, mine: Event) -> tuple[Event, list[int]]:
    """A collective. Returns what the ranks with data do, and which they are."""
    said = torch.zeros(lanes.size, dtype=torch.float64, device="cpu")
    said[lanes.rank] = int(mine)
    lanes.wait(lanes.sum_now(said), WHAT)
    active = {rank: Event(int(event)) for rank, event in enumerate(said.tolist()) if event}
    if len(set(active.values())) > 1:
        raise MismatchError(
            "Under join() the ranks that have data run unlike forwards and backward passes. Give "
            "them the same passes, in and outside no_sync()."
        )
    return next(iter(active.values())), list(active)


def before_forward(driver: Driver, event: Event, divides_by_all: bool) -> int:
    """A collective. Returns the rank whose buffers count."""
    assert driver.lanes is not None and driver.averager is not None
    driver.averager.announce = functools.partial(_before_round, driver.lanes, divides_by_all)
    return max(announce(driver.lanes, event)[1])


def _before_round(lanes: Lanes, divides_by_all: bool) -> float:
    _, active = announce(lanes, Event.ROUND)
    return 1.0 if divides_by_all else lanes.size / len(active)


def take_gradients(driver: Driver) -> None:
    """In place of `training_forward_begins`. Only the wrapper's own engine can be stood in for."""
    driver.take_back("join() on the model")
    driver.training_forward_begins()


class StandIn(JoinHook):  # type: ignore[misc]
    def __init__(self, driver: Driver, shares_buffers: bool) -> None:
        self._driver, self._shares_buffers = driver, shares_buffers
        self._next: tuple[Event, list[int]] | None = None  # A forward that came before any round.
        self._missed = 0
        neighbours.begin()

    def main_hook(self) -> None:
        """For one forward of the others, and the round that follows it."""
        driver = self._driver
        take_gradients(driver)
        lanes, buffers, averager = driver.lanes, driver.buffers, driver.averager
        assert lanes is not None and buffers is not None and averager is not None
        (event, active), self._next = self._next or announce(lanes, Event(0)), None
        if Event.WITH_BUFFERS in event:
            buffers.share(driver.tensors.buffers(), max(active), is_due=False)
        if Event.SYNCS in event:
            if (after := announce(lanes, Event(0)))[0] is Event.ROUND:
                averager.engine.stand_in()
                self._missed += 1
            else:
                self._next = after

    def post_hook(self, is_last_joiner: bool) -> None:
        """torch's sends only weights and buffers, after which momentum would part the ranks."""
        driver, missed, self._missed = self._driver, self._missed, 0
        if (lanes := driver.lanes) is None or driver.buffers is None:
            return
        rows = lanes.pool([is_last_joiner, missed], "Joining")
        source = max(rank for rank, (is_last, _) in enumerate(rows) if is_last)
        driver.buffers_are_due = True
        if self._shares_buffers:
            driver.buffers.share(driver.tensors.buffers(), source)
        if (averager := driver.averager) is None:
            return
        averager.averages.loop_ended()
        if any(rounds for _, rounds in rows):
            catching_up.send_frozen(lanes, driver.tensors(), source)
            averager.engine.catch_up(source)
            _send_optimizers(lanes, list(driver.tensors().values()), source)
            refuse_stale(averager.averages.send(lanes, source, is_behind=missed > 0))


def _send_optimizers(lanes: Lanes, parameters: list[torch.Tensor], source: int) -> None:
    """Those that have state on the source. One that is itself joinable sees to its own."""
    gc.collect()  # A dropped one must be gone on every rank, or on none.
    found = neighbours.search(torch.optim.Optimizer, *catching_up.COMPANIONS)
    places = {parameter: place for place, parameter in enumerate(parameters)}
    ours: dict[int, tuple[list[int], torch.optim.Optimizer]] = {}
    for optimizer in (each for each in found if isinstance(each, torch.optim.Optimizer)):
        groups = vars(optimizer).get("param_groups", ())  # A framework's wrapper has none there.
        if held := [places[p] for group in groups for p in group["params"] if p in places]:
            ours[id(groups)] = held, optimizer
    if any(isinstance(optimizer, Joinable) for _, optimizer in ours.values()):
        return
    ordered = sorted(ours.values(), key=lambda pair: (pair[0], type(pair[1]).__name__))
    names = {"the list of optimizers": str([type(optimizer).__name__ for _, optimizer in ordered])}
    require_same(lanes, names, "Build the same ones on every rank, so that join() can send them.")
    for _, optimizer in ordered:
        catching_up.send_optimizer(lanes, optimizer, found, source)
