"""The rules for operators that only rearrange a tensor, or pass over it once."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch

from ascwfbp.profiler.graph.calls import Call, Ref
from ascwfbp.profiler.graph.rewriting import ELEMENT_LOSSES
from ascwfbp.profiler.graph.spaces import RULES, Dims, Space, broadcast, every, leading, rule
from ascwfbp.solver.layout.graph import VIEW

LINEAR = "add sub rsub neg to _to_copy clone contiguous overwrite"
POINTWISE = """dropout alpha_dropout where masked_fill __and__ __or__ __xor__ __invert__ relu6
hardtanh hardswish hardsigmoid leaky_relu elu selu celu mish softplus log_sigmoid threshold gelu
silu zeros_like ones_like full_like rand_like randn_like fill floor_divide"""
WHOLE = """arange zeros ones full empty eye linspace rand randn randint scalar_tensor new_zeros
new_ones new_full new_empty lift_fresh_copy copy_ track"""
SPATIAL = {
    f"{name}{count}d": count
    for count in (1, 2, 3)
    for name in ("max_pool", "avg_pool", "adaptive_avg_pool", "adaptive_max_pool")
}
SPATIAL |= {"upsample_nearest2d": 2, "upsample_bilinear2d": 2, "tril": 2, "triu": 2}


def space_of(call: Call) -> Space | None:
    """None for an unknown operator."""
    if call.changed or call.operator in WHOLE.split():
        return Space("whole", [], [], saves=False)
    if call.operator in RULES:
        return RULES[call.operator](call)
    return _pointwise(call) if torch.Tag.pointwise in call.tags else None


def _without(ref: Ref, dims: Iterable[int]) -> list[str | None]:
    gone = {dim % max(len(ref.shape), 1) for dim in dims}
    return [None if at in gone else name for at, name in enumerate(every(len(ref.shape)))]


def _view(call: Call, source: Dims, target: Dims) -> Space:
    return Space(VIEW, [source], [target] * len(call.outputs), 0, saves=False)


@rule(f"{LINEAR} {POINTWISE} {ELEMENT_LOSSES}")
def _pointwise(call: Call) -> Space | None:
    if len(call.outputs) != 1 or not call.inputs:
        return None
    shape = call.outputs[0].shape
    if torch.broadcast_shapes(*(ref.shape for ref in call.inputs)) != shape:
        return None
    dims = every(len(shape))
    scales = call.operator in ("mul", "div") and len(call.inputs) == 1
    saves = not scales and call.operator not in LINEAR.split()
    return Space("pointwise", [broadcast(ref, dims) for ref in call.inputs], [dims], saves=saves)


@rule("reshape")
def _reshape(call: Call) -> Space:
    """Two dimensions share a loop where the same number of elements lies outside each."""

    def dims(ref: Ref) -> Dims:
        outside = [math.prod(ref.shape[:at]) for at in range(len(ref.shape))]
        return [f"{n}" if size > 1 else None for n, size in zip(outside, ref.shape, strict=True)]

    source, target = dims(call.inputs[0]), dims(call.outputs[0])
    names = {start: f"d{at}" for at, start in enumerate(target) if start and start in source}
    return _view(call, *([names.get(start or "") for start in side] for side in (source, target)))


@rule("expand alias detach")
def _expand(call: Call) -> Space:
    dims = every(len(call.outputs[0].shape))
    return _view(call, broadcast(call.inputs[0], dims), dims)


@rule("permute transpose swapaxes t numpy_T mT movedim")
def _permute(call: Call) -> Space:
    """The order is read from what the operator does to a tensor of distinct lengths."""
    dims = every(len(call.inputs[0].shape))
    probe = torch.empty(list(range(len(dims))), device="meta")
    order = call.function(probe, *call.args[1:], **call.kwargs).shape
    return _view(call, dims, [dims[at] for at in order])


@rule("slice narrow split split_with_sizes chunk tensor_split")
def _slice(call: Call) -> Space:
    dims = _without(call.inputs[0], [call["dim"]])
    return _view(call, dims, dims)


@rule("select unbind")
def _select(call: Call) -> Space:
    dims = _without(call.inputs[0], [call["dim"]])
    return _view(call, dims, [name for name in dims if name])


@rule("cat softmax _softmax log_softmax _log_softmax cumsum cumprod diff glu sort topk flip roll")
@rule("slice_scatter")
def _along(call: Call) -> Space | None:
    along = call["dims"] if call["dim"] is None else [call["dim"]]
    if not along:
        return None
    dims = _without(call.inputs[0], along)
    inputs = [broadcast(ref, dims) for ref in call.inputs]
    kind = "softmax" if "softmax" in call.operator else "rows"
    return Space(kind, inputs, [dims] * len(call.outputs), saves=call.operator != "cat")


@rule("select_scatter")
def _select_scatter(call: Call) -> Space:
    dims = _without(call.inputs[0], [call["dim"]])
    return Space("rows", [dims, [name for name in dims if name]], [dims], saves=False)


@rule("stack")
def _stack(call: Call) -> Space:
    dims = _without(call.outputs[0], [call["dim"]])
    inputs = [[name for name in dims if name]] * len(call.inputs)
    return Space("rows", inputs, [dims], saves=False)


@rule("sum mean amax amin max min argmax argmin any all var std logsumexp linalg_vector_norm")
def _reduction(call: Call) -> Space | None:
    """A sum may be split along what it sums, and the others only along what they keep."""
    if len(call.inputs) > 1:
        return _pointwise(call)
    (x,), along = call.inputs, call.args[1] if call.operator == "mean" else call["dim"]
    dims = _without(x, [along] if isinstance(along, int) else along or range(len(x.shape)))
    result = dims if len(call.outputs[0].shape) == len(dims) else [name for name in dims if name]
    adds = call.operator in ("sum", "mean")
    inputs, outputs = [every(len(dims)) if adds else dims], [result] * len(call.outputs)
    return Space("reduction", inputs, outputs, math.prod(x.shape), saves=not adds)


@rule(" ".join([*SPATIAL, "pad", "constant_pad_nd", "feature_dropout"]))
def _spatial(call: Call) -> Space:
    x = call.inputs[0]
    count = SPATIAL.get(call.operator, len(call["pad"] or ()) // 2 or len(x.shape) - 2)
    dims = leading(x, *every(len(x.shape) - count))
    return Space("pool", [dims], [dims] * len(call.outputs), math.prod(x.shape))


@rule("repeat")
def _repeat(call: Call) -> Space:
    x, repeats = call.inputs[0], call["repeats"]
    dims = [name if n == 1 else None for name, n in zip(every(len(repeats)), repeats, strict=True)]
    source = broadcast(x, dims)
    return Space("rows", [source], [[name if name in source else None for name in dims]])


@rule("gather")
def _gather(call: Call) -> Space:
    x, index = call.inputs
    triples = zip(_without(x, [call["dim"]]), x.shape, index.shape, strict=False)
    dims = [name if whole == picked else None for name, whole, picked in triples]
    return Space("rows", [dims, dims], [dims]) if x.shape and index.shape else Space("rows", [], [])


@rule("index")
def _index(call: Call) -> Space | None:
    x, *indices = call.inputs
    if None in call["indices"]:
        return None
    rest = len(x.shape) - len(indices)
    dims = every(len(call.outputs[0].shape))
    picks = dims[: len(dims) - rest]
    source = [*[None] * len(indices), *dims[len(picks) :]]
    return Space("rows", [source, *(broadcast(ref, picks) for ref in indices)], [dims])
