"""What each part of a plan costs: an operator, a parameter, a use of a value."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ascwfbp.solver.layout.graph import PARAMETER, VIEW, Graph, Operand, Operator, Value
from ascwfbp.solver.layout.moves import BROADCAST, PARTIAL, Labels, Mesh, Step, move, share
from ascwfbp.solver.layout.placement import Place
from ascwfbp.solver.layout.plan import Axes
from ascwfbp.solver.layout.prices import Prices

COPIES = 4  # Of a trained parameter: itself, its gradient and Adam's two moments.
PASSING = 2  # Gradients of the size of its largest tensor that backward holds at once.
# Gradients are fused, so each pays its share of a group's start-up.
GROUPS, SMALLEST_GROUP_BYTES = 8, 4 * 2**20


@dataclass(frozen=True)
class Cost:
    """`total` is in seconds or in amounts. The lists are by operator, with what it reads.
    `memory_bytes` has temporaries too.

    `queued` is the part of `total` in which backward's moves wait behind gradients, and `spilled`
    the part of `memory_bytes` by which the update's scratch exceeds the activations it replaces.
    """

    total: float
    memory_bytes: float
    sent: list[float]
    held: list[float]
    stages: int
    queued: float = 0.0
    spilled: float = 0.0

    @property
    def sent_bytes(self) -> float:
        return sum(self.sent) / self.stages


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

    def move(self, size: float, source: Labels, target: Labels) -> float:
        key = size, source, target
        if (cost := self._moves.get(key)) is None:
            taken = move(self.mesh, source, target)
            cost = self._moves[key] = sum(self.prices.step(s, size, self.per_node) for s in taken)
        return cost

    def operator(self, operator: Operator, axes: Axes) -> tuple[float, float]:
        """Forward and backward."""
        if operator.kind == VIEW:
            return 0.0, 0.0
        graph, touched = self.graph, self._local(operator.operands, axes)
        forward = self.prices.compute(
            operator.kind, operator.flops * share(self.mesh, axes), touched
        )
        trained = sum(graph.named[e.value].needs_grad and not e.once for e in operator.inputs)
        return forward, forward * min(trained, 2)

    def passing(self, at: int, axes: Axes) -> float:
        """The memory of the gradients on their way through an operator's backward."""
        outputs = self.graph.operators[at].outputs
        trained = [each for each in outputs if self.graph.named[each.value].needs_grad]
        return PASSING * self._local(trained, axes)

    def _local(self, operands: Iterable[Operand], axes: Axes) -> float:
        cuts = [(size, loop) for size, loop in zip(self.mesh, axes, strict=True) if loop >= 0]
        return sum(
            self.graph.named[each.value].bytes / math.prod(n for n, at in cuts if at in each.loops)
            for each in operands
        )

    def parameter(self, value: Value, stored: Place) -> tuple[float, float, float]:
        """The device's own work on it, the rest of its all-reduce, and its memory with a buffer."""
        held = value.bytes * share(self.mesh, stored.labels)
        if stored.gradient is None:
            return 0.0, 0.0, held
        is_summed = PARTIAL in stored.gradient
        group = self.move(self._group_bytes, stored.gradient, stored.labels)
        reduce = self.prices.GRADIENT_WEIGHT * group * value.bytes / self._group_bytes
        reduce *= self.graph.touched_shares.get(value.name, 1.0) if self.prices.OVERLAPS else 1.0
        busy = self.prices.busy_share * reduce
        own = self.prices.update(held) + self.prices.compute("", 0, 4 * held * is_summed) + busy
        return own, reduce - busy, held * (COPIES + is_summed)

    def scratch(self, value: Value, stored: Place) -> float:
        """Adam's update takes one more copy for a moment, as do a second pass's gradients."""
        return value.bytes * share(self.mesh, stored.labels) * (stored.gradient is not None)

    def closing(self, stored: Place) -> tuple[tuple[int, ...], float]:
        """The axes of a gradient's sum, and what its last message costs once backward is over."""
        axes = tuple(a for a, label in enumerate(stored.gradient or ()) if label == PARTIAL)
        source = tuple(PARTIAL if axis in axes else BROADCAST for axis in range(len(self.mesh)))
        return axes, self.prices.OVERLAPS * self.move(0, source, (BROADCAST,) * len(source))

    def use(self, value: Value, made: Place, used: Place) -> tuple[float, float]:
        """Its moves both ways, and the memory that it takes if it is kept for backward."""
        size = value.bytes
        cost = self.move(size, made.labels, used.labels)
        if made.gradient is not None and used.gradient is not None:
            cost += self.move(size, used.gradient, made.gradient)
        is_stored = value.role == PARAMETER and made.labels == used.labels
        return cost, 0.0 if is_stored else size * share(self.mesh, used.labels)

    def send(self, held_bytes: float, boundary: int) -> float:
        """Between the stage before `boundary` and that stage, one way."""
        devices = math.prod(self.mesh)
        leaves = devices >= self.per_node or boundary * devices % self.per_node < devices
        return self.prices.send(held_bytes, min(devices, self.per_node), leaves)
