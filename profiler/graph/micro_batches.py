"""Cuts the capture of a whole batch's loss into micro-batches whose results add up to that loss.

A micro-batch is a part of the batch, as a rank's is, but one that can exchange nothing. So what it
needs of other rows, such as the number of labels, must follow from the inputs alone. Any other sum
over the batch stays a share of that sum, and may only go through linear operators.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx.node import map_aggregate

from ascwfbp.profiler.graph import Captured, beforehand, parts
from ascwfbp.profiler.graph.calls import Call, Code, PartOf, Ref
from ascwfbp.profiler.graph.describing import describe, value_of
from ascwfbp.profiler.graph.tracing import CaptureError
from ascwfbp.solver.layout.graph import ACTIVATION, CONSTANT, INPUT, Operator

WHOLE, SHARE = -1, -2  # How a micro-batch holds a value, if not cut along some dimension.
LINEAR = "neg to _to_copy clone contiguous alias detach reshape expand select sum mean stack cat"
NUMBER = Ref("micro-batch", (), torch.int64)


@dataclass(frozen=True, eq=False)
class MicroBatches:
    """`each` takes the `feeds`, which are values of the whole capture, and then its own number."""

    whole: Code
    each: Captured
    count: int
    feeds: list[tuple[Ref, int]]

    def inputs(
        self, state: Sequence[torch.Tensor], tensors: Sequence[torch.Tensor], device: torch.device
    ) -> list[list[torch.Tensor]]:
        given = dict(zip([*self.whole.state, *self.whole.inputs], [*state, *tensors], strict=True))
        wholes = beforehand.compute(self.whole, [ref for ref, _ in self.feeds], given, device)
        columns = [
            [x] * self.count if dim == WHOLE else x.tensor_split(self.count, dim)
            for x, (_, dim) in zip(wholes, self.feeds, strict=True)
        ]
        return list(map(list, zip(*columns, torch.arange(self.count, device=device), strict=True)))


def cut(captured: Captured, count: int) -> MicroBatches:
    """Raises CaptureError where the rows of the batch depend on each other."""
    code, graph, cutter = captured.code, captured.graph, _Cutter(captured, count)
    if captured.changed_inputs:
        raise CaptureError("The model changes an input in place.")
    if captured.result.leaves != [torch.Tensor] or set(code.outputs[0].shape) - {1}:
        raise CaptureError("The loss is not one number.")
    for call, operator in zip(code.calls, graph.operators, strict=True):
        cutter.add(call, operator)
    loss, held = cutter.made.get(code.outputs[0], (None, WHOLE))
    if loss is None or held != SHARE:
        raise CaptureError("The loss is no sum or mean over the batch.")
    each = replace(code, calls=cutter.calls, outputs=[loss])
    each.drop_unused()
    uses = each.uses()
    feeds = {feed: ref for feed, ref in cutter.feeds.items() if uses[ref]}
    each.inputs = [*feeds.values(), NUMBER]
    sources = [value for value in graph.values if value.role not in (ACTIVATION, INPUT)]
    sources += [
        value_of(r, INPUT, graph.named[old.name].needs_grad) for (old, _), r in feeds.items()
    ]
    sources.append(value_of(NUMBER, CONSTANT, False))
    described = describe(each, sources, {}, 0)
    return MicroBatches(code, replace(captured, graph=described, code=each), count, list(feeds))


class _Cutter:
    def __init__(self, captured: Captured, count: int) -> None:
        code, named, self._count = captured.code, captured.graph.named, count
        self.calls: list[Call] = []
        self.made = {ref: (ref, WHOLE) for ref in (*code.state, *code.constants)}
        self.feeds: dict[tuple[Ref, int], Ref] = {}
        given = [ref for ref in code.state if named[ref.name].role == CONSTANT]
        given += [ref for ref in code.inputs if not named[ref.name].needs_grad]
        self._known = beforehand.following_from(code, given) | set(code.inputs)

    def add(self, call: Call, operator: Operator) -> None:
        if call.updated:
            raise _refusal(call, "updates a buffer once for each batch")
        if call.outputs and self._known.issuperset(call.outputs):
            # It can be had whole, but a mask for each row may be large.
            loop = self._loop(call, operator)
            if loop is not None and not operator.sums_over(loop) and call.read == call.inputs:
                self._add_on_rows(call, operator, loop)
        elif SHARE in map(self._held, call.inputs):
            self._add_on_shares(call)
        else:
            self._add_on_rows(call, operator, self._loop(call, operator))

    def _held(self, ref: Ref) -> int:
        return WHOLE if ref in self._known else self.made[ref][1]

    def _loop(self, call: Call, operator: Operator) -> int | None:
        pairs = zip(operator.inputs, map(self._held, call.inputs), strict=True)
        loop = next((each.loops[dim] for each, dim in pairs if dim >= 0), operator.batch)
        if loop is None or operator.loops[loop].size % self._count:
            return None
        is_special = PartOf(operator.loops[loop].name) in call.args or (
            operator.sums_over(loop) and any(each.once for each in operator.inputs)
        )
        return None if is_special else loop

    def _add_on_rows(self, call: Call, operator: Operator, loop: int | None) -> None:
        dims = [
            each.loops.index(loop) if loop is not None and loop in each.loops else WHOLE
            for each in operator.operands
        ]
        inputs = [self._fetch(call, ref, dim) for ref, dim in zip(call.inputs, dims, strict=False)]
        held = [SHARE if dim == WHOLE and loop is not None else dim for dim in dims[len(inputs) :]]
        self._emit(replace(call, on_rows=loop is not None), inputs, held)

    def _add_on_shares(self, call: Call) -> None:
        shares = [self._held(ref) == SHARE for ref in call.inputs]
        inputs = [
            self.made[ref][0] if share else self._fetch(call, ref, WHOLE)
            for ref, share in zip(call.inputs, shares, strict=True)
        ]
        if call.operator in ("add", "sub", "rsub"):  # Each micro-batch adds its part of a term.
            inputs = [
                ref if share else self._helper(ref, ref, torch.ops.aten.div.Tensor, self._count)
                for ref, share in zip(inputs, shares, strict=True)
            ]
            if not isinstance(term := call.args[1], Ref):
                call = replace(call, args=(call.args[0], term / self._count, *call.args[2:]))
            linear = True
        elif call.operator in ("mul", "div"):
            linear = sum(shares) == 1 and (call.operator == "mul" or shares[0])
        else:
            linear = call.operator in LINEAR.split() and all(shares)
        floats = all(ref.dtype.is_floating_point for ref in call.outputs)
        if not (linear and floats) or call["rounding_mode"]:
            raise _refusal(call, "needs a sum over the whole batch")
        self._emit(call, inputs, [SHARE] * len(call.outputs))

    def _fetch(self, call: Call, ref: Ref, dim: int) -> Ref:
        mine, held = self.made.get(ref, (ref, None))
        if held == dim:
            return mine
        if ref in self._known:
            feed = replace(self._part(ref, dim), name=f"{ref.name}, fed along {dim}")
            return self.feeds.setdefault((ref, dim), feed)
        if held == WHOLE:
            return self._helper(mine, self._part(ref, dim), parts.rows, dim, NUMBER, self._count)
        if ref not in call.read:
            return mine
        raise _refusal(call, "may mix the rows of the batch")

    def _part(self, ref: Ref, dim: int) -> Ref:
        shape = (size // self._count if at == dim else size for at, size in enumerate(ref.shape))
        return replace(ref, shape=tuple(shape))

    def _emit(self, call: Call, inputs: list[Ref], held: list[int]) -> None:
        rest = iter(inputs)
        args, kwargs = map_aggregate(
            (call.args, call.kwargs), lambda leaf: next(rest) if isinstance(leaf, Ref) else leaf
        )
        outputs = tuple(map(self._part, call.outputs, held))
        self.made.update(zip(call.outputs, zip(outputs, held, strict=True), strict=True))
        self.calls.append(replace(call, args=args, kwargs=kwargs, outputs=outputs))

    def _helper(self, source: Ref, like: Ref, function: Any, *args: Any) -> Ref:
        result = replace(like, name=f"{source.name} #{len(self.calls)}")
        self.calls.append(Call(result.name, function, (source, *args), {}, (result,), ""))
        return result


def _refusal(call: Call, reason: str) -> CaptureError:
    return CaptureError(f"{call.operator} in {call.module or 'the model or the loss'} {reason}.")
