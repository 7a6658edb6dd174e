"""Derives a program's backward as a second program, which is scheduled like any other.

The gradient of a value has that value's layout. A Replicated value is one tensor, not a copy for
each rank: its gradient is whole and the same everywhere.
"""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from ascwfbp.program import collectives, derivatives, operators
from ascwfbp.program.layouts import Local, Replicated, Sliced
from ascwfbp.program.nodes import Call, Graph, Node, Slot, in_order
from ascwfbp.program.operators import matmul, pointwise, relabel, transpose


@dataclass(frozen=True)
class Pair:
    """`forward` returns the outputs and then the values named in `saved`.

    `backward` takes those, inputs by their own names, and the gradient of output i as "grad i".
    It returns the gradients of `inputs`.
    """

    forward: Graph
    backward: Graph
    saved: tuple[str, ...]
    inputs: tuple[str, ...]
    differentiable: tuple[bool, ...]


def differentiate(graph: Graph, wanted: Collection[str]) -> Pair | None:
    """None if no output depends smoothly on a wanted input."""
    live: set[Node] = set()
    for node in graph.nodes:
        begins = node.kind == "input" and node.name in wanted
        if node.dtype.is_floating_point and (begins or live.intersection(node.operands)):
            live.add(node)
    terms: defaultdict[Node, list[Node]] = defaultdict(list)
    for index, node in enumerate(graph.outputs):
        if node in live:
            terms[node].append(_input(f"grad {index}", node))
    results: dict[str, Node] = {}
    for node in reversed(graph.nodes):
        if not terms[node]:
            continue
        gradient = _total(node, terms[node])
        if node.kind == "input":
            results[node.name] = gradient
        for index, operand in enumerate(node.operands):
            if operand in live:
                terms[operand].append(operators.cast(_term(node, index, gradient), operand.dtype))
    if not results:
        return None
    saved: dict[Node, Node] = {}
    forward = {node for node in graph.nodes if node.kind != "view"}  # A view is taken again.
    for node in in_order(results.values(), stop=forward):
        if node in forward and node.kind != "input":
            saved[node] = _input(f"saved {len(saved)}", node)
    backward = Graph(tuple(results.values())).rewrite(lambda old, new: saved.get(old, new))
    return Pair(
        Graph((*graph.outputs, *saved)),
        backward,
        tuple(node.name for node in saved.values()),
        tuple(results),
        tuple(node in live for node in graph.outputs),
    )


def _input(name: str, like: Node) -> Node:
    return Node("input", name, like.shape, like.dtype, like.layout, like.ranks)


def _total(node: Node, terms: Sequence[Node]) -> Node:
    """Adds the terms of each layout before it sends them, so that each costs one collective."""
    add = functools.partial(pointwise, operator.add)
    sums = []
    for layout in dict.fromkeys(term.layout for term in terms):
        term = functools.reduce(add, [term for term in terms if term.layout == layout])
        if node.layout == Replicated and layout != Replicated:
            term = (collectives.all_reduce if layout == Local else collectives.all_gather)(term)
        sums.append(term)
    return functools.reduce(add, sums)


def _term(node: Node, index: int, gradient: Node) -> Node:
    """This rank's share of what one use adds to an operand's gradient."""
    operand = node.operands[index]
    if node.kind in ("all_reduce", "all_gather"):
        return relabel(gradient, operand.layout)
    if node.kind == "reduce_scatter":
        return relabel(collectives.all_gather(gradient), Local)
    if node.kind == "send":
        return collectives.send(gradient, operand.ranks or ())
    if node.kind == "view":
        return transpose(gradient, *node.call.args[1:]) if node.name == "transpose" else gradient
    if node.kind == "dropout":
        return replace(node, operands=(gradient,), fused=False)
    if node.kind == "sum":
        _, dims, keepdim = node.call.args
        call = Call(derivatives.spread, (Slot(0), Slot(1), () if keepdim else dims))
        kept = [dim for dim in range(len(operand.shape)) if keepdim or dim not in dims]
        labels = [operators.straight(operand), tuple(None if d in dims else d for d in kept)]
        return operators.compute(
            "pointwise", "spread", call, (operand, gradient), labels, operand.shape, node.dtype
        )
    if node.kind == "rowwise":
        call = Call(derivatives.of_rows(node.call), (Slot(0), Slot(1)))
        return operators.rowwise(f"{node.name}_grad", call, (gradient, operand), sorted(node.whole))
    if node.kind == "matmul":
        return _unbroadcast(_matmul_term(node, index, gradient), operand)
    function, used = derivatives.of_pointwise(node, index)
    if function is not None:
        operands = [node.operands[place] for place in used]
        gradient = pointwise(function, gradient, *operands, name=f"{node.name}_grad{index}")
    return _unbroadcast(gradient, operand)


def _matmul_term(node: Node, index: int, gradient: Node) -> Node:
    a, b = node.operands
    if node.cut == -1:
        a = relabel(a, Sliced(len(a.shape) - 1))
        b = relabel(b, Sliced(len(b.shape) - 2))
    if index == 0:
        return matmul(gradient, transpose(b))
    if len(b.shape) > 2:
        return matmul(transpose(a), gradient)
    rows = tuple(range(-1, -len(a.shape), -1))
    call = Call(derivatives.over_rows, (Slot(0), Slot(1)))
    labels = [(*rows, 0), (*rows, 1)]
    return operators.compute("matmul", "matmul_grad", call, (a, gradient), labels, b.shape)


def _unbroadcast(term: Node, operand: Node) -> Node:
    term = operators.add_up(term, range(len(term.shape) - len(operand.shape)))
    wide = [dim for dim, length in enumerate(operand.shape) if length != term.shape[dim]]
    return operators.add_up(term, wide, keepdim=True)
