"""Turns a user's `module:function` into a model, a forward pass and an optimizer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from ascwfbp.commands.processes import CommandError
from ascwfbp.profiler.model import Forward
from ascwfbp.profiler.walks import leaves_in

FORMS = (
    "Return (model, inputs), (model, inputs, targets, loss_function) or (model, compute_loss), "
    "with an optimizer too if you want its update timed."
)


def interpret(
    returned: object, device: torch.device | None
) -> tuple[nn.Module, Forward, torch.optim.Optimizer | None]:
    """Sort what the function returned by type. Only the order of inputs and targets matters."""
    items = list(returned) if isinstance(returned, tuple | list) else [returned]
    kinds = ", ".join(type(item).__name__ for item in items[:8])
    wrong = CommandError(f"the function returned ({kinds}). {FORMS}")

    def take(wanted: Callable[[object], bool]) -> Any:
        return next((items.pop(i) for i, item in enumerate(items) if wanted(item)), None)

    model = take(lambda item: isinstance(item, nn.Module) and bool(list(item.parameters())))
    optimizer = take(lambda item: isinstance(item, torch.optim.Optimizer))
    loss = take(callable)
    if model is None or (loss is None and not items) or any(map(callable, items)):
        raise wrong
    if not any(p.requires_grad for p in model.parameters()):
        raise CommandError("the model has no trainable parameters, so nothing would travel")
    if device is not None:
        model.to(device)
        items, loss = _moved(items, device), _moved(loss, device)

    def forward() -> torch.Tensor:
        if not items:
            return _scalar(loss())
        if loss is None:
            return _scalar(_call(model, items[0]) if len(items) == 1 else model(*items))
        return _scalar(loss(_call(model, items[0]), *items[1:]))

    return model, forward, optimizer


def _call(model: nn.Module, inputs: object) -> object:
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple) else model(inputs)


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, Mapping):
        return {key: _moved(item, device) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_moved(item, device) for item in value)
    return value.to(device) if hasattr(value, "to") else value


def _scalar(output: object) -> torch.Tensor:
    """The output's own loss if it has one, else a stand-in that reaches all of it."""
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    tensors = leaves_in(output if own is None else own, torch.Tensor)
    tensors = [tensor for tensor in tensors if tensor.requires_grad]
    if not tensors:
        raise CommandError(
            f"the forward pass gave a {type(output).__name__} with no tensor that requires a "
            f"gradient. {FORMS}"
        )
    first, *others = (tensor.abs().mean() if tensor.ndim else tensor for tensor in tensors)
    return sum(others, first)
