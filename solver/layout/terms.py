"""A space's cost as a sum of terms, each of which depends on a few choices."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ascwfbp.solver.layout.elimination import Scope
from ascwfbp.solver.layout.graph import ACTIVATION, Value
from ascwfbp.solver.layout.moves import share
from ascwfbp.solver.layout.placement import Place, Rule, operand_rule, outside, place, stored_rule
from ascwfbp.solver.layout.plan import Axes
from ascwfbp.solver.layout.pricer import Pricer, reads
from ascwfbp.solver.layout.prices import Prices
from ascwfbp.solver.layout.space import Space
from ascwfbp.solver.network import Floats

SHARERS = 3  # A move is seen to be shared with this many earlier reads of its value.

Domain = tuple[Axes, ...]


class End(NamedTuple):
    """Where a value is made or used. `variable` is None outside the model."""

    variable: int | None
    rule: Rule


@dataclass(frozen=True)
class Use:
    value: Value
    made: End
    used: End
    earlier: tuple[End, ...]
    saves: bool

    @cached_property
    def scope(self) -> Scope:
        ends = (self.made, self.used, *self.earlier)
        return tuple(sorted({end.variable for end in ends if end.variable is not None}))


class Terms:
    """`classes` gives each operator and parameter its variable.

    A table's last dimension has three entries: the cost that is waited for, the cost of gradients'
    all-reduces, and memory. With stages they are those of a mean stage in a full pipeline.
    """

    def __init__(self, space: Space, prices: Prices, per_node: int, classes: Sequence[int]) -> None:
        self.space, self.classes = space, classes
        self.pricer = Pricer(space.micro, prices, space.mesh, per_node)
        self.repeats = Counter(classes)
        self.members: list[int] = np.unique(classes, return_index=True)[1].tolist()
        self.flows: list[tuple[Value, End, dict[End, bool]]] = []
        """Each value, its maker, and its readers with whether they keep it."""
        self.uses: Counter[Use] = Counter()
        self._crossings: Counter[tuple[Value, End, int]] = Counter()
        self._turns = (space.micro_batches + space.stages - 1) / space.stages
        self._own: dict[tuple[int, Axes], tuple[float, float, float]] = {}
        self._tables: dict[tuple[int, tuple[Domain, ...]], Floats] = {}
        self._collect()

    def _collect(self) -> None:
        space, graph, classes = self.space, self.space.micro, self.classes
        makers: dict[str, tuple[End, int]] = {}
        for at, op in enumerate(graph.operators):
            for each in op.outputs:
                makers[each.value] = End(classes[at], operand_rule(op, each, True)), at
        for at, value in enumerate(graph.parameters, len(graph.operators)):
            makers[value.name] = End(classes[at], stored_rule(value)), at
        for name, readers in reads(graph).items():
            label = outside(graph, graph.named[name], space.mesh, space.split_batch).labels[0]
            beyond = End(None, ((label, label),))
            made, source = makers.get(name, (beyond, 0))
            value = replace(graph.named[name], name="")
            ends: dict[End, bool] = {}
            for at, position, saves in readers:
                op, used = graph.operators[at], beyond
                if position is not None:
                    used = End(classes[at], operand_rule(op, op.inputs[position], False))
                if used not in ends:
                    self.uses[Use(value, made, used, tuple(ends)[-SHARERS:], saves)] += 1
                    ends[used] = saves
            self.flows.append((value, made, ends))
            if value.role == ACTIVATION:
                last = space.stage_of[max(read.operator for read in readers)]
                for boundary in range(space.stage_of[source] + 1, last + 1):
                    self._crossings[value, made, boundary] += 1

    def own(self, variable: int, domain: Domain) -> Floats:
        """What operators or parameters cost, apart from their moves."""
        for axes in domain:
            if (variable, axes) not in self._own:
                self._own[variable, axes] = self._own_cost(variable, axes)
        return np.array([self._own[variable, axes] for axes in domain])

    def _own_cost(self, variable: int, axes: Axes) -> tuple[float, float, float]:
        graph, pricer, at = self.space.micro, self.pricer, self.members[variable]
        if at >= len(graph.operators):
            value = graph.parameters[at - len(graph.operators)]
            stored = place(stored_rule(value), axes, value.needs_grad)
            update, reduce, memory = pricer.parameter(value, stored)
            count = self.repeats[variable] / self.space.stages
            return update * count, reduce * count, memory * count
        cost = sum(pricer.operator(graph.operators[at], axes)) * self.repeats[variable]
        for (value, made, boundary), count in self._crossings.items():
            if made.variable == variable:
                held = value.bytes * share(pricer.mesh, place(made.rule, axes, False).labels)
                cost += pricer.send(held, boundary) * count * (1 + value.needs_grad)
        passing = 0.0
        if graph.widest is not None and self.classes[graph.widest] == variable:
            passing = pricer.passing(graph.widest, axes)
        return cost * self._turns, 0.0, passing

    def places(self, value: Value, end: End, domains: Sequence[Domain]) -> list[Place]:
        domain = ((0,) * len(self.space.mesh),) if end.variable is None else domains[end.variable]
        return [place(end.rule, axes, value.needs_grad) for axes in domain]

    def pairs(self, value: Value, made: Sequence[Place], used: Sequence[Place]) -> Floats:
        """The cost and the memory of a use, from each place to each."""
        found = [self.pricer.use(value, source, target) for source in made for target in used]
        return np.array(found).reshape(len(made), len(used), 2)

    def table(self, use: Use, domains: Sequence[Domain]) -> Floats:
        key = id(use), tuple(domains[variable] for variable in use.scope)
        if key not in self._tables:
            self._tables[key] = self._table(use, domains)
        return self._tables[key]

    def _table(self, use: Use, domains: Sequence[Domain]) -> Floats:
        shape = [len(domains[variable]) for variable in use.scope]
        index: dict[int | None, Any] = {None: 0}
        index.update(zip(use.scope, np.indices(shape, sparse=True), strict=True))
        made, used = (self.places(use.value, end, domains) for end in (use.made, use.used))
        weights = np.array([[self._turns, 0, 0], [0, 0, use.saves]]) * self.uses[use]
        table = self.pairs(use.value, made, used) @ weights
        table = table[index[use.made.variable], index[use.used.variable]]
        for end in use.earlier:
            others = self.places(use.value, end, domains)
            differs = np.array([[[mine != other] for other in others] for mine in used])
            table = table * differs[index[use.used.variable], index[end.variable]]
        return np.asarray(table, np.float64)
