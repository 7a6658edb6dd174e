"""Fully sharded plans. A device stores a part of every parameter, and gathers a block's in turn.

What is in no block is gathered for the whole step. While a block runs, the next one's weights
arrive, and in backward the last one's gradients leave.
"""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

from ascwfbp.base.checks import show
from ascwfbp.solver.layout.graph import EMBEDDING, VIEW, Graph, Operator
from ascwfbp.solver.layout.moves import BROADCAST, PARTIAL
from ascwfbp.solver.layout.plan import REPLICATED, Block, Plan
from ascwfbp.solver.layout.pricer import COPIES, PASSING, Cost, Pricer
from ascwfbp.solver.layout.prices import Prices

# FSDP2's calls for a parameter: each time it is gathered, and to cut its gradient and update it.
CALLS_TO_GATHER, CALLS_TO_UPDATE = 4, 8


def obstacle(graph: Graph, split_batch: bool) -> str:
    """Why the model cannot be fully sharded, if it cannot."""
    if scalars := [value.name for value in graph.parameters if not value.shape]:
        return f"the parameter {show(scalars[0])} has no dimension to cut. Give it the shape [1]"
    if len({value.element_bytes for value in graph.parameters if value.needs_grad}) > 1:
        return "its trained parameters have several types. Give them one"
    if split_batch and (mixer := graph.mixed_by(split_batch)):
        return f"{mixer} may need the other ranks' samples. Leave split_batch out"
    return ""


def check(graph: Graph, plan: Plan) -> None:
    blocks = plan.blocks or ()
    if plan.graph != graph.fingerprint or tuple(b.name for b in blocks) != graph.blocks:
        raise ValueError(
            f"the plan is for another model: it has {len(blocks)} blocks (graph "
            f"{show(plan.graph)}), and this model {len(graph.blocks)} (graph "
            f"{graph.fingerprint!r}). Plan again"
        )
    if reason := obstacle(graph, plan.split_batch):
        raise ValueError(f"this model cannot be fully sharded: {reason}")
    if not graph.repeats_safely and any(block.recomputes for block in blocks):
        raise ValueError("this model's forward has side effects, so it cannot be recomputed")


@dataclass
class _Unit:
    """A block, or the rest. Activations are a device's, and `first` is an operator's position."""

    first: int = 0
    tensors: int = 0
    weights: float = 0.0
    trained: float = 0.0
    forward: float = 0.0
    backward: float = 0.0
    saved: float = 0.0
    entering: float = 0.0
    largest: float = 0.0
    is_table: bool = True  # Then backward does without its weights.


class Sharding:
    """Prices a graph's fully sharded plans, and finds the best that fits."""

    def __init__(
        self, graph: Graph, devices: int, prices: Prices, per_node: int, split_batch: bool
    ) -> None:
        self._graph, self._devices, self._split_batch = graph, devices, split_batch
        self._pricer = Pricer(graph, prices, (devices,), per_node)
        divides = graph.runs_apart(devices, split_batch)
        self._parts = devices if divides else 1
        self._units = {name: _Unit() for name in (*graph.blocks, "")}
        for value in graph.parameters:
            unit = self._units[graph.block_of(value.name)]
            unit.tensors += 1
            unit.weights += value.bytes
            unit.trained += value.bytes * value.needs_grad
        self._count_operators()
        self._rest = self._units.pop("")
        returned = [graph.named[name] for name in graph.outputs]
        self._returned = sum(self._local(value.name) for value in returned)
        is_gathered = divides and not split_batch
        self._gathered = sum(v.bytes for v in returned if v.shape and is_gathered)

    def best(self, memory: float) -> Plan:
        """Or else the smallest. The first blocks recompute, and the last keep their weights."""
        count, plans = len(self._units), []
        may_recompute = self._graph.repeats_safely and not self._graph.checkpoints
        for recomputing in range(count + 1 if may_recompute else 1):

            def needs(keeping: int, recomputing: int = recomputing) -> float:
                return self._memory(self._blocks(recomputing, keeping))

            fitting = bisect.bisect_right(range(count + 1), memory, key=needs)
            plans.append(self._blocks(recomputing, max(fitting - 1, 0)))
        blocks = min(plans, key=lambda b: (max(self._memory(b), memory), self._total(b)))
        mesh, split = (self._devices,), self._split_batch
        return Plan(self._graph.fingerprint, mesh, (), (), split_batch=split, blocks=blocks)

    def cost(self, blocks: Sequence[Block]) -> Cost:
        sent, held = ([0.0] * len(self._graph.operators) for _ in range(2))
        others = 1 - 1 / self._devices
        for unit, block in [(self._rest, Block("", keeps=True)), *self._paired(blocks)]:
            gathers = 1 + self._gathers_again(unit, block)
            sent[unit.first] += (gathers * unit.weights + unit.trained) * others
            held[unit.first] += self._stored(unit) + self._left_by(unit, block)
        sent[-1] += self._gathered * others
        return Cost(self._total(blocks), self._memory(blocks), sent, held, 1)

    def _blocks(self, recomputing: int, keeping: int) -> tuple[Block, ...]:
        return tuple(
            Block(
                name,
                keeps=at >= len(self._units) - keeping and not unit.is_table,
                recomputes=at < recomputing and unit.saved > unit.entering,
            )
            for at, (name, unit) in enumerate(self._units.items())
        )

    def _paired(self, blocks: Sequence[Block]) -> list[tuple[_Unit, Block]]:
        return list(zip(self._units.values(), blocks, strict=True))

    def _recomputes(self, unit: _Unit, block: Block) -> bool:
        is_own = self._graph.checkpoints and bool(block.name) and unit.saved > unit.entering
        return block.recomputes or is_own

    @staticmethod
    def _gathers_again(unit: _Unit, block: Block) -> bool:
        return not (block.keeps or unit.is_table)

    def _stored(self, unit: _Unit) -> float:
        return (unit.weights + (COPIES - 1) * unit.trained) / self._devices

    def _left_by(self, unit: _Unit, block: Block) -> float:
        """What its forward leaves for its backward."""
        activations = unit.entering if self._recomputes(unit, block) else unit.saved
        return activations + unit.weights * block.keeps

    def _memory(self, blocks: Sequence[Block]) -> float:
        """The most that is held at the loss, in a block's backward, at its end or in the update.

        It counts all gradients throughout, as a step of several passes has them.
        """
        rest, pairs, devices = self._rest, self._paired(blocks), self._devices
        units = [rest, *self._units.values()]
        leaving = 2 - 1 / devices  # A gradient's copy, and the parts that arrive for it.
        held = rest.weights + rest.saved + self._returned + self._gathered
        peaks = [sum(unit.trained for unit in units) / devices, rest.trained * (1 + leaving)]
        of_loss = min(rest.saved, rest.largest)  # Freed before any block's backward.
        for at, (unit, block) in enumerate(pairs):
            held += self._left_by(unit, block)
            own = unit.weights * self._gathers_again(unit, block) + unit.trained
            own += (unit.saved - unit.entering) * self._recomputes(unit, block)
            arriving = sum(u.weights for u, b in pairs[:at][-1:] if self._gathers_again(u, b))
            departing = sum(u.trained for u, _ in pairs[at + 1 : at + 2]) * leaving
            working = max(PASSING * unit.largest, unit.trained)
            peaks.append(held - of_loss + rest.trained + own + arriving + departing + working)
        peaks.append(held + PASSING * rest.largest)
        return sum(map(self._stored, units)) + max(peaks)

    def _total(self, blocks: Sequence[Block]) -> float:
        rest, pairs, prices = self._rest, self._paired(blocks), self._pricer.prices

        def beside(running: float, sending: float) -> float:
            hidden = (1 - prices.busy_share) * prices.OVERLAPS * sending
            return running + sending - min(running, hidden)

        total = self._gather(rest.weights) + rest.forward + rest.backward
        running = 0.0
        for unit, _ in pairs:
            total += beside(running, self._gather(unit.weights))
            running = unit.forward
        total += running + self._gather(self._gathered)
        running = leaving = waiting = 0.0
        for unit, block in reversed(pairs):
            arriving = self._gather(unit.weights * self._gathers_again(unit, block))
            total += beside(running, arriving + leaving)
            running = unit.backward + unit.forward * self._recomputes(unit, block)
            leaving, waiting = waiting, self._scatter(unit.trained)
        total += beside(running, leaving) + waiting + self._scatter(rest.trained)
        trained = rest.trained + sum(unit.trained for unit, _ in pairs)
        gathered = rest.weights + sum(u.weights * (1 + self._gathers_again(u, b)) for u, b in pairs)
        copies = prices.compute("", 0, 2 * (gathered + trained))  # Between blocks and messages.
        tensors = len(self._graph.parameters)
        again = sum(unit.tensors for unit, block in pairs if self._gathers_again(unit, block))
        calls = CALLS_TO_GATHER * (tensors + again) + CALLS_TO_UPDATE * tensors
        return total + copies + calls * prices.call_seconds + prices.update(trained / self._devices)

    def _gather(self, size: float) -> float:
        return self._pricer.move(size, (0,), (BROADCAST,)) if size else 0.0

    def _scatter(self, size: float) -> float:
        return self._pricer.move(size, (PARTIAL,), (0,)) if size else 0.0

    def _local(self, name: str) -> float:
        graph = self._graph
        return graph.named[name].bytes / (self._parts if name in graph.from_inputs else 1)

    def _count_operators(self) -> None:
        graph, seen = self._graph, set[int]()
        bases: dict[str, str] = {}
        makers: dict[str, _Unit] = {}
        counted: set[tuple[str, str]] = set()

        def once(purpose: str, name: str) -> float:
            key = purpose, bases.get(name, name)
            is_new = key not in counted and name in graph.from_inputs
            counted.add(key)
            return self._local(name) * is_new

        for at, op in enumerate(graph.operators):
            unit, names = self._units[graph.block_of(op.module)], [each.value for each in op.inputs]
            if id(unit) not in seen:
                seen.add(id(unit))
                unit.first = at
            forward, backward = self._times(op)
            unit.forward, unit.backward = unit.forward + forward, unit.backward + backward
            unit.is_table &= op.kind == EMBEDDING and len(names) == 2 and unit.first == at
            unit.entering += sum(once("in", n) for n in names if makers.get(n) is not unit)
            unit.saved += sum(once("saved", name) for name in _saved(graph, op))
            for each in op.outputs:
                makers[each.value] = unit
                unit.largest = max(unit.largest, self._local(each.value) * (op.kind != VIEW))
                if op.kind == VIEW:
                    bases[each.value] = bases.get(names[0], names[0])

    def _times(self, op: Operator) -> tuple[float, float]:
        if op.batch is not None and self._parts > 1:
            return self._pricer.operator(op, (op.batch,))
        forward, backward = self._pricer.operator(op, (REPLICATED,))
        on_inputs = any(each.value in self._graph.from_inputs for each in op.inputs)
        parts = self._parts if on_inputs else 1
        return forward / parts, backward / parts


def _saved(graph: Graph, op: Operator) -> list[str]:
    """A product keeps a factor only for the other one's gradient."""
    inputs = [graph.named[each.value] for each in op.inputs]
    if not (op.saves and any(graph.named[each.value].needs_grad for each in op.outputs)):
        return []
    if op.target in ("mul", "linear", "matmul") and len(inputs) >= 2:
        inputs = [one for one, other in (inputs[:2], inputs[1::-1]) if other.needs_grad]
    return [value.name for value in inputs]
