"""The optimizer's own state, and the work behind its methods."""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ascwfbp import torch_private, uneven
from ascwfbp.guard import NEEDS_REDUCED
from ascwfbp.options import Options
from ascwfbp.parameters import Parameters
from ascwfbp.reducer import Signal
from ascwfbp.reducer.snapshot import Grads, changed, grads_of, versions_of
from ascwfbp.synchronizer import Synchronizer
from ascwfbp.updates import Updater, clip_parts, refuse_pieces


class Wrapping:
    """It lives under one attribute, so that it cannot clash with the wrapped class's."""

    def __init__(
        self,
        wrapper: torch.optim.Optimizer,
        original: torch.optim.Optimizer,
        parameters: Parameters,
        options: Options,
    ) -> None:
        self.original = original
        self.skipping = False
        self.synchronized = False
        self.saved_grads: dict[torch.Tensor, torch.Tensor | None] | None = None
        self._parameters = parameters
        self._clipped: tuple[Grads, list[int]] | None = None
        self.updater = Updater(type(original), options.overlap)
        self.synchronizer = Synchronizer(options, parameters, self.updater)
        reference = weakref.ref(wrapper)

        def share_loaded_state(loaded: torch.optim.Optimizer) -> None:
            # Loading replaces these objects, and a scheduler may hold either optimizer.
            for optimizer in filter(None, (reference(), original)):
                optimizer.state, optimizer.param_groups = loaded.state, loaded.param_groups
            parameters.groups = loaded.param_groups

        hook = None
        with contextlib.suppress(AttributeError):  # Old optimizers may skip torch's __init__.
            hook = original.register_load_state_dict_post_hook(share_loaded_state)
        if options.splits_update:  # These outlast the wrapper, as may what they refuse to save.
            original.register_load_state_dict_pre_hook(self.updater.before_loading)
            original.register_state_dict_pre_hook(self.updater.before_saving)
            original.register_state_dict_pre_hook(refuse_pieces)
        self.close = weakref.finalize(wrapper, _close, self.synchronizer, original, hook)
        self.close.atexit = False  # The lanes see to that, in the right order with Horovod.
        uneven.register(wrapper, self.synchronizer)

    def reduce(self, wrapper: torch.optim.Optimizer, whole: bool = True) -> None:
        """Close the round if it is open. With `whole`, each `.grad` is then final."""
        if not self.close.alive:
            raise RuntimeError("This optimizer is closed. Wrap the plain optimizer again.")
        self._parameters.groups = wrapper.param_groups
        synchronizer, sent = self.synchronizer, self.synchronizer.round
        if not synchronizer.is_final() or (whole and sent is not None and not sent.delivered):
            self._clipped = None
            synchronizer.reduce(Signal.TRAINING | Signal.WHOLE if whole else Signal.TRAINING)

    def reduce_for_step(self, wrapper: torch.optim.Optimizer, whole: bool) -> None:
        synchronizer = self.synchronizer
        if synchronizer.is_final():
            if self.synchronized and not self.skipping:
                warnings.warn(
                    "optimizer.step() called without optimizer.skip_synchronize() context after "
                    "optimizer.synchronize(). The gradients are not reduced a second time.",
                    stacklevel=3,
                )
            if not self.close.alive:
                return
        # GradScaler leaves this for a fused optimizer, having looked at local gradients.
        elif synchronizer.lanes and vars(wrapper).pop("found_inf", None) is not None:
            vars(wrapper).pop("grad_scale", None)
            raise RuntimeError(f"GradScaler ran before the reduction. {NEEDS_REDUCED}")
        self.reduce(wrapper, whole)

    def update_in_parts(self, wrapper: torch.optim.Optimizer) -> bool:
        """Take the step group by group. False if it is the wrapped optimizer's to take, whole."""
        sent, clipped, self._clipped = self.synchronizer.round, self._clipped, None
        if sent is None:
            return False
        if clipped and changed(*clipped, grads_of(self.synchronizer.parameters.values())):
            raise RuntimeError(f"A gradient was changed after clip_grad_norm_(). {NEEDS_REDUCED}")
        torch_private.with_step_hooks(lambda optimizer: self.updater.step(optimizer, sent))(wrapper)
        return True

    def clip(
        self, wrapper: torch.optim.Optimizer, max_norm: float, norm_type: float
    ) -> torch.Tensor:
        synchronizer = self.synchronizer
        self.reduce(wrapper, whole=not synchronizer.options.shard)
        sent, parameters = synchronizer.round, list(self._parameters().values())
        if sent is None or sent.delivered:
            return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)
        norm, factor = clip_parts(sent, max_norm, norm_type)
        grads = grads_of(parameters)
        if factor != 1:  # Then the local gradients still add up to the sum, should they go again.
            for grad in filter(torch.is_tensor, grads):
                grad.detach().mul_(factor)
        self._clipped = grads, versions_of(grads)
        return norm

    def evaluate(
        self, wrapper: torch.optim.Optimizer, closure: Callable[[], Any], whole: bool = True
    ) -> Any:
        """Run a closure as one process would see it: a line search must find the same loss."""
        synchronizer = self.synchronizer
        synchronizer.reduced, synchronizer.in_closure = False, True
        try:
            loss = closure()
            self.reduce(wrapper, whole)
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

    def save_gradients(self, wrapper: torch.optim.Optimizer) -> None:
        self.saved_grads = {p: p.grad for group in wrapper.param_groups for p in group["params"]}

    def undo_dummy_gradients(self) -> None:
        saved, self.saved_grads = self.saved_grads or {}, None
        for parameter, grad in saved.items():
            parameter.grad = grad


def _close(synchronizer: Synchronizer, original: torch.optim.Optimizer, hook: Any) -> None:
    synchronizer.close()
    synchronizer.updater.close(original)
    if hook is not None:
        hook.remove()
