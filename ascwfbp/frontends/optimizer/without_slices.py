"""Keeps `ascwfbp.Optimizer` from averaging gradients that a program or a layout has completed."""

from __future__ import annotations

import torch

from ascwfbp.engine.config import Options
from ascwfbp.frontends.optimizer.parameters import Parameters
from ascwfbp.spread.marks import Kind, Mark, all_marks, real, stand_in


class WithoutSlices(Parameters):
    """In place of each such parameter the reducer sees a stand-in, which never has a gradient."""

    def __init__(self, parameters: Parameters, options: Options) -> None:
        vars(self).update(vars(parameters))
        self._averages, self._splits_update = options.op == "average", options.splits_update
        self._last: tuple[dict[str, torch.Tensor], list[str]] = {}, []
        self._reduced: dict[str, torch.Tensor] = {}
        self._stand_ins: dict[str, torch.Tensor] = {}

    def __call__(self) -> dict[str, torch.Tensor]:
        named, marks = super().__call__(), all_marks()
        pairs = named.items() if marks else ()
        complete = [n for n, p in pairs if self._is_complete(n, marks.get(id(real(p))))]
        if named is not self._last[0] or complete != self._last[1]:
            self._last = named, complete
            self._reduced = named | {name: self._stand_in(name, named[name]) for name in complete}
        return self._reduced

    def _is_complete(self, name: str, mark: Mark | None) -> bool:
        if mark is None or (mark.kind is Kind.COPY and self._averages):
            return False
        if mark.kind is Kind.OWN:
            raise ValueError(
                f"{name!r} is a program's Local input, so each rank has its own, but "
                "ascwfbp.Optimizer would mix their gradients. Give it to a plain optimizer, or "
                "declare it Replicated if the ranks hold copies."
            )
        if self._splits_update:
            raise ValueError(
                f"{name!r} is a slice, or has its whole gradient already, from a program or a "
                "layout. Give it to a plain optimizer, or leave out overlap= and shard=."
            )
        return True

    def _stand_in(self, name: str, parameter: torch.Tensor) -> torch.Tensor:
        if name not in self._stand_ins:
            zero = torch.zeros(1, dtype=parameter.dtype, device=parameter.device)
            self._stand_ins[name] = torch.nn.Parameter(zero)
        stand_in(self._stand_ins[name], parameter)
        return self._stand_ins[name]
