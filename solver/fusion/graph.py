"""A backward graph, and the ways to run it as a sequence of regions.

A set of nodes is an integer, with one bit for each node's position.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ascwfbp.base import checks


@dataclass(frozen=True)
class Node:
    """An operator that takes time. Views belong to whichever operators read them."""

    name: str
    inputs: tuple[str, ...] = ()
    gradients: tuple[str, ...] = ()  # The parameters whose gradient is its result.
    returned: bool = False  # Whether the graph returns it otherwise, as an input's gradient.
    cheap: bool = False  # Whether it may be computed more than once.
    fusible: bool = False  # Whether it is a loop that its neighbours can share.
    passing_seconds: float = 0.0  # What keeping its result for a later region costs in memory.


@dataclass(frozen=True, order=True)
class Candidate:
    """Regions in the order that they run. Each hands over its gradients as it ends.

    A recomputed node is in none of them: every region that needs it gets a copy.
    """

    regions: tuple[int, ...]
    recomputed: int = 0


class Graph:
    def __init__(self, nodes: Sequence[Node]) -> None:
        if not nodes:
            raise ValueError("a graph needs at least one node")
        self.nodes = tuple(nodes)
        self._bits: dict[str, int] = {}
        self.inputs: list[int] = []
        self.ancestors: list[int] = []  # These and the descendants include the node itself.
        for position, node in enumerate(nodes):
            if node.name in self._bits:
                raise ValueError(f"two nodes are named {checks.show(node.name)}")
            if unknown := [name for name in node.inputs if name not in self._bits]:
                raise ValueError(
                    f"{checks.show(node.name)} reads {checks.show(unknown[0])}, which does not "
                    "come before it"
                )
            self._bits[node.name] = 1 << position
            self.inputs.append(self.set_of(node.inputs))
            self.ancestors.append(1 << position | union(self.ancestors, self.inputs[-1]))
        self.readers = [0] * len(nodes)
        self.descendants = [1 << position for position in range(len(nodes))]
        for position in reversed(range(len(nodes))):
            for source in positions(self.inputs[position]):
                self.readers[source] |= 1 << position
                self.descendants[source] |= self.descendants[position]
        self.everything = (1 << len(nodes)) - 1
        self.gradients = self.set_of(node.name for node in nodes if node.gradients)
        self.returned = self.gradients | self.set_of(
            node.name
            for node, read in zip(nodes, self.readers, strict=True)
            if node.returned or not read
        )
        self.cheap = self.set_of(node.name for node in nodes if node.cheap) & ~self.returned
        self.fusible = self.set_of(node.name for node in nodes if node.fusible)
        self.whole = Candidate((self.everything,))
        self.reads = functools.lru_cache(4096)(functools.partial(union, self.inputs))

    def set_of(self, names: Iterable[str]) -> int:
        return sum(self._bits[name] for name in set(names))

    def names(self, nodes: int) -> list[str]:
        return [self.nodes[position].name for position in positions(nodes)]

    def gradients_of(self, nodes: int) -> list[str]:
        return [name for p in positions(nodes & self.gradients) for name in self.nodes[p].gradients]

    def with_copies(self, region: int, recomputed: int) -> int:
        added = region
        while added := self.reads(added) & recomputed & ~region:
            region |= added
        return region

    def parts(self, candidate: Candidate) -> list[tuple[int, int]]:
        """For each region, all that it computes, and which of those results it must write out."""
        parts, needed = [], self.returned
        for region in reversed(candidate.regions):
            members = self.with_copies(region, candidate.recomputed)
            parts.append((members, region & needed))
            needed |= self.reads(members)
        return parts[::-1]

    def candidate(self, regions: Iterable[int], recomputed: int = 0) -> Candidate:
        """The normal form, in which a cut always releases a gradient and a copy is never alone."""
        merged, waiting = [], 0
        for region in regions:
            waiting |= region & ~recomputed
            if waiting & self.gradients:
                merged.append(waiting)
                waiting = 0
        if waiting:
            merged.append(waiting)
        members = [self.with_copies(region, recomputed) for region in merged]
        once = twice = 0
        for region in members:
            twice |= once & region
            once |= region
        return Candidate(tuple(region & ~twice for region in members), twice)

    def riders(self, done: int) -> int:
        """The gradients that some loops, and no library call, would add to these nodes."""
        awaited = self.everything & ~done & ~self.fusible
        left = positions(self.gradients & ~done)
        return sum(1 << node for node in left if not self.ancestors[node] & awaited)

    def in_stages(self, stages: Iterable[int], riders: bool = False) -> Candidate:
        """Each region computes one stage's nodes, and only what those need. The last, the rest."""
        regions, done = [], 0
        for stage in stages:
            needed = union(self.ancestors, stage)
            if riders:
                needed |= union(self.ancestors, self.riders(done | needed))
            regions.append(needed & ~done)
            done |= regions[-1]
        return self.candidate([*regions, self.everything & ~done])


def positions(nodes: int) -> Iterator[int]:
    while nodes:
        lowest = nodes & -nodes
        yield lowest.bit_length() - 1
        nodes ^= lowest


def union(sets: Sequence[int], nodes: int) -> int:
    total = 0
    for position in positions(nodes):
        total |= sets[position]
    return total
