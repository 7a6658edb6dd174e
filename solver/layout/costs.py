"""What a whole step costs under a plan."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

from ascwfbp.solver.layout import sharded
from ascwfbp.solver.layout.graph import Graph, Value
from ascwfbp.solver.layout.moves import extent, move, share
from ascwfbp.solver.layout.placement import Placement
from ascwfbp.solver.layout.plan import Plan
from ascwfbp.solver.layout.pricer import Cost, Pricer, Read, reads, steps
from ascwfbp.solver.layout.prices import Machine, Prices, leaves_node


def evaluate(graph: Graph, plan: Plan, prices: Prices, per_node: int) -> Cost:
    if plan.blocks is None:
        return _Ledger(Placement(graph, plan), prices, per_node).step()
    sharded.check(graph, plan)
    sharding = sharded.Sharding(graph, plan.devices, prices, per_node, plan.split_batch)
    return sharding.cost(plan.blocks)


def predict(graph: Graph, plan: Plan, prices: Prices, per_node: int = 1) -> Plan:
    """The plan with its bytes and memory, and on a Machine its seconds."""
    cost = evaluate(graph, plan, prices, per_node)
    return replace(
        plan,
        sent_bytes=round(cost.sent_bytes),
        memory_bytes=round(cost.memory_bytes),
        seconds=cost.total if isinstance(prices, Machine) else None,
    )


class _Ledger:
    """Books each cost to an operator. `busy` and `backward` are for one micro-batch."""

    def __init__(self, placement: Placement, prices: Prices, per_node: int) -> None:
        self.placement, self.plan, graph = placement, placement.plan, placement.graph
        self.pricer = Pricer(graph, prices, self.plan.mesh, per_node)
        self.stage_of = [choice.stage for choice in self.plan.operators]
        self.busy, self.backward, self.reduce, self.update, self.sent, self.held = (
            [0.0] * len(self.stage_of) for _ in range(6)
        )
        self.passing, self.kept, self.scratch = ([0.0] * self.plan.stages for _ in range(3))
        self.blocking: set[int] = set()  # Operators whose backward waits for another node.
        self.closings: dict[tuple[int, ...], float] = {}
        readers = reads(graph)
        for at, (op, choice) in enumerate(zip(graph.operators, self.plan.operators, strict=True)):
            forward, self.backward[at] = self.pricer.operator(op, choice.axes)
            self.busy[at] += forward + self.backward[at]
            if at == graph.widest:
                self.passing[choice.stage] = self.pricer.passing(at, choice.axes)
            for each in op.outputs if self.plan.stages > 1 else ():
                self._cross(graph.named[each.value], at, readers.get(each.value, []))
        for name, its in readers.items():
            self._use(graph.named[name], its)
        for value in graph.parameters:
            self._store(value, readers.get(value.name, []))

    def _local(self, value: Value) -> float:
        return value.bytes * share(self.plan.mesh, self.placement.made[value.name].labels)

    def _use(self, value: Value, readers: list[Read]) -> None:
        placement, plan, made = self.placement, self.plan, self.placement.made[value.name]
        seen = set()
        for at, operand, saves in readers:
            choice = plan.operators[at]
            if operand is None:
                used = placement.returned[value.name]
            else:
                used = placement.used[choice.name][operand]
            if (choice.stage, used) not in seen:
                seen.add((choice.stage, used))
                cost, kept = self.pricer.use(value, made, used)
                shares = sum(step.sent for step in steps(plan.mesh, made, used))
                self.busy[at] += cost
                if made.gradient and used.gradient:
                    back = move(plan.mesh, used.gradient, made.gradient)
                    if any(leaves_node(step, self.pricer.per_node) for step in back):
                        self.blocking.add(at)
                self.sent[at] += plan.micro_batches * value.bytes * shares
                kept *= saves * (plan.stages - choice.stage)  # In flight in 1F1B.
                self.held[at] += kept
                self.kept[choice.stage] += kept

    def _store(self, value: Value, readers: list[Read]) -> None:
        stored, local = self.placement.made[value.name], self._local(value)
        if not readers:
            self.held[0] += local
            return
        update, reduce, memory = self.pricer.parameter(value, stored)
        axes, self.closings[axes] = self.pricer.closing(stored)
        firsts = {self.stage_of[at]: at for at in sorted(r.operator for r in readers)[::-1]}
        # Stages that share a parameter join the ring that sums its gradient.
        ring = len(firsts) * extent(self.plan.mesh, axes)
        if len(firsts) > 1 and value.needs_grad:
            reduce += self.pricer.send(local, 0)
        for at in firsts.values():
            self.update[at] += update
            self.reduce[at] += reduce
            self.held[at] += memory
            self.scratch[self.stage_of[at]] += self.pricer.scratch(value, stored)
            self.sent[at] += 2 * (1 - 1 / ring) * local * value.needs_grad

    def _cross(self, value: Value, maker: int, readers: list[Read]) -> None:
        last = max((self.stage_of[read.operator] for read in readers), default=0)
        for boundary in range(self.stage_of[maker] + 1, last + 1):
            first = self.stage_of.index(boundary)
            for at in (first - 1, first)[: 1 + value.needs_grad]:
                self.busy[at] += self.pricer.send(self._local(value), boundary)
                self.sent[at] += self.plan.micro_batches * self._local(value)

    def step(self) -> Cost:
        """The micro-batches through the stages, then the gradients' tail and the update."""
        starts = [self.stage_of.index(stage) for stage in range(self.plan.stages)]
        spans = [slice(*ends) for ends in pairwise([*starts, None])]
        each = [sum(self.busy[span]) for span in spans]
        tail, unqueued = (
            max(sum(self.update[span]) + self._exposed(span, blocking) for span in spans)
            for blocking in (self.blocking, set())
        )
        total = sum(each) + (self.plan.micro_batches - 1) * max(each)
        total += tail + sum(self.closings.values())
        memory, spilled = max(self._memory(*each) for each in enumerate(spans))
        return Cost(total, memory, self.sent, self.held, len(spans), tail - unqueued, spilled)

    def _memory(self, stage: int, span: slice) -> tuple[float, float]:
        spilled = max(self.scratch[stage] - self.kept[stage] - self.passing[stage], 0.0)
        return sum(self.held[span]) + self.passing[stage] + spilled, spilled

    def _exposed(self, span: slice, blocking: set[int]) -> float:
        """Gradients hide behind the backward that follows, until a move queues behind them."""
        if not self.pricer.prices.OVERLAPS:
            return sum(self.reduce[span])
        waited = left = 0.0
        for at in reversed(range(len(self.reduce))[span]):
            left = max(left - self.backward[at], 0.0) + self.reduce[at]
            if at in blocking:
                waited, left = waited + left, 0.0
        return waited + left
