"""Rewrites code so that each call, given parts of its inputs, returns its part of the result."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ascwfbp.profiler.graph import parts
from ascwfbp.profiler.graph.calls import Call, Code, LocalShape, PartOf, Ref
from ascwfbp.profiler.graph.torch_private import schema_arguments

aten = torch.ops.aten
NONE, MEAN, SUM = range(3)  # A loss's reduction.
RESHAPES = "view _unsafe_view reshape flatten unflatten squeeze unsqueeze view_as reshape_as"
CLASS_LOSSES = "cross_entropy_loss nll_loss_nd nll_loss"
ELEMENT_LOSSES = "mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy"
ELEMENT_LOSSES += " binary_cross_entropy_with_logits"
Rule = Callable[[Call], list[Call]]
_rules: dict[str, Rule] = {}


def rewrite(code: Code, autocast: bool) -> None:
    """Under autocast, types are only known when the code runs."""
    same: dict[Ref, Ref] = {}
    calls = []
    _unflatten_linears(code)
    for old in code.calls:
        for new in _rules[old.operator](old) if old.operator in _rules else [old]:
            call = new.reading(same)
            if _does_nothing(call, autocast):
                same[call.outputs[0]] = call.args[0]
            else:
                calls.append(call)
    code.outputs = [same.get(ref, ref) for ref in code.outputs]
    code.calls = calls
    code.drop_unused()


def _unflatten_linears(code: Code) -> None:
    """torch's attention flattens (sequence, batch) around a linear, which would hide the batch."""
    uses = code.uses()
    for at in range(len(code.calls) - 2):
        before, linear, after = code.calls[at : at + 3]
        if linear.operator != "linear" or not {before.operator, after.operator} <= {
            *RESHAPES.split()
        }:
            continue
        (x,), (y,), (result,) = before.outputs, linear.outputs, after.outputs
        chained = (linear.args[0], after.args[0]) == (x, y) and uses[x] == uses[y] == 1
        if chained and result.shape[-1:] == y.shape[-1:] and len(linear.args[1].shape) == 2:
            wide = replace(x, shape=(*result.shape[:-1], x.shape[-1]))
            tall = replace(y, shape=result.shape)
            code.calls[at : at + 3] = [
                replace(before, outputs=(wide,)),
                replace(linear.reading({x: wide}), outputs=(tall,)),
                after.reading({y: tall}),
            ]


def _does_nothing(call: Call, autocast: bool) -> bool:
    if call.operator not in ("alias", "reshape", "expand", "slice", "to") or call.no_grad:
        return False
    before, after = call.args[0], call.outputs[0]
    if call.operator == "to" and (autocast or call["copy"] or call["memory_format"]):
        return False
    return (before.shape, before.dtype) == (after.shape, after.dtype) and not _leaves_host(call)


def _leaves_host(call: Call) -> bool:
    """Whether it may copy between devices."""
    return call["device"] is not None and call["device"].type != "cpu"


def _rule(operators: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _rules.update(dict.fromkeys(operators.split(), rule))
        return rule

    return register


def _as(call: Call, function: Any, *args: Any, **kwargs: Any) -> Call:
    return replace(call, function=function, args=args, kwargs=kwargs, in_place=None)


def _helper(call: Call, role: str, shape: tuple[int, ...], dtype: torch.dtype) -> Call:
    """A call that leads up to this one, and has a result of its own."""
    name, (module, target, number) = f"{call.name} {role}", call.key
    key = (module, f"{target} {role}", number)
    return replace(call, name=name, outputs=(Ref(name, shape, dtype),), key=key)


def _with(call: Call, name: str, value: Any) -> Call:
    position = [argument.name for argument in schema_arguments(call.function)].index(name)
    if position < len(call.args):
        return replace(call, args=(*call.args[:position], value, *call.args[position + 1 :]))
    return replace(call, kwargs={**call.kwargs, name: value})


@_rule(RESHAPES)
def _reshape(call: Call) -> list[Call]:
    if call.function is aten.view.dtype:
        return [call]
    return [_as(call, aten.reshape.default, call.args[0], LocalShape())]


@_rule("expand expand_as broadcast_to")
def _expand(call: Call) -> list[Call]:
    return [_as(call, aten.expand.default, call.args[0], LocalShape())]


@_rule("broadcast_tensors")
def _broadcast(call: Call) -> list[Call]:
    calls = []
    for at, (ref, output) in enumerate(zip(call.inputs, call.outputs, strict=True)):
        one = _helper(call, str(at), output.shape, output.dtype)
        calls += _expand(replace(one, args=(ref,), outputs=(output,), returns_list=False))
    return calls


@_rule("copy")
def _copy(call: Call) -> list[Call]:
    """An assignment. torch gives this form of it no gradient."""
    source, dtype = call["src"], call.outputs[0].dtype
    cast = _as(_helper(call, "cast", source.shape, dtype), aten.to.dtype, source, dtype)
    return [cast, *_expand(replace(call, args=cast.outputs))]


@_rule("type_as")
def _type_as(call: Call) -> list[Call]:
    return [_as(call, aten.to.dtype, call.args[0], call.outputs[0].dtype)]


@_rule("cat concat concatenate")
def _cat(call: Call) -> list[Call]:
    tensors = [ref for ref in call["tensors"] if ref.shape != (0,)] or call["tensors"]
    return [_as(call, aten.cat.default, tensors, call["dim"])]


@_rule("embedding")
def _embedding(call: Call) -> list[Call]:
    if call["scale_grad_by_freq"]:
        return [_with(call, "sparse", False)]
    arguments = (call["weight"], call["indices"], call["padding_idx"], PartOf("vocabulary"))
    return [_as(call, parts.embedding, *arguments)]


@_rule("mean")
def _mean(call: Call) -> list[Call]:
    x = call.args[0]
    dims = list(call["dim"] or range(len(x.shape)))
    count = math.prod(x.shape) // max(math.prod(call.outputs[0].shape), 1)
    return [_as(call, parts.mean, x, dims, bool(call["keepdim"]), call["dtype"], count)]


@_rule(ELEMENT_LOSSES)
def _element_loss(call: Call) -> list[Call]:
    if call["reduction"] == NONE:
        return [call]
    shape = tuple(torch.broadcast_shapes(*(ref.shape for ref in call.inputs)))
    each = _with(_helper(call, "each", shape, call.outputs[0].dtype), "reduction", NONE)
    total = _as(call, aten.sum.default if call["reduction"] == SUM else aten.mean.default)
    total = replace(total, args=each.outputs)
    return [each, *([total] if call["reduction"] == SUM else _mean(total))]


@_rule(CLASS_LOSSES)
def _class_loss(call: Call) -> list[Call]:
    """A mean divides by the targets that count, and each part has another number of those."""
    if call["reduction"] != MEAN:
        return [call]
    scores, target, dtype = call.args[0], call["target"], call.outputs[0].dtype
    total = _with(_helper(call, "sum", (), dtype), "reduction", SUM)
    if target.shape == scores.shape:
        rows = parts.soft_targets(scores.shape)
        return [total, _as(call, aten.div.Tensor, total.outputs[0], rows)]
    wide = torch.promote_types(dtype, torch.float32)
    count = _helper(call, "count", (), wide)
    count = _as(count, parts.target_weight, target, call["weight"], call["ignore_index"], wide)
    return [count, total, _as(call, aten.div.Tensor, total.outputs[0], count.outputs[0])]


@_rule("batch_norm")
def _batch_norm(call: Call) -> list[Call]:
    """The statistics become a value, which is summed over the parts like any other."""
    if not call["training"]:
        return [call]
    x = call["input"]
    count = math.prod(x.shape) // x.shape[1]
    first = _as(_helper(call, "moments", (2, x.shape[1]), torch.float64), parts.moments, x)
    sums, averages = first.outputs[0], (call["running_mean"], call["running_var"])
    calls = [first]
    if averages[0] is not None:
        last = replace(_helper(call, "track", (), x.dtype), outputs=(), no_grad=True)
        calls.append(_as(last, parts.track, sums, *averages, count, call["momentum"]))
    arguments = (x, sums, call["weight"], call["bias"], count, call["eps"])
    return [*calls, _as(call, parts.normalize, *arguments)]
