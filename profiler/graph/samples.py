"""Whether a rank that runs the model on its own samples gets its part of the whole batch's result.

That takes operators which treat each sample alone, and alike. torch's mean losses are the one
exception, since the runtime takes those over all ranks.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch

from ascwfbp.profiler.graph import beforehand
from ascwfbp.profiler.graph.calls import Call, Code, Ref
from ascwfbp.profiler.graph.rewriting import CLASS_LOSSES, ELEMENT_LOSSES
from ascwfbp.solver.layout.graph import ACTIVATION, INPUT, Graph, Operator

FILLING = "full new_full full_like scalar_tensor"
UNIFORM = "zeros ones full empty rand randn randint new_zeros new_ones new_full new_empty"


def mixers(
    model: torch.nn.Module, code: Code, graph: Graph, batch: dict[str, int]
) -> tuple[str, str]:
    """The first of torch's operators that may mix the samples, and the first custom operator."""
    found = list(_mixing(code, graph, batch, _experts(model)))
    custom = [call for call in found if getattr(call.function, "namespace", "aten") != "aten"]
    return _first([call for call in found if call not in custom]), _first(custom)


def is_mean_loss(call: Call) -> bool:
    """Whether it is what a rewrite has made of one."""
    origin, _, role = call.key[1].partition(" ")
    if origin.partition(".")[0] in CLASS_LOSSES.split():
        return bool(role) or call.operator == "div"
    return origin.partition(".")[0] in ELEMENT_LOSSES.split() and call.operator == "mean"


def numbers(code: Code) -> dict[object, list[object]]:
    """The plain numbers that its operators compute with, which shapes are not among."""
    calls = (call for call in code.calls if _takes_numbers(call) and not is_mean_loss(call))
    return {call.key: [a for a in call.args if isinstance(a, int | float)] for call in calls}


def scaled_by_the_batch(code: Code, larger: Code) -> str:
    """An operator whose plain numbers change with the batch, as in `x / len(x)`."""
    before, after = numbers(code), numbers(larger)
    return _first([call for call in code.calls if before.get(call.key) != after.get(call.key)])


def _takes_numbers(call: Call) -> bool:
    return torch.Tag.pointwise in call.tags or call.operator in FILLING.split()


def _first(calls: list[Call]) -> str:
    return f"{calls[0].operator} in {calls[0].module or 'the model'}" if calls else ""


def _experts(model: torch.nn.Module) -> set[str]:
    """Hugging Face's sort all tokens by their expert and back again, and drop none."""
    kinds = ((path, type(module)) for path, module in model.named_modules())
    return {
        path
        for path, kind in kinds
        if kind.__module__.startswith("transformers.") and kind.__name__.endswith("Experts")
    }


def _mixing(code: Code, graph: Graph, batch: dict[str, int], trusted: set[str]) -> Iterator[Call]:
    numbered: set[Ref] = set()  # These depend on a sample's place in the batch.
    for call, operator in zip(code.calls, graph.operators, strict=True):
        if not trusted.isdisjoint(call.within) or is_mean_loss(call):
            continue
        is_given = any(ref.name in graph.from_inputs for ref in call.read)
        if call.operator == "index" and _picks_in_order(call, code, graph):
            if not numbered.isdisjoint([call.inputs[0], *call.inputs[2:]]):
                yield call
        elif not numbered.isdisjoint(call.read):
            if is_given:
                yield call
            numbered.update(call.outputs)
        elif not _keeps_apart(call, operator, graph) or _draws_for_all(call, batch):
            yield call
        elif operator.batch is None and not is_given:
            rows = (ref for ref in call.outputs if ref.name in batch)
            numbered.update(ref for ref in rows if not _is_uniform(call, batch[ref.name]))
    yield from (c for c in code.calls if numbered.intersection(c.outputs, code.outputs))


def _draws_for_all(call: Call, batch: dict[str, int]) -> bool:
    """Ranks that run their samples apart draw different numbers."""
    return call.is_random and not any(ref.name in batch for ref in call.outputs)


def _is_uniform(call: Call, dimension: int) -> bool:
    """Whether it makes every sample's part in the same way."""
    if call.operator == "repeat":
        return bool(call["repeats"][dimension] == call.outputs[0].shape[dimension])
    return call.operator in UNIFORM.split()


def _keeps_apart(call: Call, operator: Operator, graph: Graph) -> bool:
    dimensions, loop = graph.batch_dimensions, operator.batch
    for ref, operand in zip(call.inputs, operator.inputs, strict=True):
        if ref not in call.read:
            continue
        if ref.name in dimensions and (loop is None or operand.loops[dimensions[ref.name]] != loop):
            return False
        is_fixed = ref.name not in graph.from_inputs and graph.named[ref.name].role != ACTIVATION
        if loop is not None and loop in operand.loops and is_fixed:
            return False
    return loop is None or not operator.sums_over(loop)


def _picks_in_order(call: Call, code: Code, graph: Graph) -> bool:
    """Whether it is `x[arange(len(x)), ...]`, which masks and last tokens are read by."""
    x, rows = call.inputs[0], call["indices"][0]
    if rows is None or graph.named[x.name].role not in (ACTIVATION, INPUT) or not rows.shape:
        return False
    if rows.name not in graph.batch_dimensions or rows not in beforehand.following_from(code, ()):
        return False
    (picked,) = beforehand.compute(code, [rows], {}, torch.device("cpu"))
    order = picked.movedim(graph.batch_dimensions[rows.name], -1).cpu()
    return order.shape[-1] == x.shape[0] and bool((order == torch.arange(x.shape[0])).all())
