"""The labels of every tensor and of its gradient, which follow from a plan.

| The axis | Input, its gradient | Output, its gradient |
|---|---|---|
| splits a loop that the operand has | Split, Split | Split, Split |
| splits another loop | Broadcast, Partial | Partial, Broadcast |
| splits a sum that the input is added to once | Partial, Broadcast | |
| is REPLICATED | Broadcast, Broadcast | Broadcast, Broadcast |
| is DEFERRED | Broadcast, Partial | Broadcast, Partial |

A value goes from where it is made to where it is used by `move(mesh, made.labels, used.labels)`,
and its gradient comes back by `move(mesh, used.gradient, made.gradient)`. Uses of one value in one
stage that have equal places share both moves.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from ascwfbp.base.checks import show
from ascwfbp.solver.layout.graph import ACTIVATION, CONSTANT, Graph, Operand, Operator, Value
from ascwfbp.solver.layout.moves import BROADCAST, PARTIAL, Labels, Mesh
from ascwfbp.solver.layout.plan import Axes, Plan


class Place(NamedTuple):
    """`gradient` is None for a value that needs none."""

    labels: Labels
    gradient: Labels | None


Rule = tuple[tuple[int, int], ...]
"""A label and its gradient's for each choice on an axis: the loops, DEFERRED and REPLICATED."""

_UNSPLIT = ((BROADCAST, PARTIAL), (BROADCAST, BROADCAST))


def operand_rule(operator: Operator, operand: Operand, is_output: bool) -> Rule:
    count = len(operator.loops)
    terms = tuple(map(operator.sums_over, range(count))) if operand.once else (is_output,) * count
    return _rule(operand.loops, terms)


@lru_cache(maxsize=1 << 12)
def _rule(loops: tuple[int | None, ...], terms: tuple[bool, ...]) -> Rule:
    def labels(loop: int) -> tuple[int, int]:
        if loop in loops:
            return loops.index(loop), loops.index(loop)
        return (PARTIAL, BROADCAST) if terms[loop] else (BROADCAST, PARTIAL)

    return (*map(labels, range(len(terms))), *_UNSPLIT)


def stored_rule(value: Value) -> Rule:
    return (*((dimension, dimension) for dimension in range(len(value.shape))), *_UNSPLIT)


@lru_cache(maxsize=1 << 16)
def place(rule: Rule, axes: Axes, needs_grad: bool) -> Place:
    labels = tuple(rule[choice][0] for choice in axes)
    return Place(labels, tuple(rule[choice][1] for choice in axes) if needs_grad else None)


def outside(graph: Graph, value: Value, mesh: Mesh, split_batch: bool) -> Place:
    """Where the caller has an input or a constant, or gets an output."""
    cut = split_batch and value.role != CONSTANT
    label = graph.batch_dimensions.get(value.name, BROADCAST) if cut else BROADCAST
    labels = (label,) * len(mesh)
    return Place(labels, labels if value.needs_grad else None)


@lru_cache(maxsize=1 << 16)
def divides(mesh: Mesh, axes: Axes, sizes: tuple[int, ...]) -> bool:
    """Whether every split is of something that exists, and into equal parts."""
    return all(
        cut < len(sizes)
        and sizes[cut] % math.prod(n for n, a in zip(mesh, axes, strict=True) if a == cut) == 0
        for cut in set(axes)
        if cut >= 0
    )


class Placement:
    """A plan applied to its graph, which it must fit. `graph` is that of one micro-batch."""

    def __init__(self, graph: Graph, plan: Plan) -> None:
        _check_names(graph, plan)
        self.graph, self.plan = graph.micro_batch(plan.micro_batches), plan
        self.made: dict[str, Place] = {}
        self.used: dict[str, tuple[Place, ...]] = {}
        """By operator, for each of its inputs."""
        for value, choice in zip(self.graph.parameters, plan.parameters, strict=True):
            self._check_split(value.name, choice.axes, value.shape)
            self.made[value.name] = place(stored_rule(value), choice.axes, value.needs_grad)
        for value in self.graph.values:
            if value.role != ACTIVATION and value.name not in self.made:
                self.made[value.name] = self._outside(value)
        for operator, choice in zip(self.graph.operators, plan.operators, strict=True):
            self._check_split(operator.name, choice.axes, [loop.size for loop in operator.loops])
            self.used[operator.name] = tuple(
                self._place(operator, each, False, choice.axes) for each in operator.inputs
            )
            for each in operator.outputs:
                self.made[each.value] = self._place(operator, each, True, choice.axes)
        self.returned = {name: self._outside(self.graph.named[name]) for name in graph.outputs}

    def _place(self, operator: Operator, operand: Operand, is_output: bool, axes: Axes) -> Place:
        rule = operand_rule(operator, operand, is_output)
        return place(rule, axes, self.graph.named[operand.value].needs_grad)

    def _outside(self, value: Value) -> Place:
        found = outside(self.graph, value, self.plan.mesh, self.plan.split_batch)
        self._check_split(value.name, found.labels, value.shape)
        return found

    def _check_split(self, name: str, axes: Axes, sizes: Sequence[int]) -> None:
        if not divides(self.plan.mesh, axes, tuple(sizes)):
            raise ValueError(
                f"the plan cannot cut {show(name)}, of sizes {list(sizes)}, evenly by "
                f"{list(axes)} on a mesh of {list(self.plan.mesh)}: plan again for these shapes"
            )


def _check_names(graph: Graph, plan: Plan) -> None:
    planned = [choice.name for choice in plan.operators + plan.parameters]
    found = [op.name for op in graph.operators] + [value.name for value in graph.parameters]
    if plan.graph != graph.fingerprint or planned != found:
        raise ValueError(
            f"the plan is for another model: it has {len(plan.operators)} operators and "
            f"{len(plan.parameters)} parameters (graph {show(plan.graph)}), and this model "
            f"{len(graph.operators)} and {len(graph.parameters)} (graph {graph.fingerprint!r}). "
            "Plan again"
        )
