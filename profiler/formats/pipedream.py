"""Reads PipeDream's `graph.txt`, whose nodes are layers and whose edges give their order."""

from __future__ import annotations

import heapq
import re
from collections.abc import Sequence

from ascwfbp.profiler.formats.columns import SECONDS
from ascwfbp.profiler.formats.layers import layers_workload
from ascwfbp.profiler.formats.prefixes import clean
from ascwfbp.profiler.formats.table import Row, Table
from ascwfbp.profiler.formats.text import check_rows
from ascwfbp.solver import Workload

_FIELDS = {
    "forward_ms": "forward_compute_time",
    "backward_ms": "backward_compute_time",
    "bytes": "parameter_size",
}
_START = re.compile(r"node(\d{1,9})\s+--\s+(\w{0,60})", re.IGNORECASE)
_EDGE = re.compile(r"node(\d{1,9})\s+--\s+node(\d{1,9})", re.IGNORECASE)
_FIELD = re.compile(rf"({'|'.join(_FIELDS.values())})=(\S*)", re.IGNORECASE)

Edge = tuple[int, int, int]  # Its line, and the nodes that it runs from and to.


def is_pipedream(lines: Sequence[str]) -> bool:
    return any(_START.match(clean(line)[0]) for line in lines[:1000])


def pipedream_workload(lines: Sequence[str]) -> Workload:
    nodes: dict[int, Row] = {}
    edges: list[Edge] = []
    for number, raw in enumerate(lines, start=1):
        text, _ = clean(raw)
        if edge := _EDGE.fullmatch(text):
            edges.append((number, int(edge[1]), int(edge[2])))
        elif re.match(r"node\d", text, re.IGNORECASE):
            node, row = _node(number, text)
            if nodes.setdefault(node, row) is not row:
                raise ValueError(
                    f"line {number}: node{node} is already on line {nodes[node].line}: keep one "
                    "graph in the file"
                )
            check_rows(len(nodes), number)
    rows = [nodes[node] for node in _forward_order(nodes, edges)]
    scales = {"forward_ms": SECONDS["ms"], "backward_ms": SECONDS["ms"]}
    return layers_workload(Table(rows, scales=scales, titles=_FIELDS))


def _node(line: int, text: str) -> tuple[int, Row]:
    start = _START.match(text)
    values = {name.lower(): value.rstrip(",;") for name, value in _FIELD.findall(text)}
    missing = [title for title in _FIELDS.values() if title not in values]
    if not start or missing:
        lacks = " or ".join(missing) or "description"
        raise ValueError(f"line {line}: not an edge, and a node cut short: it has no {lacks}")
    cells = {column: values[title] for column, title in _FIELDS.items()}
    if re.fullmatch(r"input\d*", start[2], re.IGNORECASE):  # Its time is the loading of data.
        cells = dict.fromkeys(cells, "0")
    return int(start[1]), Row(line, {"name": f"node{start[1]}.{start[2]}".rstrip("."), **cells})


def _forward_order(nodes: dict[int, Row], edges: Sequence[Edge]) -> list[int]:
    """Nodes are numbered as forward ran them, which settles the order of parallel branches."""
    after: dict[int, list[int]] = {node: [] for node in nodes}
    waiting = dict.fromkeys(nodes, 0)
    for line, source, target in edges:
        for node in (source, target):
            if node not in nodes:
                raise ValueError(f"line {line}: no line describes node{node}")
        after[source].append(target)
        waiting[target] += 1
    for node, row in nodes.items():
        if len(nodes) > 1 and not after[node] and not waiting[node]:
            raise ValueError(f"line {row.line}: node{node} is in no edge: is the file cut short?")
    ready = sorted(node for node in nodes if not waiting[node])
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for target in after[order[-1]]:
            waiting[target] -= 1
            if not waiting[target]:
                heapq.heappush(ready, target)
    for line, source, target in edges:
        if waiting[source]:
            raise ValueError(f"line {line}: node{source} -- node{target} is in or after a cycle")
    return order
