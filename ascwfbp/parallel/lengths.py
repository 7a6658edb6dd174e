"""Captures a model's calls, and stops tracing it once their lengths are seen to vary."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from typing import Any

import torch

from ascwfbp.profiler.graph import Captured, CaptureError, Inputs, Trace, capture, places

KINDS, TRACES = 16, 4
TRIES = 3  # So many traces in a row may serve no call.


@dataclass
class _Kind:
    """Calls that differ only in their lengths. Each of `traces` holds for a range of those."""

    outline: list[Any]
    first_shapes: list[tuple[int, ...]]
    traces: list[Trace] = field(default_factory=list)
    tries: int = 0


class Lengths:
    def __init__(self, model: torch.nn.Module, parts: int) -> None:
        self._model, self._parts = model, parts
        self._kinds: list[_Kind] = []

    def note(self, outline: list[Any], inputs: Inputs) -> _Kind:
        for kind in self._kinds:
            if places.same(kind.outline, outline):
                return kind
        self._kinds = [*self._kinds[1 - KINDS :], _Kind(outline, inputs.shapes())]
        return self._kinds[-1]

    def without_tracing(self, outline: list[Any], inputs: Inputs) -> Captured | None:
        kind = self.note(outline, inputs)
        kind.traces = [trace for trace in kind.traces if not trace.python.changed()]
        for trace in kind.traces:
            if captured := trace.at_lengths(inputs):
                kind.tries = 0
                return captured
        return None

    def traced(self, outline: list[Any], inputs: Inputs) -> Captured:
        """A free trace is trusted only if it matches a fixed one."""
        kind, fixed = self.note(outline, inputs), capture(self._model, inputs, self._parts)
        is_steady = not (fixed.effects or fixed.effects.outdated_by())
        if is_steady and kind.tries < TRIES and inputs.shapes() != kind.first_shapes:
            kind.tries += 1
            with contextlib.suppress(CaptureError):
                trace = Trace(self._model, inputs, self._parts, free=True)
                free = None if trace.python.asks_types else trace.at_lengths(inputs)
                if free and _does_the_same(free, fixed):
                    kind.traces = [*kind.traces[1 - TRACES :], trace]
        return fixed


def _does_the_same(free: Captured, fixed: Captured) -> bool:
    if free.effects or (free.result, free.code.digest()) != (fixed.result, fixed.code.digest()):
        return False
    pairs = zip(free.code.constants.values(), fixed.code.constants.values(), strict=False)
    return all(one is other or torch.equal(one, other) for one, other in pairs)
