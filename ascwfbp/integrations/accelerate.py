"""Accelerate's `Accelerator`, on our engine."""

from __future__ import annotations

import contextlib
import warnings
import weakref
from typing import Any

import accelerate
import torch

from ascwfbp.base.errors import MismatchError
from ascwfbp.compat.grad_attribute import unwatched
from ascwfbp.frontends.ddp.driver import held_by
from ascwfbp.frontends.ddp.wrapper import DistributedDataParallel
from ascwfbp.integrations.door import Door, WithPlan, door_from, require_all_ranks

NOT_DDP = ("DEEPSPEED", "FSDP", "MEGATRON_LM", "XLA")


class Accelerator(WithPlan, accelerate.Accelerator):  # type: ignore[misc]
    """It takes Accelerate's arguments, and as keywords the wrapper's, `overlap` and `shard`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        door = door_from(kwargs)
        super().__init__(*args, **kwargs)
        self._open(door, "Accelerate", "pass cpu=True")

    def _open(self, door: Door, framework: str, cpu_fix: str) -> None:
        self._ascwfbp = door
        self._paired = weakref.WeakKeyDictionary[DistributedDataParallel, list[weakref.ref[Any]]]()
        require_all_ranks(framework, self.num_processes, cpu_fix)
        if (kind := self.distributed_type.value) in NOT_DDP and self.is_main_process:
            warnings.warn(
                f"ascwfbp takes DDP's place, so with {kind} it does nothing.", stacklevel=3
            )

    def prepare_model(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        with self._ascwfbp.in_place_of_ddp():
            prepared = super().prepare_model(model, *args, **kwargs)
        for module in prepared.modules():  # It may have been compiled.
            if isinstance(module, DistributedDataParallel):
                self._ascwfbp.add(module)
        self._pair()
        return prepared

    def prepare_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super().prepare_optimizer(*args, **kwargs)
        self._pair()
        return prepared

    def prepare_scheduler(self, scheduler: Any) -> Any:
        """Accelerate finds a scheduler's optimizer by identity, and so would miss ours."""
        prepared = super().prepare_scheduler(scheduler)
        groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", None)
        if own := [optimizer for optimizer in self._optimizers if optimizer.param_groups is groups]:
            prepared.optimizers = own
        return prepared

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        """Accelerate's own reads every gradient, and so would wait for the whole mean."""
        if self._ascwfbp.optimizers and self.sync_gradients:
            self.unscale_gradients()
            return torch.nn.utils.clip_grad_norm_(list(parameters), max_norm, norm_type)
        with self._as_under_ddp():
            return super().clip_grad_norm_(parameters, max_norm, norm_type)

    def clip_grad_value_(self, *args: Any, **kwargs: Any) -> Any:
        with self._as_under_ddp():
            return super().clip_grad_value_(*args, **kwargs)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        try:
            self._ascwfbp.consolidate()
        except MismatchError as error:
            raise MismatchError(
                f"With shard=True, every rank calls save_state(). {error}"
            ) from None
        return super().save_state(*args, **kwargs)

    def _pair(self) -> None:
        """Models and optimizers may be prepared in any order."""
        for model in self._ascwfbp.models:
            parameters = set(model.parameters())
            outers = [each for each in self._optimizers if held_by(each) & parameters]
            if not outers or self._paired.get(model) == list(map(weakref.ref, outers)):
                continue
            self._paired[model] = list(map(weakref.ref, outers))
            inners = self._ascwfbp.take(model, [outer.optimizer for outer in outers])
            for outer, inner in zip(outers, inners, strict=True):
                if inner is not outer.optimizer:
                    type(outer).__init__(outer, inner, outer.device_placement, outer.scaler)

    def _as_under_ddp(self) -> contextlib.AbstractContextManager[None]:
        """Between the passes of a step, `.grad` is this rank's own."""
        return contextlib.nullcontext() if self.sync_gradients else unwatched()
