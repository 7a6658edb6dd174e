"""The symbolic model's amounts for each heavy operator, as formulas in its loops."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from fractions import Fraction

from ascwfbp.solver.layout.comparison import layer_name, loop_name
from ascwfbp.solver.layout.graph import HEAVY, Graph, Operand, Operator
from ascwfbp.solver.layout.moves import ALL_GATHER, ALL_TO_ALL, PARTIAL, extent
from ascwfbp.solver.layout.placement import Placement, operand_rule
from ascwfbp.solver.layout.plan import Plan
from ascwfbp.solver.layout.pricer import steps


@dataclass(frozen=True)
class Formulas:
    """Python expressions for one device and micro-batch. `p_x` is the number of parts of loop x.

    `computation` is forward's flops and `communication` the elements sent to all-reduce what the
    splits leave partial, both for any plan. `redistribution` is the elements that this plan sends
    to gather and exchange the inputs and their gradients. `symbols` has this plan's values.
    """

    layer: str
    computation: str
    communication: str
    redistribution: str
    symbols: dict[str, int]


def formulas(graph: Graph, plan: Plan) -> list[Formulas]:
    """A fully sharded plan has none, since it splits no operator."""
    if plan.blocks is not None:
        return []
    placement = Placement(graph, plan)
    graph, found = placement.graph, []
    for op, choice in zip(graph.operators, plan.operators, strict=True):
        if op.kind not in HEAVY or not op.flops:
            continue
        names = [loop_name(op, loop) for loop in range(len(op.loops))]
        names = [f"{name}_" if name == "in" else name for name in names]
        sizes = [loop.size for loop in op.loops]
        symbols = dict(zip(names, sizes, strict=True))
        for loop, name in enumerate(names):
            axes = (axis for axis, cut in enumerate(choice.axes) if cut == loop)
            symbols[f"p_{name}"] = extent(plan.mesh, axes)
        work = _over(_product(op.flops / math.prod(sizes), names), names)
        sums = _communication(graph, op, names)
        found.append(
            Formulas(layer_name(op), work, sums, _redistribution(placement, op, names), symbols)
        )
    return found


def _communication(graph: Graph, op: Operator, names: list[str]) -> str:
    terms = []
    for position, operand in enumerate(op.operands):
        is_output = position >= len(op.inputs)
        rule = operand_rule(op, operand, is_output)
        partial = [name for at, name in enumerate(names) if rule[at][not is_output] == PARTIAL]
        if partial and (is_output or graph.named[operand.value].needs_grad):
            factor, own = _elements(graph, op, operand, names)
            terms.append(f"(1-{_over('1', partial)})*{_over(_product(2 * factor, own), own)}")
    return " + ".join(terms) or "0"


def _redistribution(placement: Placement, op: Operator, names: list[str]) -> str:
    factors: dict[tuple[str, ...], float] = defaultdict(float)
    for operand, used in zip(op.inputs, placement.used[op.name], strict=True):
        factor, own = _elements(placement.graph, op, operand, names)
        for step in steps(placement.plan.mesh, placement.made[operand.value], used):
            if step.kind in (ALL_GATHER, ALL_TO_ALL):
                factors[tuple(own)] += factor * step.sent
    return " + ".join(_product(factor, list(own)) for own, factor in factors.items()) or "0"


def _elements(
    graph: Graph, op: Operator, operand: Operand, names: list[str]
) -> tuple[float, list[str]]:
    """A tensor's size as its loops, and a factor for what cannot be split, such as a kernel."""
    loops = [loop for loop in operand.loops if loop is not None]
    rest = math.prod(graph.named[operand.value].shape) / math.prod(op.loops[i].size for i in loops)
    return rest, [names[loop] for loop in loops]


def _product(factor: float, names: list[str]) -> str:
    number = Fraction(factor).limit_denominator(2**34)
    return "*".join(([str(number)] if number != 1 or not names else []) + names) if number else "0"


def _over(text: str, names: list[str]) -> str:
    parts = "*".join(f"p_{name}" for name in names)
    if not names or text == "0":
        return text
    return f"{text}/({parts})" if len(names) > 1 else f"{text}/{parts}"
