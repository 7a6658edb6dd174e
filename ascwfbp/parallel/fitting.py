"""Fits a plan to any capture of its model: of other shapes, in another mode, or partly frozen."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from ascwfbp.profiler.graph import Captured
from ascwfbp.solver.layout.graph import ACTIVATION, INPUT, Operator
from ascwfbp.solver.layout.moves import BROADCAST, PARTIAL
from ascwfbp.solver.layout.placement import Place, divides, operand_rule, place, stored_rule
from ascwfbp.solver.layout.plan import REPLICATED, Axes, Choice, Plan


@dataclass(frozen=True)
class Layout:
    """`choices` and `used` follow the operators, and `returned` the outputs."""

    captured: Captured
    choices: list[Choice]
    made: dict[str, Place]
    used: list[list[Place]]
    returned: list[Place]


class Fitter:
    """Parameters stay as they are stored. An axis that no longer divides its loop replicates it.

    Any choice gives the right result, so a poor match only costs time.
    """

    def __init__(self, captured: Captured, plan: Plan) -> None:
        self._plan = plan
        self._stored = {choice.name: choice.axes for choice in plan.parameters}
        rows = list(zip(captured.code.calls, captured.graph.operators, plan.operators, strict=True))
        self._planned = {call.key: (operator, choice) for call, operator, choice in rows}
        readers = defaultdict(set)
        for _, operator, choice in rows:
            for operand in operator.inputs:
                readers[operand.value].add(choice.stage)
        self.holders = {c.name: sorted(readers[c.name] or [c.stage]) for c in plan.parameters}
        """The stages that hold each parameter."""

    def fit(self, captured: Captured) -> Layout:
        graph, layout = captured.graph, Layout(captured, [], {}, [], [])
        for value in graph.values:
            if value.name in self._stored:
                found = place(stored_rule(value), self._stored[value.name], value.needs_grad)
                layout.made[value.name] = found
            elif value.role != ACTIVATION:
                layout.made[value.name] = self._outside(captured, value.name, value.role == INPUT)
        stage = 0
        for call, operator in zip(captured.code.calls, graph.operators, strict=True):
            if call.key in self._planned:
                old, choice = self._planned[call.key]
                numbers = {loop.name: at for at, loop in enumerate(operator.loops)}
                names = [old.loops[a].name if a >= 0 else "" for a in choice.axes]
                pairs = zip(names, choice.axes, strict=True)
                wanted = [numbers.get(name, min(a, REPLICATED)) for name, a in pairs]
                stage = max(stage, choice.stage)
            else:
                wanted = self._follow(operator, layout.made)
            stage, axes = self._holding(operator, stage), self._dividing(operator, wanted)
            places = [
                place(operand_rule(operator, each, at >= len(operator.inputs)), axes, needs_grad)
                for at, each in enumerate(operator.operands)
                for needs_grad in [graph.named[each.value].needs_grad]
            ]
            layout.choices.append(Choice(operator.name, axes, stage))
            layout.used.append(places[: len(operator.inputs)])
            names = [each.value for each in operator.outputs]
            layout.made.update(zip(names, places[len(operator.inputs) :], strict=True))
        for name in graph.outputs:
            labels, gradient = self._outside(captured, name, True)
            is_loss = not graph.named[name].shape and name in graph.from_inputs
            if self._plan.split_batch and gradient and BROADCAST in gradient and not is_loss:
                gradient = (PARTIAL,) * len(labels)  # Each rank may use it in a loss of its own.
            layout.returned.append(Place(labels, gradient))
        return layout

    def _outside(self, captured: Captured, name: str, may_split: bool) -> Place:
        split = may_split and self._plan.split_batch
        label = captured.batch_dimensions.get(name, BROADCAST) if split else BROADCAST
        value, labels = captured.graph.named[name], (label,) * len(self._plan.mesh)
        if not divides(self._plan.mesh, labels, value.shape):
            raise ValueError(
                f"The output {name!r}, of shape {list(value.shape)}, has no equal part for each "
                "rank. Leave split_batch out."
            )
        return Place(labels, labels if value.needs_grad else None)

    def _follow(self, operator: Operator, made: dict[str, Place]) -> list[int]:
        """An operator that the plan has not met splits what its inputs have split."""
        wanted = []
        for axis in range(len(self._plan.mesh)):
            labels = [(each, made[each.value].labels[axis]) for each in operator.inputs]
            loops = [each.loops[label] for each, label in labels if label >= 0]
            wanted.append(next((loop for loop in loops if loop is not None), REPLICATED))
        return wanted

    def _dividing(self, operator: Operator, wanted: list[int]) -> Axes:
        left, axes = [loop.size for loop in operator.loops], []
        for size, loop in zip(self._plan.mesh, wanted, strict=True):
            fits = loop < 0 or left[loop] % size == 0
            axes.append(loop if fits else REPLICATED)
            if fits and loop >= 0:
                left[loop] //= size
        return tuple(axes)

    def _holding(self, operator: Operator, earliest: int) -> int:
        """The first stage from this one on that holds all the operator's parameters."""
        names = [each.value for each in operator.inputs if each.value in self.holders]
        for stage in range(earliest, self._plan.stages):
            if all(stage in self.holders[name] for name in names):
                return stage
        raise ValueError(
            f"This call reads {names[0]!r} later than the example did, in a stage that does not "
            "hold it. Plan with example inputs that use every part of the model, and move any term "
            "of the loss that reads a parameter into the model."
        )
