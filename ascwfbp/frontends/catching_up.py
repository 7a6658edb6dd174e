"""Sends a rank whose data ended early what it has missed, beside the weights."""

from __future__ import annotations

import pickle
from typing import Any

import torch

from ascwfbp.frontends.broadcast import send_state
from ascwfbp.lanes import Lanes
from ascwfbp.lanes.agreement import require_same

COMPANIONS = torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler
PROGRESS = ("last_epoch", "_step_count", "_last_lr", "_schedulers")


def send_frozen(lanes: Lanes, parameters: dict[str, torch.Tensor], source: int) -> None:
    """The script may have frozen or unfrozen a layer in a step that this rank missed."""
    ordered = [parameters[name] for name in sorted(parameters)]
    flags = lanes.broadcast(bytes(p.requires_grad for p in ordered), source, "Joining")
    for parameter, trains in zip(ordered, flags, strict=True):
        parameter.requires_grad_(bool(trains))


def send_optimizer(
    lanes: Lanes, optimizer: torch.optim.Optimizer, candidates: list[Any], source: int
) -> None:
    """Its state, and of the `candidates` its LR schedulers and all gradient scalers."""
    found = [
        each
        for each in candidates
        if isinstance(each, COMPANIONS)
        and getattr(each, "optimizer", optimizer).param_groups is optimizer.param_groups
    ]
    send_state(lanes, optimizer, source)
    found.sort(key=_settings_of)
    names = {"the list of LR schedulers and scalers": str([type(each).__name__ for each in found])}
    require_same(lanes, names, "Build the same ones on every rank, so that join() can send them.")
    mine = pickle.dumps([each.state_dict() for each in found] if lanes.rank == source else None)
    # State may hold any object. As in Horovod and DDP, a job's ranks trust each other.
    states = pickle.loads(lanes.broadcast(mine, source, "Joining"))
    for each, state in zip(found, states, strict=True):
        if state and lanes.rank != source:
            each.load_state_dict(state)


def _settings_of(companion: Any) -> tuple[str, str]:
    """An order that is the same on all ranks, however far each has come."""
    fixed = {key: value for key, value in vars(companion).items() if key not in PROGRESS}
    numbers = {key: value for key, value in fixed.items() if isinstance(value, int | float | str)}
    return type(companion).__name__, repr(numbers)
