"""The private torch names that the compiler uses. A test fails when one of them moves."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo import config as dynamo_config
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.exc import TorchDynamoException
from torch._functorch import config as autograd_config
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._inductor import compile_fx as inductor
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch.fx.experimental.symbolic_shapes import has_free_symbols

Boxed = Callable[[list[Any]], Sequence[Any]]
"""Takes its arguments as a list and empties it, so that each is freed after its last use."""

CompileError = TorchDynamoException
without_autocast = torch._C._DisableAutocast
is_tracing = torch._C._is_tracing
running_node = torch._C._current_autograd_node

_sharing_a_limit = 0


def is_compiled(model: torch.nn.Module) -> bool:
    return isinstance(model, OptimizedModule) or model._compiled_call_impl is not None


def compile_apart(
    function: Callable[..., Any], backend: Any, dynamic: bool | None
) -> Callable[..., Any]:
    """torch.compile, where models of one class do not use up each other's recompilations."""
    global _sharing_a_limit
    options: dict[str, Any] = {"backend": backend, "dynamic": dynamic}
    if "isolate_recompiles" in inspect.signature(torch.compile).parameters:
        options["isolate_recompiles"] = True
        return torch.compile(function, **options)
    # torch 2.11 has one limit for all who run the same code, so each model adds its share to it.
    compiled = torch.compile(function, **options)
    _sharing_a_limit += 1

    def call(*args: Any, **kwargs: Any) -> Any:
        with dynamo_config.patch(recompile_limit=dynamo_config.recompile_limit * _sharing_a_limit):
            return compiled(*args, **kwargs)

    return call


@contextlib.contextmanager
def hidden_from_our_wrapper() -> Iterator[None]:
    """Dynamo takes it for torch's DDP, and would cut the graph into buckets before we see it."""
    ddp = torch.nn.parallel.DistributedDataParallel
    active = ddp._active_ddp_module
    ddp._active_ddp_module = active if getattr(active, "is_torchs", True) else None
    try:
        yield
    finally:
        ddp._active_ddp_module = active


def compile_with(module: fx.GraphModule, inputs: Sequence[Any], compile_pass: Any) -> Any:
    """What torch.compile does with a graph, but for compiling its forward and its backward."""
    with autograd_config.patch(enable_autograd_cache=False):  # A hit would skip `compile_pass`.
        return inductor.compile_fx(module, inputs, inner_compile=compile_pass)


def compile_pass(module: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
    """Inductor alone, with its cache. It changes the graph that it is given."""
    return inductor.compile_fx_inner(module, inputs, **options)


def boxed(function: Boxed) -> Boxed:
    def call(arguments: list[Any]) -> Sequence[Any]:
        return function(arguments)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def portable_copy(module: fx.GraphModule) -> fx.GraphModule:
    """A copy that runs on inputs of any strides, as Inductor's forward may choose others."""
    duplicate = fx.GraphModule(module, copy.deepcopy(module.graph))
    view_to_reshape(duplicate)
    duplicate.recompile()
    return duplicate


def leaves_inputs_alone(count: int) -> bool:
    """While a pass is compiled: whether autograd has `count` inputs, and may be given aliases.

    It may not if the graph changes one that needs a gradient, or returns a view of it.
    """
    facts = TracingContext.get().fw_metadata
    if facts is None or len(facts.input_info) != count:
        return False
    views = [out for out in facts.output_info if out.output_type.name.endswith("_input")]
    touched = [facts.input_info[view.base_idx] for view in views if view.base_idx is not None]
    touched += [one for one in facts.input_info if one.mutates_data or one.mutates_metadata]
    return not any(one.requires_grad for one in touched)


class NewGuardError(Exception):
    """Code for symbolic sizes would hold for fewer of them than its caller checks."""


def compile_region(
    module: fx.GraphModule, inputs: list[Any], free: Sequence[bool]
) -> tuple[Boxed, list[Any]]:
    """Returns fake outputs too. Inductor chooses the strides of those that are `free`."""
    symbolic = has_free_symbols(inputs)
    (output,) = module.graph.find_nodes(op="output")
    fixed = [index for index, is_free in enumerate(free) if symbolic or not is_free]
    output.meta["user_visible_output_idxs"] = fixed
    with _context_of(inputs):
        inductor.fake_tensor_prop(module, inputs)
        values = [node.meta["val"] for node in output.args[0]]
        with TracingContext.report_output_strides() as strides:
            compiled = compile_pass(module, inputs, is_backward=True)
        if strides and not symbolic:
            values = [v.as_strided(v.shape, s) for v, s in zip(values, strides, strict=True)]
    return compiled, values


@contextlib.contextmanager
def _context_of(inputs: list[Any]) -> Iterator[None]:
    """A context of its own: the whole backward's says which inputs may be overwritten."""
    with tracing(None):
        mode = detect_fake_mode(inputs)
    guards = mode.shape_env.guards if mode and mode.shape_env else []
    known = len(guards)
    with compile_lock, tracing(TracingContext(mode)), without_autocast(), torch.no_grad():
        yield
    if len(guards) > known and mode and mode.shape_env and mode.shape_env.frozen:
        raise NewGuardError(guards[known].expr)
