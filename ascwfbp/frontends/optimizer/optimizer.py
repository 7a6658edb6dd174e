"""The class that scripts hold, which keeps Horovod's and torch's contracts for optimizers."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any, cast

import torch

from ascwfbp.compat import horovod_support, torch_private
from ascwfbp.compiler import Fusion
from ascwfbp.engine.config import DEFAULT_TIMEOUT, Config, check_passes, read_schedule
from ascwfbp.frontends import horovod
from ascwfbp.frontends.broadcast import broadcast_optimizer_state
from ascwfbp.frontends.optimizer.adapter import Adapter
from ascwfbp.frontends.optimizer.parameters import Parameters
from ascwfbp.lanes.world import World, find_world
from ascwfbp.report import Report
from ascwfbp.solver import Schedule
from ascwfbp.updates import check_model, check_scope, refuse_pieces


class Optimizer(torch.optim.Optimizer):
    """Wraps an optimizer so that it steps on the gradients of all ranks.

    It takes the place of `hvd.DistributedOptimizer`, whose arguments come first, and building it
    is a collective. The result is also an instance of the wrapped optimizer's class.

    Args:
        schedule: A strategy's name, the path of a saved schedule, or a `Schedule`.
        lanes: How many all-reduces may run at once. By default the solver chooses.
        transport: "gloo", "mpi" or "nccl". By default NCCL if each rank has a GPU, else Gloo.
        interface: The network interface to use. By default, the launcher's choice.
        timeout: The longest wait for the other ranks, in seconds.
        sync: When `.grad` becomes the mean: at its first "use", at "step", or after "backward".
        overlap: The model. Updates may then finish during its next forward.
        shard: Whether each rank updates, and keeps state for, only its part of the parameters.
        wire: "exact", or what gradients are rounded to on the link: "bf16", "int8" or "int4".
            "auto" rounds each group only as far as it pays, and to no fewer than 8 bits.
    """

    _ascwfbp: Adapter

    def __new__(
        cls,
        optimizer: torch.optim.Optimizer,
        named_parameters: Iterable[tuple[str, torch.Tensor]] | None = None,
        compression: Any = None,
        backward_passes_per_step: int = 1,
        op: Any = None,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        groups: int | list[list[torch.Tensor]] | None = None,
        sparse_as_dense: bool = False,
        process_set: Any = None,
        *,
        schedule: str | os.PathLike[str] | Schedule = "optimal",
        lanes: int | None = None,
        transport: str | None = None,
        interface: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        sync: str = "use",
        overlap: torch.nn.Module | None = None,
        shard: bool = False,
        wire: str = "exact",
    ) -> Optimizer:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"Expected a torch optimizer, but got {type(optimizer).__name__}.")
        if isinstance(optimizer, Optimizer) or type(optimizer).__module__.startswith("horovod."):
            raise TypeError("This optimizer is distributed already. Wrap the plain one.")
        if num_groups != 0:
            warnings.warn("`num_groups` has been replaced by `groups`.", DeprecationWarning, 2)
            groups = num_groups if groups is None else groups
        horovod.check_groups(groups)
        pairs = None if named_parameters is None else list(named_parameters)
        names = horovod.read_names(pairs, optimizer)
        config = Config(
            op=horovod.read_op(op),
            predivide=gradient_predivide_factor,
            compression=None if horovod_support.is_no_compression(compression) else compression,
            sparse_as_dense=sparse_as_dense,
            passes=backward_passes_per_step,
            schedule=read_schedule(schedule),
            lanes=lanes,
            transport=transport,
            interface=interface,
            timeout=timeout,
            sync=sync,
            overlap=overlap is not None,
            shard=shard,
            wire=wire,
            connects_late=horovod_support.is_elastic(),
            has_deputy=True,
        )
        horovod.check_options(config, process_set)
        refuse_pieces(optimizer)
        if overlap is not None:
            check_model(overlap, optimizer)
        if config.splits_update:
            check_scope(optimizer, shard)
        if config.op == "adasum":
            return cast(Optimizer, horovod.hand_over(optimizer, pairs, config, process_set))
        world = functools.partial(find_world, process_set)
        return wrap(cls, optimizer, names, config, overlap, world)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """`__new__` has taken over the wrapped optimizer's state, so there is nothing to make."""

    @property
    def schedule(self) -> Schedule | None:
        """The schedule in force. Its `step_seconds` is None until the profile has been taken."""
        return self._ascwfbp.engine.schedule

    @property
    def tuning(self) -> bool:
        """Whether the job is still profiling, or timing candidates for its schedule."""
        return self._ascwfbp.engine.tuning

    @property
    def fusion(self) -> Fusion | None:
        """The regions of a model from `ascwfbp.compile`, once they have been chosen."""
        return self._ascwfbp.fusing.result

    def report(self) -> Report:
        """Where the time of a step goes, and what would help. Any rank may call it alone."""
        return self._ascwfbp.reports.report(self._ascwfbp.engine.planner)

    @property
    def backward_passes_per_step(self) -> int:
        return self._ascwfbp.engine.sender.passes

    @backward_passes_per_step.setter
    def backward_passes_per_step(self, passes: int) -> None:
        check_passes(passes)
        self._ascwfbp.engine.expect_passes(passes)

    def set_backward_passes_per_step(self, passes: int) -> None:
        self.backward_passes_per_step = passes

    @torch_private.outside_compiler
    def synchronize(self) -> None:
        """Make each `.grad` final: the average over the ranks, or None if no rank has one."""
        self._ascwfbp.synchronize()

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Says that the backward passes inside this block are not the last of their step."""
        return self._ascwfbp.engine.hold()

    @torch_private.outside_compiler
    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Reduce the gradients and clip them, sharded or not. Returns their norm before that."""
        if not (max_norm >= 0 and float(norm_type) > 0):
            raise ValueError(
                f"max_norm is {max_norm} and norm_type is {norm_type}. Give a max_norm of 0 or "
                "more, and a norm_type above 0."
            )
        return self._ascwfbp.clip(float(max_norm), float(norm_type))

    def flush(self) -> None:
        """Finish the updates that `overlap=` has left pending. Any rank may call it alone."""
        self._ascwfbp.updater.flush()

    def consolidate_state_dict(self) -> None:
        """With `shard=True`, call on every rank before any of them calls `state_dict()`."""
        self._ascwfbp.consolidate()

    def skip_synchronize(self) -> contextlib.AbstractContextManager[None]:
        """Says that `synchronize()` has been called for the `step()` inside this block."""
        return self._ascwfbp.skipping_synchronize()

    @torch_private.outside_compiler
    def step(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        """Reduce the gradients, then update. A closure's gradients and loss are reduced too."""
        plain = super().step
        return self._ascwfbp.step(
            lambda *first: plain(*first, *args, **kwargs), closure, bool(args or kwargs)
        )

    # The wrapped class's `step` runs the step hooks. This stops torch from adding them again.
    step.hooked = True  # type: ignore[attr-defined]

    @torch_private.outside_compiler
    def zero_grad(self, set_to_none: bool | None = None, *args: Any, **kwargs: Any) -> None:
        """Frameworks look for the argument by its name. Some optimizers do not take it."""
        given = args if set_to_none is None else (set_to_none, *args)
        self._ascwfbp.zero_grad(functools.partial(super().zero_grad, *given, **kwargs))

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        caller = sys._getframe(1)
        call = horovod_support.state_broadcast_in(caller)
        if call is None:
            by_all = caller.f_globals.get("__name__", "").startswith("torch.distributed.checkpoint")
            if by_all and not self._ascwfbp.updater.is_consolidated:
                self.consolidate_state_dict()
            return super().state_dict(*args, **kwargs)
        # Horovod's broadcast takes a real dummy step on ranks without state, and cannot send
        # partial state. So do its job here, and then show it an optimizer with nothing to send.
        if "state_dict" not in call:
            config = self._ascwfbp.config
            broadcast_optimizer_state(
                self, call["root_rank"], interface=config.interface, timeout=config.timeout
            )
            self._ascwfbp.expect_dummy_step()
        return {"state": {}, "param_groups": []}

    def close(self) -> None:
        """Finish pending updates, remove the hooks and free the lanes, as dropping it does."""
        self._ascwfbp.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is the plain optimizer, since lanes belong to one process."""
        self._ascwfbp.updater.before_saving()
        refuse_pieces(self)
        return object.__new__, (type(self._ascwfbp.original),), self.__getstate__()


def wrap(
    ours: type[Optimizer],
    optimizer: torch.optim.Optimizer,
    names: dict[torch.Tensor, str],
    config: Config,
    model: torch.nn.Module | None,
    world: Callable[[], World],
) -> Optimizer:
    bases: tuple[type, type] = (ours, type(optimizer))
    wrapper: Optimizer = object.__new__(_combined_class(*bases))
    # An LR scheduler replaces `step` on the instance, with one that is bound to the original.
    vars(wrapper).update({key: value for key, value in vars(optimizer).items() if key != "step"})
    parameters = Parameters(optimizer.param_groups, names, config)
    wrapper._ascwfbp = Adapter(wrapper, optimizer, parameters, config, model, world)
    return wrapper


@functools.cache
def _combined_class(ours: type, theirs: type) -> Any:
    return type(theirs.__name__, (ours, theirs), {"__module__": "ascwfbp"})
