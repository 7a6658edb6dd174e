"""Writes one stage's share of a layout as a Python function on this rank's parts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ascwfbp.parallel.fitting import Layout
from ascwfbp.parallel.mesh import Mesh
from ascwfbp.parallel.moving import mover
from ascwfbp.parallel.randomness import seed_offset
from ascwfbp.profiler.graph.calls import Call, LocalShape, PartOf, Ref
from ascwfbp.solver.layout.graph import CONVOLUTION, MATMUL, Operator
from ascwfbp.solver.layout.placement import Place
from ascwfbp.solver.layout.plan import Choice

Line = tuple[list[str], str, list[str]]  # The variables that it sets, its text, those it reads.


class Program:
    """`run(state, inputs, received, reseed)` returns what is `sent`, or in the end the outputs.

    DTensor is not involved. It takes longer to dispatch than many operators take to run.
    """

    def __init__(self, layout: Layout, mesh: Mesh) -> None:
        self.layout, self._mesh = layout, mesh
        code = layout.captured.code
        is_last = mesh.stage == mesh.stages - 1
        self.received = _crossing(layout, mesh.stage)
        self.sent = [] if is_last else _crossing(layout, mesh.stage + 1)
        self._objects: dict[str, Any] = {}
        self._lines: list[Line] = []
        self._variables: dict[tuple[str, Place], str] = {}
        self._uses, self._fresh = code.uses(), set[str]()
        sources = {"state": code.state, "inputs": code.inputs, "received": self.received}
        for source, refs in sources.items():
            self._emit([self._define(ref) for ref in refs], source)
        updated = {ref for call in code.calls for ref in call.updated}
        for ref, tensor in code.constants.items():
            here = tensor if ref in updated else tensor.to(mesh.device)
            self._emit([self._define(ref)], f"[{self._object(here)}]")
        operators = layout.captured.graph.operators
        rows = zip(code.calls, operators, layout.choices, layout.used, strict=True)
        for number, (call, operator, choice, used) in enumerate(rows):
            if choice.stage == mesh.stage:
                self._write(number, call, operator, choice, used)
        if is_last:
            results = list(map(self._at, code.outputs, layout.returned))
        else:
            results = [self._at(ref, layout.made[ref.name]) for ref in self.sent]
        self.run: Callable[..., list[torch.Tensor]] = self._compile(results)

    def buffers_for(self, refs: list[Ref]) -> tuple[torch.Tensor, ...]:
        """Empty tensors like this rank's parts of these values."""
        return tuple(
            torch.empty(
                self._mesh.local_shape(ref.shape, self.layout.made[ref.name].labels),
                dtype=ref.dtype,
                device=self._mesh.device,
                requires_grad=self.layout.made[ref.name].gradient is not None,
            )
            for ref in refs
        )

    def _write(
        self, number: int, call: Call, operator: Operator, choice: Choice, used: list[Place]
    ) -> None:
        variables = list(map(self._at, call.inputs, used))
        rest = iter(variables)

        def text(value: Any) -> str:
            if isinstance(value, Ref):
                return next(rest)
            if isinstance(value, list | tuple):
                return f"[{', '.join(map(text, value))}]"
            if isinstance(value, LocalShape):
                result = call.outputs[0]
                value = self._mesh.local_shape(result.shape, self.layout.made[result.name].labels)
            elif isinstance(value, PartOf):
                loops = [at for at, loop in enumerate(operator.loops) if loop.name == value.loop]
                value = self._part([a in loops for a in choice.axes])
            return self._object(value)

        if call.is_random:
            part, _ = self._part([a >= 0 for a in choice.axes])
            self._emit([], f"reseed({seed_offset(number, part)}, {call.on_rows})")
        arguments = [*map(text, call.args), *(f"{k}={text(v)}" for k, v in call.kwargs.items())]
        if call.in_place is not None and self._is_spent(call.inputs[0], variables[0]):
            call = replace(call, function=call.in_place)
        expression = f"{self._object(call.in_its_modes())}({', '.join(arguments)})"
        targets = [self._define(ref) for ref in call.outputs]
        if operator.kind in (MATMUL, CONVOLUTION, "norm") or call.operator == "add":
            self._fresh.update(targets)
        self._emit(targets, expression if call.returns_list else f"[{expression}]", variables)

    def _is_spent(self, ref: Ref, variable: str) -> bool:
        """Whether it is memory that an operator has just filled, and that has no other reader."""
        return self._uses[ref] == 1 and variable in self._fresh

    def _part(self, splitting: list[bool]) -> tuple[int, int]:
        """This rank's number along these axes, and how many there are."""
        ranks = self._mesh.along([axis for axis, splits in enumerate(splitting) if splits])
        return ranks.index(self._mesh.lanes.rank), len(ranks)

    def _define(self, ref: Ref, place: Place | None = None) -> str:
        name = f"v{len(self._variables)}"
        self._variables[ref.name, place or self.layout.made[ref.name]] = name
        return name

    def _at(self, ref: Ref, place: Place) -> str:
        """The variable that has a value in a place, which all its uses there share."""
        if (ref.name, place) not in self._variables:
            made = self.layout.made[ref.name]
            source = self._variables[ref.name, made]
            if (action := mover(self._mesh, ref.name, ref.shape, made, place)) is None:
                return source
            self._emit([self._define(ref, place)], f"[{self._object(action)}({source})]", [source])
        return self._variables[ref.name, place]

    def _object(self, value: Any) -> str:
        name = f"k{len(self._objects)}"
        self._objects[name] = value
        return name

    def _emit(self, targets: list[str], expression: str, read: list[str] | None = None) -> None:
        text = f"[{', '.join(targets)}] = {expression}" if targets else expression
        self._lines.append((targets, text, read or []))

    def _compile(self, results: list[str]) -> Any:
        lines, needed = [f"return [{', '.join(results)}]"], set(results)
        for targets, text, read in reversed(self._lines):
            if done := sorted({*targets, *read} - needed):
                lines.append(f"del {', '.join(done)}")
            needed.update(read)
            lines.append(text)
        source = "\n    ".join(["def run(state, inputs, received, reseed):", *reversed(lines)])
        exec(compile(source, "<ascwfbp layout>", "exec"), self._objects)
        return self._objects.pop("run")


def _crossing(layout: Layout, stage: int) -> list[Ref]:
    """The values that are made before a stage, and needed in it or later."""
    code = layout.captured.code
    rows = list(zip(code.calls, layout.choices, strict=True))
    needed = {ref for call, choice in rows if choice.stage >= stage for ref in call.inputs}
    needed.update(code.outputs)
    made = [ref for call, choice in rows if choice.stage < stage for ref in call.outputs]
    return [ref for ref in made if ref in needed]
