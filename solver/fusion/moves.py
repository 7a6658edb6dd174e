"""Random changes to a candidate. Each gives a valid one, which is the same if none applies.

`fuse` and `duplicate` are DisCo's first two moves. Its third, merging all-reduces, is left to the
dynamic program. DisCo starts unfused and only ever joins, whereas this search starts from whole
regions, and so needs `cut` too.
"""

from __future__ import annotations

from collections.abc import Sequence
from random import Random

from ascwfbp.solver.fusion.graph import Candidate, Graph, positions, union


def fuse(graph: Graph, candidate: Candidate, random: Random) -> Candidate:
    """Compile a node, or its whole region, together with one whose result it reads."""
    regions, recomputed = candidate.regions, candidate.recomputed
    if recomputed and random.random() < 0.25:
        node = _pick(recomputed, random)
        first = next(
            i for i, r in enumerate(regions) if graph.with_copies(r, recomputed) >> node & 1
        )
        return _moved(graph, Candidate(regions, recomputed & ~(1 << node)), 1 << node, first, True)
    if len(regions) == 1:
        return candidate
    later = random.randrange(1, len(regions))
    awaited = _awaited(graph, candidate, later)
    if not awaited or random.random() < 0.25:
        pair = regions[later - 1] | regions[later]
        return graph.candidate((*regions[: later - 1], pair, *regions[later + 1 :]), recomputed)
    producer = _pick(awaited, random)
    earlier = _home(regions, producer)
    reader = _pick(graph.descendants[producer] & regions[later], random)
    if readers := graph.readers[producer] & regions[later]:
        reader = _pick(readers, random)
    riders = graph.riders(sum(regions[: earlier + 1])) & graph.descendants[producer]
    nodes, place, early = random.choice(
        [
            (1 << reader, earlier, True),
            (riders | graph.readers[producer] & graph.fusible, earlier, True),
            (1 << producer, later, False),
            (regions[later], earlier, True),
            (regions[earlier], later, False),
        ]
    )
    return _moved(graph, candidate, nodes, place, early)


def duplicate(graph: Graph, candidate: Candidate, random: Random) -> Candidate:
    """Let regions compute a cheap node for themselves, where they waited for another's result."""
    awaited = 0
    for number in range(1, len(candidate.regions)):
        awaited |= _awaited(graph, candidate, number)
    if not awaited & graph.cheap:
        return candidate
    node = _pick(awaited & graph.cheap, random)
    return graph.candidate(candidate.regions, candidate.recomputed | 1 << node)


def cut(graph: Graph, candidate: Candidate, random: Random) -> Candidate:
    """Take a result out of its region, to come sooner or later, in another region or a new one."""
    regions = list(candidate.regions)
    node = _pick(graph.returned, random)
    home, early = _home(regions, node), random.random() < 0.5
    distance = int(random.expovariate(1.0)) if random.random() < 0.7 else len(regions)
    if random.random() < 0.5:
        place = max(home - distance, 0) if early else min(home + 1 + distance, len(regions))
        regions.insert(place, 0)
    else:
        place = max(home - distance - 1, 0) if early else min(home + 1 + distance, len(regions) - 1)
    nodes = 1 << node
    if not early and random.random() < 0.7:  # Take along what serves nothing else.
        others = graph.returned & ~graph.descendants[node]
        nodes |= graph.ancestors[node] & ~union(graph.ancestors, others)
    return _moved(graph, Candidate(tuple(regions), candidate.recomputed), nodes, place, early)


MOVES = (fuse, duplicate, cut)


def _moved(graph: Graph, candidate: Candidate, nodes: int, place: int, early: bool) -> Candidate:
    """Move nodes to an earlier region with what they need, or a later one with what needs them."""
    regions = candidate.regions
    moving = union(graph.ancestors if early else graph.descendants, nodes)
    moving &= ~sum(regions[:place] if early else regions[place + 1 :])
    moved = [region & ~moving for region in regions]
    moved[place] |= moving
    return graph.candidate(moved, candidate.recomputed)


def _awaited(graph: Graph, candidate: Candidate, number: int) -> int:
    members = graph.with_copies(candidate.regions[number], candidate.recomputed)
    return graph.reads(members) & ~members


def _home(regions: Sequence[int], node: int) -> int:
    return next(number for number, region in enumerate(regions) if region >> node & 1)


def _pick(nodes: int, random: Random) -> int:
    return random.choice(list(positions(nodes)))
