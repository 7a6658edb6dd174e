"""The private torch names that capture uses. A test fails when one of them moves."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.nn.modules import module as torch_module
from torch.utils import _pytree
from torch.utils._python_dispatch import _disable_current_modes

READ_BY_EVERY_CALL = ("_modules", "_forward_hooks", "_forward_pre_hooks", "_backward_hooks")
KEPT_BY_TORCH = ("_parameters", "_buffers", "_flat_weights", "_flat_weight_refs")
"""Where modules hold their own tensors, which a capture replaces with stand-ins."""


def fake_tensors() -> contextlib.AbstractContextManager[Any]:
    """Tensors made inside have a device, but no memory."""
    return FakeTensorMode(allow_non_fake_inputs=True)


def is_fake(value: Any) -> bool:
    return issubclass(type(value), FakeTensor)


def version(tensor: torch.Tensor) -> int:
    """A count of the in-place changes to a tensor."""
    return 0 if tensor.is_inference() else tensor._version


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Operators inside run on real tensors, even during a capture."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def global_forward_hooks() -> list[dict[int, Any]]:
    return [torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks]


def has_backward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def is_custom_operators(node: Any) -> bool:
    """Whether autograd's node is that of a `custom_op`, which export keeps whole."""
    return type(node).__name__.startswith("GeneratedBackwardFor_")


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


def formula(number: Any) -> Any:
    """The sympy expression of a symbolic number."""
    return number.node.expr


def assumptions(number: Any) -> list[Any]:
    """All that the trace with this symbolic number took to be true, as sympy expressions."""
    env = number.node.shape_env
    checks = [check for some in env.deferred_runtime_asserts.values() for check in some]
    return [env.replace(each.expr) for each in (*env.guards, *checks)]


def may_be(number: Any, value: int) -> bool:
    """Whether the value lies in the range that the trace gave a symbolic number."""
    return value in number.node.shape_env.bound_sympy(formula(number))
