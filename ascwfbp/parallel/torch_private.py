"""The private torch names that layouts use. A test fails when one of them moves."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor


def laid_out_like(part: torch.Tensor, other: Any) -> torch.Tensor:
    """Much quicker than `DTensor.from_local`, which matters once for each gradient and step."""
    if not isinstance(other, DTensor):
        return part
    whole: torch.Tensor = DTensor(part, other._spec, requires_grad=False)
    return whole


def share_contents(wrapper: torch.nn.Module, model: torch.nn.Module) -> None:
    """Give a module another's parameters, buffers and children, under the same names."""
    for table in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"):
        vars(wrapper)[table] = vars(model)[table]


def set_timeout(group: Any, seconds: float) -> None:
    """It is public from torch 2.14 on, where the private name warns."""
    setter = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
    setter(timedelta(seconds=seconds), group)


def gradient_hooks(parameter: Any) -> tuple[dict[int, Any], dict[int, Any]]:
    """The tables of the hooks that run before its gradient is accumulated, and after."""
    before, after = parameter._backward_hooks, parameter._post_accumulate_grad_hooks
    return {} if before is None else before, {} if after is None else after


def share_hooks(new: torch.Tensor, old: torch.Tensor) -> None:
    """The tables themselves, so that the hooks' handles still remove them."""
    for table in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(old, table)) is not None:
            setattr(new, table, hooks)


@contextlib.contextmanager
def changing_new_hooks(module: torch.nn.Module, change: Callable[[Any], Any]) -> Iterator[None]:
    """The forward hooks that are registered inside are each replaced by `change(hook)`."""
    tables = module._forward_pre_hooks, module._forward_hooks
    known = {key for table in tables for key in table}
    yield
    for table in tables:
        table.update({key: change(hook) for key, hook in table.items() if key not in known})


def is_view_or_parameter(value: object) -> bool:
    return isinstance(value, torch.Tensor) and (
        value._base is not None or isinstance(value, torch.nn.Parameter)
    )


def finish_sharding(model: Any) -> None:
    """What FSDP2 leaves to the first forward. It adds hooks, which would outdate a capture."""
    model._get_fsdp_state()._lazy_init()


def reset_sharding(model: Any) -> None:
    """Forget a pass that raised. torch 2.11 has no method for it."""
    if hasattr(model, "reset_iter_state"):
        model.reset_iter_state()
        return
    shared = model._get_fsdp_state()._state_ctx
    shared.iter_forward_root, shared.post_backward_final_callback_queued = None, False
    for state in shared.all_states:
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        for each in filter(None, (state, *groups)):
            each._training_state = type(each._training_state).IDLE


def has_call_hooks(module: torch.nn.Module) -> bool:
    tables = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    return any(vars(module)[table] for table in tables)
