"""Times a training step in which one backward graph runs as a candidate's regions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from ascwfbp.base import checks
from ascwfbp.solver.fusion.graph import Candidate, Graph, positions
from ascwfbp.solver.network import Network
from ascwfbp.solver.problem import Problem
from ascwfbp.solver.robust import scaled
from ascwfbp.solver.schedule import MAX_LANES
from ascwfbp.solver.sweep import Pass, sweep
from ascwfbp.solver.workload import Gradient, Workload

Estimate = Callable[[list[str], list[str]], float]
"""The seconds of some nodes compiled together, given those whose results are written out."""

REGION_SECONDS = 2e-4  # Calling a region, and handing its gradients to autograd.
OTHER_BUNDLES = 6
HEDGES = (0.85, 1.15)
_BEAM = Pass(4, relax=False, link_weight=4)


@dataclass(frozen=True)
class Link:
    network: Network
    lanes: int
    busy_share: float = 0.0  # Of the training thread's time, lost while the link is at work.

    def __post_init__(self) -> None:
        checks.whole(self.lanes, "lanes", low=1, high=MAX_LANES)
        checks.amount(self.busy_share, "busy_share", high=0.99)


class Step:
    """`profiled` is the step with the graph compiled whole, which then took `whole_seconds`.

    Estimates are scaled to agree with that measurement.
    """

    def __init__(
        self,
        graph: Graph,
        estimate: Estimate,
        whole_seconds: float,
        profiled: Workload,
        link: Link,
    ) -> None:
        self.graph, self.network, self.lanes = graph, link.network, link.lanes
        self._busy_share = link.busy_share
        self._hedges = [scaled(link.network, 1.0, factor) for factor in HEDGES]
        self._profiled, self._whole_seconds = profiled, whole_seconds
        self._sizes = {gradient.name: gradient.bytes for gradient in profiled.gradients}
        own = set(graph.gradients_of(graph.everything))
        if not own or not own <= self._sizes.keys():
            raise ValueError("the graph needs gradients, and each must be in the workload")
        ready = [g.ready_seconds for g in profiled.gradients if g.name in own]
        self._start = max(min(ready) - whole_seconds, 0.0)
        # A gradient far behind the rest got more outside this graph, and says nothing of its end.
        handing_over = whole_seconds + profiled.pack_seconds_per_byte * profiled.bytes
        self._end = min(max(ready), min(ready) + handing_over)
        self._others = [g for g in profiled.gradients if g.name not in own]
        self._bundles = _bundled(self._others)

        @functools.lru_cache(65536)
        def estimated(members: int, outputs: int) -> float:
            return estimate(graph.names(members), graph.names(outputs))

        self._estimated = estimated
        self._scale = whole_seconds / max(estimated(*graph.parts(graph.whole)[0]), 1e-12)

    def bytes_of(self, nodes: int) -> int:
        return sum(self._sizes[name] for name in self.graph.gradients_of(nodes))

    def seconds(self, candidate: Candidate, cutoff: float = math.inf) -> float:
        """The step under the best grouping of the regions' gradients. Infinite past the cutoff."""
        return self._best(self._by_region(candidate), self.network, cutoff)

    def hedged_seconds(self, candidate: Candidate, cutoff: float = math.inf) -> float:
        """The mean on a faster and a slower network.

        On one network either compute or the link sets the step, and the other may be left with no
        slack at no charge.
        """
        workload, (faster, slower) = self._by_region(candidate), self._hedges
        if (least := self._best(workload, faster, cutoff)) == math.inf:
            return least
        return (least + self._best(workload, slower, 2 * cutoff - least)) / 2

    def workload(self, candidate: Candidate) -> Workload:
        ends = self._ends(candidate)
        own = [
            Gradient(name, self._sizes[name], end)
            for region, end in zip(candidate.regions, ends, strict=False)
            for name in self.graph.gradients_of(region)
        ]
        return self._workload(own, self._others, ends[-1])

    def _by_region(self, candidate: Candidate) -> Workload:
        ends = self._ends(candidate)
        own = [
            Gradient(f"region {number}", size, end)
            for number, (region, end) in enumerate(zip(candidate.regions, ends, strict=False))
            if (size := self.bytes_of(region))
        ]
        return self._workload(own, self._bundles, ends[-1])

    def _best(self, workload: Workload, network: Network, cutoff: float) -> float:
        problem = Problem(workload, network, None)
        floor = problem.floor(self.lanes)
        if floor > cutoff:
            return math.inf
        best = problem.plan(list(range(1, problem.count + 1)), self.lanes).step_seconds
        if best > floor * (1 + 1e-9):
            stops = sweep(problem, self.lanes, _BEAM, min(best, cutoff)).stops
            best = min(best, problem.plan(stops, self.lanes).step_seconds) if stops else best
        return best if best <= cutoff else math.inf

    def _ends(self, candidate: Candidate) -> list[float]:
        """When each region ends, and then when the last one's gradients have been packed."""
        graph, parts = self.graph, self.graph.parts(candidate)
        seconds = [self._scale * self._estimated(*part) for part in parts]
        # A cut gains no compute time, whatever the estimator's errors say.
        stretch = max(self._whole_seconds / max(sum(seconds), 1e-12), 1.0)
        sizes = [self.bytes_of(region) for region in candidate.regions]
        wires = self.network.link(np.array(sizes)).tolist()
        # A small all-reduce is all processor time, and each region starts about one.
        cut = REGION_SECONDS + self.network.link.seconds[0]
        ends, now, queued = [], self._start - cut, 0.0
        for (_, outputs), span, size, wire in zip(parts, seconds, sizes, wires, strict=True):
            passed = positions(outputs & ~graph.returned)
            span = stretch * span + sum(graph.nodes[node].passing_seconds for node in passed)
            shared = min(queued, span / (1 - self._busy_share))
            ends.append(now + cut + span + self._busy_share * shared)
            now = ends[-1] + self._profiled.pack_seconds_per_byte * size
            queued += wire - shared
        return [*ends, now]

    def _workload(self, own: list[Gradient], others: list[Gradient], end: float) -> Workload:
        def moved(seconds: float) -> float:
            return seconds if seconds <= self._start else end + max(seconds - self._end, 0.0)

        gradients = own + [replace(g, ready_seconds=moved(g.ready_seconds)) for g in others]
        gradients.sort(key=lambda gradient: gradient.ready_seconds)
        forward = min(self._profiled.forward_seconds, self._start)
        return replace(
            self._profiled,
            gradients=tuple(gradients),
            forward_seconds=forward,
            backward_seconds=max(moved(self._profiled.compute_seconds), end) - forward,
        )


def _bundled(gradients: Iterable[Gradient]) -> list[Gradient]:
    """A few runs of about equal bytes, which keep the dynamic program short."""
    gradients = list(gradients)
    share = sum(gradient.bytes for gradient in gradients) / OTHER_BUNDLES
    bundles: list[Gradient] = []
    size = 0
    for gradient in gradients:
        size += gradient.bytes
        if size >= share or gradient is gradients[-1]:
            bundles.append(Gradient(f"bundle {len(bundles)}", size, gradient.ready_seconds))
            size = 0
    return bundles
