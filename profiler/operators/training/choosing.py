"""Picks random regions of a graph, and cuts them out as graphs of their own."""

from __future__ import annotations

import random

from torch import fx

from ascwfbp.profiler.operators.records import OperatorGraph, Region

LARGEST_GROWN = 40
WHOLE_GRAPH_SHARE = 0.04
RECOMPUTED_SHARE = 0.2


def random_regions(graph: OperatorGraph, count: int, rng: random.Random) -> list[Region]:
    """Distinct regions, each with something to fuse. A small graph may have fewer than `count`.

    Half are runs in the graph's order, as a cut leaves them. Half grow from one operator by
    fusing it with random neighbours. Sizes are even on a logarithmic scale.
    """
    work = [o.name for o in graph.operators if o.kind != "view" and not _writes_input(o.target)]
    loops = [name for name in work if graph[name].fusible]
    neighbours = _neighbours(graph, loops)
    found: dict[Region, None] = {}
    for _ in range(20 * count if loops else 0):
        draw = rng.random()
        if draw < WHOLE_GRAPH_SHARE:
            chosen = set(work)
        elif draw < 0.5:
            size = round(len(work) ** rng.random())
            start = rng.randint(0, len(work) - size)
            chosen = set(work[start : start + size])
        else:
            chosen = {rng.choice(loops)}
            for _ in range(round(LARGEST_GROWN ** rng.random())):
                if frontier := sorted(set().union(*(neighbours[n] for n in chosen)) - chosen):
                    chosen.add(rng.choice(frontier))
        region = _completed(graph, chosen, rng)
        if region.outputs and not chosen.isdisjoint(loops):
            found[region] = None
        if len(found) == count:
            break
    return list(found)


def cut_out(module: fx.GraphModule, region: Region) -> fx.GraphModule:
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    members = [node for node in module.graph.nodes if node.name in region.members]
    for source in (source for node in members for source in node.all_input_nodes):
        if source.name not in region.members and source not in copies:
            copies[source] = graph.placeholder(source.name)
            copies[source].meta["val"] = source.meta["val"]
    for node in members:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in members if node.name in region.outputs))
    return fx.GraphModule({}, graph)


def _writes_input(target: str) -> bool:
    return "_." in target


def _neighbours(graph: OperatorGraph, loops: list[str]) -> dict[str, set[str]]:
    found: dict[str, set[str]] = {name: set() for name in loops}
    for name in loops:
        for operand in graph[name].reads:
            if (maker := graph.makers.get(operand.source)) in found:
                found[name].add(maker)
                found[maker].add(name)
    return found


def _completed(graph: OperatorGraph, chosen: set[str], rng: random.Random) -> Region:
    """Adds the views that the operators read, and the items of those with several results."""
    members = set(chosen)
    for one in reversed(graph.operators):
        if one.target == "getitem":
            if one.reads[0].source in chosen:
                members.add(one.name)
        elif one.kind == "view" and graph.readers[one.name] & members:
            members.add(one.name)
    outputs = graph.region(members).outputs
    if rng.random() < RECOMPUTED_SHARE:  # Their other readers would have a copy of their own.
        outputs -= {
            name
            for name in outputs
            if graph[name].kind == "pointwise" and graph.readers[name] & members
        }
    return graph.region(members, outputs)
