"""Follows one rank's gradients through backward, by a hook on each parameter."""

from __future__ import annotations

import functools
import threading
from collections import deque
from collections.abc import Callable

import torch
from torch.utils.hooks import RemovableHandle

from ascwfbp.torch_private import version


class Arrivals:
    """Guesses when a gradient is complete, from how often it arrived in the last few rounds.

    Accumulation, a GAN's extra passes, a block used twice and an unused layer all repeat from
    step to step. The reducer corrects a wrong guess.
    """

    def __init__(self, passes: int, on_arrival: Callable[[str, bool], None]) -> None:
        self.lock = threading.RLock()  # Autograd has a thread for each device.
        self.auditing = True
        self.expected: dict[str, int] = {}
        self._passes = passes
        self._on_arrival = on_arrival
        self._hooks: dict[str, RemovableHandle] = {}
        self._history: deque[dict[str, int]] = deque(maxlen=3)
        self._counts: dict[str, int] = {}
        self._latest: dict[str, tuple[torch.Tensor, torch.Tensor, int]] = {}
        self._norms: dict[str, torch.Tensor] = {}

    def watch(self, parameters: dict[str, torch.Tensor]) -> None:
        """Hook exactly these parameters, as far as they can have gradients."""
        self.close()
        for name, parameter in parameters.items():
            if parameter.requires_grad:
                hook = functools.partial(self._arrive, name)
                self._hooks[name] = parameter.register_post_accumulate_grad_hook(hook)
        self.set_passes(self._passes)

    def set_passes(self, passes: int) -> None:
        self._passes = passes
        self._history.clear()
        self.expected = dict.fromkeys(self._hooks, passes)

    def any(self) -> bool:
        return bool(self._counts)

    def order(self) -> list[str]:
        """This round's gradients, in the order in which they first arrived."""
        return list(self._counts)

    def altered(self) -> str | None:
        """A gradient that the script changed after backward, other than by dropping it.

        Version counters miss writes through `.data` and GradScaler's unscaling, so in an
        audited round the norms are compared too.
        """
        newest: dict[int, int] = {}
        for name, (parameter, grad, grad_version) in self._latest.items():
            now = parameter.grad
            if now is None:
                continue
            same = now is grad and version(now) == grad_version
            if not same and now is grad:
                # Gradients cut from one tensor share a counter, which each arrival moves on.
                newest = newest or self._newest_versions()
                same = version(now) == newest[_memory(now)]
            if same and name in self._norms:
                same = torch.allclose(_norm(now), self._norms[name], 1e-6, 0, equal_nan=True)
            if not same and _norm(now) != 0:
                return name
        return None

    def end_round(self) -> bool:
        """Forget this round's gradients. Returns whether `expected` has changed."""
        counts = self._counts
        self._counts, self._latest, self._norms = {}, {}, {}
        if not counts:
            return False
        self._history.append(counts)
        if counts == self.expected == self._history[0]:
            return False
        before, self.expected = self.expected, {}
        for name in self._hooks:
            recent = sorted(past[name] for past in self._history if name in past)
            if recent:
                self.expected[name] = recent[len(recent) // 2]
        return self.expected.keys() != before.keys()

    def close(self) -> None:
        for handle in self._hooks.values():
            handle.remove()
        self._hooks = {}

    def _newest_versions(self) -> dict[int, int]:
        rows = sorted(self._latest.values(), key=lambda row: row[2])
        return {_memory(grad): grad_version for _, grad, grad_version in rows}

    def _arrive(self, name: str, parameter: torch.Tensor) -> None:
        grad = parameter.grad
        if grad is None:
            return
        with self.lock:
            count = self._counts[name] = self._counts.get(name, 0) + 1
            self._latest[name] = (parameter, grad, version(grad))
            if self.auditing:
                self._norms[name] = _norm(grad)
            self._on_arrival(name, count == self.expected.get(name))


def _memory(grad: torch.Tensor) -> int:
    return id(grad) if grad.is_sparse else grad.untyped_storage().data_ptr()


def _norm(grad: torch.Tensor) -> torch.Tensor:
    values = grad.detach().coalesce().values() if grad.is_sparse else grad.detach()
    wide = torch.promote_types(values.dtype, torch.float32)
    norm: torch.Tensor = torch.linalg.vector_norm(values, dtype=wide)
    return norm
