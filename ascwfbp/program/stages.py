"""Turns the marks of `fuse` and `overlap` into an order of work that all ranks follow."""

from __future__ import annotations

import graphlib
import heapq
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ascwfbp.program.layouts import Sliced
from ascwfbp.program.nodes import COLLECTIVES, FUSIBLE, SOURCES, Graph, Node
from ascwfbp.program.rewrites import long_dimension

Stage = tuple[Node, ...]
"""One operator or collective, or several operators that become one kernel."""


@dataclass(frozen=True, eq=False)
class Block:
    """One stage that runs whole, or several that run chunk by chunk, each node along its label."""

    stages: tuple[Stage, ...]
    labels: Mapping[Node, int]
    chunks: int = 1

    @property
    def nodes(self) -> list[Node]:
        return [node for stage in self.stages for node in stage]


class Groups:
    """A partition of some nodes in which no path leaves a group and comes back to it."""

    def __init__(self, graph: Graph, nodes: Iterable[Node]) -> None:
        self._users = graph.users
        self._place = {node: place for place, node in enumerate(graph.nodes)}
        self.of: dict[Node, Stage] = {node: (node,) for node in nodes}

    def merge(self, first: Node, second: Node) -> bool:
        members = {*self.of[first], *self.of[second]}
        stack = [user for node in members for user in self._users[node] if user not in members]
        seen: set[Node] = set()
        while stack:
            node = stack.pop()
            if node in members:
                return False
            if node in self.of and node not in seen:
                seen.update(self.of[node])
                stack += [user for member in self.of[node] for user in self._users[member]]
        self.of.update(dict.fromkeys(members, tuple(sorted(members, key=self._place.__getitem__))))
        return True

    def in_order(self) -> list[Stage]:
        """Collectives start as early as they can, and what waits for them as late."""
        groups = list(dict.fromkeys(self.of.values()))
        needs = {
            group: {self.of[o] for node in group for o in node.operands if o in self.of} - {group}
            for group in groups
        }
        depth: dict[Stage, int] = {}
        order = list(graphlib.TopologicalSorter(needs).static_order())
        for group in order:
            depth[group] = max((depth[g] + communicates(g) for g in needs[group]), default=0)
        urgent = set(filter(communicates, groups))
        for group in reversed(order):
            if group in urgent:
                urgent |= needs[group]
        sorter = graphlib.TopologicalSorter(needs)
        sorter.prepare()
        ready: list[tuple[int, bool, int, Stage]] = []
        order = []
        while sorter.is_active():
            for group in sorter.get_ready():
                heapq.heappush(
                    ready, (depth[group], group not in urgent, self._place[group[0]], group)
                )
            order.append(heapq.heappop(ready)[-1])
            sorter.done(order[-1])
        return order


def communicates(nodes: Iterable[Node]) -> bool:
    return any(node.kind in COLLECTIVES for node in nodes)


def plan(graph: Graph) -> list[Block]:
    work = [node for node in graph.nodes if node.kind not in SOURCES]
    groups, labels = Groups(graph, work), dict[Node, int]()
    for node in work:
        if node.chunks > 1 and node not in labels and max(node.shape, default=0) >= node.chunks:
            labels.update(_grow(graph, groups, node, labels))
    _fuse(groups, [node for node in work if node not in labels])
    blocks = []
    for group in groups.in_order():
        if group[0] in labels:
            inner = Groups(graph, group)
            _fuse(inner, list(group))
            chunks = max(node.chunks for node in group)
            blocks.append(Block(tuple(inner.in_order()), {n: labels[n] for n in group}, chunks))
        else:
            blocks.append(Block((group,), {}))
    return blocks


def _grow(graph: Graph, groups: Groups, seed: Node, taken: Mapping[Node, int]) -> dict[Node, int]:
    """The nodes around a collective that can run on its chunks, and the label each is cut along."""
    labels = {seed: long_dimension(seed.shape, 2 * seed.chunks)}

    def follows(node: Node, label: int, user: Node, user_label: int) -> bool:
        return label >= 0 and all(
            own[label] == user_label
            for operand, own in zip(user.operands, user.labels, strict=True)
            if operand is node
        )

    def join(node: Node, label: int | None) -> None:
        if label is None or node in labels or node in taken or node.kind in SOURCES:
            return
        if (
            label not in node.whole
            and (label >= 0 or node.kind == "sum")
            and node.chunks == (seed.chunks if node.kind in COLLECTIVES else 1)
            and len(node.ranks or ()) == len(seed.ranks or ())
            and all(follows(o, labels[o], node, label) for o in node.operands if o in labels)
            and all(follows(node, label, u, labels[u]) for u in graph.users[node] if u in labels)
            and groups.merge(seed, node)
        ):
            labels[node] = label

    count = 0
    while count < len(labels):  # A node may have to wait for another path to it to join.
        count = len(labels)
        for node, label in list(labels.items()):
            for index, operand in enumerate(node.operands):
                join(operand, node.dim_under(index, label))
            for user in graph.users[node] if label >= 0 else ():
                join(user, user.labels[user.operands.index(node)][label])
    return labels if count > 1 else {}


def _fuse(groups: Groups, nodes: list[Node]) -> None:
    able = {node for node in nodes if node.fused and node.kind in FUSIBLE}
    for node in [*reversed(nodes)] * 2:  # Twice, as one merge can clear the way for another.
        for operand in node.operands if node in able else ():
            if operand in able and groups.of[operand] is not groups.of[node]:
                members = {*groups.of[operand], *groups.of[node]}
                if all(_reads_as_held(member, members) for member in members):
                    groups.merge(operand, node)


def _reads_as_held(node: Node, members: set[Node]) -> bool:
    """A kernel cannot compute a value whole and then take a rank's slice of it."""
    return all(
        isinstance(operand.layout, Sliced) or node.dim_under(index, node.cut) is None
        for index, operand in enumerate(node.operands)
        if operand in members
    )


def is_kernel(stage: Stage) -> bool:
    """torch has a kernel for any one operator, except for our dropout."""
    return stage[0].fused and (len(stage) > 1 or stage[0].kind == "dropout")
