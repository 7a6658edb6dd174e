"""Drives an engine for one optimizer: the state and the work behind `Optimizer`'s methods."""

from __future__ import annotations

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ascwfbp.compat import torch_private
from ascwfbp.compiler import registry
from ascwfbp.compiler.fusing import Fusing
from ascwfbp.engine import Config, Engine, Extension, Intent
from ascwfbp.engine.voting import NEEDS_REDUCED
from ascwfbp.frontends import join
from ascwfbp.frontends.averages import Averages
from ascwfbp.frontends.ddp.wrapper import driver_of
from ascwfbp.frontends.horovod import Resting
from ascwfbp.frontends.optimizer.norms import Norms
from ascwfbp.frontends.optimizer.parameters import Parameters
from ascwfbp.frontends.repeated_sum import RepeatedSum
from ascwfbp.frontends.reports import Reports
from ascwfbp.lanes.world import World
from ascwfbp.reducer import Round
from ascwfbp.safeguards import neighbours
from ascwfbp.safeguards.beside_ddp import BesideDDP
from ascwfbp.safeguards.looks import Looks
from ascwfbp.safeguards.replicas import Replicas
from ascwfbp.safeguards.same_data import SameData
from ascwfbp.updates import Updater, refuse_pieces
from ascwfbp.updates.state import State
from ascwfbp.updates.uses import Uses

WHOLE_STEPS = 8  # So many in a row that overlap nothing get a warning.
Closure = Callable[[], Any]


class Adapter:
    """It lives under one attribute, so that it cannot clash with the wrapped class's.

    It does not keep the `wrapper` alive, since dropping that closes the engine.
    """

    def __init__(
        self,
        wrapper: torch.optim.Optimizer,
        original: torch.optim.Optimizer,
        parameters: Parameters,
        config: Config,
        model: torch.nn.Module | None,
        world: Callable[[], World],
    ) -> None:
        self.original, self.config = original, config
        self._wrapper, self._parameters = weakref.ref(wrapper), parameters
        self._skipping = False
        self._synchronized = ""  # The last call that made the gradients final, in this step.
        self._saved_grads: dict[torch.Tensor, torch.Tensor | None] | None = None
        self._whole_steps = 0
        warns = not config.is_implicit
        uses = self._uses = None if model is None else Uses(model, registry.modules, warns)
        self.updater = Updater(type(original), uses, config.shard)
        self.fusing, self.reports = Fusing(), Reports()
        extensions: list[Extension] = [SameData(), self.updater, self.fusing, self.reports]
        extensions += [Resting(), RepeatedSum()] if config.op == "sum" else [Resting()]
        keys = list(getattr(original, "defaults", ())) or ["lr"]
        replicas = Replicas(parameters.with_frozen, lambda: (parameters.groups, keys))
        self._replicas = replicas
        self.engine = Engine(parameters, config, world, extensions, replicas)
        self._beside = BesideDDP(self.engine, replicas)
        self._looks = Looks(self.engine, replicas.masters, lambda: parameters.groups)
        self._norms = Norms(self.engine, self._reduce)
        self._load_hook = None
        with contextlib.suppress(AttributeError):  # Old optimizers may skip torch's __init__.
            self._load_hook = original.register_load_state_dict_post_hook(self._share_loaded_state)
        if config.splits_update:  # These outlast the wrapper, as may what they refuse to save.
            original.register_load_state_dict_pre_hook(self.updater.before_loading)
            original.register_state_dict_pre_hook(self.updater.before_saving)
            original.register_state_dict_pre_hook(refuse_pieces)
            self.updater.watch_state(wrapper, original)
        self.close = weakref.finalize(wrapper, self._close)
        self.close.atexit = False  # The lanes see to that, in the right order with Horovod.
        averages = self._averages = Averages()
        join.register(wrapper, join.Member(self.engine, replicas, self._beside, averages))
        if not self.engine.sender.is_alone:
            neighbours.listen(self)
            inside = () if model is None else model.modules()
            for module in filter(torch_private.is_compiled_in_place, inside):
                self.was_compiled(module)

    @property
    def wrapper(self) -> torch.optim.Optimizer:
        return self._wrapper() or self.original

    def step(self, plain_step: Callable[..., Any], closure: Closure | None, extra: bool) -> Any:
        """`plain_step` is the wrapped class's, with any `extra` arguments that the script gave."""
        if self._saved_grads is not None:
            return self._undo_dummy_gradients()
        in_parts, result = self.config.splits_update, None
        if closure is not None and self.config.is_implicit:  # It runs the forward that overlaps.
            with torch.enable_grad():
                result = closure()
            self.step(plain_step, None, extra)
            return result
        if in_parts and extra:
            raise TypeError("With overlap= or shard=True, step() takes no argument but a closure.")
        if hooked := torch_private.has_step_hooks(self.wrapper):  # They may read `.grad`.
            self._looks.values_read("a hook on the optimizer's step")
        whole = hooked or not in_parts
        if closure is None:
            self._check_earlier_reads()
            self._reduce(Intent.STEP, whole, check=True)
        else:
            self._reduce(Intent.CLOSURE, deliver=False, check=True)
        if closure is not None and in_parts:  # Such an optimizer calls its closure once.
            with torch.enable_grad():
                result = self._evaluate(closure, whole)
        if closure is not None and not in_parts:
            with self._looks.stepping():  # It may read `.grad` before it calls the closure.
                result = plain_step(functools.partial(self._evaluate, closure))
        else:
            with self._looks.lifted():
                if not self._update_in_parts():
                    stepped = plain_step()
                    result = stepped if closure is None else result
        self._synchronized = ""
        self._looks.stepped()
        self.engine.end_step()
        if self.engine.lanes or self._beside.lanes:
            self._averages.stepped()
        torch_private.note_step(self.original)
        return result

    def zero_grad(self, plain_zero_grad: Callable[[], None]) -> None:
        self._synchronized = ""
        plainly = (
            torch_private.without_subclasses if self.config.overlap else contextlib.nullcontext
        )
        with self._looks.lifted(), plainly():  # It reads no weight: no tripwire.
            plain_zero_grad()
            self._looks.zeroed()

    def synchronize(self) -> None:
        self._looks.values_read("optimizer.synchronize()")
        self._reduce(Intent.SYNCHRONIZE)
        self._synchronized = "synchronize"

    @contextlib.contextmanager
    def skipping_synchronize(self) -> Iterator[None]:
        self._skipping = True
        try:
            yield
        finally:
            self._skipping = False

    def clip(self, max_norm: float, norm_type: float) -> torch.Tensor:
        norm = self._norms.clip(Intent.SYNCHRONIZE, max_norm, norm_type)
        self._synchronized = self._synchronized or "clip"
        if norm is not None:
            return norm
        clip, parameters = torch.nn.utils.clip_grad_norm_, self._parameters().values()
        return self._norms.clip_mean(clip, parameters, max_norm, norm_type)

    def consolidate(self) -> None:
        self.updater.before_saving()
        if self.config.shard and self.close.alive:
            self._reduce(Intent.CONSOLIDATE, deliver=False)
        self.updater.consolidate(self.wrapper)

    def expect_dummy_step(self) -> None:
        """Horovod is about to make up gradients and step, which must change nothing."""
        groups = self.wrapper.param_groups
        self._saved_grads = {p: torch_private.grad_of(p) for g in groups for p in g["params"]}

    def ddp_ran(self, ddp: torch.nn.parallel.DistributedDataParallel) -> None:
        if not self.close.alive:
            return
        if (driver := driver_of(ddp)) is not None:
            driver.offer(self)
        elif self._beside.ran(ddp):
            self._looks.refresh()

    def step_aside(self, reason: str) -> None:
        """Leave the gradients to a DDP from now on."""
        if self.config.shard:
            raise ValueError(f"shard=True cannot be used with {reason}. Leave one of them out.")
        if (lanes := self.engine.step_aside()) is not None:
            lanes.close()
        self._looks.refresh()

    def was_compiled(self, module: torch.nn.Module) -> None:
        if self.close.alive and self._uses is not None:
            self._uses.was_compiled(module)

    def _reduce(self, intent: Intent, deliver: bool = True, check: bool = False) -> Round | None:
        if not self.close.alive:
            raise RuntimeError("This optimizer is closed. Wrap the plain optimizer again.")
        engine, wrapper = self.engine, self.wrapper
        self._parameters.groups = wrapper.param_groups
        if intent is Intent.SYNCHRONIZE and self._synchronized:
            engine.standing.suspect_writes()
        if intent is Intent.STEP:
            self._beside.before_step()
        if check and isinstance(wrapper.state, State):
            wrapper.state.refuse_lost_edits()
        sent = engine.reduce(intent, deliver, check)
        self._looks.refresh()
        if check and engine.lanes:
            neighbours.refuse_local_batch_norm(engine.sender.parameters.values())
        return sent

    def _check_earlier_reads(self) -> None:
        if self.engine.standing.is_final() or self._norms.has_measured():
            if self._synchronized == "synchronize" and not self._skipping:
                warnings.warn(
                    "optimizer.step() called without optimizer.skip_synchronize() context after "
                    "optimizer.synchronize(). The gradients are not reduced a second time.",
                    stacklevel=4,
                )
        # GradScaler leaves this for a fused optimizer, having looked at local gradients.
        elif self.engine.lanes and vars(self.wrapper).pop("found_inf", None) is not None:
            vars(self.wrapper).pop("grad_scale", None)
            raise RuntimeError(f"GradScaler read a gradient before the reduction. {NEEDS_REDUCED}")

    def _update_in_parts(self) -> bool:
        """Take the step group by group. False if it is the wrapped optimizer's to take, whole."""
        sent, wrapper = self.engine.standing.round, self.wrapper
        if self.config.splits_update:
            self.updater.watch_state(wrapper, self.original)
        lost = self.config.overlap and self.engine.settler.whole_was_wanted and sent is None
        self._whole_steps = self._whole_steps + 1 if lost else 0
        if self._whole_steps == WHOLE_STEPS and not self.config.is_implicit:
            warnings.warn(
                "overlap= has no effect, since the script uses the whole gradient before each "
                "step. optimizer.report() says where.",
                stacklevel=4,
            )
        if sent is None:
            return False
        try:
            torch_private.with_step_hooks(lambda plain: self.updater.step(plain, sent))(wrapper)
        except BaseException as error:
            if sent.buffers.sharded:  # Or the others would take its next gradients for weights.
                sent.lanes.close(f"raised {type(error).__name__} in its part of the update")
            raise
        return True

    def _evaluate(self, closure: Closure, whole: bool = True) -> Any:
        """Run a closure as one process would see it: a line search must find the same loss."""
        loss = closure()
        self._reduce(Intent.STEP, whole)
        if (lanes := self.engine.lanes) is None:
            return loss
        number = isinstance(loss, int | float) or (torch.is_tensor(loss) and loss.numel() == 1)
        value = float(loss.detach() if torch.is_tensor(loss) else loss) if number else 0.0
        mine = torch.tensor([value], dtype=torch.float64, device="cpu")
        total = float(lanes.combine(mine, f"Step {self.engine.sender.step}, the closure's loss,"))
        total /= lanes.size if self.config.op == "average" else 1
        if not number:
            return loss
        return torch.full_like(loss, total) if torch.is_tensor(loss) else total

    def _undo_dummy_gradients(self) -> None:
        saved, self._saved_grads = self._saved_grads or {}, None
        for parameter, grad in saved.items():
            torch_private.set_grad(parameter, grad)

    def _share_loaded_state(self, loaded: torch.optim.Optimizer) -> None:
        """Loading replaces these objects, and a scheduler may hold either optimizer."""
        for optimizer in (self.wrapper, self.original):
            optimizer.state, optimizer.param_groups = loaded.state, loaded.param_groups
        self._parameters.groups = loaded.param_groups
        if self.config.splits_update:
            self.updater.watch_state(self.wrapper, self.original)

    def _close(self) -> None:
        if self._load_hook is not None:
            self._load_hook.remove()
        self._beside.close()
        self._norms.close()
        self._looks.close()
        self.engine.close()
        self.updater.close(self.original)
        self._replicas.reset()
