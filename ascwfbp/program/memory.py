"""Decides where a value is written, so that updates and collectives need no copy."""

from __future__ import annotations

from collections.abc import Sequence

from ascwfbp.program.nodes import SOURCES, Graph, Node, in_order
from ascwfbp.program.stages import Block


def find_homes(graph: Graph, blocks: Sequence[Block]) -> dict[Node, Node]:
    """For each value that cannot lie just anywhere, the node whose whole buffer it is put in."""
    block_of = {node: block for block in blocks for node in block.nodes}
    targets = {value: source for source, value in reversed(list(graph.updates.items()))}
    homes: dict[Node, Node] = {}
    for node in reversed(graph.nodes):
        if node.kind in SOURCES:
            continue
        block, users = block_of[node], graph.users[node]
        wishes = [targets[node]] if node in targets else []
        if node not in graph.kept:
            wishes += [homes[user] for user in users if user.kind == "all_gather"]
        if is_consumed(graph, node) and users[0] in homes:
            wishes.append(homes[users[0]])
        leaves = node in graph.kept or any(block_of[user] is not block for user in users)
        if node.kind == "all_gather" or (block.chunks > 1 and leaves):
            wishes.append(node)
        for home in wishes:
            if home.kind not in SOURCES or _may_overwrite(graph, block, node, home):
                homes[node] = home
                break
    return homes


def is_consumed(graph: Graph, node: Node) -> bool:
    """Whether an all-reduce may sum this value where it lies."""
    return (
        [user.kind for user in graph.users[node]] == ["all_reduce"]
        and node.kind not in (*SOURCES, "view")
        and node not in graph.kept
    )


def _may_overwrite(graph: Graph, block: Block, writer: Node, source: Node) -> bool:
    """Only once everything that reads the old value has read the elements being written."""
    earlier = {*in_order([writer]), *next(stage for stage in block.stages if writer in stage)}
    return source not in graph.outputs and all(
        reader in earlier
        and reader.kind not in ("view", "send")
        and (
            reader not in block.labels
            or all(
                reader.dim_under(index, block.labels[reader]) == block.labels[writer]
                for index, operand in enumerate(reader.operands)
                if operand is source
            )
        )
        for reader in graph.users[source]
    )
