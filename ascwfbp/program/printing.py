"""A program as text, in the order of its work. Ranks compare it, and the cache is keyed by it."""

from __future__ import annotations

from ascwfbp.program.nodes import COLLECTIVES, Graph, Node
from ascwfbp.program.stages import is_kernel, plan

WIDEST = 52


class _Name(str):
    __repr__ = str.__str__


def show(graph: Graph) -> str:
    names = {node: _Name(node.name) for node in graph.sources}
    rows = [
        (f"{node.kind} {node.name}", node.describe() + " requires_grad" * node.requires_grad)
        for node in graph.sources
    ]
    for block in plan(graph):
        outer = "  " * (block.chunks > 1)
        if outer:
            rows.append((f"overlap in {block.chunks} chunks:", ""))
        for stage in block.stages:
            inner = outer + "  " * is_kernel(stage)
            if is_kernel(stage):
                rows.append((f"{outer}fuse:", ""))
            for node in stage:
                names[node] = _Name(f"%{len(names) - len(graph.sources) + 1}")
                rows.append((f"{inner}{names[node]} = {_call(node, names)}", node.describe()))
    rows += [(f"{names[old]} <- {names[new]}", "") for old, new in graph.updates.items()]
    rows.append((f"return {', '.join(names[node] for node in graph.outputs)}", ""))
    width = min(max(len(left) for left, right in rows if right), WIDEST)
    return "\n".join(f"{left:{width}}  {right}".rstrip() for left, right in rows)


def _call(node: Node, names: dict[Node, _Name]) -> str:
    operands = [names[operand] for operand in node.operands]
    args, kwargs = (operands, {}) if node.kind in COLLECTIVES else node.call.bind(operands)
    shown = [repr(value) for value in args if not callable(value)]
    return f"{node.name}({', '.join(shown + [f'{key}={v!r}' for key, v in kwargs.items()])})"
