"""The values of a capture that need no parameter, and so can be computed apart from it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx.node import map_aggregate

from ascwfbp.profiler.graph.calls import Code, LocalShape, PartOf, Ref


def following_from(code: Code, given: Iterable[Ref]) -> set[Ref]:
    """The values that these and the constants determine. None that changes in place does."""
    known = {*given, *code.constants} - {ref for call in code.calls for ref in call.updated}
    for call in code.calls:
        if known.issuperset(call.read) and not (call.is_random or call.updated):
            known.update(call.outputs)
    return known


@torch.no_grad()
def compute(
    code: Code, wanted: Sequence[Ref], given: Mapping[Ref, torch.Tensor], device: torch.device
) -> list[torch.Tensor]:
    """Whole values, from among those `following_from` the given ones."""
    needed, calls = set(wanted), []
    for call in reversed(code.calls):
        if not needed.isdisjoint(call.outputs):
            needed.update(call.read)
            calls.append(call)
    values = {ref: x.to(device) for ref, x in code.constants.items() if ref in needed} | dict(given)

    def fill(leaf: Any) -> Any:
        if not isinstance(leaf, Ref):
            return {LocalShape: call.outputs[0].shape, PartOf: (0, 1)}.get(type(leaf), leaf)
        if leaf in values:
            return values[leaf]
        return torch.empty((), dtype=leaf.dtype, device=device).expand(leaf.shape)

    for call in reversed(calls):
        args, kwargs = map_aggregate((call.args, call.kwargs), fill)
        result = call.in_its_modes()(*args, **kwargs)
        values.update(zip(call.outputs, result if call.returns_list else [result], strict=True))
    return [values[ref] for ref in wanted]
