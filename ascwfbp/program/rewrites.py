"""The two transformations that change what is sent: split and reorder."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from ascwfbp.program import collectives
from ascwfbp.program.layouts import Local, ProgramError, Replicated, Sliced
from ascwfbp.program.nodes import SOURCES, Graph, Node

LONG = 8


def long_dimension(shape: tuple[int, ...], length: int) -> int:
    """The first dimension that is so long, or else the longest. Earlier ones need fewer copies."""
    return max(range(len(shape)), key=lambda dim: min(shape[dim], length))


def split(graph: Graph, chosen: Collection[Node], dim: int | None) -> Graph:
    def change(old: Node, new: Node) -> Node:
        if old not in chosen:
            return new
        along = _sliced_dimension(graph, old) if dim is None else dim
        part = _like(old, collectives.reduce_scatter(new.operands[0], along))
        return _like(old, collectives.all_gather(part))

    return graph.rewrite(change)


def _sliced_dimension(graph: Graph, node: Node) -> int:
    """The dimension along which the first user that is sliced wants it."""
    reached = [node]
    for value in reached:
        for user in graph.users[value]:
            dim = user.dim_under(user.operands.index(value), user.cut)
            if dim is not None:
                return dim
            if user.kind == "pointwise" and user.shape == node.shape and user not in reached:
                reached.append(user)
    return long_dimension(node.shape, LONG)


def reorder(graph: Graph, gathers: Collection[Node]) -> Graph:
    """Run on slices whatever follows these all-gathers, and gather only what is needed whole."""
    cuts = _push_forward(graph, gathers)
    reads_a_slice = any(
        _wanted_dim(user, index, cuts) == cuts[operand]
        for gather in gathers
        for user in graph.users[gather]
        for index, operand in enumerate(user.operands)
        if operand is gather
    )
    if not reads_a_slice:
        users = sorted({user.name for gather in gathers for user in graph.users[gather]})
        why = f"{', '.join(users)} cannot run on its slices" if users else "nothing uses its result"
        raise ProgramError(f"reorder cannot move the all_gather: {why}.")
    _pull_backward(graph, cuts)
    chunks = max(gather.chunks for gather in gathers)
    parts: dict[Node, Node] = {}
    wholes: dict[Node, Node] = {}

    def whole(node: Node) -> Node:
        if node not in wholes:
            wholes[node] = replace(_like(node, collectives.all_gather(parts[node])), chunks=chunks)
        return wholes[node]

    for node in graph.nodes:
        operands = tuple(
            parts[operand]
            if operand in parts and _wanted_dim(node, index, cuts) == cuts[operand]
            else whole(operand)
            for index, operand in enumerate(node.operands)
        )
        new = replace(node, operands=operands, cut=cuts.get(node, node.cut))
        if node in gathers:
            parts[node] = operands[0]
        elif node not in cuts:
            wholes[node] = new
        elif cuts[node] < 0:
            wholes[node] = collectives.all_reduce(replace(new, layout=Local))
        else:
            parts[node] = replace(new, layout=Sliced(cuts[node]))
    updates = {
        (parts[source] if source in parts else wholes[source]): (
            parts[value] if source in parts else whole(value)
        )
        for source, value in graph.updates.items()
    }
    return Graph(tuple(map(whole, graph.outputs)), updates)


def _push_forward(graph: Graph, gathers: Collection[Node]) -> dict[Node, int]:
    """The label along which each Replicated node can follow the slices."""
    cuts: dict[Node, int] = {}
    for node in graph.nodes:
        if node in gathers:
            assert isinstance(node.operands[0].layout, Sliced)
            cuts[node] = node.operands[0].layout.dim
        elif _can_slice(node):
            labels = {
                own[cuts[operand]]
                for operand, own in zip(node.operands, node.labels, strict=True)
                if cuts.get(operand, -1) >= 0
            }
            label = labels.pop() if len(labels) == 1 else None
            if label is not None and label not in node.whole and (label >= 0 or node.kind == "sum"):
                cuts[node] = label
    return cuts


def _pull_backward(graph: Graph, cuts: dict[Node, int]) -> None:
    """Also slice the values, and the state, of which only one slice is ever read."""
    for node in reversed(graph.nodes):
        is_state = node.kind == "state" and node.layout == Replicated
        if node in cuts or node in graph.kept or not (is_state or _can_slice(node)):
            continue
        dims = {
            _wanted_dim(user, index, cuts)
            for user in graph.users[node]
            for index, operand in enumerate(user.operands)
            if operand is node
        }
        if is_state and node in graph.updates:
            dims.add(cuts.get(graph.updates[node]))
        dim = dims.pop() if len(dims) == 1 else None
        if dim is not None and dim >= 0 and dim not in node.whole and node.kind != "send":
            cuts[node] = dim


def _can_slice(node: Node) -> bool:
    if node.kind == "send":
        return node.layout == Replicated and len(node.ranks or ()) == len(
            node.operands[0].ranks or ()
        )
    return node.layout == Replicated and node.kind not in (*SOURCES, "all_reduce", "all_gather")


def _wanted_dim(node: Node, index: int, cuts: dict[Node, int]) -> int | None:
    """The dimension of an operand of which a node reads only its own rank's slice."""
    if node.kind in ("reduce_scatter", "all_gather"):
        return None
    return node.dim_under(index, cuts.get(node, node.cut))


def _like(old: Node, new: Node) -> Node:
    return replace(new, origin=old.origin, chunks=old.chunks)
