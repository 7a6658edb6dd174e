"""Layouts made by rule, as a person would: each mesh axis has a style."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from ascwfbp.solver.layout.graph import ATTENTION, CONVOLUTION, EMBEDDING, MATMUL, Graph, Operator
from ascwfbp.solver.layout.moves import PARTIAL
from ascwfbp.solver.layout.placement import operand_rule
from ascwfbp.solver.layout.plan import DEFERRED, REPLICATED, Axes
from ascwfbp.solver.layout.space import Space

WHOLE = "whole"
DATA = "data"
COLUMN, ROW = "column", "row"
TENSOR = "tensor"
"""Megatron's: columns then rows, attention by heads, embeddings by vocabulary."""
COUNTER = "counter"
"""Rows where an earlier axis has columns, and columns where it has rows."""


def styled(space: Space, styles: Sequence[str], sharded: bool = False) -> list[Axes]:
    """With `sharded`, parameters are stored in parts wherever their gradients would be summed."""
    left = [list(sizes) for sizes in space.sizes]
    columns: list[list[int]] = []
    for parts, style in zip(space.mesh, styles, strict=True):
        leading = columns[styles.index(TENSOR)] if style == COUNTER else None
        columns.append(_axis(space.micro, parts, style, left, leading))
        for sizes, cut in zip(left, columns[-1], strict=True):
            if cut >= 0:
                sizes[cut] //= parts
    choices = [list(axes) for axes in zip(*columns, strict=True)]
    for at in range(len(space.graph.operators), len(choices)) if sharded else ():
        axes, sizes = choices[at], left[at]
        for axis, parts in enumerate(space.mesh):
            fitting = [d for d, size in enumerate(sizes) if size % parts == 0]
            if axes[axis] == DEFERRED and fitting:
                axes[axis] = min(fitting, key=lambda d: d in axes[axis:])
                sizes[axes[axis]] //= parts
    return [tuple(axes) for axes in choices]


def _axis(
    graph: Graph, parts: int, style: str, left: list[list[int]], leading: list[int] | None
) -> list[int]:
    """Work on the inputs follows its producers, and work on the weights alone its consumers."""
    column = [REPLICATED] * len(left)
    if style == WHOLE or parts == 1:
        return column

    def first_fitting(at: int, cuts: Sequence[int | None]) -> int:
        fitting = (c for c in cuts if c is not None and (c < 0 or left[at][c] % parts == 0))
        return next(fitting, REPLICATED)

    labels: dict[str, int] = {}
    wanted: dict[str, list[tuple[int, int]]] = defaultdict(list)
    on_inputs = [any(e.value in graph.from_inputs for e in op.inputs) for op in graph.operators]
    for at, op in enumerate(graph.operators):
        if on_inputs[at]:
            arriving = [e.loops[labels[e.value]] for e in op.inputs if labels.get(e.value, -1) >= 0]
            lead = None if leading is None else leading[at]
            column[at] = first_fitting(at, _preferred(graph, op, style, arriving, lead))
            labels.update((e.value, operand_rule(op, e, True)[column[at]][0]) for e in op.outputs)
    for at, op in reversed(list(enumerate(graph.operators))):
        if not on_inputs[at] and op.outputs:
            output = op.outputs[0]
            column[at] = first_fitting(at, _serving(wanted[output.value], output.loops))
            if column[at] == DEFERRED and not graph.named[output.value].needs_grad:
                column[at] = REPLICATED
        for each in op.inputs:
            wanted[each.value].append(operand_rule(op, each, False)[column[at]])
    for at, value in enumerate(graph.parameters, len(graph.operators)):
        column[at] = first_fitting(at, _serving(wanted[value.name], range(len(value.shape))))
    return column


def _serving(wanted: list[tuple[int, int]], loops: Sequence[int | None]) -> list[int | None]:
    if any(gradient == PARTIAL for _, gradient in wanted):
        return [DEFERRED]
    return [loops[label] for label, _ in wanted if label >= 0]


def _preferred(
    graph: Graph, op: Operator, style: str, arriving: list[int | None], lead: int | None
) -> Sequence[int | None]:
    if style == DATA or (op.kind == CONVOLUTION and style in (TENSOR, COUNTER)):
        return [op.batch]
    rows = [loop for loop in range(len(op.loops)) if op.sums_over(loop)]
    if op.kind == ATTENTION and style != COUNTER:
        return [loop for loop in op.outputs[0].loops if loop != op.batch][::-1]
    weights = [e for e in op.inputs if e.value not in graph.from_inputs and not e.once]
    if op.kind not in (MATMUL, CONVOLUTION, EMBEDDING) or not weights:
        return arriving
    weight = max(weights, key=lambda each: math.prod(graph.named[each.value].shape))
    columns = [loop for loop in weight.loops if loop not in rows]
    if style == COUNTER:
        by_rows = lead not in rows
    elif style == TENSOR:
        by_rows = op.kind == EMBEDDING or any(loop in rows for loop in arriving)
    else:
        by_rows = style == ROW
    return [*rows, *columns] if by_rows else [*columns, *rows]
