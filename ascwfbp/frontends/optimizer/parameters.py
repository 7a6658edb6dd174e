"""The parameters that an optimizer holds at present, by name."""

from __future__ import annotations

import itertools
import operator
from typing import Any

import torch


class Parameters:
    """Calling it gives the same dictionary object until the optimizer's parameters change."""

    def __init__(self, groups: list[dict[str, Any]], names: dict[torch.Tensor, str]) -> None:
        self.groups = groups
        self._names = names
        self._listed: list[torch.Tensor] = []
        self._named: dict[str, torch.Tensor] = {}

    def with_frozen(self) -> dict[str, torch.Tensor]:
        """Also the frozen parameters that were named, but are not the optimizer's."""
        return {name: p for p, name in self._names.items() if not p.requires_grad} | self()

    def __call__(self) -> dict[str, torch.Tensor]:
        listed = list(itertools.chain(*(group["params"] for group in self.groups)))
        if len(listed) != len(self._listed) or not all(map(operator.is_, listed, self._listed)):
            self._listed = listed
            self._named = {
                self._names.get(parameter, f"group{g}.parameter{i}"): parameter
                for g, group in enumerate(self.groups)
                for i, parameter in enumerate(group["params"])
            }
        return self._named
