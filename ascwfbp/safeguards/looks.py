"""Decides which uses of one optimizer's gradients must wait for the other ranks."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch

from ascwfbp.compat import grad_attribute, torch_private
from ascwfbp.compat.torch_private import grad_of
from ascwfbp.engine import Engine, Extension, Intent
from ascwfbp.safeguards.held import Held, Use
from ascwfbp.safeguards.last_mean import LastMean
from ascwfbp.safeguards.masters import Masters
from ascwfbp.safeguards.readers import note_reader

ALWAYS_LOOK = ("torch.nn.utils.", "torch.amp.", "torch.cuda.amp.")
Site = tuple[CodeType, int]


class Looks(Extension):
    """Reading a value is a look. Dropping a gradient, or writing one by hand, is not.

    A rank whose batch gave no gradient must join the others' look, but one that lists its empty
    gradients after training must not wait. So it looks only from lines that have looked before.
    """

    def __init__(
        self, engine: Engine, masters: Masters, groups: Callable[[], list[dict[str, Any]]]
    ) -> None:
        self.stepped_at = 0.0
        self._in_step = False
        self._engine, self._standing, self._masters = engine, engine.standing, masters
        self._sender, self._groups = engine.sender, groups
        self._sync, self._pid = engine.config.sync, os.getpid()
        self._parameters: dict[str, torch.Tensor] = {}
        self._all_seen = True
        self._held = Held(self._on_use)
        self._last = LastMean(engine.sender.free_buffers)
        self._handed: set[torch.Tensor] = set()  # The script may have kept their gradients.
        self._unused: torch.Tensor | None = None  # Its gradient is out, and nothing was done to it.
        self._dropper: CodeType | None = None
        self._dropped: set[int] = set()
        self._sites: set[Site] = set()
        self._new_sites: set[Site] = set()
        self._zeroed_at = self._window = 0
        engine.extend(self)
        self.refresh()

    def refresh(self) -> None:
        """Watch the optimizer's present parameters, unless it is alone."""
        parameters = {} if self._sender.is_alone else self._sender.find_parameters()
        if parameters is not self._parameters and (parameters or self._parameters):
            self._all_seen = grad_attribute.watch(parameters.values(), self)
            grad_attribute.unwatch(self._parameters.values(), self)
            self._parameters = parameters
            for parameter in parameters.values():
                for watcher in (watchers := grad_attribute.watchers_of(parameter)):
                    for other in watchers:
                        watcher._standing.share(parameter, other._standing)

    def close(self) -> None:
        self._held.release()
        self._last.forget()
        self._masters.close()
        grad_attribute.unwatch(self._parameters.values(), self)
        self._parameters, self._handed = {}, set()

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        self._in_step = True
        try:
            yield
        finally:
            self._in_step = False

    def lifted(self) -> contextlib.AbstractContextManager[None]:
        return grad_attribute.lifted(len(self._parameters))

    def stepped(self) -> None:
        self.stepped_at, self._window = time.monotonic(), 0
        self._masters.stepped()
        self._forget()
        self._last.stepped(self._standing.round)

    def read(self, parameter: torch.Tensor, caller: FrameType) -> torch.Tensor | None:
        standing, grad = self._standing, grad_of(parameter)
        if os.getpid() != self._pid:
            return grad
        if grad is not None:
            self._sender.arrivals.note_if_unhooked(parameter)
            if self._sender.recorder and (standing.is_final() or self._made_by_backward()):
                note_reader(self._sender.recorder, caller)
        if standing.is_final(parameter):
            pass
        elif self._sync == "step":
            if self._is_an_update(caller):
                self._look()
            standing.audit(parameter)
        elif self._needs_look(parameter, grad, caller):
            self._look()
        elif grad is not None:
            self._unused = parameter if self._made_by_backward() else None
            if not self._held.add(grad, parameter):
                self._need_mean(parameter, self._last.show)
        elif caller.f_code is not self._dropper:
            self._last.show(parameter)  # Another rank may have had one.
        grad = grad_of(parameter)
        if grad is not None:
            self._handed.add(parameter)
            if (reducer := self._sender.reducer) is not None:
                reducer.buffers.set_apart([grad], copies=standing.watches_for_edits)
        return grad

    def values_read(self, reader: str) -> None:
        if self._sender.recorder is not None:
            self._sender.recorder.values_read(reader)

    def assigned(self, parameter: torch.Tensor, grad: torch.Tensor | None, caller: Any) -> None:
        self._last.replaced(parameter)
        if grad is None:
            self._handed.discard(parameter)
            self._held.release()
            self.dropping(parameter)
        else:
            self._handed.add(parameter)
            self._written(parameter, trusted=self._sync != "step")
        self._unused, self._dropper = None, caller

    def dropping(self, parameter: torch.Tensor) -> None:
        """To drop a part is to edit the gradient. To drop all is to begin another."""
        self._last.replaced(parameter)
        if self._standing.begin_drop():
            self._dropped.clear()
        if id(parameter) not in self._dropped:
            self._dropped.add(id(parameter))
            if len(self._dropped) == len(self._parameters):
                self._standing.all_dropped()
                self._start_afresh()

    def zeroed(self) -> None:
        """After the optimizer's own `zero_grad`, which is not watched."""
        self.refresh()
        self._engine.discard()
        self._start_afresh()
        self._handed = {parameter for parameter in self._handed if grad_of(parameter) is not None}

    def _start_afresh(self) -> None:
        self._forget()
        self._last.forget()
        self._zeroed_at, self._window = self._sender.arrivals.total(), 0

    def _forget(self) -> None:
        self._held.release()
        self._unused = self._dropper = None
        self._new_sites.clear()

    def _made_by_backward(self) -> bool:
        """And neither dropped, nor shown to the script as the mean."""
        arrived, standing = self._sender.arrivals.total(), self._standing
        return arrived > self._zeroed_at and (
            arrived > standing.reduced_at or standing.has_unseen_sums()
        )

    def _needs_look(
        self, parameter: torch.Tensor, grad: torch.Tensor | None, caller: FrameType
    ) -> bool:
        site = caller.f_code, caller.f_lasti
        if grad is None and not parameter.requires_grad:
            return False
        if not self._made_by_backward():
            module = caller.f_globals.get("__name__", "")
            known = site in self._sites or module.startswith(ALWAYS_LOOK)
            return known and (self._standing.drops > 0 or self._standing.is_local(parameter))
        if grad is None:
            looks = caller.f_code is not self._dropper
        else:  # Whoever collects several may hand them to code that we cannot see.
            looks = self._unused is not None and self._unused is not parameter
        if looks or grad is not None:
            self._new_sites.add(site)
        return looks

    def _on_use(self, parameter: torch.Tensor, use: Use) -> None:
        self._unused = None
        if use is Use.READ or (use is Use.LINEAR and self._made_by_backward()):
            if os.getpid() == self._pid:
                self._need_mean(parameter, self._last.require)
            return
        self._new_sites.clear()
        if use is not Use.ZERO:
            self._last.show(parameter)
        if (grad := grad_of(parameter)) is not None:
            torch_private.count_change(grad)  # A write through `.data` would not count.
        for watcher in grad_attribute.watchers_of(parameter):
            if use is Use.ZERO:
                watcher.dropping(parameter)
            else:
                watcher._written(parameter, trusted=True)

    def _need_mean(self, parameter: torch.Tensor, after_a_step: Callable[..., None]) -> None:
        if self._standing.is_local(parameter):
            self._look()
        else:
            after_a_step(parameter)

    def _written(self, parameter: torch.Tensor, trusted: bool) -> None:
        by_hand = trusted and not (self._standing.is_final() or self._made_by_backward())
        self._masters.written(parameter, by_hand)
        self._standing.written(parameter, trusted)

    def _look(self) -> None:
        self._sites |= self._new_sites
        self._window = 0
        try:
            self._engine.reduce(Intent.LOOK)
        finally:
            self._forget()

    def before_packing(self, replaced: bool) -> bool:
        return self._last.take_back()

    def before_delivery(self) -> bool:
        in_reach = self._standing.clipping and (self._handed or not self._all_seen)
        movable = not (self._held.has_aliases or in_reach)
        self._forget()
        return movable

    def pass_ended(self, held: bool) -> None:
        """A view that the script has kept, such as its own flat buffer, can be read unseen."""
        self.refresh()
        self._forget()
        if not self._standing.has_news():  # A hook has stepped.
            return
        self._last.forget()
        self._standing.pass_ended()
        unseen = not self._all_seen
        for parameter in self._handed:
            if (grad := grad_of(parameter)) is None:
                continue
            if self._sync == "step":
                self._standing.audit(parameter)
            elif grad.is_sparse or torch_private.other_users(grad):
                unseen = True
            else:
                self._held.add(grad, parameter)
        self._window += not held
        eager = self._sync == "backward" or (unseen and self._sync != "step")
        if eager and not held and self._window >= self._sender.passes:
            self.values_read(
                "a view of .grad that the script keeps" if unseen else "sync='backward'"
            )
            self._look()

    def _is_an_update(self, caller: FrameType) -> bool:
        """Whether another optimizer on our parameter groups, such as the plain one, is stepping."""
        if self._in_step or caller.f_code.co_name not in ("step", "_init_group"):
            return False
        theirs = caller.f_locals.get("group")
        return any(theirs is group for group in self._groups())
