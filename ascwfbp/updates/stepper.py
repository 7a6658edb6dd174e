"""Runs the wrapped optimizer on a few parameters at a time."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from ascwfbp.compat import torch_private


class Stepper:
    """A twin of the optimizer that shares its state, and keeps the settings of one step."""

    def __init__(self, optimizer: torch.optim.Optimizer, plain: type[Any]) -> None:
        self._twin = object.__new__(plain)
        vars(self._twin).update(vars(optimizer))
        for ours in ("_ascwfbp", "step", "zero_grad"):  # A scheduler may have replaced `step`.
            vars(self._twin).pop(ours, None)
        if hasattr(optimizer, "grad_scale"):  # GradScaler changes it in place after the step.
            self._twin.grad_scale = _frozen(optimizer.grad_scale)
        self._step = torch_private.without_step_hooks(self._twin)
        self._trusted = getattr(optimizer, "update_scope", None) is None
        self._settings = [
            {key: _frozen(value) for key, value in group.items() if key != "params"}
            for group in optimizer.param_groups
        ]
        self._group_of = {
            id(parameter): number
            for number, group in enumerate(optimizer.param_groups)
            for parameter in group["params"]
        }

    def step(self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Update each first tensor from its `.grad`, under the settings of the second."""
        members: dict[int, list[torch.Tensor]] = {}
        for tensor, parameter in pairs:
            if (number := self._group_of.get(id(parameter))) is not None:
                members.setdefault(number, []).append(tensor)
        if members:
            groups = [{**self._settings[n], "params": tensors} for n, tensors in members.items()]
            self._twin.param_groups = groups
            before = self._outside_state()
            self._step()
            if before != self._outside_state():
                raise RuntimeError(
                    f"{type(self._twin).__name__}.step() changed a parameter group or an attribute "
                    "of its own, as with a count of steps, so it cannot run on a few parameters at "
                    "a time. Keep such values in optimizer.state, or leave overlap= and shard= out."
                )

    def _outside_state(self) -> list[dict[str, Any]] | None:
        """What an optimizer that has declared its scope must leave alone."""
        if self._trusted:
            return None
        return [
            {
                key: value if isinstance(value, int | float) else (id(value), _version(value))
                for key, value in values.items()
            }
            for values in (vars(self._twin), *self._twin.param_groups)
        ]


def _version(value: Any) -> int:
    return torch_private.version(value) if torch.is_tensor(value) else 0


def _frozen(value: Any) -> Any:
    """A scheduler changes a learning rate that is a tensor in place."""
    if torch.is_tensor(value):
        return value.clone()
    return type(value)(map(_frozen, value)) if type(value) in (tuple, list) else value
