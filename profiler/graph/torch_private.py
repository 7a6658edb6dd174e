"""The private torch names that capture uses. A test fails when one of them moves."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree


def fake_tensors() -> contextlib.AbstractContextManager[Any]:
    """Tensors made inside have a device, but no memory."""
    return FakeTensorMode(allow_non_fake_inputs=True)


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """The leaves of nested containers, Hugging Face's outputs among them, and their structure."""
    return _pytree.tree_flatten(tree)


def unflatten(leaves: list[Any], structure: Any) -> Any:
    return _pytree.tree_unflatten(leaves, structure)


def own_tensors(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The tables of a module's parameters and of its buffers."""
    return module._parameters, module._buffers


def schema_arguments(operator: Any) -> list[Any]:
    """Each has a `name`, a `default_value` and `alias_info`. Empty for a plain function."""
    return list(operator._schema.arguments) if hasattr(operator, "_schema") else []
