"""A plan's bytes and memory layer by layer, beside data parallelism and the expert layout."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import mul

from ascwfbp.solver.layout import named, sharded
from ascwfbp.solver.layout.costs import evaluate
from ascwfbp.solver.layout.graph import ATTENTION, HEAVY, Graph, Operator
from ascwfbp.solver.layout.plan import DEFERRED, Block, Plan
from ascwfbp.solver.layout.pricer import Cost
from ascwfbp.solver.layout.prices import Amounts, Machine
from ascwfbp.solver.layout.space import node_size, primes

CHOSEN, DATA, EXPERT, ALONE = "this plan", "data parallel", "expert", "one process"
SHARDED = "fully sharded"


@dataclass(frozen=True)
class Total:
    mesh: tuple[int, ...]
    sent_bytes: int
    memory_bytes: int
    seconds: float | None


@dataclass(frozen=True)
class Layer:
    """An operator with weights, or an attention, and the light ones after it.

    For each mesh axis, `splits` names a loop and `stored` labels the largest parameter. The bytes
    are by plan, for a device of the layer's stage.
    """

    name: str
    stage: int
    splits: tuple[str, ...]
    stored: tuple[str, ...]
    sent_bytes: dict[str, int]
    memory_bytes: dict[str, int]


@dataclass(frozen=True)
class Comparison:
    totals: dict[str, Total]
    layers: list[Layer]
    unknown_operators: dict[str, int]


def compare(
    graph: Graph, plan: Plan, per_node: int, machine: Machine | None, memory: float | None
) -> Comparison:
    """The expert layout has the size of tensor group that suits it best."""
    devices, split = plan.devices, plan.split_batch
    prices, per_node = machine or Amounts.of(graph, devices), node_size(devices, per_node)

    def priced(each: Plan) -> tuple[Plan, Cost]:
        return each, evaluate(graph, each, prices, per_node)

    groups = list(accumulate(reversed(primes(devices) or (1,)), mul))
    groups = [size for size in groups if size <= max(per_node, 8)] or groups[:1]
    experts = [priced(named.expert_plan(graph, devices, size, split)) for size in groups]
    plans = {
        CHOSEN: priced(plan),
        DATA: priced(named.data_plan(graph, devices, split)),
        EXPERT: min(experts, key=lambda e: (max(e[1].memory_bytes, memory or 1e30), e[1].total)),
        ALONE: priced(named.replicated_plan(graph, devices, split)),
    }
    if graph.blocks and devices > 1 and not sharded.obstacle(graph, split):
        sharding = sharded.Sharding(graph, devices, prices, per_node, split)
        plans[SHARDED] = priced(sharding.best(memory or math.inf))
    totals = {
        name: Total(
            each.mesh, round(c.sent_bytes), round(c.memory_bytes), c.total if machine else None
        )
        for name, (each, c) in plans.items()
    }
    costs = {name: cost for name, (_, cost) in plans.items() if name not in (ALONE, SHARDED)}
    unknown = Counter(op.target or op.name for op in graph.operators if not op.known)
    if plan.blocks is not None:
        return Comparison(totals, _blocks(graph, plan.blocks, costs), {})
    return Comparison(totals, _layers(graph, plan, costs), dict(unknown))


def loop_name(operator: Operator, loop: int) -> str:
    names = [each.name for each in operator.loops]
    return "batch" if loop == operator.batch and "batch" not in names else names[loop]


def layer_name(operator: Operator) -> str:
    if operator.kind == ATTENTION:
        return f"{operator.module} (attention)".lstrip()
    return operator.module or operator.name


def _blocks(graph: Graph, blocks: Sequence[Block], costs: dict[str, Cost]) -> list[Layer]:
    """As layers. `splits` and `stored` say what each does with its activations and its weights."""
    members: dict[str, list[int]] = {name: [] for name in (*graph.blocks, "")}
    for at, op in enumerate(graph.operators):
        members[graph.block_of(op.module)].append(at)
    return [
        Layer(
            block.name or "(the rest)",
            0,
            ("recomputed" if block.recomputes else "own" if graph.checkpoints else "kept",),
            ("kept" if block.keeps else "freed",),
            {name: round(sum(cost.sent[at] for at in own)) for name, cost in costs.items()},
            {name: round(sum(cost.held[at] for at in own)) for name, cost in costs.items()},
        )
        for block, own in zip([*blocks, Block("", keeps=True)], members.values(), strict=True)
    ]


def _layers(graph: Graph, plan: Plan, costs: dict[str, Cost]) -> list[Layer]:
    stored = {choice.name: choice.axes for choice in plan.parameters}
    heads = [
        at
        for at, op in enumerate(graph.operators)
        if op.kind in HEAVY or any(each.value in stored for each in op.inputs)
    ] or [0]
    layers = []
    for at, start, end in zip(heads, [0, *heads[1:]], [*heads[1:], None], strict=True):
        op, choice = graph.operators[at], plan.operators[at]
        weights = [graph.named[each.value] for each in op.inputs if each.value in stored]
        kept = stored[max(weights, key=lambda value: value.bytes).name] if weights else ()
        layers.append(
            Layer(
                layer_name(op),
                choice.stage,
                tuple(loop_name(op, loop) if loop >= 0 else "-" for loop in choice.axes),
                tuple(f"S{d}" if d >= 0 else "B+" if d == DEFERRED else "B" for d in kept),
                {name: round(sum(cost.sent[start:end])) for name, cost in costs.items()},
                {name: round(sum(cost.held[start:end])) for name, cost in costs.items()},
            )
        )
    return layers
