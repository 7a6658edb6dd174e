"""The optimizer's own state, and the work behind its methods."""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ascwfbp.compat import torch_private
from ascwfbp.compat.grad_attribute import unwatched
from ascwfbp.engine.config import Options
from ascwfbp.engine.sender import Synchronizer
from ascwfbp.engine.voting import NEEDS_REDUCED, Intent, Settler
from ascwfbp.frontends import join
from ascwfbp.frontends.optimizer.parameters import Parameters
from ascwfbp.reducer.snapshot import grads_of
from ascwfbp.safeguards import neighbours
from ascwfbp.safeguards.beside_ddp import BesideDDP
from ascwfbp.safeguards.looks import Looks
from ascwfbp.safeguards.replicas import Replicas
from ascwfbp.updates import Updater, clip_parts, refuse_pieces
from ascwfbp.updates.state import State

WHOLE_STEPS = 8  # So many in a row that overlap nothing get a warning.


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
        self.synchronized = ""  # The last call that made the gradients final, in this step.
        self.saved_grads: dict[torch.Tensor, torch.Tensor | None] | None = None
        self._parameters = parameters
        self._whole_steps = 0
        self.updater = Updater(type(original), options.overlap)
        self.synchronizer = Synchronizer(options, parameters, self.updater)
        self.beside = BesideDDP(self.synchronizer)
        keys = list(getattr(original, "defaults", ())) or ["lr"]
        replicas = Replicas(parameters.with_frozen, lambda: (parameters.groups, keys))
        self.settler = Settler(self.synchronizer, replicas)
        self.looks = Looks(self.settler, replicas.masters, lambda: parameters.groups)
        self.looks.refresh()
        reference, updater = weakref.ref(wrapper), self.updater

        def share_loaded_state(loaded: torch.optim.Optimizer) -> None:
            # Loading replaces these objects, and a scheduler may hold either optimizer.
            for optimizer in filter(None, (reference(), original)):
                optimizer.state, optimizer.param_groups = loaded.state, loaded.param_groups
            parameters.groups = loaded.param_groups
            if options.splits_update:
                updater.watch_state(*filter(None, (reference(), original)))

        hook = None
        with contextlib.suppress(AttributeError):  # Old optimizers may skip torch's __init__.
            hook = original.register_load_state_dict_post_hook(share_loaded_state)
        if options.splits_update:  # These outlast the wrapper, as may what they refuse to save.
            original.register_load_state_dict_pre_hook(self.updater.before_loading)
            original.register_state_dict_pre_hook(self.updater.before_saving)
            original.register_state_dict_pre_hook(refuse_pieces)
            self.updater.watch_state(wrapper, original)
        parts = self.looks, self.settler, self.beside
        self.close = weakref.finalize(wrapper, _close, *parts, original, hook)
        self.close.atexit = False  # The lanes see to that, in the right order with Horovod.
        join.register(wrapper, original, self.settler, replicas, self.beside)
        if not self.synchronizer.is_alone:
            neighbours.listen(self)

    def settle(
        self,
        wrapper: torch.optim.Optimizer,
        intent: Intent,
        whole: bool = True,
        check: bool = False,
    ) -> None:
        if not self.close.alive:
            raise RuntimeError("This optimizer is closed. Wrap the plain optimizer again.")
        self._parameters.groups = wrapper.param_groups
        if intent is Intent.SYNCHRONIZE and self.synchronized:
            self.settler.standing.suspect_writes()
        if intent is Intent.STEP:
            self.beside.before_step()
        if check and isinstance(wrapper.state, State):
            wrapper.state.refuse_lost_edits()
        self.settler.settle(intent, whole, check)
        self.looks.refresh()
        if check and self.synchronizer.lanes:
            neighbours.refuse_local_batch_norm(self.synchronizer.parameters.values())

    def settle_for_step(self, wrapper: torch.optim.Optimizer, whole: bool) -> None:
        if self.settler.standing.is_final():
            if self.synchronized == "synchronize" and not self.skipping:
                warnings.warn(
                    "optimizer.step() called without optimizer.skip_synchronize() context after "
                    "optimizer.synchronize(). The gradients are not reduced a second time.",
                    stacklevel=3,
                )
        # GradScaler leaves this for a fused optimizer, having looked at local gradients.
        elif self.synchronizer.lanes and vars(wrapper).pop("found_inf", None) is not None:
            vars(wrapper).pop("grad_scale", None)
            raise RuntimeError(f"GradScaler read a gradient before the reduction. {NEEDS_REDUCED}")
        self.settle(wrapper, Intent.STEP, whole, check=True)

    def update_in_parts(self, wrapper: torch.optim.Optimizer) -> bool:
        """Take the step group by group. False if it is the wrapped optimizer's to take, whole."""
        options, sent = self.synchronizer.options, self.settler.standing.round
        if options.splits_update:
            self.updater.watch_state(wrapper, self.original)
        lost = options.overlap is not None and self.settler.whole_was_wanted and sent is None
        self._whole_steps = self._whole_steps + 1 if lost else 0
        if self._whole_steps == WHOLE_STEPS:
            warnings.warn(
                "overlap= has no effect, since the script uses the whole gradient before each "
                "step, as clipping does. With shard=True, optimizer.clip_grad_norm_() overlaps.",
                stacklevel=3,
            )
        if sent is None:
            return False
        torch_private.with_step_hooks(lambda optimizer: self.updater.step(optimizer, sent))(wrapper)
        return True

    def stepped(self) -> None:
        self.synchronized = ""
        self.looks.stepped()
        self.settler.updated()
        torch_private.note_step(self.original)

    def clip(
        self, wrapper: torch.optim.Optimizer, max_norm: float, norm_type: float
    ) -> torch.Tensor:
        sharded = self.synchronizer.options.shard
        self.settle(wrapper, Intent.CLIP if sharded else Intent.SYNCHRONIZE, whole=not sharded)
        self.synchronized = self.synchronized or "clip"
        sent, parameters = self.settler.standing.round, list(self._parameters().values())
        with unwatched():
            if sent is None or self.settler.standing.is_final():
                return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)
            norm, factor = clip_parts(sent, max_norm, norm_type)
            if factor != 1:  # Then the local gradients still add up to the sum, if they go again.
                for grad in filter(torch.is_tensor, grads_of(parameters)):
                    grad.detach().mul_(factor)
        self.settler.standing.guard()
        return norm

    def consolidate(self, wrapper: torch.optim.Optimizer) -> None:
        self.updater.before_saving()
        if self.synchronizer.options.shard and self.close.alive:
            self.settle(wrapper, Intent.CONSOLIDATE, whole=False)
        self.updater.consolidate(wrapper)

    def ddp_ran(self, ddp: torch.nn.parallel.DistributedDataParallel) -> None:
        if not self.synchronizer.closed and self.beside.ran(ddp):
            self.settler.step_aside()
            self.looks.refresh()

    def evaluate(
        self, wrapper: torch.optim.Optimizer, closure: Callable[[], Any], whole: bool = True
    ) -> Any:
        """Run a closure as one process would see it: a line search must find the same loss."""
        synchronizer = self.synchronizer
        loss = closure()
        self.settle(wrapper, Intent.STEP, whole)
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
        self.saved_grads = {
            p: torch_private.grad_of(p) for group in wrapper.param_groups for p in group["params"]
        }

    def undo_dummy_gradients(self) -> None:
        saved, self.saved_grads = self.saved_grads or {}, None
        for parameter, grad in saved.items():
            torch_private.set_grad(parameter, grad)


def _close(
    looks: Looks, settler: Settler, beside: BesideDDP, original: torch.optim.Optimizer, hook: Any
) -> None:
    if hook is not None:
        hook.remove()
    beside.close()
    looks.close()
    settler.close()
    settler.synchronizer.updater.close(original)
