"""Fits a device's speeds to a model's own operators, which seldom reach those of the probes."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.fx.node import map_aggregate

from ascwfbp.compat import devices
from ascwfbp.lanes import Lanes
from ascwfbp.profiler.graph import Captured
from ascwfbp.profiler.graph.calls import Call, LocalShape, PartOf, Ref
from ascwfbp.profiler.timing import mean_seconds
from ascwfbp.profiler.walks import leaves_in
from ascwfbp.solver.layout import Machine
from ascwfbp.solver.layout.graph import HEAVY, VIEW, Graph
from ascwfbp.solver.layout.plan import REPLICATED
from ascwfbp.solver.layout.pricer import Pricer
from ascwfbp.solver.network import Floats

# The lower quartile of the rounds counts, since a growing heap or another job only ever slows one.
LEAST_ROUNDS, MOST_ROUNDS, BUDGET_SECONDS = 2, 8, 1.0  # For each call of add_rounds.
# Larger operators run as the probes do. These bound the memory, and a round's predicted time.
MOST_BYTES, MOST_SECONDS, ROUND_SECONDS = 64 << 20, 0.25, 1.0
SHORT_SECONDS = 0.05  # A model whose round is shorter is raced anyway, and gets the least.
WHAT = "Timing the operators"


class OperatorTimes:
    """Alike operators are timed once a round, on made-up values, with their backward.

    Both methods are collectives.
    """

    def __init__(
        self, captured: Captured, probed: Machine, lanes: Lanes, device: torch.device
    ) -> None:
        self._captured, self._lanes, self._device = captured, lanes, device
        self._groups = _groups(captured, _predicted(captured.graph, probed))
        self._rounds: list[Floats] = []  # By operator, and 0 for those that were not timed.
        self._totals: list[float] = []

    def add_rounds(self) -> None:
        graph, calls, lanes = self._captured.graph, self._captured.code.calls, self._lanes
        stopwatch, done, count = _Stopwatch(graph, self._device), 0, LEAST_ROUNDS
        with devices.forked_randomness(self._device), torch.enable_grad():
            while (done := done + 1) <= count:
                lanes.gather(b"", WHAT)
                began, seconds = time.perf_counter(), np.zeros(len(calls))
                for members in self._groups:
                    seconds[members] = stopwatch(calls[members[0]]) or 0.0
                self._rounds.append(seconds)
                self._totals.append(lanes.slowest(float(seconds.sum()), WHAT))
                took = lanes.slowest(time.perf_counter() - began, WHAT)
                affordable = int(BUDGET_SECONDS / took) if took > SHORT_SECONDS else 0
                count = min(max(affordable, LEAST_ROUNDS), MOST_ROUNDS)

    def fitted(self, machine: Machine) -> Machine:
        graph, lanes = self._captured.graph, self._lanes
        is_heavy = np.array([op.kind in HEAVY for op in graph.operators])
        timed = np.median(self._rounds, axis=0)
        timed *= np.quantile(self._totals, 0.25) / (timed.sum() or 1)
        typical = np.where(timed > 0, timed, _predicted(graph, machine))
        heavy, light = (lanes.slowest(float(typical[k].sum()), WHAT) for k in (is_heavy, ~is_heavy))

        firsts = (at for at, *_ in self._groups)
        trained = [
            at for at in firsts if graph.named[graph.operators[at].outputs[0].value].needs_grad
        ]
        least = lanes.slowest(float(min(typical[trained], default=0.0)), WHAT)
        machine = replace(machine, call_seconds=least * (self._device.type == "cpu"))

        def excess(kind: Any, measured: float) -> float:
            return float(_predicted(graph, machine)[kind].sum() / measured) if measured else 1.0

        machine = _faster(machine, 1.0, excess(~is_heavy, light))
        machine = _faster(machine, excess(is_heavy, heavy), 1.0)
        both = excess(slice(None), heavy + light)
        return _faster(machine, both, both)


def _faster(machine: Machine, flops: float, traffic: float) -> Machine:
    return replace(
        machine,
        flops_per_second=max(machine.flops_per_second * flops, 1),
        bytes_per_second=max(machine.bytes_per_second * traffic, 1),
    )


def _predicted(graph: Graph, machine: Machine) -> Floats:
    pricer = Pricer(graph, machine, (1,), 1)
    return np.array([sum(pricer.operator(op, (REPLICATED,))) for op in graph.operators])


def _groups(captured: Captured, rough: Floats) -> list[list[int]]:
    """Of alike operators, the costliest first. None is a user's own, or writes to its inputs."""
    graph, groups = captured.graph, defaultdict(list)
    for at, (op, call) in enumerate(zip(graph.operators, captured.code.calls, strict=True)):
        values = [graph.named[each.value] for each in op.operands]
        is_small = sum(value.bytes for value in values) <= MOST_BYTES and rough[at] <= MOST_SECONDS
        if op.known and op.kind != VIEW and is_small and not call.updated:
            groups[op.target, tuple((v.shape, v.needs_grad) for v in values)].append(at)
    ordered = sorted(groups.values(), key=lambda members: -rough[members].sum())
    fitting = np.cumsum([rough[members[0]] for members in ordered]) <= ROUND_SECONDS
    return ordered[: fitting.sum()]


class _Stopwatch:
    def __init__(self, graph: Graph, device: torch.device) -> None:
        self._graph, self._device = graph, device
        self._pools: dict[torch.dtype, torch.Tensor] = {}

    def __call__(self, call: Call) -> float | None:
        """None if the operator does not take these values."""

        def given(value: Any) -> Any:
            if isinstance(value, Ref):
                return self._values(value).requires_grad_(self._graph.named[value.name].needs_grad)
            if isinstance(value, LocalShape):
                return call.outputs[0].shape
            return (0, 1) if isinstance(value, PartOf) else value

        args, kwargs = map_aggregate((call.args, call.kwargs), given)
        trained = [x for x in leaves_in((args, kwargs), torch.Tensor) if x.requires_grad]
        grads = list(map(self._values, call.outputs))

        def both_ways() -> None:
            results = leaves_in(call.in_its_modes()(*args, **kwargs), torch.Tensor)
            if pairs := [
                pair for pair in zip(results, grads, strict=True) if pair[0].requires_grad
            ]:
                roots, seeds = zip(*pairs, strict=True)
                torch.autograd.grad(roots, trained, seeds, allow_unused=True)

        try:
            return mean_seconds(both_ways, self._device)
        except (RuntimeError, ValueError, IndexError):
            return None

    def _values(self, ref: Ref) -> torch.Tensor:
        """Zero is a valid index and label."""
        count, pool = math.prod(ref.shape), self._pools.get(ref.dtype)
        if pool is None or len(pool) < count:
            fill = 0.5 if ref.dtype.is_floating_point else ref.dtype == torch.bool
            pool = torch.full((count,), fill, dtype=ref.dtype, device=self._device)
            self._pools[ref.dtype] = pool
        return pool[:count].view(ref.shape).detach()
