"""Runs torch.export on stand-ins for a model's tensors, so that it costs no memory."""

from __future__ import annotations

import contextlib
import functools
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from ascwfbp.profiler.graph import torch_private
from ascwfbp.profiler.graph.disguise import as_plain_numbers
from ascwfbp.profiler.graph.inputs import PLAIN, Inputs, default_keywords
from ascwfbp.profiler.graph.lengths import SHORTEST
from ascwfbp.profiler.graph.python_state import PythonState
from ascwfbp.profiler.graph.slots import Slot, find_slots, replaced
from ascwfbp.profiler.walks import leaves_in, nodes_behind

PREFIX = "model."
HOOK_FIX = "It would not run under a layout. Remove it, or hook a parameter or the model's output."


class CaptureError(ValueError):
    """The model's forward is not one fixed graph of torch's operators."""


@dataclass(frozen=True)
class Result:
    """What a model returns, with `torch.Tensor` in place of each tensor."""

    leaves: list[Any]
    structure: Any

    def holding(self, tensors: list[torch.Tensor]) -> Any:
        rest = iter(tensors)
        leaves = [next(rest) if leaf is torch.Tensor else leaf for leaf in self.leaves]
        return torch_private.unflatten(leaves, self.structure)


class _Flat(torch.nn.Module):
    def __init__(
        self, model: torch.nn.Module, inputs: Inputs, python: PythonState, results: list[Result]
    ) -> None:
        super().__init__()
        self.model = model
        # Export warns of changed attributes, and restores them. It does not look into closures.
        self.run: Callable[..., tuple[torch.Tensor, ...]]
        self.run = lambda tensors: _run(model, inputs.holding(tensors), python, results)

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with _explaining(self.model):  # Before export sees the error, and prints its whole graph.
            return self.run(tensors)


def export(
    model: torch.nn.Module,
    slots: list[Slot],
    inputs: Inputs,
    device: torch.device,
    parts: int,
    free: bool = False,
) -> tuple[torch.export.ExportedProgram, Result, PythonState]:
    """The batch of the result is `parts` times that of the inputs. With `free`, all their other
    dimensions are symbols, as far as the model allows.

    The program returns the result's tensors, and then those that the forward has stored.
    """

    def stand_in(tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.empty(
            shape, dtype=tensor.dtype, device=device, requires_grad=tensor.requires_grad
        )

    def lengths(tensor: torch.Tensor, batched: bool) -> dict[int, Any]:
        dimensions = range(batched, tensor.dim())
        return {at: torch.export.Dim.AUTO for at in dimensions if tensor.shape[at] >= SHORTEST}

    for name, module in model.named_modules():
        if torch_private.has_backward_hooks(module):
            raise CaptureError(f"{name or 'The model'} has a backward hook. {HOOK_FIX}")
    results: list[Result] = []
    python = PythonState({"model": model, "loss_fn": inputs.loss_fn})
    with torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with torch_private.fake_tensors():
            state = [stand_in(slot.get(), slot.get().shape) for slot in slots]
            tensors = tuple(map(stand_in, inputs.tensors, inputs.shapes(parts)))
        with _explaining(model):
            # The script's hooks on saved tensors, such as a checkpoint's, are for real ones.
            unhooked = torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x)
            disguised = as_plain_numbers() if free else contextlib.nullcontext()
            with replaced(slots, state), _same_attributes(model), unhooked, disguised:
                flat = _Flat(model, inputs, python, results)
                shapes = (tuple(map(lengths, tensors, inputs.batched())),) if free else None
                program = torch.export.export(flat, tensors, dynamic_shapes=shapes, strict=False)
    python.start_from_now()
    return program, results[-1], python


@contextlib.contextmanager
def _explaining(model: torch.nn.Module) -> Iterator[None]:
    try:
        yield
    except CaptureError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:300]
        raise CaptureError(
            f"{type(model).__name__} could not be captured{_place_of(error, model)} "
            f"({type(error).__name__}: {cause}). "
            "Check that it runs on these inputs, and that neither its control flow nor its "
            "shapes depend on a tensor's values."
        ) from error


def _place_of(error: Exception, model: torch.nn.Module) -> str:
    """The innermost of the model's modules that was running."""
    paths = {id(module): f" in {path}" for path, module in model.named_modules() if path}
    owners = (id(frame.f_locals.get("self")) for frame, _ in traceback.walk_tb(error.__traceback__))
    return next((paths[owner] for owner in reversed(list(owners)) if owner in paths), "")


@contextlib.contextmanager
def _same_attributes(model: torch.nn.Module) -> Iterator[None]:
    """Export leaves copies in place of the modules' lists and dicts, which a script may share."""
    tables = [(vars(module), dict(vars(module))) for module in model.modules()]
    try:
        yield
    finally:
        for table, before in tables:
            table.update(before)


class _SeeData(TorchFunctionMode):
    """Export would take `tensor.data` for a constant, and miss an assignment to it, or a hook."""

    def __init__(self, python: PythonState) -> None:
        super().__init__()
        self._python = python

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.Tensor.register_hook:
            raise CaptureError(f"The model's forward puts a hook on a tensor. {HOOK_FIX}")
        if getattr(func, "__self__", None) is not torch.Tensor.data:
            with self._python.paused():
                return func(*args, **kwargs or {})
        return args[0].detach() if len(args) == 1 else _assign(*args)


@torch.no_grad()
def _assign(old: torch.Tensor, new: torch.Tensor) -> None:
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        raise CaptureError(
            f"The model's forward replaces a {old.dtype} tensor of shape {list(old.shape)} with a "
            f"{new.dtype} one of {list(new.shape)}. Give its buffers fixed shapes and types."
        )
    old.copy_(new.detach())


def _run(
    model: torch.nn.Module, inputs: Inputs, python: PythonState, results: list[Result]
) -> tuple[Any, ...]:
    defaults = default_keywords(model)
    before = {slot: slot.get() for slot in find_slots(model)}
    with _SeeData(python), python.watching():
        output = inputs.call(model, defaults)
    leaves, structure = torch_private.flatten(output)
    for slot, old in before.items():
        if slot.get() is not old:  # As in `self.average = ...`, which export would drop.
            _assign(old, slot.get())
            slot.put(old)
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    for leaf in leaves:
        if not isinstance(leaf, (torch.Tensor, *PLAIN)):
            raise CaptureError(
                f"The model returns a {type(leaf).__name__}. Return tensors, alone or in tuples, "
                "lists, dicts or a ModelOutput. Give a Hugging Face model use_cache=False."
            )
    if function := _custom_backward(tensors):
        with _SeeData(python), python.watching():
            user = _user_of_custom_backward(model, lambda: inputs.call(model, defaults))
        raise CaptureError(
            f"{user} uses {function}, an autograd.Function, whose backward cannot be captured. "
            "Write it with torch's operators, or register it with torch.library.custom_op."
        )
    marked = [torch.Tensor if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
    results.append(Result(marked, structure))
    return (*tensors, *python.stored)


def _custom_backward(outputs: Any, inputs: Any = ()) -> str:
    """Export would keep such a function's forward and drop its backward, without a word."""
    for node in nodes_behind(leaves_in(outputs, torch.Tensor), leaves_in(inputs, torch.Tensor)):
        if isinstance(node, BackwardCFunction) and not torch_private.is_custom_operators(node):
            return type(node).__name__.removesuffix("Backward")
    return ""


def _user_of_custom_backward(model: torch.nn.Module, call: Callable[[], object]) -> str:
    """The innermost module, found by running the model once more."""
    users: list[str] = []

    def note(path: str, module: torch.nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        if not users and _custom_backward(result, (args, kwargs)):
            users.append(path)

    with contextlib.ExitStack() as stack:
        for path, module in model.named_modules():
            hook = module.register_forward_hook(functools.partial(note, path), with_kwargs=True)
            stack.enter_context(hook)
        call()
    return "".join(users) or "The model"
