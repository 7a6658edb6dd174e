"""What a plan costs: its parts one by one, and a whole step."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ascwfbp.solver.layout.graph import ACTIVATION, PARAMETER, VIEW, Graph, Operator, Value
from ascwfbp.solver.layout.moves import BROADCAST, PARTIAL, Labels, Mesh, Step, extent, move, share
from ascwfbp.solver.layout.placement import Place, Placement
from ascwfbp.solver.layout.plan import Axes, Plan
from ascwfbp.solver.layout.prices import Machine, Prices

COPIES = 4  # Of a trained parameter: itself, its gradient and Adam's two moments.
# Gradients are fused, so each pays its share of a group's start-up.
GROUPS, SMALLEST_GROUP_BYTES = 8, 4 * 2**20


class Read(NamedTuple):
    """An operator's input by its positions, or with `operand` None the model's returning it."""

    operator: int
    operand: int | None
    saves: bool


def reads(graph: Graph) -> dict[str, list[Read]]:
    """By value. Those that keep it for backward come first, as the first pays for a shared move."""
    found: dict[str, list[Read]] = defaultdict(list)
    for at, operator in enumerate(graph.operators):
        saves = operator.saves and any(graph.named[e.value].needs_grad for e in operator.outputs)
        for position, operand in enumerate(operator.inputs):
            found[operand.value].append(Read(at, position, saves))
    for name in graph.outputs:
        found[name].append(Read(len(graph.operators) - 1, None, True))
    return {name: sorted(each, key=lambda read: not read.saves) for name, each in found.items()}


def steps(mesh: Mesh, made: Place, used: Place) -> tuple[Step, ...]:
    """Those of forward, then those of backward."""
    forward = move(mesh, made.labels, used.labels)
    if made.gradient is None or used.gradient is None:
        return forward
    return forward + move(mesh, used.gradient, made.gradient)


class Pricer:
    """Prices the parts of a graph's plans on one mesh."""

    def __init__(self, graph: Graph, prices: Prices, mesh: Mesh, per_node: int) -> None:
        self.graph, self.prices, self.mesh, self.per_node = graph, prices, mesh, per_node
        trained = sum(value.bytes for value in graph.parameters if value.needs_grad)
        self._group_bytes = max(trained / GROUPS, min(trained, SMALLEST_GROUP_BYTES), 1)
        self._moves: dict[tuple[float, Labels, Labels], float] = {}

    def _move(self, size: float, source: Labels, target: Labels) -> float:
        key = size, source, target
        if (cost := self._moves.get(key)) is None:
            taken = move(self.mesh, source, target)
            cost = self._moves[key] = sum(self.prices.step(s, size, self.per_node) for s in taken)
        return cost

    def operator(self, operator: Operator, axes: Axes) -> tuple[float, float]:
        """Forward and backward."""
        if operator.kind == VIEW:
            return 0.0, 0.0
        graph = self.graph
        cuts = [(size, loop) for size, loop in zip(self.mesh, axes, strict=True) if loop >= 0]
        touched = sum(
            graph.named[each.value].bytes / math.prod(n for n, loop in cuts if loop in each.loops)
            for each in operator.operands
        )
        forward = self.prices.compute(
            operator.kind, operator.flops * share(self.mesh, axes), touched
        )
        trained = sum(graph.named[e.value].needs_grad and not e.once for e in operator.inputs)
        return forward, forward * min(trained, 2)

    def parameter(self, value: Value, stored: Place) -> tuple[float, float, float]:
        """Its update, its gradient's all-reduce, and its memory with that all-reduce's buffer."""
        held = value.bytes * share(self.mesh, stored.labels)
        if stored.gradient is None:
            return 0.0, 0.0, held
        is_summed = PARTIAL in stored.gradient
        group = self._move(self._group_bytes, stored.gradient, stored.labels)
        reduce = self.prices.GRADIENT_WEIGHT * group * value.bytes / self._group_bytes
        packing = self.prices.compute("", 0, 4 * held * is_summed)
        return self.prices.update(held) + packing, reduce, held * (COPIES + is_summed)

    def closing(self, stored: Place) -> tuple[tuple[int, ...], float]:
        """The axes of a gradient's sum, and what its last message costs once backward is over."""
        axes = tuple(a for a, label in enumerate(stored.gradient or ()) if label == PARTIAL)
        source = tuple(PARTIAL if axis in axes else BROADCAST for axis in range(len(self.mesh)))
        return axes, self.prices.OVERLAPS * self._move(0, source, (BROADCAST,) * len(source))

    def use(self, value: Value, made: Place, used: Place) -> tuple[float, float]:
        """Its moves both ways, and the memory that it takes if it is kept for backward."""
        size = value.bytes
        cost = self._move(size, made.labels, used.labels)
        if made.gradient is not None and used.gradient is not None:
            cost += self._move(size, used.gradient, made.gradient)
        is_stored = value.role == PARAMETER and made.labels == used.labels
        return cost, 0.0 if is_stored else size * share(self.mesh, used.labels)

    def send(self, held_bytes: float, boundary: int) -> float:
        """Between the stage before `boundary` and that stage, one way."""
        devices = math.prod(self.mesh)
        leaves = devices >= self.per_node or boundary * devices % self.per_node < devices
        return self.prices.send(held_bytes, min(devices, self.per_node), leaves)


@dataclass(frozen=True)
class Cost:
    """`total` is in seconds or in amounts. The lists are by operator, with what it reads."""

    total: float
    memory_bytes: float
    sent: list[float]
    held: list[float]
    stages: int

    @property
    def sent_bytes(self) -> float:
        return sum(self.sent) / self.stages


def evaluate(graph: Graph, plan: Plan, prices: Prices, per_node: int) -> Cost:
    """A step is its micro-batches through the stages, then the gradients' tail and the update."""
    placement = Placement(graph, plan)
    graph, mesh, turns = placement.graph, plan.mesh, plan.micro_batches
    pricer = Pricer(graph, prices, mesh, per_node)
    stage_of = [choice.stage for choice in plan.operators]
    count = len(stage_of)
    busy, backward, reduce, update, sent, held = ([0.0] * count for _ in range(6))
    made_by = {e.value: at for at, op in enumerate(graph.operators) for e in op.outputs}
    for at, (operator, choice) in enumerate(zip(graph.operators, plan.operators, strict=True)):
        forward, backward[at] = pricer.operator(operator, choice.axes)
        busy[at] = forward + backward[at]
    readers_of = reads(graph)
    for value in graph.parameters:
        if value.name not in readers_of:
            held[0] += value.bytes * share(mesh, placement.made[value.name].labels)
    for name, readers in readers_of.items():
        value, made = graph.named[name], placement.made[name]
        for read, used in _distinct(placement, name, readers):
            at, (cost, kept) = read.operator, pricer.use(value, made, used)
            busy[at] += cost
            sent[at] += turns * value.bytes * sum(step.sent for step in steps(mesh, made, used))
            held[at] += kept * read.saves * (plan.stages - stage_of[at])
        local = value.bytes * share(mesh, made.labels)
        if value.role == PARAMETER:
            updating, reducing, memory = pricer.parameter(value, made)
            firsts = {stage_of[at]: at for at in sorted(r.operator for r in readers)[::-1]}
            # Stages that share a parameter join the ring that sums its gradient.
            ring = len(firsts) * extent(mesh, placement.reduced_axes(name))
            for at in firsts.values():
                update[at] += updating
                reduce[at] += reducing + pricer.send(local, 0) * (
                    len(firsts) > 1 and value.needs_grad
                )
                held[at] += memory
                sent[at] += 2 * (1 - 1 / ring) * local * value.needs_grad
        elif value.role == ACTIVATION:
            last = stage_of[max(read.operator for read in readers)]
            for boundary in range(stage_of[made_by[name]] + 1, last + 1):
                first = stage_of.index(boundary)
                for at in (first - 1, first)[: 1 + value.needs_grad]:
                    busy[at] += pricer.send(local, boundary)
                    sent[at] += turns * local
    spans = [slice(*ends) for ends in _spans(stage_of)]
    each = [sum(busy[span]) for span in spans]
    tail = max(sum(update[s]) + _exposed(reduce[s], backward[s], prices.OVERLAPS) for s in spans)
    stored = {placement.made[v.name] for v in graph.parameters if v.name in readers_of}
    tail += sum(dict(map(pricer.closing, stored)).values())
    total = sum(each) + (turns - 1) * max(each) + tail
    return Cost(total, max(sum(held[span]) for span in spans), sent, held, plan.stages)


def predict(graph: Graph, plan: Plan, prices: Prices, per_node: int = 1) -> Plan:
    """The plan with its bytes and memory, and on a Machine its seconds."""
    cost = evaluate(graph, plan, prices, per_node)
    return replace(
        plan,
        sent_bytes=round(cost.sent_bytes),
        memory_bytes=round(cost.memory_bytes),
        seconds=cost.total if isinstance(prices, Machine) else None,
    )


def _distinct(placement: Placement, name: str, readers: list[Read]) -> Iterator[tuple[Read, Place]]:
    seen = set()
    for read in readers:
        choice = placement.plan.operators[read.operator]
        if read.operand is None:
            used = placement.returned[name]
        else:
            used = placement.used[choice.name][read.operand]
        if (choice.stage, used) not in seen:
            seen.add((choice.stage, used))
            yield read, used


def _spans(stage_of: Sequence[int]) -> Iterator[tuple[int, int]]:
    starts = [stage_of.index(stage) for stage in range(stage_of[-1] + 1)]
    return zip(starts, [*starts[1:], len(stage_of)], strict=True)


def _exposed(reduce: list[float], backward: list[float], overlaps: bool) -> float:
    """An operator's gradient, and those before it, can hide only behind the operators before it."""
    if not overlaps:
        return sum(reduce)
    return float(np.max(np.cumsum(reduce) - np.cumsum(backward) + backward))
