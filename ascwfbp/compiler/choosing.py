"""Rank 0's part: time the operators, search each graph, and keep the choice for later jobs."""

from __future__ import annotations

import dataclasses
import json
import math
import statistics
import sys
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from tqdm import tqdm

from ascwfbp.base import cache
from ascwfbp.compiler.backward import Backward
from ascwfbp.compiler.choice import Cut, Fusion
from ascwfbp.compiler.forward import CompiledForward
from ascwfbp.profiler import operators
from ascwfbp.profiler.operators.capturing import capture
from ascwfbp.profiler.operators.stopwatch import forms_of
from ascwfbp.solver import Workload, solve
from ascwfbp.solver.fusion import Graph, Link, Step, search

VERSION = 1
CAPTURE_SHARE = 0.5  # Of the budget, at most.
SAME_NETWORK = 1.25  # A choice serves networks whose wire time is within this factor.
KEPT_NETWORKS = 8
# The estimator times a region alone, on warm memory. A result that waits for a later region takes
# new memory and leaves the caches, which costs about as much as streaming it this many times.
PASSING_STREAMS = 8


@dataclass(frozen=True)
class _Subject:
    backward: Backward
    graph: Graph
    digest: str
    seconds: float


def choose(
    models: Sequence[CompiledForward], workload: Workload, link: Link, most_seconds: float
) -> Fusion:
    """It has no cuts if no graph that can be cut ran during the profile."""
    began, settings = time.monotonic(), min((m.settings for m in models), key=repr)
    subjects = _subjects(models, workload)
    network, lanes = link.network, link.lanes
    estimator = operators.estimator(settings.estimator)
    graphs = sorted(
        (one.digest, str(forms_of([*one.backward.examples.values()]))) for one in subjects
    )
    key = [VERSION, graphs, network.ranks, lanes]
    key += [torch.__version__, torch.get_num_threads(), estimator.identity, settings.search_seconds]
    kept = json.loads(cache.read("fusion", key) or "[]")
    wire_seconds = max(network.alone(workload.bytes), 1e-9)
    for seconds, fields in kept:
        if abs(math.log(seconds / wire_seconds)) < math.log(SAME_NETWORK):
            return dataclasses.replace(
                Fusion.of(fields), search_seconds=time.monotonic() - began, cached=True
            )

    whole_seconds = solve(workload, network, "optimal", lanes).step_seconds or 0.0
    budget = min(settings.search_seconds, most_seconds)
    cuts, left = [], sum(subject.seconds for subject in subjects)
    with _Bar(budget) as bar:
        for subject in subjects:
            now = time.monotonic()
            deadline = now + max(began + budget - now, 0.0) * subject.seconds / max(left, 1e-12)
            left -= subject.seconds
            estimate = _Estimate(subject.backward, estimator, (deadline - now) * CAPTURE_SHARE)
            graph = estimate.priced(subject.graph)
            step = Step(graph, estimate, subject.seconds, workload, link)
            found = search(step, max(deadline - time.monotonic(), 0.0), progress=bar.show)
            cuts.append(Cut.of(subject.digest, graph, found.candidate))
            workload = step.workload(found.candidate)
    step_seconds = solve(workload, network, "optimal", lanes).step_seconds or 0.0
    fusion = Fusion(tuple(cuts), step_seconds, whole_seconds, time.monotonic() - began, False)
    kept = [[wire_seconds, dataclasses.asdict(fusion)], *kept][:KEPT_NETWORKS]
    cache.write("fusion", key, json.dumps(kept))
    return fusion


def _subjects(models: Sequence[CompiledForward], workload: Workload) -> list[_Subject]:
    """In the order of backward. Of graphs for the same gradients, only the one that ran most."""
    ready = {gradient.name: gradient.ready_seconds for gradient in workload.gradients}
    timed = [graph for model in models for graph in model.backend.graphs if graph.seconds]
    uses = Counter(name for graph in timed for name in graph.names().values())
    subjects, taken = [], set[str]()
    for graph in sorted(timed, key=lambda graph: -len(graph.seconds)):
        if (backward := graph.backward) is None:
            continue
        seconds, names = statistics.median(graph.seconds), graph.names()
        made = {i: name for i, name in names.items() if backward.outputs[i] and name not in taken}
        if len(made) == 1 and uses[next(iter(made.values()))] > 1:
            continue  # It has only a share of one gradient, as a tied head does.
        # A parameter that another graph uses too may not be ready when this one ends.
        end = min((ready[name] for name in made.values()), default=0.0)
        end += seconds + workload.pack_seconds_per_byte * workload.bytes
        final = {i: name for i, name in made.items() if uses[name] == 1 or ready[name] <= end}
        solved = backward.graph(final)
        if solved.gradients:
            taken.update(solved.gradients_of(solved.everything))
            subjects.append((end, _Subject(backward, solved, backward.digest(names), seconds)))
    return [subject for _, subject in sorted(subjects, key=lambda pair: pair[0])]


class _Estimate:
    """Puts back the views that the solver leaves out, and asks the estimator."""

    def __init__(self, backward: Backward, estimator: operators.Estimator, seconds: float) -> None:
        self._estimator = estimator
        self._graph = capture(backward.module, budget_seconds=seconds)
        self._views: dict[str, set[str]] = {}
        for one in self._graph.operators:
            sources = [read.source for read in one.reads if read.source in self._views]
            views = [name for name in sources if self._graph[name].kind == "view"]
            self._views[one.name] = set(views).union(*(self._views[name] for name in views))

    def priced(self, graph: Graph) -> Graph:
        per_byte = PASSING_STREAMS * self._graph.machine.seconds_per_byte
        return Graph(
            [
                dataclasses.replace(node, passing_seconds=per_byte * self._graph[node.name].bytes)
                for node in graph.nodes
            ]
        )

    def __call__(self, members: list[str], outputs: list[str]) -> float:
        names = set(members).union(*(self._views[name] for name in members))
        return self._estimator.predict([self._graph.region(names, outputs)])[0]


class _Bar(tqdm):  # type: ignore[misc]
    def __init__(self, budget_seconds: float) -> None:
        self._began = time.monotonic()
        super().__init__(
            desc="ascwfbp: searching for regions",
            total=budget_seconds,
            bar_format="{desc} {bar} {n:.0f} of at most {total:.0f} s{postfix}",
            mininterval=0.2 if sys.stderr.isatty() else 5.0,
            miniters=0,
            delay=1.0,
            leave=False,
        )

    def show(self, step_seconds: float) -> None:
        self.set_postfix_str(f"best step {step_seconds * 1e3:.1f} ms", refresh=False)
        self.update(min(time.monotonic() - self._began, self.total) - self.n)
