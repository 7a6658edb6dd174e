"""The parameters that an optimizer holds at present, by name."""

from __future__ import annotations

import itertools
import operator
from typing import Any

import torch

from ascwfbp.engine import Config
from ascwfbp.spread.marks import Kind, Mark, all_marks, real, stand_in


class Parameters:
    """Calling it gives the same dictionary object until the optimizer's parameters change.

    One whose gradient a program or a layout completes must not be averaged. In its place the
    engine sees a stand-in, which never has a gradient.
    """

    def __init__(
        self, groups: list[dict[str, Any]], names: dict[torch.Tensor, str], config: Config
    ) -> None:
        self.groups = groups
        self._names, self._config = names, config
        self._listed: list[torch.Tensor] = []
        self._named: dict[str, torch.Tensor] = {}
        self._complete: list[str] | None = None
        self._reduced: dict[str, torch.Tensor] = {}
        self._stand_ins: dict[str, torch.Tensor] = {}

    def with_frozen(self) -> dict[str, torch.Tensor]:
        """Also the frozen parameters that were named, but are not the optimizer's."""
        return {name: p for p, name in self._names.items() if not p.requires_grad} | self()

    def __call__(self) -> dict[str, torch.Tensor]:
        listed = list(itertools.chain(*(group["params"] for group in self.groups)))
        if len(listed) != len(self._listed) or not all(map(operator.is_, listed, self._listed)):
            self._listed, self._complete = listed, None
            self._named = {
                self._names.get(parameter, f"group{g}.parameter{i}"): parameter
                for g, group in enumerate(self.groups)
                for i, parameter in enumerate(group["params"])
            }
        named, marks = self._named, all_marks()
        pairs = named.items() if marks else ()
        complete = [n for n, p in pairs if self._is_complete(n, marks.get(id(real(p))))]
        if complete != self._complete:
            self._complete = complete
            self._reduced = named | {name: self._stand_in(name, named[name]) for name in complete}
        return self._reduced

    def _is_complete(self, name: str, mark: Mark | None) -> bool:
        if mark is None or (mark.kind is Kind.COPY and self._config.op == "average"):
            return False
        if mark.kind is Kind.OWN:
            raise ValueError(
                f"{name!r} is a program's Local input, so each rank has its own, but "
                "ascwfbp.Optimizer would mix their gradients. Give it to a plain optimizer, or "
                "declare it Replicated if the ranks hold copies."
            )
        if self._config.splits_update:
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
