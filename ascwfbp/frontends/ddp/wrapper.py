"""The class that scripts hold, which keeps the contract of torch's DDP."""

# mypy: allow-untyped-calls

from __future__ import annotations

import os
import warnings
import weakref
from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import nn
from torch.distributed.algorithms.join import Join

from ascwfbp.compiler import Fusion
from ascwfbp.frontends.ddp import joining
from ascwfbp.frontends.ddp.driver import Driver
from ascwfbp.frontends.ddp.joining import Event
from ascwfbp.frontends.ddp.options import Options, read_options, wrappers_config
from ascwfbp.frontends.ddp.parameters import Tensors
from ascwfbp.frontends.ddp.torch_private import WithoutReducer
from ascwfbp.frontends.reports import ALONE, NO_PROFILE
from ascwfbp.lanes import nccl_settings
from ascwfbp.report import Report
from ascwfbp.solver import Schedule


class DistributedDataParallel(WithoutReducer):
    """Wraps a module so that `.grad` is the mean over the ranks when backward returns.

    It takes the place of torch's class, whose arguments come first, and building it is a
    collective. The keywords below mean what they do for `Optimizer`.
    """

    defaults: ClassVar[Options] = {}  # For those that a script or a framework builds unaware.
    built: ClassVar[list[weakref.ref[DistributedDataParallel]]] = []
    _ascwfbp: Driver

    def __init__(
        self,
        module: nn.Module,
        *args: Any,
        schedule: str | os.PathLike[str] | Schedule | None = None,
        lanes: int | None = None,
        transport: str | None = None,
        interface: str | None = None,
        timeout: float | None = None,
        wire: str | None = None,
        **kwargs: Any,
    ) -> None:
        if split := sorted({"overlap", "shard"} & kwargs.keys()):
            raise TypeError(
                f"{split[0]}= changes how the optimizer steps, so give it to that: "
                f"ascwfbp.Optimizer(optimizer, model.named_parameters(), {split[0]}=...)."
            )
        given: dict[str, Any] = {"schedule": schedule, "lanes": lanes, "transport": transport}
        given |= {"interface": interface, "timeout": timeout, "wire": wire}
        self._ascwfbp_options = {**self.defaults, **read_options(given)}
        nccl_settings.prepare(wrappers_config(self._ascwfbp_options).interface)
        super().__init__(module, *args, **kwargs)
        self.built.append(weakref.ref(self))
        if "_ascwfbp" in vars(self):
            self._ascwfbp.connect()
        elif not self.is_torchs:  # torch has returned early, as it needs no reducer.
            self._leave_to_torch(self.obstacle())

    @property
    def schedule(self) -> Schedule | None:
        """The schedule in force. Its `step_seconds` is None until the profile has been taken."""
        return None if self.is_torchs else self._ascwfbp.schedule

    @property
    def tuning(self) -> bool:
        """Whether the job is still profiling, or timing candidates for its schedule."""
        return not self.is_torchs and self._ascwfbp.tuning

    @property
    def fusion(self) -> Fusion | None:
        """The regions that were chosen for a model under `ascwfbp.compile`."""
        sender = None if self.is_torchs else self._ascwfbp.in_charge
        return sender.fusing.result if sender else None

    def report(self) -> Report:
        """Where the time of a step goes, and what would help. Any rank may call it alone."""
        if self.is_torchs:
            raise RuntimeError("There is no report, since torch's DDP has taken over.")
        if self.process_group.size() == 1:
            raise RuntimeError(ALONE)
        if (sender := self._ascwfbp.in_charge) is None:
            raise RuntimeError(NO_PROFILE)
        return sender.reports.report(sender.engine.planner)

    def register_comm_hook(self, state: object, hook: Any) -> None:
        self.give_up("a communication hook")
        super().register_comm_hook(state, hook)

    def join_hook(self, **kwargs: Any) -> Any:
        if self.is_torchs:
            return super().join_hook(**kwargs)
        self._divides_by_all = kwargs.get("divide_by_initial_world_size", True)
        return joining.StandIn(self._ascwfbp, self.broadcast_buffers)

    def __getstate__(self) -> dict[str, Any]:
        """Lanes belong to one process. A copy connects when it first trains."""
        state: dict[str, Any] = super().__getstate__()
        state.pop("_ascwfbp", None)
        return state

    # What `WithoutReducer` asks for.

    def begin(self) -> None:
        if reason := self.obstacle():
            return self._leave_to_torch(reason)
        tensors = Tensors(self.module, self.parameters_to_ignore)
        driver = self._ascwfbp = Driver(tensors, self.process_group, self._ascwfbp_options)
        self.reducer.prepare = driver.training_forward_ended
        weakref.finalize(self, driver.close).atexit = False  # The lanes see to that.

    def give_up(self, reason: str) -> None:
        if not self.is_torchs:
            self._ascwfbp.take_back(reason)
            self._ascwfbp.close()
            self._leave_to_torch(reason)
            self.build_reducer()

    def before_forward(self) -> None:
        driver, trains = self._ascwfbp, torch.is_grad_enabled()
        Join.notify_join_context(self)  # First: a rank without data does nothing until then.
        if self.is_joining():
            joining.take_gradients(driver)
        elif trains:
            driver.training_forward_begins()
        if driver.buffers is None:
            return
        due = driver.buffers_are_due if trains else self.require_forward_param_sync
        buffers = driver.tensors.buffers() if due and self.broadcast_buffers else []
        root = 0
        if self.is_joining():
            event = Event.FORWARD | (Event.WITH_BUFFERS if buffers else 0)
            event |= Event.SYNCS if trains and self.require_backward_grad_sync else 0
            root = joining.before_forward(driver, event, self._divides_by_all)
        if buffers and (trains or self.is_joining()):
            driver.buffers.share(buffers, root, self.require_forward_param_sync)
        elif buffers:
            driver.buffers.share_if_others_come(buffers)

    def after_forward(self, outputs: Iterable[torch.Tensor]) -> None:
        trains = torch.is_grad_enabled()
        self.require_forward_param_sync = trains and self.require_backward_grad_sync
        if trains:
            self._ascwfbp.training_forward_ended(self.require_backward_grad_sync, outputs)

    def _leave_to_torch(self, reason: str) -> None:
        self.is_torchs = True
        if self.process_group.rank() == 0:
            ignored = "".join(f", {name}=" for name in self._ascwfbp_options)
            warnings.warn(
                f"ascwfbp cannot do {reason}, so torch's DDP runs this model, and gains nothing"
                f"{f' from {ignored[2:]}' if ignored else ''}.",
                stacklevel=4,
            )


def alive() -> list[DistributedDataParallel]:
    """This process's wrappers, in the order in which they were built."""
    return [model for find in DistributedDataParallel.built if (model := find())]


def in_use(models: Iterable[DistributedDataParallel]) -> list[DistributedDataParallel]:
    """Without those that only evaluate, such as a teacher. Before any has trained, all."""
    every = list(models)
    return [model for model in every if model.is_torchs or model._ascwfbp.in_charge] or every


def driver_of(module: nn.Module) -> Driver | None:
    """None unless it is our wrapper, and torch's has not taken over."""
    is_ours = isinstance(module, DistributedDataParallel) and not module.is_torchs
    return vars(module)["_ascwfbp"] if is_ours else None
