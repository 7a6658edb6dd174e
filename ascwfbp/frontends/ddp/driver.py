"""The state and the work behind one wrapper: its lanes, and whose engine averages its gradients."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from typing import Any, Protocol

import torch
import torch.distributed as dist

from ascwfbp.compat.torch_private import default_store
from ascwfbp.compiler.fusing import Fusing
from ascwfbp.engine import Engine
from ascwfbp.frontends.ddp.averager import Averager, Hold
from ascwfbp.frontends.ddp.buffers import Buffers
from ascwfbp.frontends.ddp.options import Options, wrappers_config
from ascwfbp.frontends.ddp.parameters import Tensors
from ascwfbp.frontends.reports import Reports
from ascwfbp.lanes import Lanes
from ascwfbp.lanes.world import World, group_world
from ascwfbp.solver import Schedule


class Taker(Protocol):
    """An `Optimizer`'s side. It can do all that the wrapper's engine does, and also overlap."""

    engine: Engine
    reports: Reports
    fusing: Fusing

    @property
    def wrapper(self) -> torch.optim.Optimizer: ...

    def step_aside(self, reason: str) -> None: ...


class Driver:
    """It does not keep the wrapper alive, since dropping that closes it.

    A copy of a wrapper may be made on one rank alone, so it connects only once it trains. An
    engine always waits for that, since on NCCL an idle one would cost the others their overlap.
    """

    def __init__(self, tensors: Tensors, group: dist.ProcessGroup, options: Options) -> None:
        self.tensors, self.options = tensors, options
        self.lanes: Lanes | None = None
        self.buffers: Buffers | None = None
        self.averager: Averager | None = None  # None too while optimizers have the gradients.
        self.is_connected = False
        self.buffers_are_due = True  # Whether the last training forward was outside `no_sync()`.
        self._group, self._config = group, wrappers_config(options)
        self._takers: weakref.WeakSet[Taker] = weakref.WeakSet()  # Replaced ones too.
        # One that the script dropped would be collected at another moment on each rank.
        self._kept: dict[Taker, torch.optim.Optimizer] = {}
        self._have_changed = False  # Since they were last seen to hold all that trains.
        self._hold = Hold()
        self.find_world = functools.partial(group_world, group)

    @property
    def in_charge(self) -> Averager | Taker | None:
        return next(reversed(self._kept), self.averager)

    @property
    def schedule(self) -> Schedule | None:
        if (sender := self.in_charge) is not None:
            return sender.engine.schedule or sender.reports.last_schedule
        return self._config.schedule if isinstance(self._config.schedule, Schedule) else None

    @property
    def tuning(self) -> bool:
        if (sender := self.in_charge) is not None:
            return sender.engine.tuning
        return self.schedule is None and self._group.size() > 1

    @property
    def optimizers(self) -> list[Any]:
        return [kept for taker, kept in self._kept.items() if not taker.engine.sender.closed]

    def connect(self) -> None:
        """A collective."""
        world, config = self.find_world(), self._config
        if world.size > 1:
            self.lanes = Lanes(world, config.timeout, config.interface)
            self.buffers = Buffers(self.lanes, default_store())
        self.is_connected = True

    def training_forward_begins(self) -> None:
        """A collective, if the gradients change hands."""
        self.tensors.refresh()
        if not self.is_connected and self.tensors.trained():
            self.connect()
        if self.is_connected:
            self._choose_engine()
        if self.averager is not None:
            self.averager.forward_began()

    def training_forward_ended(self, syncs: bool, outputs: Iterable[torch.Tensor]) -> None:
        self.buffers_are_due = syncs
        if self.averager is not None:
            self.averager.forward_ended(syncs, outputs)
        else:
            self._hold.only([] if syncs else [taker.engine for taker in self._takers])

    def offer(self, taker: Taker) -> None:
        """Before a training forward. If it has some of the parameters, it will average them."""
        if taker in self._takers or taker.engine.sender.is_alone:
            return
        theirs = _held_by(taker)
        if theirs.isdisjoint(self.tensors.module.parameters()):
            return
        if obstacle := self._obstacle(taker):
            raise ValueError(
                "The model is in ascwfbp.DistributedDataParallel, and its ascwfbp.Optimizer "
                f"cannot take over the gradients: {obstacle}, or use the plain optimizer."
            )
        self._takers.add(taker)
        self._kept = {old: kept for old, kept in self._kept.items() if not _held_by(old) <= theirs}
        self._kept[taker] = taker.wrapper
        self._have_changed = True

    def take_back(self, reason: str) -> None:
        """From the optimizers, which are plain ones from now on."""
        self._hold.only([])
        for taker in list(self._takers):
            taker.step_aside(reason)
        self._takers.clear()
        self._kept.clear()

    def close(self) -> None:
        self._hold.only([])
        if self.averager is not None:
            self.averager.close()
        if self.lanes is not None:
            self.lanes.close()

    def _choose_engine(self) -> None:
        if any(taker.engine.sender.closed for taker in self._kept):
            self._kept = {t: kept for t, kept in self._kept.items() if not t.engine.sender.closed}
            self._have_changed = True
        if self._have_changed:
            self._require_all_taken()
            self._have_changed = False
        if self._kept and self.averager is not None:
            self.averager.close()
            self.averager = None
        elif not self._kept and self.averager is None:
            lanes = self.lanes
            world = lanes and functools.partial(lanes.world_among, range(lanes.size))
            self.averager = Averager(self.tensors, self._config, world or (lambda: World(0, 1)))

    def _require_all_taken(self) -> None:
        taken = set[torch.Tensor]().union(*map(_held_by, self._kept))
        if taken and (left := [n for n, p in self.tensors.trained().items() if p not in taken]):
            raise ValueError(
                "The model is in ascwfbp.DistributedDataParallel, and its ascwfbp.Optimizer takes "
                f"over the gradients, but does not hold {left[0]!r}. Wrap every optimizer of the "
                "model or none, and freeze what none of them trains."
            )

    def _obstacle(self, taker: Taker) -> str:
        config, lanes, theirs = taker.engine.config, taker.engine.lanes, _held_by(taker)
        if lanes is not None and lanes.size != self._group.size():
            return f"it has {lanes.size} ranks, and the wrapper {self._group.size()}. Make them one"
        if config.op != "average":
            return f"it has op={config.op!r}, and the wrapper averages. Leave op out"
        ours = set(self.tensors().values())
        for name, parameter in self.tensors.module.named_parameters():
            if parameter in theirs and parameter not in ours:
                return (
                    f"it would average {name!r}, which DDP is told to ignore. Take that out of it"
                )
        for name, value in self.options.items():
            if getattr(config, name) != value:
                return f"only the wrapper was given this {name}=. Give it to the optimizer"
        return ""


def held_by(optimizer: torch.optim.Optimizer) -> set[torch.Tensor]:
    return {parameter for group in optimizer.param_groups for parameter in group["params"]}


def _held_by(taker: Taker) -> set[torch.Tensor]:
    return set(taker.engine.sender.find_parameters().values())
