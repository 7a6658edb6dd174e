"""The best plan without stages, as a mixed-integer program: memory and overlap included."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ascwfbp.solver.layout.graph import Value
from ascwfbp.solver.layout.placement import Place, divides, stored_rule
from ascwfbp.solver.layout.plan import Axes
from ascwfbp.solver.layout.space import Space
from ascwfbp.solver.layout.terms import Domain, End, Terms

MOST_PAIRS = 20_000
SECONDS = 5.0
GAP = 1e-4
_INFEASIBLE = 2

Row = tuple[list[tuple[int, float]], float, float]
"""Columns with their factors, and the least and most that they may sum to."""


class Solution(NamedTuple):
    """`proven` says that no plan of the space is better by more than GAP."""

    choices: list[Axes] | None
    proven: bool


def is_affordable(space: Space) -> bool:
    """Whether the pairs of a value's maker's and reader's choices are few enough."""
    graph = space.graph
    counts = [len(options) ** len(space.mesh) for options in space.options]
    makers = {e.value: counts[at] for at, op in enumerate(graph.operators) for e in op.outputs}
    makers.update(
        zip((v.name for v in graph.parameters), counts[len(graph.operators) :], strict=True)
    )
    pairs = sum(
        makers.get(each.value, 1) * count
        for op, count in zip(graph.operators, counts, strict=False)
        for each in op.inputs
    )
    return max(pairs, *counts) <= MOST_PAIRS


def solve_exactly(terms: Terms, memory: float | None, seconds: float) -> Solution:
    """If nothing fits, this gives the smallest plan.

    `terms` has a variable for each operator and parameter, and `seconds` is roughly a step's time.
    """
    program = _Program(terms, seconds)
    if memory is None:
        return program.solve(program.cost)
    held = [size / memory for size in program.memory]
    found = program.solve(program.cost, (list(enumerate(held)), 0, 1))
    return program.solve(held) if found == (None, True) else found


class _Program:
    """A binary column for each choice, and a continuous one for each pair of places of a use."""

    def __init__(self, terms: Terms, seconds: float) -> None:
        self.terms, space = terms, terms.space
        self.unit = seconds / 1000  # The solver's tolerances are absolute.
        self.domains: list[Domain] = [
            tuple(
                axes
                for axes in itertools.product(options, repeat=len(space.mesh))
                if divides(space.mesh, axes, sizes)
            )
            for sizes, options in zip(space.sizes, space.options, strict=True)
        ]
        self.cost: list[float] = []
        self.memory: list[float] = []
        self.own = [self.terms.own(v, domain) for v, domain in enumerate(self.domains)]
        self.choices = [self._columns(own[:, 0], own[:, 2]) for own in self.own]
        self.binaries = len(self.cost)
        self.rows: list[Row] = [(_each(columns, 1), 1, 1) for columns in self.choices]
        for value, made, readers in self.terms.flows:
            self._add_uses(value, made, readers)
        self._add_overlap()
        self._add_closings()
        self._add_scratch()

    def _columns(self, cost: Iterable[float], memory: Iterable[float]) -> range:
        start = len(self.cost)
        self.cost += [seconds / self.unit for seconds in cost]
        self.memory.extend(memory)
        return range(start, len(self.cost))

    def _add_uses(self, value: Value, made: End, readers: dict[End, bool]) -> None:
        """Where there are several readers, a move has columns of its own, above each reader's."""
        sources = self._by_place(value, made)
        shared: dict[tuple[Place, Place], range] = {}
        for used, saves in readers.items():
            targets = self._by_place(value, used)
            cost, memory = self.terms.pairs(value, list(sources), list(targets)).reshape(-1, 2).T
            alone = len(readers) == 1
            columns = self._columns(cost * alone, memory * (alone and saves))
            grid = np.reshape(columns, (len(sources), len(targets)))
            for lines, places in ((grid, sources), (grid.T, targets)):
                for line, chosen in zip(lines, places.values(), strict=True):
                    fixed = float(not chosen)
                    self.rows.append((_each(line, 1) + _each(chosen, -1), fixed, fixed))
            for at, pair in enumerate(() if alone else itertools.product(sources, targets)):
                if pair not in shared:
                    shared[pair] = self._columns([cost[at], 0], [0, memory[at]])
                for column in shared[pair][: 1 + saves]:
                    self.rows.append(([(column, 1), (columns[at], -1)], 0, math.inf))

    def _by_place(self, value: Value, end: End) -> dict[Place, list[int]]:
        """The choices that put an end in each place. Outside the model there is none to make."""
        found: dict[Place, list[int]] = {}
        for at, where in enumerate(self.terms.places(value, end, self.domains)):
            chosen = found.setdefault(where, [])
            if end.variable is not None:
                chosen.append(self.choices[end.variable][at])
        return found

    def _add_overlap(self) -> None:
        """A column for the gradients' tail, above what is left of each run that cannot hide."""
        graph, pricer = self.terms.space.graph, self.terms.pricer
        waiting = {v.name: at for at, v in enumerate(graph.parameters, len(graph.operators))}
        entries = _each(self._columns([self.unit], [0]), 1)
        for at, operator in enumerate(graph.operators):
            firsts = [waiting.pop(e.value) for e in operator.inputs if e.value in waiting]
            for variable in firsts:
                reduce = -self.own[variable][:, 1] / self.unit
                entries += zip(self.choices[variable], reduce, strict=True)
            if firsts:
                self.rows.append((entries[:], 0, math.inf))
            for column, axes in zip(self.choices[at], self.domains[at], strict=True):
                entries.append((column, pricer.operator(operator, axes)[1] / self.unit))

    def _add_closings(self) -> None:
        """A column for each set of axes that gradients are summed over, above each such choice."""
        graph, columns = self.terms.space.graph, {}
        for variable, value in enumerate(graph.parameters, len(graph.operators)):
            places = self._by_place(value, End(variable, stored_rule(value)))
            for stored, chosen in places.items():
                axes, cost = self.terms.pricer.closing(stored)
                if axes not in columns:
                    columns[axes] = self._columns([cost], [0])
                self.rows.append((_each(columns[axes], 1) + _each(chosen, -1), 0, math.inf))

    def _add_scratch(self) -> None:
        """A column for what the update's scratch takes beyond the activations' memory."""
        graph, net = self.terms.space.graph, self.memory[:]
        for variable, value in enumerate(graph.parameters, len(graph.operators)):
            for stored, chosen in self._by_place(value, End(variable, stored_rule(value))).items():
                for column in chosen:
                    net[column] = -self.terms.pricer.scratch(value, stored)
        unit = max(map(abs, net), default=0) or 1.0
        entries = [(column, size / unit) for column, size in enumerate(net) if size]
        self.rows.append((entries + _each(self._columns([0], [unit]), 1), 0, math.inf))

    def solve(self, objective: list[float], *more: Row) -> Solution:
        from scipy import optimize, sparse  # They take a second to load.

        entries, lows, highs = zip(*self.rows, *more, strict=True)
        rows = np.repeat(np.arange(len(entries)), [len(each) for each in entries])
        columns, factors = zip(*itertools.chain.from_iterable(entries), strict=True)
        matrix = sparse.csr_matrix((factors, (rows, columns)), (len(entries), len(objective)))
        result = optimize.milp(
            objective,
            integrality=np.arange(len(objective)) < self.binaries,
            constraints=optimize.LinearConstraint(matrix, lows, highs),
            options={"time_limit": SECONDS, "mip_rel_gap": GAP},
        )
        if result.x is None:
            return Solution(None, result.status == _INFEASIBLE)
        pairs = zip(self.domains, self.choices, strict=True)
        return Solution([domain[result.x[each].argmax()] for domain, each in pairs], result.success)


def _each(columns: Iterable[int], factor: float) -> list[tuple[int, float]]:
    return [(column, factor) for column in columns]
