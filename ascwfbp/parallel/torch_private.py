"""The private torch names that layouts use. A test fails when one of them moves."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's own memory, outside autograd. A plain tensor is its own part."""
    part: torch.Tensor = getattr(tensor, "_local_tensor", tensor)
    return part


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
