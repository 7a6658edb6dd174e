"""Turns straight-line code into the planner's graph."""

from __future__ import annotations

import math
from dataclasses import replace

from ascwfbp.profiler.graph.calls import Call, Code, Ref
from ascwfbp.profiler.graph.light_spaces import space_of
from ascwfbp.profiler.graph.spaces import Space
from ascwfbp.solver.layout.graph import ACTIVATION, UNKNOWN, Graph, Loop, Operand, Operator, Value


def describe(code: Code, sources: list[Value], batch: dict[str, int], size: int) -> Graph:
    """`batch` has the batch dimension of the inputs, and gains that of the other values."""
    values = {value.name: value for value in sources}
    operators = [_operator(call) for call in code.calls]
    for call in code.calls:
        blocks = call.no_grad or call.operator == "detach" or call.operator.endswith("_like")
        blocks = blocks or call.operator.startswith("new_")
        flows = not blocks and any(values[ref.name].needs_grad for ref in call.inputs)
        for ref in call.outputs:
            inexact = ref.dtype.is_floating_point or ref.dtype.is_complex
            values[ref.name] = value_of(ref, ACTIVATION, flows and inexact)
    # A mask or a position that is expanded to the batch is only recognised by its use.
    for order in (1, -1, 1):
        for number in range(len(operators))[::order]:
            operators[number] = _follow_batch(operators[number], values, batch, size)
    for ref in code.outputs:
        if values[ref.name].role == ACTIVATION and ref.shape[:1] == (size,):
            batch.setdefault(ref.name, 0)
    return Graph(tuple(values.values()), tuple(operators), tuple(r.name for r in code.outputs))


def value_of(ref: Ref, role: str, needs_grad: bool) -> Value:
    return Value(ref.name, ref.shape, ref.dtype.itemsize, role, needs_grad)


def _operator(call: Call) -> Operator:
    space = space_of(call) or Space(UNKNOWN, [], [])
    inputs, outputs = call.inputs, call.outputs
    sizes: dict[str | None, int] = {}
    for refs, listed in ((outputs, space.outputs), (inputs, space.inputs)):
        for ref, dims in zip(refs, listed, strict=False):
            for size, name in zip(ref.shape, dims, strict=True):
                sizes[name] = math.gcd(sizes.get(name, 0), size or 1)
    loops = [Loop(name, size) for name, size in sizes.items() if name and size > 1]
    numbers: dict[str | None, int] = {loop.name: at for at, loop in enumerate(loops)}

    def operand(ref: Ref, at: int, is_input: bool) -> Operand:
        listed = space.inputs if is_input else space.outputs
        dims = listed[at] if at < len(listed) else [None] * len(ref.shape)
        return Operand(ref.name, tuple(map(numbers.get, dims)), is_input and at == space.once)

    elements = sum(math.prod(ref.shape) for ref in outputs)
    return Operator(
        name=call.name,
        kind=space.kind,
        loops=tuple(loops),
        inputs=tuple(operand(ref, at, True) for at, ref in enumerate(inputs)),
        outputs=tuple(operand(ref, at, False) for at, ref in enumerate(outputs)),
        flops=float(elements if space.flops is None else space.flops),
        saves=space.saves,
        target=call.operator,
        module=call.module,
    )


def _follow_batch(
    operator: Operator, values: dict[str, Value], batch: dict[str, int], size: int
) -> Operator:
    if operator.batch is not None:
        return operator
    found = [each.loops[batch[each.value]] for each in operator.operands if each.value in batch]
    loop = next((loop for loop in found if loop is not None), None)
    for each in operator.operands:
        value = values[each.value]
        if value.role != ACTIVATION:
            continue
        if loop is not None and loop in each.loops:
            batch.setdefault(each.value, each.loops.index(loop))
        elif found and not operator.known and each in operator.outputs and size in value.shape:
            batch.setdefault(each.value, value.shape.index(size))
    return operator if loop is None else replace(operator, batch=loop)
