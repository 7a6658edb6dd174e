"""Writes one stage's share of a layout as a Python function on this rank's parts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import getitem
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_aggregate

from ascwfbp.parallel.fitting import Layout
from ascwfbp.parallel.mesh import Mesh
from ascwfbp.parallel.moving import mover
from ascwfbp.parallel.randomness import seed_offset
from ascwfbp.profiler.graph.calls import Call, LocalShape, PartOf, Ref
from ascwfbp.solver.layout.graph import CONVOLUTION, MATMUL, Operator
from ascwfbp.solver.layout.placement import Place
from ascwfbp.solver.layout.plan import Choice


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
        self._graph = fx.Graph()
        self._objects: list[Any] = []
        self._nodes: dict[tuple[str, Place], fx.Node] = {}
        self._uses, self._fresh = code.uses(), set[fx.Node]()
        self._table = self._graph.placeholder("objects")
        sources = {"state": code.state, "inputs": code.inputs, "received": self.received}
        for source, refs in sources.items():
            self._define(refs, self._items(self._graph.placeholder(source), refs))
        self._reseed = self._graph.placeholder("reseed")
        updated = {ref for call in code.calls for ref in call.updated}
        for ref, tensor in code.constants.items():
            self._define(
                [ref], [self._object(tensor if ref in updated else tensor.to(mesh.device))]
            )
        operators = layout.captured.graph.operators
        rows = zip(code.calls, operators, layout.choices, layout.used, strict=True)
        for number, (call, operator, choice, used) in enumerate(rows):
            if choice.stage == mesh.stage:
                self._write(number, call, operator, choice, used)
        if is_last:
            results = list(map(self._at, code.outputs, layout.returned))
        else:
            results = [self._at(ref, layout.made[ref.name]) for ref in self.sent]
        self._graph.output(results)
        module = fx.GraphModule(torch.nn.Module(), self._graph)
        self.run: Callable[..., list[torch.Tensor]] = partial(module.forward, self._objects)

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
        inputs = list(map(self._at, call.inputs, used))
        rest = iter(inputs)

        def here(value: Any) -> Any:
            if isinstance(value, LocalShape):
                result = call.outputs[0]
                return self._mesh.local_shape(result.shape, self.layout.made[result.name].labels)
            if isinstance(value, PartOf):
                loops = [at for at, loop in enumerate(operator.loops) if loop.name == value.loop]
                return self._part([a in loops for a in choice.axes])
            return next(rest) if isinstance(value, Ref) else value

        if call.is_random:
            part, _ = self._part([a >= 0 for a in choice.axes])
            self._call(self._reseed, seed_offset(number, part), call.on_rows)
        # Memory that an operator has just filled, and that has no other reader, may be reused.
        if call.in_place and self._uses[call.inputs[0]] == 1 and inputs[0] in self._fresh:
            call = replace(call, function=call.in_place)
        args, kwargs = map_aggregate((call.args, call.kwargs), here)
        result = self._call(self._object(call.in_its_modes()), *args, **kwargs)
        outputs = self._items(result, call.outputs) if call.returns_list else [result]
        self._define(call.outputs, outputs)
        if operator.kind in (MATMUL, CONVOLUTION, "norm") or call.operator == "add":
            self._fresh.update(outputs)

    def _part(self, splitting: list[bool]) -> tuple[int, int]:
        """This rank's number along these axes, and how many there are."""
        ranks = self._mesh.along([axis for axis, splits in enumerate(splitting) if splits])
        return ranks.index(self._mesh.lanes.rank), len(ranks)

    def _define(self, refs: Sequence[Ref], nodes: Sequence[fx.Node]) -> None:
        for ref, node in zip(refs, nodes, strict=False):
            self._nodes[ref.name, self.layout.made[ref.name]] = node

    def _at(self, ref: Ref, place: Place) -> fx.Node:
        """The node that has a value in a place, which all its uses there share."""
        if (ref.name, place) not in self._nodes:
            made = self.layout.made[ref.name]
            node = self._nodes[ref.name, made]
            if action := mover(self._mesh, ref.name, ref.shape, made, place):
                node = self._call(self._object(action), node)
            self._nodes[ref.name, place] = node
        return self._nodes[ref.name, place]

    def _object(self, value: Any) -> fx.Node:
        """Passed in, since fx keeps the globals of its code for ever, and a move holds lanes."""
        self._objects.append(value)
        return self._graph.call_function(getitem, (self._table, len(self._objects) - 1))

    def _items(self, node: fx.Node, refs: Sequence[Ref]) -> list[fx.Node]:
        return [self._graph.call_function(getitem, (node, at)) for at in range(len(refs))]

    def _call(self, function: fx.Node, /, *args: Any, **kwargs: Any) -> fx.Node:
        return self._graph.call_method("__call__", (function, *args), kwargs)


def _crossing(layout: Layout, stage: int) -> list[Ref]:
    """The values that are made before a stage, and needed in it or later."""
    code = layout.captured.code
    rows = list(zip(code.calls, layout.choices, strict=True))
    needed = {ref for call, choice in rows if choice.stage >= stage for ref in call.inputs}
    needed.update(code.outputs)
    made = [ref for call, choice in rows if choice.stage < stage for ref in call.outputs]
    return [ref for ref in made if ref in needed]
