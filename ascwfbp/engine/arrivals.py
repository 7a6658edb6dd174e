"""Follows one rank's gradients through backward, and guesses when each is complete."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from ascwfbp.compat import torch_private

HISTORY = 3


def add_hook(
    register: Callable[[Any], RemovableHandle], parameter: torch.Tensor, hook: Any
) -> RemovableHandle:
    """torch refuses to hook a frozen parameter, though a hook outlasts freezing."""
    trainable = parameter.requires_grad
    parameter.requires_grad_(True)
    handle = register(hook)
    parameter.requires_grad_(trainable)
    return handle


class Arrivals:
    """A gradient is complete when it has arrived as often as it did in the last few rounds.

    Accumulation, a GAN's extra passes, a block used twice and an unused layer all repeat from
    step to step. The reducer corrects a wrong guess.

    Running Python for every gradient is a large part of a short step. So each parameter's hook is
    only a list's `append`, and a second hook, the trigger, reads that list. While the order of
    arrival stays the same, only the last gradient of each group has a trigger.
    """

    def __init__(self, passes: int, on_trigger: Callable[[str, bool], None]) -> None:
        self.lock = threading.RLock()  # Autograd has a thread for each device.
        self.expected: dict[str, int] = {}
        self.holding = False  # While it is set, arrivals count towards no expectation.
        self._passes = passes
        self._on_trigger = on_trigger
        self._watched: dict[str, torch.Tensor] = {}
        self._names: dict[int, str] = {}
        self._hooks: list[RemovableHandle] = []
        self._triggers: dict[str, RemovableHandle] = {}
        self._unread: list[torch.Tensor] = []
        self._counts: dict[str, int] = {}  # In order of latest arrival.
        self._history: deque[dict[str, int]] = deque(maxlen=HISTORY)
        self._read = self._repeats = 0
        self._identities: dict[int, int] = {}
        self._overtaken: set[str] = set()  # A hook of the script's runs after their trigger.
        self._placed_for: Mapping[str, int] | None = None

    def watch(self, parameters: dict[str, torch.Tensor]) -> None:
        """Hook exactly these parameters."""
        self.read()
        self.close()
        self._watched = parameters
        self._names = {id(parameter): name for name, parameter in self._watched.items()}
        self._identities = {id(p): torch_private.identity(p) for p in parameters.values()}
        self._hooks = [
            add_hook(parameter.register_post_accumulate_grad_hook, parameter, self._unread.append)
            for parameter in self._watched.values()
        ]
        self._set_triggers(self._watched)
        self._placed_for = None
        self.set_passes(self._passes)

    def set_passes(self, passes: int) -> None:
        self._passes, self._repeats = passes, 0
        self._history.clear()
        self.expected = dict.fromkeys(self._watched, passes)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self.lock:
            self.read()
            before, self.holding = self.holding, True
        try:
            yield
        finally:
            with self.lock:
                self.read()
                self.holding = before

    def read(self) -> list[str]:
        """Count what has arrived since the last call. Returns the gradients that it completed."""
        arrived = self._unread[:]
        del self._unread[: len(arrived)]
        self._read += len(arrived)
        if self.holding:
            return []
        counts, expected, complete = self._counts, self.expected, []
        for name in map(self._names.__getitem__, map(id, arrived)):
            count = counts[name] = counts.pop(name, 0) + 1
            if count == expected.get(name):
                complete.append(name)
        return complete

    def completes_next(self, name: str) -> bool:
        """After `read`: whether its next arrival is expected to be its last."""
        return not self.holding and self._counts.get(name, 0) + 1 == self.expected.get(name)

    def total(self) -> int:
        """Grows with each arrival."""
        return self._read + len(self._unread)

    def note_if_unhooked(self, parameter: torch.Tensor) -> None:
        """It has a gradient. If it was frozen, new or swapped, we have not seen that arrive."""
        if self._identities.get(id(parameter)) != torch_private.identity(parameter):
            self._read += 1
            self.mend_hooks()

    def mend_hooks(self) -> None:
        """Outside backward: make each hook run again, and each trigger run last."""
        now = list(map(torch_private.identity, self._watched.values()))
        if now != list(self._identities.values()):
            for parameter, identity in zip(self._watched.values(), now, strict=True):
                if self._identities[id(parameter)] != identity:
                    torch_private.restore_hooks(parameter)
                    self._identities[id(parameter)] = identity
            self._read += 1
        if self._overtaken and torch_private.backward_id() == -1:
            names = list(self._triggers)
            self._set_triggers(set(names) - self._overtaken)
            self._set_triggers(names)
            self._overtaken.clear()

    def any(self) -> bool:
        return bool(self._counts or self._unread)

    def order(self) -> list[str]:
        self.read()
        return list(self._counts)

    def end_round(self) -> bool:
        """Learn from this round. Returns whether other gradients are expected from now on."""
        self.read()
        counts, self._counts = self._counts, {}
        if not counts:
            return False
        last = self._history[-1] if self._history else {}
        self._repeats = self._repeats + 1 if counts == last and list(counts) == list(last) else 0
        self._history.append(counts)
        if self._repeats >= HISTORY:
            return False
        before, self.expected = self.expected, {}
        for name in self._watched:
            if recent := sorted(past[name] for past in self._history if name in past):
                self.expected[name] = recent[len(recent) // 2]
        return self.expected.keys() != before.keys() or len(self._history) == 1

    def place_triggers(self, group_of: Mapping[str, int] | None) -> None:
        """Between rounds. Given None, or while the order keeps changing, every gradient has one."""
        if self._repeats < HISTORY - 1:
            group_of = None
        if group_of is self._placed_for:
            return
        self._placed_for = group_of
        if group_of is None:
            self._set_triggers(self._watched)
        else:
            self._set_triggers({group_of.get(name): name for name in self._history[-1]}.values())

    def close(self) -> None:
        self._set_triggers(())
        while self._hooks:
            self._hooks.pop().remove()

    def _set_triggers(self, names: Iterable[str]) -> None:
        wanted = set(names)
        for name in self._triggers.keys() - wanted:
            self._triggers.pop(name).remove()
        for name in wanted - self._triggers.keys():
            parameter = self._watched[name]
            register = parameter.register_post_accumulate_grad_hook
            self._triggers[name] = add_hook(register, parameter, self._trigger)

    def _trigger(self, parameter: torch.Tensor) -> None:
        name = self._names[id(parameter)]
        hooks = reversed(torch_private.accumulation_hooks(parameter))
        owners = (getattr(hook, "__self__", None) for hook in hooks)
        last = next(owner for owner in owners if owner is self or not _is_ours(owner))
        with self.lock:
            if last is not self:  # That hook may yet change the gradient, so it must not leave.
                self._overtaken.add(name)
            self._on_trigger(name, last is self)


def _is_ours(owner: object) -> bool:
    return isinstance(owner, Arrivals | list)
