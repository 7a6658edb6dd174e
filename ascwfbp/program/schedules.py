"""The four transformations, with the reasons why one does not apply, and the tuner's list."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ascwfbp.program import rewrites
from ascwfbp.program.layouts import ProgramError
from ascwfbp.program.nodes import COLLECTIVES, FUSIBLE, Graph, Node
from ascwfbp.program.stages import is_kernel, plan

MOST_CHUNKS = 256
TRIED_CHUNKS = (2, 4, 8, 16, 32)
PLAIN = "plain"
Steps = tuple[str, ...]


def split(graph: Graph, values: Sequence[Node] = (), dim: int | None = None) -> Graph:
    found = _find(graph, values, ["all_reduce"], "split", "an all_reduce")
    if not (chosen := [node for node in found if math.prod(node.shape) > 1]):
        raise ProgramError("split does not apply: an all_reduce of one element has no parts.")
    return rewrites.split(graph, chosen, dim)


def reorder(graph: Graph, values: Sequence[Node] = ()) -> Graph:
    return rewrites.reorder(
        graph, _find(graph, values, ["all_gather"], "reorder", "an all_gather, which split makes")
    )


def fuse(graph: Graph, values: Sequence[Node] = ()) -> Graph:
    chosen = _find(graph, values, FUSIBLE, "fuse", "pointwise operators, dropout or norms")
    fused = _mark(graph, chosen, fused=True)
    origins = {node.origin for node in chosen}
    kernels = [stage for block in plan(fused) for stage in block.stages if is_kernel(stage)]
    if not any(node.origin in origins for stage in kernels for node in stage):
        raise ProgramError(
            "fuse does not apply: no two of these operators follow each other directly, on the "
            "same elements."
        )
    return fused


def overlap(graph: Graph, values: Sequence[Node] = (), chunks: Any = 4) -> Graph:
    if type(chunks) is not int or not 2 <= chunks <= MOST_CHUNKS:
        raise ProgramError(f"chunks is {chunks!r}. Give 2 to {MOST_CHUNKS}.")
    found = _find(graph, values, COLLECTIVES, "overlap", "a collective")
    if not (chosen := [node for node in found if max(node.shape, default=0) >= chunks]):
        raise ProgramError(
            f"overlap does not apply: {found[0].describe()} has no dimension as long as "
            f"chunks={chunks}. Give fewer."
        )
    chunked = _mark(graph, chosen, chunks=chunks)
    origins = {node.origin for node in chosen}
    if not any(node.origin in origins for block in plan(chunked) for node in block.labels):
        raise ProgramError(
            f"overlap does not apply: nothing next to the {chosen[0].kind} can run on its chunks."
        )
    return chunked


def candidates(graph: Graph, ranks: int) -> dict[Steps, Graph]:
    """Each legal choice of the four, applied throughout and in this order. The first is plain."""
    choices: list[dict[str, Callable[[Graph], Graph]]] = [{"fuse": fuse}]
    if ranks > 1:
        overlaps = {f"overlap {n}": functools.partial(overlap, chunks=n) for n in TRIED_CHUNKS}
        choices = [{"split": split}, {"reorder": reorder}, *choices, {**overlaps}]
    found: dict[Steps, Graph] = {(): graph}
    for choice in choices:
        for steps, before in list(found.items()):
            for name, transform in choice.items():
                with contextlib.suppress(ProgramError):
                    found[(*steps, name)] = transform(before)
    return found


def name_of(steps: Steps) -> str:
    return ", ".join(steps) or PLAIN


def _find(
    graph: Graph, values: Sequence[Node], kinds: Sequence[str], verb: str, need: str
) -> list[Node]:
    """The nodes that these values have become, or with no values all of those kinds."""
    found = [node for node in graph.nodes if node.kind in kinds]
    for value in values:
        own = [node for node in graph.nodes if node.origin is value.origin]
        if not any(node.kind in kinds for node in own):
            now = f"comes from {own[-1].name}" if own else "is not in this program"
            raise ProgramError(f"{verb} takes {need}, but {value.describe()} {now}.")
    if not found:
        raise ProgramError(f"{verb} takes {need}, and this program has none.")
    return [n for n in found if not values or any(n.origin is value.origin for value in values)]


def _mark(graph: Graph, chosen: Sequence[Node], **marks: Any) -> Graph:
    nodes = set(chosen)
    return graph.rewrite(lambda old, new: replace(new, **marks) if old in nodes else new)
