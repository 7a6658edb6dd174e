"""The runtime's third layer: an adapter to Horovod's and torch's contracts for optimizers."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ascwfbp import horovod_support, torch_private, uneven
from ascwfbp.broadcast import broadcast_optimizer_state
from ascwfbp.guard import NEEDS_REDUCED
from ascwfbp.options import (
    DEFAULT_TIMEOUT,
    Options,
    check_groups,
    check_passes,
    read_names,
    read_op,
    read_schedule,
)
from ascwfbp.parameters import Parameters
from ascwfbp.solver import Schedule
from ascwfbp.synchronizer import Synchronizer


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
        sync: When `.grad` becomes final: at "step" as in Horovod, or after "backward" as in DDP.
    """

    _ascwfbp: _Wrapping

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
        sync: str = "step",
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
        )
        if options.op == "adasum":
            return _hand_to_horovod(optimizer, pairs, options)
        bases: tuple[type, type] = (cls, type(optimizer))
        self: Optimizer = object.__new__(_combined_class(*bases))
        # An LR scheduler replaces `step` on the instance, with one that is bound to the original.
        vars(self).update({key: value for key, value in vars(optimizer).items() if key != "step"})
        self._ascwfbp = _Wrapping(self, optimizer, parameters, options)
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """`__new__` has taken over the wrapped optimizer's state, so there is nothing to make."""

    @property
    def schedule(self) -> Schedule | None:
        """The schedule in force. Its `step_seconds` is None until the profile has been taken."""
        return self._ascwfbp.synchronizer.schedule

    @property
    def backward_passes_per_step(self) -> int:
        return self._ascwfbp.synchronizer.passes

    @backward_passes_per_step.setter
    def backward_passes_per_step(self, passes: int) -> None:
        check_passes(passes)
        self._ascwfbp.synchronizer.set_passes(passes)

    def set_backward_passes_per_step(self, passes: int) -> None:
        self.backward_passes_per_step = passes

    def synchronize(self) -> None:
        """Make each `.grad` final: the average over the ranks, or None if no rank has one."""
        wrapping = self._ascwfbp
        if wrapping.synchronized:  # The script may have set gradients by hand since the last call.
            wrapping.synchronizer.reduced = False
        wrapping.reduce(self)
        wrapping.synchronized = True

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Says that `synchronize()` has been called for the `step()` inside this block."""
        self._ascwfbp.skipping = True
        try:
            yield
        finally:
            self._ascwfbp.skipping = False

    def step(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        """Reduce the gradients, then update. A closure's gradients and loss are reduced too."""
        wrapping, synchronizer = self._ascwfbp, self._ascwfbp.synchronizer
        if wrapping.saved_grads is not None:
            return wrapping.undo_dummy_gradients()
        if closure is not None:
            result = super().step(
                functools.partial(wrapping.evaluate, self, closure), *args, **kwargs
            )
        else:
            if not synchronizer.is_final():
                # GradScaler leaves this for a fused optimizer, having looked at local gradients.
                if synchronizer.lanes and vars(self).pop("found_inf", None) is not None:
                    vars(self).pop("grad_scale", None)
                    raise RuntimeError(f"GradScaler ran before the reduction. {NEEDS_REDUCED}")
                wrapping.reduce(self)
            elif wrapping.synchronized and not wrapping.skipping:
                warnings.warn(
                    "optimizer.step() called without optimizer.skip_synchronize() context after "
                    "optimizer.synchronize(). The gradients are not reduced a second time.",
                    stacklevel=2,
                )
            result = super().step(*args, **kwargs)
        wrapping.synchronized = False
        synchronizer.updated()
        torch_private.note_step(wrapping.original)
        return result

    # The wrapped class's `step` runs the step hooks. This stops torch from adding them again.
    step.hooked = True  # type: ignore[attr-defined]

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._ascwfbp.synchronized = False
        self._ascwfbp.synchronizer.gradients_dropped()
        super().zero_grad(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        call = horovod_support.state_broadcast_in(sys._getframe(1))
        if call is None:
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
        """Remove the hooks and free the lanes. Dropping the optimizer does the same."""
        self._ascwfbp.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is the plain optimizer, since lanes belong to one process."""
        return object.__new__, (type(self._ascwfbp.original),), self.__getstate__()


class _Wrapping:
    """The wrapper's own state, under one name so that it cannot clash with the wrapped class's."""

    def __init__(
        self,
        wrapper: Optimizer,
        original: torch.optim.Optimizer,
        parameters: Parameters,
        options: Options,
    ) -> None:
        self.original = original
        self.skipping = False
        self.synchronized = False
        self.saved_grads: dict[torch.Tensor, torch.Tensor | None] | None = None
        self._parameters = parameters
        self.synchronizer = Synchronizer(options, parameters)
        reference = weakref.ref(wrapper)

        def share_loaded_state(loaded: torch.optim.Optimizer) -> None:
            # Loading replaces these objects, and a scheduler may hold either optimizer.
            for optimizer in filter(None, (reference(), original)):
                optimizer.state, optimizer.param_groups = loaded.state, loaded.param_groups
            parameters.groups = loaded.param_groups

        hook = None
        with contextlib.suppress(AttributeError):  # Old optimizers may skip torch's __init__.
            hook = original.register_load_state_dict_post_hook(share_loaded_state)
        self.close = weakref.finalize(wrapper, _close, self.synchronizer, hook)
        self.close.atexit = False  # The lanes see to that, in the right order with Horovod.
        uneven.register(wrapper, self.synchronizer)

    def reduce(self, wrapper: Optimizer) -> None:
        if not self.close.alive:
            raise RuntimeError("This optimizer is closed. Wrap the plain optimizer again.")
        self._parameters.groups = wrapper.param_groups
        if not self.synchronizer.is_final():
            self.synchronizer.reduce()

    def evaluate(self, wrapper: Optimizer, closure: Callable[[], Any]) -> Any:
        """Run a closure as one process would see it: a line search must find the same loss."""
        synchronizer = self.synchronizer
        synchronizer.reduced, synchronizer.in_closure = False, True
        try:
            loss = closure()
            self.reduce(wrapper)
        finally:
            synchronizer.in_closure = False
        if (lanes := synchronizer.lanes) is None:
            return loss
        number = isinstance(loss, int | float) or (torch.is_tensor(loss) and loss.numel() == 1)
        value = float(loss.detach() if torch.is_tensor(loss) else loss) if number else 0.0
        mine = torch.tensor([value], dtype=torch.float64, device="cpu")
        total = float(lanes.combine(mine, f"Step {synchronizer.step}, the closure's loss,"))
        total /= lanes.size if synchronizer.options.op == "average" else 1
        if not number:
            return loss
        return torch.full_like(loss, total) if torch.is_tensor(loss) else total

    def save_gradients(self, wrapper: Optimizer) -> None:
        self.saved_grads = {p: p.grad for group in wrapper.param_groups for p in group["params"]}

    def undo_dummy_gradients(self) -> None:
        saved, self.saved_grads = self.saved_grads or {}, None
        for parameter, grad in saved.items():
            parameter.grad = grad


def _close(synchronizer: Synchronizer, hook: Any) -> None:
    if hook is not None:
        hook.remove()
    synchronizer.close()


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
