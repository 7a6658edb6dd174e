"""The torch functions that a program may call, by name and with torch's arguments."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from ascwfbp.program import collectives, dropout, operators
from ascwfbp.program.layouts import ProgramError, Sliced
from ascwfbp.program.nodes import Call, Node, Slot
from ascwfbp.program.operators import cast, dimension, pointwise

_IN_TORCH = """abs add addcdiv addcmul ceil clamp clip cos div eq erf exp expm1 floor ge gt isfinite
    isnan le lerp log log1p logical_and logical_not logical_or lt maximum minimum mul nan_to_num ne
    neg pow reciprocal relu rsqrt sigmoid sign sin sqrt square sub tanh where"""
_IN_FUNCTIONAL = "elu gelu hardtanh leaky_relu mish relu6 silu softplus"
POINTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in _IN_TORCH.split()},
    **{name: getattr(functional, name) for name in _IN_FUNCTIONAL.split()},
}
Dims = int | Sequence[int] | None


def total(input: Node, dim: Dims = None, keepdim: bool = False) -> Node:
    if not input.shape:
        return pointwise(torch.mul, input, 1)
    node = operators.add_up(input, _dims(input, dim), keepdim)
    return collectives.all_reduce(node) if node.cut is not None and node.cut < 0 else node


def mean(input: Node, dim: Dims = None, keepdim: bool = False) -> Node:
    count = operators.count(input, _dims(input, dim))
    return cast(pointwise(torch.div, total(_wide(input), dim, keepdim), count), input.dtype)


def norm(input: Node, p: Any = 2, dim: Dims = None, keepdim: bool = False) -> Node:
    if p not in (1, 2, "fro"):
        raise ProgramError(f"A program has the 1-norm and the 2-norm, and not p={p!r}.")
    summed = total(pointwise(torch.abs if p == 1 else torch.square, _wide(input)), dim, keepdim)
    return cast(summed if p == 1 else pointwise(root, summed), input.dtype)


def vector_norm(x: Node, ord: Any = 2, dim: Dims = None, keepdim: bool = False) -> Node:
    return norm(x, ord, dim, keepdim)


def root(squares: torch.Tensor) -> torch.Tensor:
    """A square root with no slope at zero, as torch's norms have."""
    zero = squares == 0
    return torch.where(zero, 0, torch.where(zero, 1, squares).sqrt())


def linear(input: Node, weight: Node, bias: Node | None = None) -> Node:
    product = operators.matmul(input, operators.transpose(weight))
    if bias is not None and product.cut == -1:
        reason = "every rank would add the bias to its share of the sum. Add it after all_reduce"
        raise operators.refusal("linear", (input, weight, bias), reason)
    return product if bias is None else pointwise(operator.add, product, bias)


def softmax(input: Node, dim: int) -> Node:
    dim = dimension(input, dim)
    return operators.rowwise("softmax", Call(torch.softmax, (Slot(0), dim)), [input], [dim])


def log_softmax(input: Node, dim: int) -> Node:
    dim = dimension(input, dim)
    return operators.rowwise("log_softmax", Call(torch.log_softmax, (Slot(0), dim)), [input], [dim])


def layer_norm(
    input: Node,
    normalized_shape: Sequence[int],
    weight: Node | None = None,
    bias: Node | None = None,
    eps: float = 1e-5,
) -> Node:
    result = _normalize("layer_norm", input, tuple(normalized_shape), weight, eps)
    return result if bias is None else pointwise(operator.add, result, bias)


def rms_norm(
    input: Node,
    normalized_shape: Sequence[int],
    weight: Node | None = None,
    eps: float | None = None,
) -> Node:
    eps = torch.finfo(_wide(input).dtype).eps if eps is None else eps
    return _normalize("rms_norm", input, tuple(normalized_shape), weight, eps)


def drop(input: Node, p: float = 0.5, training: bool = True, train: bool = True) -> Node:
    return dropout.dropout(input, p) if training and train and p != 0 else input


def _normalize(name: str, x: Node, shape: tuple[int, ...], weight: Node | None, eps: float) -> Node:
    if not shape or x.shape[-len(shape) :] != shape:
        raise operators.refusal(name, [x], f"its shape does not end in {list(shape)}")
    dims = range(len(x.shape) - len(shape), len(x.shape))
    if isinstance(x.layout, Sliced) and x.layout.dim in dims:
        rows = _wide(x)
        if name == "layer_norm":
            rows = pointwise(operator.sub, rows, mean(rows, dims, True))
        spread = pointwise(operator.add, mean(pointwise(torch.square, rows), dims, True), eps)
        result = cast(pointwise(operator.mul, rows, pointwise(torch.rsqrt, spread)), x.dtype)
    else:
        call = Call(getattr(torch, name), (Slot(0), shape), {"eps": eps})
        result = operators.rowwise(name, call, [x], dims)
    return result if weight is None else pointwise(operator.mul, result, weight)


def _wide(x: Node) -> Node:
    """A sum of many 16-bit floats, or of their squares, would overflow."""
    if not x.dtype.is_floating_point:
        raise operators.refusal("a mean or a norm", [x], "it needs floating-point values")
    return cast(x, torch.promote_types(x.dtype, torch.float32))


def _dims(x: Node, dim: Dims) -> list[int]:
    given = dim if isinstance(dim, Sequence) else [] if dim is None else [dim]
    return sorted({dimension(x, one) for one in given or range(len(x.shape))})


OTHERS: dict[str, Callable[..., Node]] = {
    "sum": total,
    "mean": mean,
    "norm": norm,
    "linalg_vector_norm": vector_norm,
    "matmul": operators.matmul,
    "mm": operators.matmul,
    "bmm": operators.matmul,
    "linear": linear,
    "transpose": operators.transpose,
    "t": operators.transpose,
    "softmax": softmax,
    "log_softmax": log_softmax,
    "layer_norm": layer_norm,
    "rms_norm": rms_norm,
    "dropout": drop,
    "to": cast,
}
