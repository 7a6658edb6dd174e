"""The runtime's third layer: an adapter to Horovod's and torch's contracts for optimizers."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ascwfbp.compat import horovod_support, torch_private
from ascwfbp.compiler import Fusion
from ascwfbp.engine.config import (
    DEFAULT_TIMEOUT,
    Options,
    check_groups,
    check_passes,
    read_names,
    read_op,
    read_schedule,
)
from ascwfbp.engine.voting import Intent
from ascwfbp.frontends.broadcast import broadcast_optimizer_state
from ascwfbp.frontends.optimizer.parameters import Parameters
from ascwfbp.frontends.optimizer.without_slices import WithoutSlices
from ascwfbp.frontends.optimizer.wrapping import Wrapping
from ascwfbp.frontends.reports import NO_PROFILE
from ascwfbp.report import Report
from ascwfbp.solver import Schedule
from ascwfbp.updates import check_scope, refuse_pieces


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
    """

    _ascwfbp: Wrapping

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
    ) -> Optimizer:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"Expected a torch optimizer, but got {type(optimizer).__name__}.")
        if isinstance(optimizer, Optimizer) or type(optimizer).__module__.startswith("horovod."):
            raise TypeError("This optimizer is distributed already. Wrap the plain one.")
        if num_groups != 0:
            warnings.warn("`num_groups` has been replaced by `groups`.", DeprecationWarning, 2)
            groups = num_groups if groups is None else groups
        check_groups(groups)
        pairs = None if named_parameters is None else list(named_parameters)
        parameters = Parameters(optimizer.param_groups, read_names(pairs, optimizer))
        options = Options(
            compression=None if horovod_support.is_no_compression(compression) else compression,
            passes=backward_passes_per_step,
            op=read_op(op),
            predivide=gradient_predivide_factor,
            sparse_as_dense=sparse_as_dense,
            process_set=process_set,
            schedule=read_schedule(schedule),
            lanes=lanes,
            transport=transport,
            interface=interface,
            timeout=timeout,
            sync=sync,
            overlap=overlap,
            shard=shard,
        )
        refuse_pieces(optimizer)
        if options.splits_update:
            check_scope(optimizer, shard)
        if overlap is not None and set(map(id, overlap.parameters())).isdisjoint(
            map(id, parameters().values())
        ):
            raise ValueError(
                f"overlap= got a {type(overlap).__name__} that holds none of the optimizer's "
                "parameters. Give the model that this optimizer trains."
            )
        if options.op == "adasum":
            return _hand_to_horovod(optimizer, pairs, options)
        bases: tuple[type, type] = (cls, type(optimizer))
        self: Optimizer = object.__new__(_combined_class(*bases))
        # An LR scheduler replaces `step` on the instance, with one that is bound to the original.
        vars(self).update({key: value for key, value in vars(optimizer).items() if key != "step"})
        self._ascwfbp = Wrapping(self, optimizer, WithoutSlices(parameters, options), options)
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """`__new__` has taken over the wrapped optimizer's state, so there is nothing to make."""

    @property
    def schedule(self) -> Schedule | None:
        """The schedule in force. Its `step_seconds` is None until the profile has been taken."""
        return self._ascwfbp.synchronizer.schedule

    @property
    def tuning(self) -> bool:
        """Whether the job is still profiling, or timing candidates for its schedule."""
        return self._ascwfbp.synchronizer.tuning

    @property
    def fusion(self) -> Fusion | None:
        """The regions of a model from `ascwfbp.compile`, once they have been chosen."""
        planner = self._ascwfbp.synchronizer.planner
        return planner.fusing.result if planner else None

    def report(self) -> Report:
        """Where the time of a step goes, and what would help. Any rank may call it alone."""
        if (observation := self._ascwfbp.synchronizer.observe()) is None:
            raise RuntimeError(NO_PROFILE)
        return Report(observation)

    @property
    def backward_passes_per_step(self) -> int:
        return self._ascwfbp.synchronizer.passes

    @backward_passes_per_step.setter
    def backward_passes_per_step(self, passes: int) -> None:
        check_passes(passes)
        self._ascwfbp.synchronizer.set_passes(passes)

    def set_backward_passes_per_step(self, passes: int) -> None:
        self.backward_passes_per_step = passes

    @torch_private.outside_compiler
    def synchronize(self) -> None:
        """Make each `.grad` final: the average over the ranks, or None if no rank has one."""
        self._ascwfbp.settle(self, Intent.SYNCHRONIZE)
        self._ascwfbp.synchronized = "synchronize"

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Says that the backward passes inside this block are not the last of their step."""
        return self._ascwfbp.synchronizer.holding()

    @torch_private.outside_compiler
    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Reduce the gradients and clip them, sharded or not. Returns their norm before that."""
        if not (max_norm >= 0 and float(norm_type) > 0):
            raise ValueError(
                f"max_norm is {max_norm} and norm_type is {norm_type}. Give a max_norm of 0 or "
                "more, and a norm_type above 0."
            )
        return self._ascwfbp.clip(self, float(max_norm), float(norm_type))

    def flush(self) -> None:
        """Finish the updates that `overlap=` has left pending. Any rank may call it alone."""
        self._ascwfbp.updater.flush()

    def consolidate_state_dict(self) -> None:
        """With `shard=True`, call on every rank before any of them calls `state_dict()`."""
        self._ascwfbp.consolidate(self)

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Says that `synchronize()` has been called for the `step()` inside this block."""
        self._ascwfbp.skipping = True
        try:
            yield
        finally:
            self._ascwfbp.skipping = False

    @torch_private.outside_compiler
    def step(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        """Reduce the gradients, then update. A closure's gradients and loss are reduced too."""
        wrapping, synchronizer = self._ascwfbp, self._ascwfbp.synchronizer
        if wrapping.saved_grads is not None:
            return wrapping.undo_dummy_gradients()
        in_parts = synchronizer.options.splits_update
        if in_parts and (args or kwargs):
            raise TypeError("With overlap= or shard=True, step() takes no argument but a closure.")
        whole = not in_parts or torch_private.has_step_hooks(self)  # A hook may read `.grad`.
        result: Any = None
        if closure is None:
            wrapping.settle_for_step(self, whole)
        else:
            wrapping.settle(self, Intent.CLOSURE, whole=False, check=True)
        if closure is not None and in_parts:  # Such an optimizer calls its closure once.
            with torch.enable_grad():
                result = wrapping.evaluate(self, closure, whole)
        if closure is not None and not in_parts:
            with wrapping.looks.stepping():  # It may read `.grad` before it calls the closure.
                evaluate = functools.partial(wrapping.evaluate, self, closure)
                result = super().step(evaluate, *args, **kwargs)
        else:
            with wrapping.looks.lifted():
                if not wrapping.update_in_parts(self):
                    stepped = super().step(*args, **kwargs)
                    result = stepped if closure is None else result
        wrapping.stepped()
        return result

    # The wrapped class's `step` runs the step hooks. This stops torch from adding them again.
    step.hooked = True  # type: ignore[attr-defined]

    @torch_private.outside_compiler
    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._ascwfbp.synchronized = ""
        overlapping = self._ascwfbp.synchronizer.options.overlap is not None
        plainly = torch_private.without_subclasses if overlapping else contextlib.nullcontext
        with self._ascwfbp.looks.lifted(), plainly():  # It reads no weight: no tripwire.
            super().zero_grad(*args, **kwargs)
            self._ascwfbp.looks.zeroed()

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
            options = self._ascwfbp.synchronizer.options
            broadcast_optimizer_state(
                self, call["root_rank"], interface=options.interface, timeout=options.timeout
            )
            self._ascwfbp.save_gradients(self)
        return {"state": {}, "param_groups": []}

    def close(self) -> None:
        """Finish pending updates, remove the hooks and free the lanes, as dropping it does."""
        self._ascwfbp.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is the plain optimizer, since lanes belong to one process."""
        self._ascwfbp.updater.before_saving()
        refuse_pieces(self)
        return object.__new__, (type(self._ascwfbp.original),), self.__getstate__()


@functools.cache
def _combined_class(ours: type, theirs: type) -> Any:
    return type(theirs.__name__, (ours, theirs), {"__module__": "ascwfbp"})


def _hand_to_horovod(optimizer: torch.optim.Optimizer, pairs: Any, options: Options) -> Optimizer:
    if (hvd := horovod_support.loaded()) is None:
        raise ValueError("Adasum needs Horovod. Import horovod.torch and call hvd.init() first.")
    warnings.warn(
        "Adasum is not a sum that can be scheduled, so hvd.DistributedOptimizer runs this job, "
        "and ascwfbp's own options have no effect.",
        stacklevel=3,
    )
    theirs: Optimizer = hvd.DistributedOptimizer(
        optimizer,
        pairs,
        options.compression or hvd.Compression.none,
        options.passes,
        hvd.Adasum,
        process_set=options.process_set or hvd.global_process_set,
    )
    return theirs
