"""Keeps a program for each kind of call, for as long as the model's Python would do the same."""

from __future__ import annotations

import functools
import types
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ascwfbp.parallel.facts import Facts
from ascwfbp.parallel.fitting import Fitter
from ascwfbp.parallel.lengths import Lengths
from ascwfbp.parallel.mesh import Mesh
from ascwfbp.parallel.program import Program
from ascwfbp.profiler.graph import Captured, CaptureError, Inputs, places
from ascwfbp.profiler.graph.micro_batches import MicroBatches, cut

KEPT = 64
WARN_AFTER, WARN_OF_SHAPES = 4, 16


@dataclass(frozen=True, eq=False)
class Ready:
    """With `batches`, the program is one micro-batch's, and returns its share of the loss."""

    key: list[Any]
    captured: Captured
    program: Program
    batches: MicroBatches | None

    @functools.cached_property
    def digest(self) -> str:
        return self.captured.code.digest()

    @functools.cached_property
    def is_random(self) -> bool:
        return any(call.is_random for call in self.captured.code.calls)


class Captures:
    def __init__(
        self, model: torch.nn.Module, facts: Facts, fitter: Fitter, mesh: Mesh, parts: int
    ) -> None:
        self._facts, self._fitter, self._mesh = facts, fitter, mesh
        self._lengths = Lengths(model, parts)
        self._kept: list[Ready] = []
        self._cause, self._in_a_row, self._shapes = "", 0, 0

    def keep(self, inputs: Inputs, captured: Captured) -> None:
        key = [self._facts.of(inputs), code_of(None), None]
        self._lengths.note(self._outline(inputs, key), inputs)
        if not captured.effects:
            self._kept.append(self._prepare(key, captured, 1))

    def find(self, inputs: Inputs, facts: dict[str, str], count: int = 1) -> Ready:
        """Nothing that the model's Python does shows until `use`."""
        key, cause = [facts, code_of(inputs.loss_fn), _likeness(inputs.loss_fn)], ""
        for ready in reversed(self._kept):
            if places.same(ready.key, key):
                if not (changed := ready.captured.effects.outdated_by()):
                    self._kept.remove(ready)
                    self._in_a_row = 0
                    return ready
                cause = cause or changed
            elif ready is self._kept[-1] and ready.key[:2] == key[:2]:
                cause = "the variables of loss_fn"
        self._facts.require_same_model()
        outline = self._outline(inputs, key)
        if (captured := self._lengths.without_tracing(outline, inputs)) is None:
            self._note_capture(cause or self._cause)
            captured = self._lengths.traced(outline, inputs)
        return self._prepare(key, captured, count)

    def use(self, ready: Ready) -> None:
        self._cause = ready.captured.effects.perform()
        if not self._cause:
            self._kept = [*self._kept[1 - KEPT :], ready]

    def _outline(self, inputs: Inputs, key: list[Any]) -> list[Any]:
        return [self._facts.of(inputs, shapes=False), inputs.batch, *key[1:]]

    def _prepare(self, key: list[Any], captured: Captured, count: int) -> Ready:
        if count > 1 and captured.effects.stores_activations:
            raise CaptureError("The model or the loss stores a tensor for later.")
        batches = cut(captured, count) if count > 1 else None
        layout = self._fitter.fit(batches.each if batches else captured)
        return Ready(key, captured, Program(layout, self._mesh), batches)

    def _note_capture(self, cause: str) -> None:
        self._in_a_row = self._in_a_row + 1 if cause else 0
        self._shapes += not cause
        if self._shapes == WARN_OF_SHAPES and not cause:
            warnings.warn(
                "This layout captures the model again for each new shape, which is slow. Pad to a "
                "few lengths, or pass plan=data_plan or sharded_plan, which take any length.",
                stacklevel=2,
            )
        if self._in_a_row == WARN_AFTER:
            warnings.warn(
                f"The model is captured again in every call, which is slow, because of {cause}. "
                "Pass a value that changes as a tensor, or keep it in a buffer, and draw random "
                "numbers with torch.",
                stacklevel=2,
            )


def code_of(function: Any) -> object:
    return getattr(getattr(function, "func", function), "__code__", type(function))


def _likeness(value: Any, depth: int = 4) -> Any:
    """What `places.same` takes for equal in two functions, such as a lambda in each step."""
    inner: Callable[[Any], Any] = functools.partial(_likeness, depth=depth - 1)
    if depth and isinstance(value, types.FunctionType):
        cells = [inner(places.in_cell(cell)) for cell in value.__closure__ or ()]
        return [value.__code__, cells, value.__defaults__, value.__kwdefaults__]
    if depth and isinstance(value, functools.partial):
        return [inner(value.func), value.args, value.keywords]
    if depth and isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if type(value).__module__ == torch.nn.modules.loss.__name__:
        options = {name: item for name, item in vars(value).items() if not name.startswith("_")}
        return [type(value), options, list(value.buffers())]
    return value
