"""Hooks on torch's optimizers, which touch only the parameters that a layout has made."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ascwfbp.parallel import adafactor
from ascwfbp.spread.marks import real

CUT, UNSUMMED = "_ascwfbp_cut", "_ascwfbp_unsummed"
_meshes: weakref.WeakSet[Any] = weakref.WeakSet()
_chosen: weakref.WeakKeyDictionary[Any, list[dict[str, Any]]] = weakref.WeakKeyDictionary()


def help_optimizers(meshes: Iterable[Any]) -> None:
    _meshes.update(meshes)
    _register()


def move_on_step(old: torch.Tensor, cut: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """An optimizer that holds this parameter will take its successor, with its state cut to fit."""
    vars(old)[CUT] = cut
    _register()


def mark_unsummed(parameter: torch.Tensor) -> None:
    """Until `was_unsummed`, no optimizer may step on its gradient."""
    vars(parameter)[UNSUMMED] = True
    _register()


def was_unsummed(parameter: torch.Tensor) -> bool:
    return bool(vars(parameter).pop(UNSUMMED, False))


@functools.cache
def _register() -> None:
    register_optimizer_step_pre_hook(_take_successors)
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _take_successors(optimizer: torch.optim.Optimizer, *_: object) -> None:
    for group in optimizer.param_groups:
        for at, old in enumerate(group["params"]):
            if (cut := vars(old).get(CUT)) is None:
                continue
            new = group["params"][at] = real(old)
            for name, value in optimizer.state.pop(old, {}).items():
                is_whole = type(value) is torch.Tensor and value.shape == new.shape
                optimizer.state[new][name] = cut(value) if is_whole and name != "step" else value


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Where the script leaves `foreach` open, choose it as torch does on a GPU.

    One by one, DTensor's dispatch costs AdamW about 0.3 ms for each parameter.
    """
    stepped = [p for group in optimizer.param_groups for p in group["params"]]
    if any(vars(p).get(UNSUMMED) and p.grad is not None for p in stepped):
        raise RuntimeError(
            "The last backward ran under no_sync(), so the ranks' gradients differ. Run a step's "
            "last forward and backward outside it."
        )
    if adafactor.is_one(optimizer):
        adafactor.end_step()  # One that raised.
        if any(getattr(p, "device_mesh", None) in _meshes for p in stepped):
            adafactor.begin_step()
        return
    for group in optimizer.param_groups:
        is_open = group.get("foreach", False) is None and isinstance(group.get("lr"), float)
        if not is_open or group.get("fused") or group.get("differentiable"):
            continue
        meshes = [getattr(p, "device_mesh", None) for p in group["params"] if p.grad is not None]
        if meshes and meshes[0] in _meshes:
            group["foreach"] = all(mesh == meshes[0] for mesh in meshes)
            _chosen.setdefault(optimizer, []).append(group)


def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Loading a checkpoint also makes state for other stages' parameters, which must go.

    Its step count would stand still, and the next checkpoint might take that for the true one.
    """
    adafactor.end_step()
    for group in _chosen.pop(optimizer, ()):
        group["foreach"] = None
    for p in [p for p in optimizer.state if getattr(p, "grad", True) is None]:
        mesh: Any = getattr(p, "device_mesh", None)
        if mesh in _meshes and mesh.get_coordinate() is None:
            del optimizer.state[p]
