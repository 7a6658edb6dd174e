"""Runs the wrapped optimizer on a few parameters at a time, where that gives the same result."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import Any

import torch

from ascwfbp import torch_private

SCOPES = {
    "element": "SGD Adam AdamW Adamax Adagrad Adadelta ASGD NAdam RAdam RMSprop Rprop",
    "tensor": "SparseAdam Adafactor Muon",
    "model": "LBFGS",
}


def check_scope(optimizer: torch.optim.Optimizer, shard: bool) -> None:
    """Raise unless the update may be split: between tensors, and for `shard` inside them too."""
    name, option = type(optimizer).__name__, "shard=True" if shard else "overlap="
    scope = getattr(optimizer, "update_scope", None) or _known_scope(optimizer)
    if scope is None:
        raise ValueError(
            f"{option} splits the update, and ascwfbp cannot tell whether that is right for "
            f"{name}. If each element's update depends on that element alone, set "
            "optimizer.update_scope = 'element'. If it depends on its own tensor, as with LAMB's "
            "norms, set it to 'tensor', which allows overlap= only. Otherwise leave the option out."
        )
    if scope not in SCOPES:
        raise ValueError(f"update_scope is {scope!r}. Use one of {', '.join(map(repr, SCOPES))}.")
    if scope == "model" or (shard and scope == "tensor"):
        needs = "all the parameters at once" if scope == "model" else "whole tensors"
        raise ValueError(f"{name} needs {needs}, which {option} would split. Leave {option} out.")
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise ValueError(f"{option} cannot differentiate the update. Set differentiable=False.")


def _known_scope(optimizer: torch.optim.Optimizer) -> str | None:
    """A subclass counts as long as it keeps torch's `step`."""
    step = inspect.unwrap(type(optimizer).step)
    for scope, names in SCOPES.items():
        for known in filter(None, (getattr(torch.optim, name, None) for name in names.split())):
            if isinstance(optimizer, known) and step is inspect.unwrap(known.step):
                return scope
    return None


class Stepper:
    """A twin of the optimizer that shares its state, and keeps the settings of one step."""

    def __init__(self, optimizer: torch.optim.Optimizer, plain: type[Any]) -> None:
        self._twin = object.__new__(plain)
        vars(self._twin).update(vars(optimizer))
        for ours in ("_ascwfbp", "step", "zero_grad"):  # A scheduler may have replaced `step`.
            vars(self._twin).pop(ours, None)
        self._step = torch_private.without_step_hooks(self._twin)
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
            self._step()


def _frozen(value: Any) -> Any:
    """A scheduler changes a learning rate that is a tensor in place."""
    if torch.is_tensor(value):
        return value.clone()
    return type(value)(map(_frozen, value)) if type(value) in (tuple, list) else value
