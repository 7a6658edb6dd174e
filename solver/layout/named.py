"""Well-known plans. Where a size does not divide, an operator stays whole along that axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ascwfbp.base import checks
from ascwfbp.solver.layout.costs import predict
from ascwfbp.solver.layout.graph import Graph
from ascwfbp.solver.layout.plan import DEFERRED, Plan
from ascwfbp.solver.layout.prices import Amounts
from ascwfbp.solver.layout.sharded import Sharding
from ascwfbp.solver.layout.space import Space, node_size, primes
from ascwfbp.solver.layout.styles import COLUMN, COUNTER, DATA, ROW, TENSOR, WHOLE, styled


def replicated_plan(graph: Graph, devices: int, split_batch: bool = False) -> Plan:
    """Every device does one process's work."""
    return _made("one process", graph, [(devices, WHOLE)], split_batch)


def data_plan(graph: Graph, devices: int, split_batch: bool = False) -> Plan:
    """Where the model's own modules will run, every gradient is summed: an expert's too."""
    plan = _made("data parallel", graph, [(devices, DATA)], split_batch)
    if devices == 1 or not (graph.blocks and graph.runs_apart(devices, split_batch)):
        return plan
    read = {each.value for op in graph.operators for each in op.inputs}
    summed = (DEFERRED,) * len(plan.mesh)
    stored = [replace(c, axes=summed) if c.name in read else c for c in plan.parameters]
    return predict(graph, replace(plan, parameters=tuple(stored)), Amounts(), devices)


def sharded_plan(
    graph: Graph, devices: int, split_batch: bool = False, memory: float | None = None
) -> Plan:
    """Data parallelism on fully sharded parameters. It saves as much as `memory` needs it to."""
    prices = Amounts.of(graph, node_size(devices, None))
    plan = Sharding(graph, devices, prices, devices, split_batch).best(memory or math.inf)
    return predict(graph, replace(plan, search="by rule: fully sharded"), prices, devices)


def expert_plan(
    graph: Graph, devices: int, tensor: int | None = None, split_batch: bool = False
) -> Plan:
    """Megatron's layout on groups of `tensor` devices (all), and data parallelism across them.

    Convolutions are data parallel throughout.
    """
    tensor = node_size(devices, tensor)
    return _made("expert", graph, [(devices // tensor, DATA), (tensor, TENSOR)], split_batch)


def plan_2d(graph: Graph, devices: int, split_batch: bool = False) -> Plan:
    """A near-square grid cuts each matmul's samples and one side of its weight."""
    axes = list(zip(_even_factors(devices, 2), (DATA, TENSOR), strict=True))
    return _made("2D", graph, axes, split_batch, sharded=True)


def plan_3d(graph: Graph, devices: int, split_batch: bool = False) -> Plan:
    """Cuts all three loops of each matmul. Where the devices are no cube, this is 2.5D."""
    axes = list(zip(_even_factors(devices, 3), (DATA, TENSOR, COUNTER), strict=True))
    return _made("3D", graph, axes, split_batch, sharded=True)


def pipelined_plan(
    graph: Graph,
    devices: int,
    stages: int,
    micro_batches: int,
    tensor: int = 1,
) -> Plan:
    """Each stage has the expert layout on its devices: with `tensor` 1, data parallelism."""
    checks.whole(micro_batches, "micro_batches", low=1)
    group = checks.whole(stages, "stages", low=1) * checks.whole(tensor, "tensor", low=1)
    if node_size(devices, None) % group:
        raise ValueError(f"{devices} devices do not make {stages} stages of groups of {tensor}")
    axes = [(devices // group, DATA), (tensor, TENSOR)]
    return _made("pipelined", graph, axes, stages=stages, micro_batches=micro_batches)


def named_plans(graph: Graph, devices: int) -> dict[str, Plan]:
    """Different plans without stages: the ones above, and others by the same rules."""
    plans = {
        "one process": replicated_plan(graph, devices),
        "data parallel": data_plan(graph, devices),
        "expert": expert_plan(graph, devices),
    }
    others = [[(devices, style)] for style in (COLUMN, ROW)]
    if len(primes(devices)) > 1:
        plans["2D"] = plan_2d(graph, devices)
        outer, inner = _even_factors(devices, 2)
        pairs = [(DATA, TENSOR), (DATA, COLUMN), (DATA, ROW), (TENSOR, COUNTER), (COLUMN, ROW)]
        pairs += [(WHOLE, DATA), (WHOLE, TENSOR)]
        others += [[(outer, first), (inner, second)] for first, second in pairs]
    if len(primes(devices)) > 2:
        plans["3D"] = plan_3d(graph, devices)
    plans["sharded data"] = _made("sharded data", graph, [(devices, DATA)], sharded=True)
    for axes in others:
        name = " x ".join(style for _, style in axes)
        plans[name] = _made(name, graph, axes)
    firsts = {(p.mesh, p.operators, p.parameters): name for name, p in reversed(plans.items())}
    return {name: plan for name, plan in plans.items() if name in firsts.values()}


def _made(
    name: str,
    graph: Graph,
    axes: Sequence[tuple[int, str]],
    split_batch: bool = False,
    sharded: bool = False,
    stages: int = 1,
    micro_batches: int = 1,
) -> Plan:
    fine = [(prime, style) for size, style in axes for prime in primes(node_size(size, None))]
    mesh, styles = zip(*(fine or [(1, WHOLE)]), strict=True)
    space = Space(graph, mesh, split_batch, stages, micro_batches)
    plan = space.plan(styled(space, styles, sharded), f"by rule: {name}")
    return predict(graph, plan, Amounts(), plan.devices)


def _even_factors(devices: int, count: int) -> list[int]:
    factors: list[list[int]] = [[] for _ in range(count)]
    if len(primes(node_size(devices, None))) < count:
        raise ValueError(f"a {count}D plan needs a product of {count} factors, not {devices}")
    for prime in primes(devices):
        min(factors, key=math.prod).append(prime)
    return sorted(map(math.prod, factors), reverse=True)
