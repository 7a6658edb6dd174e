"""Makes `.grad` the mean over the ranks before backward returns, in the passes that DDP would."""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ascwfbp.compat import torch_private
from ascwfbp.compiler.fusing import Fusing
from ascwfbp.engine import Config, Engine, Extension
from ascwfbp.frontends.averages import Averages
from ascwfbp.frontends.ddp.parameters import Tensors
from ascwfbp.frontends.horovod import Resting
from ascwfbp.frontends.reports import Reports
from ascwfbp.lanes.world import World
from ascwfbp.safeguards.replicas import Replicas
from ascwfbp.safeguards.same_data import SameData

_numbers = itertools.count()
_live = weakref.WeakValueDictionary[int, "Averager"]()  # In one order on all ranks.


class Hold:
    """Keeps some engines from sending, from one call to another."""

    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()

    def only(self, engines: Iterable[Engine]) -> None:
        self._stack.close()
        for engine in engines:
            self._stack.enter_context(engine.hold())


class Averager(Extension):
    """A pass is averaged if it follows a forward outside `no_sync()`, or goes through its output.

    Any other may be one rank's alone, such as a diagnostic through `.module`, and sends nothing.
    """

    def __init__(self, tensors: Tensors, config: Config, world: Callable[[], World]) -> None:
        self.reports, self.averages, self.fusing = Reports(), Averages(), Fusing()
        self.replicas = Replicas(tensors.trained, lambda: ([], []))
        # Called before a round. It returns a factor for the mean.
        self.announce: Callable[[], float] | None = None
        self._tensors, self._hold = tensors, Hold()
        self._is_due = False  # A pass has ended, and its round comes next.
        self._in_no_sync = self._has_leftovers = False
        self._was_reached = self._has_averaged = False  # Since an optimizer last stepped.
        self._times_update = False
        extensions = [SameData(), self.fusing, self.reports, Resting(), self]
        self.engine = Engine(tensors, config, world, extensions, self.replicas)
        self._hold.only([self.engine])
        if self.engine.lanes is not None:
            _live[next(_numbers)] = self
            _watch_steps()

    def forward_began(self) -> None:
        sender = self.engine.sender
        sender.arrivals.mend_hooks()
        if self._times_update and sender.recorder is not None:
            sender.recorder.update_ended()
        self._times_update = False

    def forward_ended(self, syncs: bool, outputs: Iterable[torch.Tensor]) -> None:
        self._in_no_sync = not syncs
        self._hold.only([] if syncs else [self.engine])
        for output in outputs if syncs and self.engine.lanes else ():
            if output.grad_fn is not None:
                output.register_hook(self._reached)

    def pass_ended(self, held: bool) -> None:
        if held:
            self._has_leftovers |= self._in_no_sync
        else:
            self._is_due = True
            torch_private.after_backward(_average_due)  # After the other wrappers' passes end too.

    def average_if_due(self) -> None:
        if self._is_due:
            self._average()

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        owes = self._was_reached and not self._has_averaged
        if owes or self._has_leftovers:
            stepped = {p for group in optimizer.param_groups for p in group["params"]}
            ours = {name: p for name, p in self._tensors().items() if p in stepped}
            if not ours:
                return
            local = (name for name, p in ours.items() if p.grad is not None)
            if self._has_leftovers and (name := next(local, None)):
                raise RuntimeError(
                    f"The gradient of {name!r} was last added to inside no_sync(), so each rank "
                    "would step on its own. Run each step's last forward and backward outside "
                    "no_sync(), in a short last window too. For local steps, use torch's DDP."
                )
            if owes:  # Its pass met none of the parameters, but other ranks' may have.
                self._average()
        self._was_reached = self._has_averaged = False

    def close(self) -> None:
        self._hold.only([])
        self._is_due = self._has_leftovers = self._was_reached = False
        self.announce = None
        self.engine.close()
        self.replicas.reset()

    @torch_private.outside_compiler
    def _reached(self, grad: torch.Tensor) -> None:
        if (sender := self.engine.sender).closed:
            return
        self._was_reached = True
        self._hold.only([])
        if sender.needs_new_plan():  # Then this pass may meet no parameter that has a hook.
            sender.watch_pass()

    @torch_private.outside_compiler
    def _average(self) -> None:
        engine = self.engine
        self._is_due = self._has_leftovers = self._was_reached = False
        self._has_averaged = self._times_update = True
        try:
            factor = self.announce() if self.announce else 1.0
            engine.reduce(check=True)
            engine.end_step()
        finally:
            self._hold.only([engine])
        self.averages.stepped()
        grads = [grad for p in engine.sender.listed.values() if (grad := p.grad) is not None]
        if (reducer := engine.sender.reducer) is not None:
            reducer.buffers.set_apart(grads)
        if factor != 1:
            torch_private.scale_all([grad.detach() for grad in grads], torch.tensor(factor))


def _average_due() -> None:
    for averager in list(_live.values()):
        averager.average_if_due()


@functools.cache
def _watch_steps() -> None:
    torch_private.before_every_step(_before_step)


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """A step with a closure has its passes still to come."""
    if not torch.compiler.is_compiling() and not any(map(callable, (*args[1:], *kwargs.values()))):
        for averager in list(_live.values()):
            averager.before_step(optimizer)
