"""Finds the best plan that fits, by amounts alone or with a performance model."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ascwfbp.solver import checks
from ascwfbp.solver.layout import exact
from ascwfbp.solver.layout.costs import Pricer, evaluate, with_predictions
from ascwfbp.solver.layout.descent import descend, halve
from ascwfbp.solver.layout.graph import Graph
from ascwfbp.solver.layout.plan import Axes, Plan
from ascwfbp.solver.layout.prices import Amounts, Machine, Prices
from ascwfbp.solver.layout.repeats import classes
from ascwfbp.solver.layout.space import Space, most_stages, node_size, prime_mesh, primes
from ascwfbp.solver.layout.styles import COUNTER, DATA, TENSOR, WHOLE, styled
from ascwfbp.solver.layout.terms import Terms
from ascwfbp.tools.terminal import count_text, size_text

SECONDS = 40.0  # No descent starts later than this.
MOST_STAGES = 64
MOST_UNTIED = 400  # Operators, up to which repeated blocks may end up different.
EXPOSED = (1.0, 0.4, 0.1)  # Guesses at the share of the gradients' time that backward cannot hide.
BISECTIONS = 6


class NothingFits(ValueError):
    """`plan` is the smallest that was found."""

    def __init__(self, plan: Plan, memory: float, pipeline: bool) -> None:
        self.plan = plan
        limit, needed = size_text(int(memory)), size_text(plan.memory_bytes)
        super().__init__(
            f"no layout fits in {limit} on each of {count_text(plan.devices, 'device')}: the "
            f"smallest found needs {needed}, which is {size_text(plan.memory_bytes - int(memory))} "
            f"too much. Use more devices{'' if pipeline else ', a pipeline'} or a smaller batch"
        )


def plan_layout(
    graph: Graph,
    devices: int,
    *,
    per_node: int | None = None,
    memory: float | None = None,
    machine: Machine | None = None,
    pipeline: bool = False,
    split_batch: bool = False,
) -> Plan:
    """With no `machine`, the symbolic plan. `memory` is bytes for each device, or NothingFits.

    The search has time limits, so one rank should plan and tell the others.
    """
    per_node = node_size(devices, per_node)
    if memory is not None and checks.amount(memory, "memory", checks.MAX_BYTES) < 1:
        raise ValueError(f"memory is the bytes of one device, as in 40e9, not {memory}")
    search = _Search(graph, machine or Amounts.of(graph, devices), per_node, memory)
    flat = Space(graph, prime_mesh(devices, per_node), split_batch)
    search.run(flat, search.by_rule(flat))
    proven = False
    if machine is not None and exact.is_affordable(flat):
        pricer = Pricer(machine, flat.mesh, per_node)
        choices, proven = exact.solve_exactly(flat, pricer, memory, search.best.total or 1.0)
        if choices is not None:
            search.consider(flat, choices)
    # By amounts alone a pipeline's idle time always loses, so there it is only a way to fit.
    if pipeline and (machine is not None or search.best.excess):
        search.try_pipelines(devices, split_batch)
    best = search.best
    how = _account(machine, proven, pipeline)
    plan = with_predictions(graph, replace(best.plan, search=how), search.prices, per_node)
    if memory is not None and best.excess:
        raise NothingFits(plan, memory, pipeline)
    return plan


class _Found(NamedTuple):
    excess: float
    total: float
    memory_bytes: float
    choices: Sequence[Axes]
    plan: Plan


def _rank(found: _Found) -> tuple[float, float]:
    return found.excess, found.total


class _Search:
    def __init__(self, graph: Graph, prices: Prices, per_node: int, memory: float | None) -> None:
        self.graph, self.prices, self.per_node = graph, prices, per_node
        self.memory = memory or math.inf
        self.classes = classes(graph)
        self.deadline = time.monotonic() + SECONDS
        self.seen: dict[tuple[int, int, tuple[Axes, ...]], _Found] = {}

    @property
    def best(self) -> _Found:
        return min(self.seen.values(), key=_rank)

    def consider(self, space: Space, choices: Sequence[Axes]) -> _Found:
        key = space.stages, space.micro_batches, tuple(choices)
        if key not in self.seen:
            plan = space.plan(choices)
            cost = evaluate(self.graph, plan, self.prices, self.per_node)
            excess = max(cost.memory_bytes - self.memory, 0)
            self.seen[key] = _Found(excess, cost.total, cost.memory_bytes, choices, plan)
        return self.seen[key]

    def by_rule(self, space: Space) -> list[_Found]:
        """One process, data parallelism, the expert layout and 3D: no search returns worse."""
        count = len(space.mesh)
        inner = min(len(primes(self.per_node)), count)
        thorough = space.stages == 1 and isinstance(self.prices, Machine)
        tensors = range(count + 1) if thorough else sorted({0, inner})
        rules = [[DATA] * (count - tensor) + [TENSOR] * tensor for tensor in tensors]
        if space.stages == 1:
            rules += [[WHOLE] * count]
        if thorough:
            third = [TENSOR] * (count // 3) + [COUNTER] * (count // 3)
            rules += [[DATA] * (count - len(third)) + third]
        return [self.consider(space, styled(space, rule)) for rule in rules]

    def run(self, space: Space, starts: list[_Found]) -> None:
        terms = Terms(space, Pricer(self.prices, space.mesh, self.per_node), self.classes)
        if isinstance(self.prices, Amounts):
            found = self.consider(space, halve(terms, (1.0, 0.0)))
            if found.excess:
                self._steer(space, 1.0, lambda price, _: halve(terms, (1.0, price)), found)
            return
        amounts = Amounts.of(self.graph, math.prod(space.mesh))
        symbolic = Terms(space, Pricer(amounts, space.mesh, self.per_node), self.classes)
        fastest = partial(min, key=lambda found: found.total)
        starts = [self.consider(space, halve(symbolic, (1.0, 0.0))), fastest(starts)]
        if space.stages == 1:
            starts.append(self.consider(space, halve(terms, (EXPOSED[1], 0.0))))
        results = {}
        for exposed in EXPOSED:
            ends = (self._descend(terms, start, exposed, 0.0) for start in starts)
            results[exposed] = fastest(ends)
        exposed = min(results, key=lambda share: results[share].total)
        found, price = results[exposed], 0.0
        if found.excess:

            def steered(price: float, start: _Found) -> Sequence[Axes]:
                return self._descend(terms, start, exposed, price).choices

            found, price = self._steer(space, found.total / self.memory / 10, steered, found)
        if len(terms.members) < len(self.classes) and len(self.graph.operators) <= MOST_UNTIED:
            untied = Terms(space, terms.pricer, range(len(self.classes)))
            self._descend(untied, found, exposed, price)

    def _descend(self, terms: Terms, start: _Found, exposed: float, price: float) -> _Found:
        if time.monotonic() > self.deadline and not self.best.excess:
            return start
        return self.consider(terms.space, descend(terms, start.choices, (exposed, price)))

    def _steer(
        self,
        space: Space,
        usual: float,
        solve: Callable[[float, _Found], Sequence[Axes]],
        fastest: _Found,
    ) -> tuple[_Found, float]:
        """Looks for the lowest price on a byte of memory at which the best plan fits."""
        low, high = usual / 1e3, usual * 1e3
        best = self.consider(space, solve(high, fastest))
        if best.excess:
            low, high = high, high * 1e6
            best = self.consider(space, solve(high, best))
        for _ in range(0 if best.excess else BISECTIONS):
            price = math.sqrt(low * high)
            found = self.consider(space, solve(price, best))
            low, high = (price, high) if found.excess else (low, price)
            best = min(best, found, key=_rank)
        return best, high

    def try_pipelines(self, devices: int, split_batch: bool) -> None:
        """Tries each shape of pipeline by rule, and searches the fastest and the best fitting."""
        tried = [(space, self.by_rule(space)) for space in self._pipelines(devices, split_batch)]
        keys: list[Callable[[_Found], tuple[float, ...]]] = [_rank, lambda found: (found.total,)]
        for key in keys:
            if tried:
                at = min(range(len(tried)), key=lambda at: min(map(key, tried[at][1])))
                self.run(*tried.pop(at))

    def _pipelines(self, devices: int, split_batch: bool) -> Iterator[Space]:
        batch = self.graph.batch_size
        for stages in range(2, min(devices, most_stages(self.graph), MOST_STAGES) + 1):
            if devices % stages:
                continue
            each = devices // stages
            unit = each if split_batch else 1
            counts = [n for n in range(stages, 16 * stages + 1) if batch % (n * unit) == 0]
            for count in sorted({*counts[:1], *counts[len(counts) // 2 :][:1], *counts[-1:]}):
                yield Space(self.graph, prime_mesh(each, self.per_node), split_batch, stages, count)


def _account(machine: Machine | None, proven: bool, pipeline: bool) -> str:
    if machine is None:
        return "symbolic amounts, by recursive halving: not proven the best"
    if not proven:
        return "performance model, by descent over mesh axes: not proven the best"
    return "performance model, exact" + (" without stages; pipelines by descent" * pipeline)
