"""What a split update cannot do right, and so refuses."""

from __future__ import annotations

import inspect
from itertools import pairwise

import torch

from ascwfbp.reducer import Entry

SCOPES = {
    "element": "SGD Adam AdamW Adamax Adagrad Adadelta ASGD NAdam RAdam RMSprop Rprop",
    "tensor": "SparseAdam Adafactor Muon",
    "model": "LBFGS",
}


def check_model(model: object, optimizer: torch.optim.Optimizer) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"overlap is {model!r}. Give the model, as in overlap=model.")
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    if held.isdisjoint(map(id, model.parameters())):
        raise ValueError(
            f"overlap= got a {type(model).__name__} that holds none of the optimizer's "
            "parameters. Give the model that this optimizer trains."
        )


def check_scope(optimizer: torch.optim.Optimizer, shard: bool) -> None:
    """Raise unless the update may be split: between tensors, and for `shard` inside them too."""
    name, option = type(optimizer).__name__, "shard=True" if shard else "overlap="
    scope = getattr(optimizer, "update_scope", None) or _known_scope(optimizer)
    if scope is None:
        raise ValueError(
            f"{option} splits the update, and ascwfbp cannot tell whether that is right for "
            f"{name}. If each element's update depends on that element alone, set "
            "optimizer.update_scope = 'element'. If it depends on its own tensor, as with LAMB's "
            "norms, set it to 'tensor', which allows overlap= only. Otherwise leave the option "
            "out. shard=True shows the optimizer flat pieces, so it must not look at shapes."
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


def check_layout(layout: dict[str, Entry], shard: bool) -> None:
    for name, entry in layout.items():
        parameter, travels = entry.parameter, entry.template.dtype
        if shard and (parameter.is_complex() or parameter.dtype != travels):
            raise ValueError(
                f"shard=True needs real parameters with gradients of the same type, but {name!r} "
                f"is {parameter.dtype} with a {travels} gradient. Leave shard out."
            )
    check_memory({name: entry.parameter for name, entry in layout.items()}, shard)


def check_memory(parameters: dict[str, torch.Tensor], shard: bool) -> None:
    option = "shard=True" if shard else "overlap="
    extents = [
        (str(p.device), p.data_ptr(), p.data_ptr() + p.nbytes, name)
        for name, p in parameters.items()
        if p.numel()
    ]
    for (device, _, stop, first), (other, start, _, second) in pairwise(sorted(extents)):
        if device == other and start < stop:
            raise ValueError(
                f"{first!r} and {second!r} are two parameters in the same memory, which {option} "
                f"would update apart. Tie weights by using one Parameter twice, or leave {option} "
                "out."
            )
