"""What a rule says of a call, and the rules for operators that do most of the work."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ascwfbp.profiler.graph.calls import Call, Ref
from ascwfbp.profiler.graph.rewriting import CLASS_LOSSES
from ascwfbp.solver.layout.graph import ATTENTION, CONVOLUTION, EMBEDDING, MATMUL, UNKNOWN

Dims = Sequence[str | None]
"""The name of the loop along each dimension. A loop's size is the dimensions' common divisor."""


@dataclass(frozen=True)
class Space:
    """`inputs` follow the call's tensors, and those left out are not split."""

    kind: str
    inputs: Sequence[Dims]
    outputs: Sequence[Dims]
    flops: float | None = None  # One for each element, unless given.
    once: int | None = None  # The input that is a bias.
    saves: bool = True


Rule = Callable[[Call], Space | None]
RULES: dict[str, Rule] = {}


def rule(operators: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators.split(), function))
        return function

    return register


def every(count: int) -> list[str | None]:
    return [f"d{number}" for number in range(count)]


def broadcast(ref: Ref, dims: Dims) -> Dims:
    """The loops of a tensor that is broadcast against `dims`."""
    last = dims[len(dims) - len(ref.shape) :]
    return [None if size == 1 else name for size, name in zip(ref.shape, last, strict=True)]


def leading(ref: Ref, *names: str | None) -> Dims:
    return [*names, *[None] * len(ref.shape)][: len(ref.shape)]


def _rows(count: int) -> list[str | None]:
    return [*every(count - 1), "m"][:count]


def _size(call: Call) -> int:
    return math.prod(call.outputs[0].shape)


@rule("linear")
def _linear(call: Call) -> Space | None:
    x, weight, *bias = call.inputs
    if len(weight.shape) != 2:
        return None
    rows = _rows(len(x.shape) - 1)
    inputs: list[Dims] = [[*rows, "k"], ["n", "k"]]
    inputs += [broadcast(ref, [*rows, "n"]) for ref in bias]
    return Space(MATMUL, inputs, [[*rows, "n"]], 2 * _size(call) * x.shape[-1], once=2)


@rule("matmul mm bmm mv dot addmm baddbmm")
def _matmul(call: Call) -> Space:
    *bias, a, b = call.inputs
    m, n = ["m"][: len(a.shape) - 1], ["n"][: len(b.shape) - 1]
    stack = every(len(call.outputs[0].shape) - len(m) - len(n))
    result = [*stack, *m, *n]
    inputs = [broadcast(ref, result) for ref in bias]
    inputs += [broadcast(a, [*stack, *m, "k"]), broadcast(b, [*stack, "k", *n])]
    return Space(MATMUL, inputs, [result], 2 * _size(call) * a.shape[-1], 0 if bias else None)


@rule("_grouped_mm grouped_mm_fallback")
def _grouped(call: Call) -> Space:
    """Each row goes to one expert's matrix, so it has a matmul's cost but no even split."""
    return Space(UNKNOWN, [], [], 2 * _size(call) * call.inputs[0].shape[-1])


@rule("einsum")
def _einsum(call: Call) -> Space | None:
    left, arrow, result = call["equation"].replace(" ", "").partition("->")
    terms = left.split(",")
    if not arrow or any(len(set(term)) < len(term) for term in terms):  # Also "...".
        return None
    pairs = list(zip(call.inputs, terms, strict=True))
    inputs = [broadcast(ref, term) for ref, term in pairs]
    sizes = {
        name: size
        for ref, term in pairs
        for name, size in zip(term, ref.shape, strict=True)
        if size > 1
    }
    return Space(MATMUL, inputs, [result], 2 * math.prod(sizes.values()))


@rule("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
def _convolution(call: Call) -> Space | None:
    x, weight, *bias = call.inputs
    (y,), transposed = call.outputs, "transpose" in call.operator
    if len(x.shape) != len(weight.shape):
        return None
    source, target = ("in", "out") if call["groups"] == 1 else (None, None)
    kernel = leading(weight, source, target) if transposed else leading(weight, target, source)
    inputs = [leading(x, "batch", source), kernel, *[[target]] * len(bias)]
    flops = 2 * math.prod((x if transposed else y).shape) * math.prod(weight.shape[1:])
    return Space(CONVOLUTION, inputs, [leading(y, "batch", target)], flops, once=2)


@rule("scaled_dot_product_attention")
def _attention(call: Call) -> Space:
    query, key, value = call.inputs[:3]
    stack = ["batch", "heads"] if len(query.shape) == 4 else every(len(call.outputs[0].shape) - 2)
    dims = [*stack, None, None]
    flops = 2 * math.prod(query.shape[:-1]) * key.shape[-2] * (key.shape[-1] + value.shape[-1])
    return Space(ATTENTION, [broadcast(ref, dims) for ref in call.inputs], [dims], flops)


@rule("embedding")
def _embedding(call: Call) -> Space:
    tokens = every(len(call.inputs[1].shape))
    if call["scale_grad_by_freq"]:
        return Space(EMBEDDING, [], [])
    return Space(EMBEDDING, [["vocabulary", "features"], tokens], [[*tokens, "features"]])


@rule("layer_norm rms_norm")
def _layer_norm(call: Call) -> Space:
    x = call.inputs[0]
    dims = leading(x, *every(len(x.shape) - len(call["normalized_shape"])))
    return Space("norm", [dims], [dims], 8 * _size(call))


@rule("group_norm instance_norm")
def _sample_norm(call: Call) -> Space:
    dims = leading(call.inputs[0], None if call["running_mean"] else "batch")
    return Space("norm", [dims], [dims], 8 * _size(call))


@rule("moments")
def _moments(call: Call) -> Space:
    (x,) = call.inputs
    dims = leading(x, "batch", "channels")
    return Space("norm", [dims], [[None, "channels"]], 4 * math.prod(x.shape))


@rule("batch_norm normalize")
def _batch_norm(call: Call) -> Space:
    x, *rest = call.inputs
    dims = leading(x, "batch", "channels")
    inputs = [dims, *(broadcast(ref, [None, "channels"]) for ref in rest)]
    return Space("norm", inputs, [dims], 4 * _size(call))


@rule(CLASS_LOSSES)
def _class_loss(call: Call) -> Space:
    scores, target = call.inputs[:2]
    dims = leading(scores, "rows" if len(scores.shape) > 1 else None)
    inputs = [dims, leading(target, dims[0])]
    return Space("loss", inputs, [leading(call.outputs[0], dims[0])], 5 * math.prod(scores.shape))


@rule("target_weight")
def _target_weight(call: Call) -> Space:
    return Space("loss", [leading(call.inputs[0], "rows")], [[]])
