"""Lets a rank that has run out of data stand in with zeros until the others finish."""

from __future__ import annotations

import contextlib
import functools
import gc
import weakref
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, NamedTuple, TypeVar

import torch
from torch.nn.parallel import DistributedDataParallel

from ascwfbp.base.deadlines import in_background
from ascwfbp.compat import devices, horovod_support, torch_private
from ascwfbp.engine import Engine
from ascwfbp.frontends import catching_up
from ascwfbp.frontends.averages import Averages, refuse_stale
from ascwfbp.frontends.ddp import wrapper
from ascwfbp.lanes.world import rank
from ascwfbp.safeguards import neighbours
from ascwfbp.safeguards.beside_ddp import BesideDDP
from ascwfbp.safeguards.replicas import Replicas

T = TypeVar("T")
Optimizer = torch.optim.Optimizer
CAUSE_SECONDS = 5.0  # How much later than DDP we may learn of a fault.


class Member(NamedTuple):
    """What `join` needs of one distributed optimizer."""

    engine: Engine
    replicas: Replicas
    beside: BesideDDP
    averages: Averages


_live = weakref.WeakKeyDictionary[Optimizer, Member]()


def join() -> int:
    """Call on every rank once its data ends. Returns a rank that was among the last to finish.

    Until all have called it, this rank adds zeros to each step, and the divisor stays the number
    of ranks. Then parameters, optimizer state, LR schedulers, gradient scalers and torch's weight
    averages are brought up to date from the last.
    """
    gc.collect()  # A dropped optimizer must be gone on every rank, or on none.
    for member in list(_live.values()):
        member.beside.refuse_join()
    _refuse_wrappers()
    live = [pair for pair in list(_live.items()) if not pair[1].engine.sender.closed]
    # The other ranks may step their optimizers in any order, so each is served by a thread.
    # Connecting is not: it must happen in one order.
    for _, member in live:
        member.engine.sender.ensure_connected()
    live = [(optimizer, member) for optimizer, member in live if member.engine.lanes]
    others = [_in_background(member.engine.stand_in) for _, member in live[1:]]
    missed = [_count(live[0][1].engine.stand_in)] if live else []
    futures.wait(others)  # Their own waits have deadlines.
    return _catch_up_all(live, missed + [future.result() for future in others])


def register(optimizer: Optimizer, member: Member) -> None:
    """Have `join` serve this optimizer, and also Horovod's and DDP's, which serve only them."""
    _live[optimizer] = member
    _help_torch()
    if (hvd := horovod_support.loaded()) is not None:
        hvd.join = _horovod_join


def _refuse_wrappers() -> None:
    """Their forwards may wait for every rank too. One beside another model's optimizer is left."""
    for driver in filter(None, map(wrapper.driver_of, wrapper.alive())):
        if driver.lanes is not None and (driver.optimizers or not _live):
            raise RuntimeError(
                "The model is in ascwfbp.DistributedDataParallel, for which join() cannot stand "
                "in. Leave it out, and put the loop inside `with model.join():`."
            )


def _horovod_join(device: int = -1) -> int:
    handle = horovod_support.start_join(device)
    join()
    return int(horovod_support.loaded().synchronize(handle))


@functools.cache
def _help_torch() -> None:
    torch_private.around_joining(_during_ddps_join)


@contextlib.contextmanager
def _during_ddps_join(joinables: list[Any], device: torch.device) -> Iterator[Callable[..., Any]]:
    """DDP stands in for the gradients and sends the weights, but leaves all else as it was."""
    ddps = [each for each in joinables if isinstance(each, DistributedDataParallel)]
    if ddps and _live:
        gc.collect()
    for ddp in ddps:
        neighbours.announce(ddp)  # This rank may have had no batch at all.
    live = [pair for pair in list(_live.items()) if any(map(pair[1].beside.serves, ddps))]
    standing_in = [_in_background(member.beside.stand_in) for _, member in live]
    yield functools.partial(_unless_ours_fail, standing_in, device)
    _catch_up_all(live, [future.result() for future in standing_in])


def _unless_ours_fail(
    standing_in: list[futures.Future[int]], device: torch.device, call: Callable[[], T]
) -> T:
    """Ranks that have raised never come to DDP's next collective, which cannot say why."""
    if not standing_in:
        return call()

    def on_device() -> T:
        devices.select(device)
        return call()

    theirs = in_background(on_device)
    waiting: set[futures.Future[Any]] = {theirs, *standing_in}
    while not theirs.done() and not any(f.done() and f.exception() for f in standing_in):
        waiting = futures.wait(waiting, return_when=futures.FIRST_COMPLETED).not_done
    if theirs.done() and theirs.exception():
        futures.wait(standing_in, CAUSE_SECONDS, futures.FIRST_EXCEPTION)
    for future in filter(futures.Future.done, standing_in):
        future.result()
    return theirs.result()


def _count(stand_in: Callable[[], bool]) -> int:
    """Returns the number of rounds that this rank sat out."""
    return sum(iter(stand_in, False))


def _in_background(stand_in: Callable[[], bool]) -> futures.Future[int]:
    return in_background(functools.partial(_count, stand_in))


def _catch_up_all(live: list[tuple[Optimizer, Member]], missed: list[int]) -> int:
    if not live:
        return rank()
    for _, member in live:
        member.averages.loop_ended()
    # Only now, so that a copy of an average does not count as updated.
    companions = neighbours.search(*catching_up.COMPANIONS)
    stale: set[int] = set()
    last = [
        _catch_up(*pair, companions, stale, [rounds, sum(missed)])
        for pair, rounds in zip(live, missed, strict=True)
    ]
    refuse_stale(sorted(stale))  # Last, so that a script that catches it has everything else.
    return last[0]


def _catch_up(
    optimizer: Optimizer, member: Member, companions: list[Any], stale: set[int], missed: list[int]
) -> int:
    """`missed` counts this optimizer's rounds, and all optimizers'."""
    engine, replicas, beside, averages = member
    sender = engine if beside.lanes is None else beside
    lanes = sender.lanes
    assert lanes is not None
    rows = lanes.pool([*missed, rank()], "Joining")
    source = min(range(lanes.size), key=lambda other: rows[other][:2])
    if any(row[0] for row in rows):
        copies = replicas.masters.copies()  # The script has missed its chances to renew them.
        if replicas.freeze_alike:
            catching_up.send_frozen(lanes, engine.sender.parameters, source)
        sender.catch_up(source)
        for master, copy in copies.items():
            copy.detach().copy_(master.detach())
        catching_up.send_optimizer(lanes, optimizer, companions, source)
        stale.update(averages.send(lanes, source, is_behind=missed[0] > 0))
    return int(rows[source][2])
