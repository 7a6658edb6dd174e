"""Finds a model's repeated blocks, so that a search decides each of them once."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable

from ascwfbp.solver.layout.graph import HEAVY, Graph

_NUMBER = re.compile(r"\d+(?=\.|$)")


def classes(graph: Graph) -> list[int]:
    """A number for each operator, then each parameter. Those that repeat share theirs.

    A block is a numbered module with two or more heavy operators. Single layers are left apart,
    since a stack of equal ones does best to alternate.
    """
    heavy = Counter(
        prefix for op in graph.operators if op.kind in HEAVY for prefix in _prefixes(op.module)
    )
    keys: list[Hashable] = []
    seen: Counter[str] = Counter()
    first_reader: dict[str, Hashable] = {}
    for at, op in enumerate(graph.operators):
        block = next((prefix for prefix in _prefixes(op.module)[::-1] if heavy[prefix] > 1), None)
        if block is None:
            keys.append(at)
        else:
            seen[block] += 1
            values = [graph.named[each.value] for each in op.operands]
            form = tuple((v.shape, v.needs_grad, v.name in graph.from_inputs) for v in values)
            keys.append((_NUMBER.sub("", block), seen[block], op.kind, op.loops, form))
        for position, operand in enumerate(op.inputs):
            first_reader.setdefault(operand.value, (keys[-1], position))
    keys += [first_reader.get(value.name, value.name) for value in graph.parameters]
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def _prefixes(module: str) -> list[str]:
    return [module[: match.end()] for match in _NUMBER.finditer(module)]
