"""Removes in-place changes, since two layouts of a value cannot share memory."""

from __future__ import annotations

from dataclasses import replace

import torch

from ascwfbp.profiler.graph import torch_private
from ascwfbp.profiler.graph.calls import Call, Code, Ref

IDENTITY_IN_EVAL = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")


def make_functional(code: Code) -> bool:
    """False, with the code untouched, where another name for the memory would see a change.

    A buffer's own counter or average stays in place.
    """
    last_use = {ref: number for number, call in enumerate(code.calls) for ref in call.inputs}
    last_use.update(dict.fromkeys(code.outputs, len(code.calls)))
    aliases: dict[Ref, list[Ref]] = {}
    lasting = {*code.state, *code.constants}
    calls = []
    for number, call in enumerate(code.calls):
        for ref in call.changed:
            names = aliases.setdefault(ref, [ref])
            if len(call.changed) > 1 or any(last_use.get(name, 0) > number for name in names):
                return False
            if lasting.isdisjoint(names):
                if (twin := _out_of_place(call)) is None:
                    return False
                call = twin
            elif ref in lasting:
                lasting.update(call.outputs)
            else:
                return False
        shares = torch_private.may_return_alias(call.function) or call.operator in IDENTITY_IN_EVAL
        if shares and call.inputs:
            names = aliases.setdefault(call.inputs[0], [call.inputs[0]])
            names += call.outputs
            aliases.update(dict.fromkeys(call.outputs, names))
        calls.append(call)
    code.calls = calls
    return True


def _out_of_place(call: Call) -> Call | None:
    name, _, overload = call.function.__name__.partition(".")
    function = getattr(getattr(torch.ops.aten, name[:-1], None), overload, None)
    if not name.endswith("_") or function is None or name == "copy_":
        return None
    result = call.outputs[0].dtype
    if any(torch.promote_types(ref.dtype, result) != result for ref in call.inputs):
        return None
    return replace(call, function=function)
