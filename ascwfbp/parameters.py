"""The parameters that an optimizer holds at present, by name."""

from __future__ import annotations

from typing import Any

import torch


class Parameters:
    """Calling it gives the same dictionary object until the optimizer's parameters change."""

    def __init__(self, groups: list[dict[str, Any]], names: dict[torch.Tensor, str]) -> None:
        self.groups = groups
        self._names = names
        self._identities: list[int] = []
        self._named: dict[str, torch.Tensor] = {}

    def __call__(self) -> dict[str, torch.Tensor]:
        identities = [id(parameter) for group in self.groups for parameter in group["params"]]
        if identities != self._identities:
            self._identities = identities
            self._named = {
                self._names.get(parameter, f"group{g}.parameter{i}"): parameter
                for g, group in enumerate(self.groups)
                for i, parameter in enumerate(group["params"])
            }
        return self._named
