"""What the integrations share: our wrapper in DDP's place, and overlap where that is safe."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ascwfbp.base import log
from ascwfbp.compat import launchers
from ascwfbp.engine import Config
from ascwfbp.frontends.ddp.driver import Driver, held_by
from ascwfbp.frontends.ddp.options import OPTIONS, read_options
from ascwfbp.frontends.ddp.wrapper import DistributedDataParallel, driver_of, in_use
from ascwfbp.frontends.optimizer.optimizer import Optimizer, wrap
from ascwfbp.lanes import nccl_settings
from ascwfbp.report import Report
from ascwfbp.solver import Schedule
from ascwfbp.updates import check_memory, check_scope

KEYWORDS = (*OPTIONS, "overlap", "shard")


class Door:
    """The wrapper alone gives DDP's result with any optimizer. An `Optimizer` adds the overlap."""

    def __init__(self, overlap: bool = True, shard: bool = False, **options: Any) -> None:
        if not isinstance(overlap, bool):
            raise TypeError(f"overlap is a {type(overlap).__name__}. Here, give True or False.")
        self._options = read_options(options)
        self._config = Config(sync="use", overlap=overlap, shard=shard, **self._options)
        self._models: list[weakref.ref[DistributedDataParallel]] = []  # A script may free them.
        nccl_settings.prepare(self._config.interface)

    @property
    def wrappers_options(self) -> dict[str, Any]:
        return {n: v for n, v in self._options.items() if not _needs_an_optimizer(v)}

    @property
    def models(self) -> list[DistributedDataParallel]:
        return [model for alive in self._models if (model := alive()) is not None]

    @property
    def optimizers(self) -> list[Any]:
        """Ours, of those that average the models' gradients."""
        drivers = filter(None, map(driver_of, self.models))
        return [optimizer for driver in drivers for optimizer in driver.optimizers]

    def add(self, model: DistributedDataParallel) -> None:
        if model not in self.models:
            self._models.append(weakref.ref(model))

    @contextlib.contextmanager
    def in_place_of_ddp(self) -> Iterator[None]:
        """For a framework that looks up `torch.nn.parallel.DistributedDataParallel` to call it."""
        ours, names = DistributedDataParallel, vars(nn.parallel)
        before = names["DistributedDataParallel"], ours.defaults
        names["DistributedDataParallel"] = ours
        ours.defaults = {**ours.defaults, **self.wrappers_options}
        try:
            yield
        finally:
            names["DistributedDataParallel"], ours.defaults = before

    def take(self, model: DistributedDataParallel, optimizers: Sequence[Any]) -> list[Any]:
        """A collective, given all of a model's optimizers. Returns those to use instead."""
        driver, first = driver_of(model), optimizers[0]
        if model.process_group.size() == 1 or not self._config.splits_update:
            return list(optimizers)
        if driver is None:
            self.do_without(model, "torch's DDP runs the model")
        elif len(optimizers) > 1:
            self.do_without(model, "the model has several optimizers")
            driver.take_back("several optimizers")
        elif isinstance(first, Optimizer):
            pass
        elif obstacle := self._obstacle(driver, first):
            self.do_without(model, obstacle)
            driver.take_back("a new optimizer")
        else:
            return [self._wrap(driver, first)]
        return list(optimizers)

    def do_without(self, model: DistributedDataParallel, obstacle: str) -> None:
        config = self._config
        if config.shard or _needs_an_optimizer(config.schedule):
            what = "shard=True" if config.shard else "This schedule"
            raise ValueError(f"{what} cannot be used, since {obstacle}. Leave it out.")
        if config.overlap and model.process_group.rank() == 0 < model.process_group.size() - 1:
            log.say(f"nothing overlaps the next forward, since {obstacle}")

    def flush(self) -> None:
        for optimizer in self.optimizers:
            optimizer.flush()

    def consolidate(self) -> None:
        """A collective with `shard=True`, before the optimizers' state is saved."""
        for optimizer in self.optimizers if self._config.shard else ():
            optimizer.consolidate_state_dict()

    def _wrap(self, driver: Driver, plain: torch.optim.Optimizer) -> Optimizer:
        for earlier in driver.optimizers:
            earlier.close()
        options = {**driver.options, **self._options}
        config = replace(self._config, **options, has_deputy=True, is_implicit=True)
        names = {parameter: name for name, parameter in driver.tensors().items()}
        module = driver.tensors.module if config.overlap else None
        optimizer = wrap(Optimizer, plain, names, config, module, driver.find_world)
        driver.offer(optimizer._ascwfbp)
        return optimizer

    def _obstacle(self, driver: Driver, optimizer: torch.optim.Optimizer) -> str:
        driver.tensors.refresh()
        held, trained = held_by(optimizer), driver.tensors.trained()
        if not set(trained.values()) <= held <= set(driver.tensors().values()):
            return "the optimizer holds other parameters than the model trains"
        try:
            check_scope(optimizer, self._config.shard)
        except ValueError:
            return f"{type(optimizer).__name__} is not known to allow an update in parts"
        try:
            check_memory(trained, self._config.shard)
        except ValueError:
            return "two parameters share their memory"
        return ""


class WithPlan:
    """The wrapper's members, for a class that has a door. Of several that train, the last's."""

    _ascwfbp: Door

    @property
    def schedule(self) -> Schedule | None:
        """The schedule in force. Its `step_seconds` is None until the profile has been taken."""
        return next((model.schedule for model in reversed(in_use(self._ascwfbp.models))), None)

    @property
    def tuning(self) -> bool:
        """Whether the job is still profiling, or timing candidates for its schedule."""
        return any(model.tuning for model in in_use(self._ascwfbp.models))

    def report(self) -> Report:
        """Where the time of a step goes, and what would help. Any rank may call it alone."""
        if not (models := in_use(self._ascwfbp.models)):
            raise RuntimeError(
                "There is no report, since this process has trained no model with other ranks. "
                "Ask after training, and only if ascwfbp.size() > 1. Of ranks that were spawned, "
                "ask in one, or set ASCWFBP_REPORT."
            )
        return models[-1].report()


def door_from(keywords: dict[str, Any]) -> Door:
    """Takes ours out of a framework's."""
    return Door(**{name: keywords.pop(name) for name in KEYWORDS if name in keywords})


def require_all_ranks(framework: str, ranks: int, cpu_fix: str) -> None:
    """A framework that has not understood the launcher trains each rank alone, on the same data."""
    if ranks == 1 and (launch := launchers.find_launch()) and launch.several:
        fix = f"On CPUs, {cpu_fix}" if "LOCAL_RANK" in os.environ else "Launch with torchrun"
        raise RuntimeError(
            f"The launcher started several ranks ({launch}), but {framework} sees one, so each "
            f"would train alone on the same batches. {fix}."
        )


def _needs_an_optimizer(option: object) -> bool:
    return isinstance(option, Schedule) and (option.overlaps or option.sharded)
