"""The plans that one search chooses among: a mesh of prime axes, and the stages."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np

from ascwfbp.base import checks
from ascwfbp.solver.layout.graph import ACTIVATION, HEAVY, Graph
from ascwfbp.solver.layout.moves import Mesh
from ascwfbp.solver.layout.plan import DEFERRED, MAX_DEVICES, REPLICATED, Axes, Choice, Plan

BALANCE = 0.15  # How far a cut may stray from an even share of the work, in stages.


def primes(number: int) -> Mesh:
    """Steps run over sets of axes, so this mesh holds the plans of every coarser one."""
    found, factor = [], 2
    while number > 1:
        while number % factor == 0:
            found.append(factor)
            number //= factor
        factor += 1
    return tuple(reversed(found))


def node_size(devices: int, per_node: int | None) -> int:
    checks.whole(devices, "devices", 1, MAX_DEVICES)
    per_node = min(checks.whole(devices if per_node is None else per_node, "per_node", 1), devices)
    if devices % per_node:
        raise ValueError(f"{devices} devices do not fill nodes of {per_node}: give a divisor")
    return per_node


def prime_mesh(devices: int, per_node: int) -> Mesh:
    """The axes between nodes, then those inside one."""
    inner = math.gcd(devices, per_node)
    return primes(devices // inner) + primes(inner) or (1,)


@dataclass(frozen=True)
class Space:
    """A plan in it is a list of `Axes`: the operators', then the parameters'."""

    graph: Graph
    mesh: Mesh
    split_batch: bool = False
    stages: int = 1
    micro_batches: int = 1

    def __post_init__(self) -> None:
        if not self.graph.operators:
            raise ValueError("the model runs no operator, so there is nothing to lay out")
        parts = math.prod(self.mesh)
        if self.split_batch and self.graph.batch_size % parts:
            raise ValueError(
                f"a split batch of {self.graph.batch_size} has no {parts} equal parts: change the "
                "batch, or pass it whole"
            )

    @cached_property
    def micro(self) -> Graph:
        return self.graph.micro_batch(self.micro_batches)

    @cached_property
    def sizes(self) -> list[tuple[int, ...]]:
        loops = [tuple(loop.size for loop in op.loops) for op in self.micro.operators]
        return loops + [value.shape for value in self.micro.parameters]

    @cached_property
    def options(self) -> list[tuple[int, ...]]:
        """What an axis can do. Only work on the weights alone may defer its gradient's sum."""
        graph = self.graph
        defers = [
            any(graph.named[e.value].needs_grad for e in op.outputs)
            and not any(e.value in graph.from_inputs for e in op.inputs)
            for op in graph.operators
        ] + [value.needs_grad for value in graph.parameters]
        return [
            (REPLICATED, *[DEFERRED] * may, *(i for i, size in enumerate(sizes) if size > 1))
            for sizes, may in zip(self.sizes, defers, strict=True)
        ]

    @cached_property
    def stage_of(self) -> list[int]:
        return cut_stages(self.graph, self.stages)

    def plan(self, choices: Sequence[Axes], search: str = "given") -> Plan:
        """Neighbouring axes that do the same everywhere become one."""
        columns = list(zip(*choices, strict=True))
        runs = [list(run) for _, run in groupby(range(len(self.mesh)), columns.__getitem__)]
        merged = {axes: tuple(axes[run[0]] for run in runs) for axes in set(choices)}
        operators = list(zip(self.graph.operators, self.stage_of, choices, strict=False))
        first = {e.value: stage for op, stage, _ in reversed(operators) for e in op.inputs}
        parameters = zip(self.graph.parameters, choices[len(operators) :], strict=True)
        return Plan(
            self.graph.fingerprint,
            tuple(math.prod(self.mesh[axis] for axis in run) for run in runs),
            tuple(Choice(op.name, merged[axes], stage) for op, stage, axes in operators),
            tuple(Choice(v.name, merged[axes], first.get(v.name, 0)) for v, axes in parameters),
            self.micro_batches,
            self.split_batch,
            search,
        )


def most_stages(graph: Graph) -> int:
    return max(sum(op.kind in HEAVY and op.flops > 0 for op in graph.operators), 1)


def cut_stages(graph: Graph, stages: int) -> list[int]:
    """Each operator's stage. A cut is where the fewest bytes cross, near an even share of flops."""
    count = len(graph.operators)
    if stages == 1:
        return [0] * count
    if stages > most_stages(graph):
        raise ValueError(
            f"{stages} stages need as many matmuls, convolutions or attentions, and the model "
            f"has {most_stages(graph)}"
        )
    made = {e.value: at for at, op in enumerate(graph.operators) for e in op.outputs}
    last = {e.value: at for at, op in enumerate(graph.operators) for e in op.inputs}
    change = np.zeros(count + 1)
    for name, end in (last | dict.fromkeys(graph.outputs, count - 1)).items():
        if graph.named[name].role == ACTIVATION:
            change[made[name] + 1] += graph.named[name].bytes
            change[end + 1] -= graph.named[name].bytes
    crossing = np.cumsum(change)[:count]
    flops = np.array([op.flops * (op.kind in HEAVY) for op in graph.operators])
    before = (np.cumsum(flops) - flops) * stages / flops.sum()
    heavy_before = np.cumsum(np.sign(flops)) - np.sign(flops)
    cuts = [0]
    for stage in range(1, stages):
        room = most_stages(graph) - (stages - stage)
        allowed = (heavy_before > heavy_before[cuts[-1]]) & (heavy_before <= room)
        strays = np.where(allowed, np.abs(before - stage), np.inf)
        near = np.flatnonzero(strays <= max(strays.min(), BALANCE))
        cuts.append(int(min(near[::-1], key=lambda at: (crossing[at], strays[at]))))
    return [int(at) - 1 for at in np.searchsorted(cuts, np.arange(count), side="right")]
