"""Captures an unmodified model as a graph for the layout planner, without running it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch

from ascwfbp.compat.versions import require_torch
from ascwfbp.profiler.graph import samples
from ascwfbp.profiler.graph.blocks import find_blocks
from ascwfbp.profiler.graph.calls import Code
from ascwfbp.profiler.graph.describing import describe, value_of
from ascwfbp.profiler.graph.effects import Effects
from ascwfbp.profiler.graph.in_place import make_functional
from ascwfbp.profiler.graph.inputs import Inputs
from ascwfbp.profiler.graph.lengths import Valuer, valuer
from ascwfbp.profiler.graph.reading import read_program
from ascwfbp.profiler.graph.rewriting import rewrite
from ascwfbp.profiler.graph.slots import find_slots
from ascwfbp.profiler.graph.tracing import CaptureError, Result, export
from ascwfbp.solver.layout.graph import CONSTANT, INPUT, PARAMETER, Graph

__all__ = ["CaptureError", "Captured", "Inputs", "Trace", "capture", "device_of"]

LEAST_TORCH = "2.11"  # On 2.8 clipping takes a wrong norm, and pipelines need 2.10.


@dataclass(frozen=True, eq=False)
class Captured:
    """`code.calls` and `graph.operators` are the same operators, in the same order.

    The outputs are the result's tensors, and then the new values of the `changed_inputs`.
    """

    graph: Graph
    code: Code
    result: Result
    batch_dimensions: dict[str, int]
    changed_inputs: list[int]
    effects: Effects


def capture(model: torch.nn.Module, example_inputs: Any, parts: int = 1) -> Captured:
    """`example_inputs` is one input, a tuple of positional ones, or a dict of keyword ones.

    Only shapes and types are read, so all may be on the meta device. The graph's batch is `parts`
    times that of the inputs. Raises CaptureError, a ValueError.
    """
    require_torch("Capturing a model for a layout", LEAST_TORCH)
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"The model is a {type(model).__name__}. Give a torch.nn.Module.")
    inputs = example_inputs if isinstance(example_inputs, Inputs) else Inputs.read(example_inputs)
    return Trace(model, inputs, parts).read(inputs)


class Trace:
    """One run of the model's Python. If it is `free`, it may serve other lengths too."""

    def __init__(
        self, model: torch.nn.Module, inputs: Inputs, parts: int, free: bool = False
    ) -> None:
        self._model, self._parts = model, parts
        slots, device = self._slots, self._device = find_slots(model), device_of(model, inputs)
        if any(torch.nn.parameter.is_lazy(slot.get()) for slot in slots):
            raise CaptureError(
                "The model has lazy modules. Run it once first, to give them shapes."
            )
        self._program, self._result, self.python = export(model, slots, inputs, device, parts, free)

    def at_lengths(self, inputs: Inputs) -> Captured | None:
        """For inputs that differ only in their shapes. None if the model might run otherwise."""
        value = valuer(self._program, inputs.shapes(self._parts))
        return self.read(inputs, value) if value else None

    def read(self, inputs: Inputs, value: Valuer | None = None) -> Captured:
        model, slots, device = self._model, self._slots, self._device
        python, parts = self.python, self._parts
        code = read_program(self._program, slots, value)
        changed_inputs = make_functional(code)
        count = len(code.outputs) - len(python.stored)
        effects = Effects(python, replace(code, outputs=code.outputs[count:]), slots, device)
        code.outputs = [*code.outputs[:count], *changed_inputs.values()]
        rewrite(code, torch.is_autocast_enabled(device.type))
        sources = [
            value_of(ref, PARAMETER if slot.is_parameter else CONSTANT, slot.get().requires_grad)
            for ref, slot in zip(code.state, slots, strict=True)
        ]
        weights = {value.name for value in sources if value.role == PARAMETER}
        if changed := [
            ref.name for call in code.calls for ref in call.changed if ref.name in weights
        ]:
            raise CaptureError(
                f"The model's forward changes the parameter {changed[0]!r} in place. Do that "
                "between steps, or make it a buffer."
            )
        sources += [value_of(ref, CONSTANT, False) for ref in code.constants]
        given = list(zip(code.inputs, inputs.tensors, inputs.batched(), strict=True))
        sources += [value_of(ref, INPUT, tensor.requires_grad) for ref, tensor, _ in given]
        batch = {ref.name: 0 for ref, _, batched in given if batched}
        graph = describe(code, sources, batch, inputs.batch * parts)
        mixer, custom = samples.mixers(model, code, graph, batch)
        has_state = any(call.updated or call.operator == "batch_norm" for call in code.calls)
        graph = replace(
            graph,
            blocks=find_blocks(model, slots, code),
            mixer=mixer,
            custom=custom,
            checkpoints=python.checkpoints,
            repeats_safely=not (has_state or effects.accumulate or effects.outdated_by()),
        )
        return Captured(graph, code, self._result, batch, list(changed_inputs), effects)


def device_of(model: torch.nn.Module, inputs: Inputs) -> torch.device:
    """The first device that holds real memory, or else the CPU."""
    devices = (tensor.device for tensor in (*model.parameters(), *inputs.tensors))
    return next((device for device in devices if device.type != "meta"), torch.device("cpu"))
