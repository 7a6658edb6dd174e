"""Gives the symbols of a trace with free lengths the values of one call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export.graph_signature import InputKind

from ascwfbp.profiler.graph import torch_private

SYMBOLIC = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
SHORTEST = 2  # The tracer assumes it, since shorter dimensions broadcast or are empty.

Valuer = Callable[[Any], Any]
"""Turns a symbolic number into a plain one, and leaves all else."""


def valuer(program: torch.export.ExportedProgram, shapes: Sequence[Sequence[int]]) -> Valuer | None:
    """None unless inputs of these shapes take the branches that the trace took."""
    pairs = zip(program.graph_signature.input_specs, program.graph.nodes, strict=False)
    given = [node.meta["val"] for spec, node in pairs if spec.kind == InputKind.USER_INPUT]
    traced = [size for tensor in given for size in tensor.shape]
    sizes = [size for shape in shapes for size in shape]
    free = [pair for pair in zip(traced, sizes, strict=True) if isinstance(pair[0], torch.SymInt)]
    formulas = {torch_private.formula(symbolic): size for symbolic, size in free}
    known = {formula: size for formula, size in formulas.items() if formula.is_Symbol}
    solved = functools.cache(lambda formula: formula.subs(known))

    def value(number: Any) -> Any:
        kind = SYMBOLIC.get(type(number))
        return kind(solved(torch_private.formula(number))) if kind else number

    assumed = torch_private.assumptions(free[0][0]) if free else []
    fits = (
        all(formula.free_symbols <= known.keys() for formula in (*formulas, *assumed))
        and all(size >= SHORTEST and torch_private.may_be(s, size) for s, size in free)
        and all(map(solved, assumed))  # In order, since one may divide by what another rules out.
        and list(map(value, traced)) == sizes
    )
    return value if fits else None
