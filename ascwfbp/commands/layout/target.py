"""Turns a user's function or a Hugging Face model into a graph, without allocating the model."""

from __future__ import annotations

import torch

from ascwfbp.base.text import visible
from ascwfbp.commands.layout import hugging_face
from ascwfbp.commands.processes import CommandError
from ascwfbp.commands.user_code import find_function, running
from ascwfbp.compat.versions import require_torch
from ascwfbp.profiler.graph import LEAST_TORCH, CaptureError, capture
from ascwfbp.solver.layout.graph import Graph


def read_graph(target: str, real_weights: bool) -> Graph:
    require_torch("Planning a layout", LEAST_TORCH)
    with running(target):
        function = find_function(target)
    advice = "" if real_weights else ". If it cannot run on the meta device, add --real-weights"
    with running(target, advice), torch.device("cpu" if real_weights else "meta"):
        model, inputs = _model_and_inputs(function())
    return _graph_of(target, model, inputs)


def read_pretrained(name: str, batch: int, length: int | None) -> tuple[Graph, str]:
    """Also a line that says what was planned."""
    require_torch("Planning a layout", LEAST_TORCH)
    with running(name):
        config = hugging_face.read_config(name)
        with torch.device("meta"):
            model, inputs = hugging_face.build(config, batch, length)
    shapes = ", ".join(f"{key} {list(x.shape)}" for key, x in inputs.items())
    dtype = str(model.dtype).removeprefix("torch.")
    return _graph_of(name, model, inputs), f"{type(model).__name__} in {dtype}, on {shapes}"


def _graph_of(target: str, model: torch.nn.Module, inputs: object) -> Graph:
    with running(target):
        try:
            return capture(model, inputs).graph
        except CaptureError as error:
            raise CommandError(str(error)) from None


def _model_and_inputs(returned: object) -> tuple[torch.nn.Module, object]:
    """What `ascwfbp profile` takes after these two is left aside, so one function serves both."""
    items = list(returned) if isinstance(returned, tuple | list) else [returned]
    if len(items) < 2 or not isinstance(items[0], torch.nn.Module) or callable(items[1]):
        kinds = ", ".join(type(item).__name__ for item in items[:8])
        raise CommandError(
            f"the function returned ({visible(kinds)}). Return (model, inputs), where inputs are "
            "a tensor, a tuple of positional ones or a dict of keyword ones."
        )
    return items[0], items[1]
