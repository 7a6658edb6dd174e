"""Reads the operators of an ATen graph, and times each of them alone."""

from __future__ import annotations

import dataclasses
import functools
import math
import statistics
import time
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_arg

from ascwfbp.profiler.operators import kinds, stopwatch
from ascwfbp.profiler.operators.records import Machine, Operand, Operator, OperatorGraph
from ascwfbp.profiler.operators.stopwatch import Form
from ascwfbp.profiler.timing import seconds_of
from ascwfbp.profiler.walks import leaves_in


class Timings:
    """What has been measured so far. Graphs that share one do not time the same call twice."""

    def __init__(self) -> None:
        self.calls: dict[tuple[str, int], float | None] = {}
        self.machines: dict[tuple[torch.device, int], Machine] = {}


_SHARED = Timings()


def capture(
    module: fx.GraphModule, budget_seconds: float = 20.0, timings: Timings = _SHARED
) -> OperatorGraph:
    """One operator for each call in a graph from AOTAutograd, under the name of its node.

    The largest calls are timed first. Those left when the budget ends get a guess, as do those
    that cannot run on made-up tensors.
    """
    deadline = time.monotonic() + budget_seconds
    forms = _forms(module)
    operators = _operators(module, forms)
    device = _device(list(forms.values()))
    threads = torch.get_num_threads()
    with stopwatch.undisturbed(device):
        if (device, threads) not in timings.machines:
            timings.machines[device, threads] = stopwatch.measure_machine(device)
        for node in sorted(operators, key=lambda n: -operators[n].flops - operators[n].bytes):
            if operators[node].kind == "view":
                continue
            arguments = map_arg((node.args, node.kwargs), forms.__getitem__)
            key = (f"{node.target}{arguments}", threads)
            if key not in timings.calls and time.monotonic() < deadline:
                timings.calls[key] = _time(node.target, arguments, device)
            seconds = timings.calls.get(key)
            operators[node] = dataclasses.replace(
                operators[node], seconds=seconds or 0.0, measured=seconds is not None
            )
    machine = timings.machines[device, threads]
    timed = _with_guesses(list(operators.values()), machine)
    return OperatorGraph(timed, _returned(module), machine)


def outline(module: fx.GraphModule) -> OperatorGraph:
    """The graph without running anything, and so with no meaningful times."""
    operators = _operators(module, _forms(module))
    return OperatorGraph(tuple(operators.values()), _returned(module), Machine(1, 1))


def _operators(module: fx.GraphModule, forms: dict[fx.Node, Any]) -> dict[fx.Node, Operator]:
    return {n: _describe(n, forms) for n in module.graph.nodes if n.op == "call_function"}


def _returned(module: fx.GraphModule) -> frozenset[str]:
    (output,) = module.graph.find_nodes(op="output")
    return frozenset(n.name for n in output.all_input_nodes if n.op == "call_function")


def _forms(module: fx.GraphModule) -> dict[fx.Node, Any]:
    values = {node: node.meta.get("val") for node in module.graph.nodes if node.op != "output"}
    for node in module.graph.find_nodes(op="get_attr"):
        if values[node] is None:
            values[node] = fx.Interpreter(module).fetch_attr(node.target)
    return {node: stopwatch.forms_of(value) for node, value in values.items()}


def _device(forms: Any) -> torch.device:
    """The accelerator, if any: a graph for one may hold scalars on the CPU."""
    devices = (form.device for form in leaves_in(forms, Form))
    return next((d for d in devices if d.type not in ("cpu", "meta")), torch.device("cpu"))


def _bytes(form: Form) -> int:
    """An expanded dimension takes no memory."""
    sizes = (
        size if step else min(size, 1) for size, step in zip(form.shape, form.strides, strict=True)
    )
    return math.prod(sizes) * form.dtype.itemsize


def _dense(form: Form) -> bool:
    steps = enumerate(zip(form.shape, form.strides, strict=True))
    return all(size == 1 or step == math.prod(form.shape[i + 1 :]) for i, (size, step) in steps)


def _summary(forms: Any) -> tuple[tuple[int, ...], int, bool]:
    """The shape, bytes and density of a node's value, which may be several tensors or none."""
    tensors = leaves_in(forms, Form)
    shape = max((form.shape for form in tensors), key=math.prod, default=())
    return shape, sum(map(_bytes, tensors)), all(map(_dense, tensors))


def _describe(node: fx.Node, forms: dict[fx.Node, Any]) -> Operator:
    sources = leaves_in((node.args, node.kwargs), fx.Node)
    reads = tuple(Operand(source.name, *_summary(forms[source])) for source in sources)
    shape, size, _ = _summary(forms[node])
    builtin = kinds.is_builtin(node.target)
    target = str(node.target) if builtin else getattr(node.target, "__name__", str(node.target))
    kind = kinds.kind_of(node.target, bool(leaves_in(forms[node], Form)))
    flops = kinds.flops_of(kind, target, reads, shape)
    return Operator(node.name, target, kind, reads, shape, size, flops, 0.0)


def _time(target: Any, arguments: Any, device: torch.device) -> float | None:
    if not kinds.is_builtin(target):
        return None
    try:
        args, kwargs = stopwatch.made_up(arguments)
        return seconds_of(lambda: target(*args, **kwargs), device)
    except Exception:  # Such as a division by the made-up zeros, or no memory to spare.
        return None


def _with_guesses(operators: list[Operator], machine: Machine) -> tuple[Operator, ...]:
    """An untimed call is taken to stream its bytes, and to compute as fast as its timed kin."""

    @functools.cache
    def per_flop(kind: str) -> float:
        kin = [o for o in operators if o.measured and o.kind == kind and o.flops]
        return statistics.median([o.seconds / o.flops for o in kin] or [machine.seconds_per_byte])

    def guess(operator: Operator) -> Operator:
        moved = operator.bytes + sum(operand.bytes for operand in operator.reads)
        streaming = machine.launch_seconds + moved * machine.seconds_per_byte
        computing = operator.flops * per_flop(operator.kind)
        return dataclasses.replace(operator, seconds=max(streaming, computing))

    return tuple(operator if operator.measured else guess(operator) for operator in operators)
