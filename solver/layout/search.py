"""Finds the best plan that fits, by amounts alone or with a performance model."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ascwfbp.base import checks
from ascwfbp.base.text import count_text, size_text
from ascwfbp.solver.layout import exact, sharded
from ascwfbp.solver.layout.costs import evaluate, predict
from ascwfbp.solver.layout.descent import descend, halve, reconsider
from ascwfbp.solver.layout.graph import Graph
from ascwfbp.solver.layout.named import data_plan
from ascwfbp.solver.layout.plan import Axes, Plan
from ascwfbp.solver.layout.prices import Amounts, Machine, Prices
from ascwfbp.solver.layout.repeats import classes
from ascwfbp.solver.layout.space import Space, most_stages, node_size, prime_mesh, primes
from ascwfbp.solver.layout.styles import COUNTER, DATA, TENSOR, WHOLE, styled
from ascwfbp.solver.layout.terms import Terms

SECONDS = 40.0  # No descent starts later than this.
MOST_STAGES = 64
MOST_UNTIED = 400  # Operators, up to which repeated blocks may end up different.
# Guesses at the share of the gradients' time that backward cannot hide. The last is for plans with
# so few gradients to sum that the last message's start-up outweighs them.
EXPOSED = (1.0, 0.4, 0.1, 30.0)
BISECTIONS = 6


class NothingFits(ValueError):
    """`plan` is the smallest that was found."""

    def __init__(self, graph: Graph, plan: Plan, memory: float, pipeline: bool) -> None:
        self.plan = plan
        limit, needed = size_text(int(memory)), size_text(plan.memory_bytes)
        returned = sum(graph.named[name].bytes for name in graph.outputs) // plan.micro_batches
        advice = f"Use more devices{'' if pipeline else ', a pipeline'} or a smaller batch"
        if not plan.split_batch and returned > memory / 10:
            advice = (
                f"Every device gets the whole output, {size_text(returned)}: return only the loss, "
                "or split the batch"
            )
        super().__init__(
            f"no layout fits in {limit} on each of {count_text(plan.devices, 'device')}: the "
            f"smallest found needs {needed}, which is {size_text(plan.memory_bytes - int(memory))} "
            f"too much. {advice}"
        )


def plan_layout(
    graph: Graph,
    devices: int,
    *,
    per_node: int = 1,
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
    if pipeline and split_batch:
        raise ValueError("a pipeline's stages all read the whole batch, so it cannot be split")
    search = _Search(graph, machine or Amounts.of(graph, devices), per_node, memory)
    own = search.on_own_modules(devices, split_batch)
    fitting = [found for found in own if not found.excess]
    if fitting and graph.needs_own_modules(devices, split_batch) and not pipeline:
        how = "of the plans that take any length, and keep the model's own checkpointing"
        return search.finished(min(fitting, key=_rank), how)
    flat = Space(graph, prime_mesh(devices, per_node), split_batch)
    search.run(flat, search.by_rule(flat))
    proven = False
    if machine is not None and exact.is_affordable(flat):
        choices, proven = exact.solve_exactly(search.untied(flat), memory, search.best.total or 1.0)
        if choices is not None:
            found = search.consider(flat, choices)  # The program leaves out moves' queueing.
            proven &= search.best.total <= (found.total - found.queued) * (1 + exact.GAP)
    # Amounts cannot tell what a pipeline's idle time costs, so there it is only a way to fit.
    if pipeline and (machine is not None or search.best.excess):
        search.try_pipelines(devices)
    best = min([search.best, *own], key=_rank)
    plan = search.finished(best, _account(machine, proven and not best.plan.blocks, pipeline))
    if memory is not None and best.excess:
        raise NothingFits(graph, plan, memory, pipeline)
    return plan


class _Found(NamedTuple):
    excess: float
    total: float
    queued: float
    choices: Sequence[Axes]
    plan: Plan


def _rank(found: _Found) -> tuple[float, float]:
    return found.excess, found.total


def _speed(found: _Found) -> tuple[float, float]:
    return found.total, found.excess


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

    def on_own_modules(self, devices: int, split_batch: bool) -> list[_Found]:
        """The plans that run the model as it is: data parallel, and fully sharded under a limit."""
        graph = self.graph
        if devices == 1 or not graph.blocks:
            return []
        apart = graph.runs_apart(devices, split_batch)
        plans = [data_plan(graph, devices, split_batch)] if apart else []
        if self.memory < math.inf and not sharded.obstacle(graph, split_batch):
            sharding = sharded.Sharding(graph, devices, self.prices, self.per_node, split_batch)
            plans.append(sharding.best(self.memory))
        return [self._priced(plan, ()) for plan in plans]

    def finished(self, found: _Found, how: str) -> Plan:
        return predict(self.graph, replace(found.plan, search=how), self.prices, self.per_node)

    def _priced(self, plan: Plan, choices: Sequence[Axes]) -> _Found:
        cost = evaluate(self.graph, plan, self.prices, self.per_node)
        excess = max(cost.memory_bytes - self.memory, 0)
        return _Found(excess, cost.total, cost.queued, choices, plan)

    def consider(self, space: Space, choices: Sequence[Axes]) -> _Found:
        key = space.stages, space.micro_batches, tuple(choices)
        if key not in self.seen:
            self.seen[key] = self._priced(space.plan(choices), choices)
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

    def run(self, space: Space, ruled: list[_Found]) -> None:
        """Starts from the halving by amounts, and from the fastest plan by rule."""
        amounts = Amounts.of(self.graph, math.prod(space.mesh))
        terms = Terms(space, amounts, self.per_node, self.classes)
        starts = [halve(terms, (1.0, 0.0)), min(ruled, key=_speed).choices]
        exposed, usual = 1.0, 1.0
        found = min((self._improve(terms, start, exposed, 0.0) for start in starts), key=_speed)
        if isinstance(self.prices, Machine):
            terms = Terms(space, self.prices, self.per_node, self.classes)
            starts[0] = found.choices
            starts += [halve(terms, (EXPOSED[1], 0.0))] if space.stages == 1 else []
            ends = ((self._improve(terms, s, e, 0.0), e) for e in EXPOSED for s in starts)
            found, exposed = min(ends, key=lambda end: end[0].total)
            usual = found.total / self.memory / 10
        price = 0.0
        if found.excess:
            found, price = self._steer(terms, found, min(found, *ruled, key=_rank), exposed, usual)
        if len(terms.members) < len(self.classes) and len(self.graph.operators) <= MOST_UNTIED:
            self._improve(self.untied(space), found.choices, exposed, price)

    def untied(self, space: Space) -> Terms:
        return Terms(space, self.prices, self.per_node, range(len(self.classes)))

    def _improve(self, terms: Terms, start: Sequence[Axes], exposed: float, price: float) -> _Found:
        if time.monotonic() > self.deadline and not self.best.excess:
            return self.consider(terms.space, start)
        improve = descend if isinstance(terms.pricer.prices, Machine) else reconsider
        return self.consider(terms.space, improve(terms, start, (exposed, price)))

    def _steer(
        self, terms: Terms, fast: _Found, best: _Found, exposed: float, usual: float
    ) -> tuple[_Found, float]:
        """Looks for the lowest price on a byte of memory at which the best plan fits."""
        low, high = usual / 1e3, usual * 1e3
        if best.excess:
            best = self._improve(terms, best.choices, exposed, high)
        if best.excess:
            low, high = high, high * 1e6
            best = self._improve(terms, best.choices, exposed, high)
        for _ in range(0 if best.excess else BISECTIONS):
            price = math.sqrt(low * high)
            starts = (fast, best) if isinstance(self.prices, Machine) else (best,)
            ends = [self._improve(terms, start.choices, exposed, price) for start in starts]
            if ends[0].excess:
                low, fast = price, ends[0]
            else:
                high = price
            best = min(best, *ends, key=_rank)
        return best, high

    def try_pipelines(self, devices: int) -> None:
        """Tries each shape of pipeline by rule, and searches the fastest and the best fitting."""
        tried = [(space, self.by_rule(space)) for space in self._pipelines(devices)]
        for key in (_rank, _speed):
            if tried:
                at = min(range(len(tried)), key=lambda at: min(map(key, tried[at][1])))
                self.run(*tried.pop(at))

    def _pipelines(self, devices: int) -> Iterator[Space]:
        batch = self.graph.batch_size
        for stages in range(2, min(devices, most_stages(self.graph), MOST_STAGES) + 1):
            if devices % stages:
                continue
            mesh = prime_mesh(devices // stages, self.per_node)
            counts = [n for n in range(stages, 16 * stages + 1) if batch % n == 0]
            for count in sorted({*counts[:1], *counts[len(counts) // 2 :][:1], *counts[-1:]}):
                yield Space(self.graph, mesh, stages=stages, micro_batches=count)


def _account(machine: Machine | None, proven: bool, pipeline: bool) -> str:
    if machine is None:
        return "symbolic amounts, by recursive halving: not proven the best"
    if not proven:
        return "performance model, by descent over mesh axes: not proven the best"
    return "performance model, exact" + (" without stages; pipelines by descent" * pipeline)
