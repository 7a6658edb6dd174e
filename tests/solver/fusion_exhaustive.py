"""Every candidate of a small graph, against which the search is checked."""

from collections.abc import Iterator
from itertools import combinations

from ascwfbp.solver.fusion.graph import Candidate, Graph, positions
from ascwfbp.solver.fusion.search import Found, cost
from ascwfbp.solver.fusion.step import Step

MOST_NODES = 8


def all_candidates(graph: Graph) -> set[Candidate]:
    if len(graph.nodes) > MOST_NODES:
        raise ValueError(
            f"the graph has {len(graph.nodes)} nodes, and exhaustive search takes at most "
            f"{MOST_NODES}: use search"
        )
    cheap = [1 << position for position in positions(graph.cheap)]
    empty = (0,) * (graph.gradients.bit_count() + 1)
    return {
        graph.candidate(regions, recomputed)
        for count in range(len(cheap) + 1)
        for recomputed in map(sum, combinations(cheap, count))
        for regions in _placings(graph, list(positions(graph.everything & ~recomputed)), empty)
    }


def search_exhaustively(step: Step) -> Found:
    candidates = sorted(all_candidates(step.graph))
    best = min(candidates, key=lambda candidate: cost(step, candidate))
    return Found(best, step.seconds(best), len(candidates))


def _placings(
    graph: Graph, nodes: list[int], regions: tuple[int, ...]
) -> Iterator[tuple[int, ...]]:
    if not nodes:
        yield regions
        return
    node, *rest = nodes
    needs = [number for number, region in enumerate(regions) if region & graph.ancestors[node]]
    for place in range(max(needs, default=0), len(regions)):
        placed = (*regions[:place], regions[place] | 1 << node, *regions[place + 1 :])
        yield from _placings(graph, rest, placed)
