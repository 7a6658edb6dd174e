"""What takes the place of a model's `forward`, and the torch.compile backend behind it."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn

from ascwfbp.compiler import registry, torch_private
from ascwfbp.compiler.choice import Cut, Settings
from ascwfbp.compiler.graph import CompiledGraph
from ascwfbp.safeguards import neighbours
from ascwfbp.updates.uses import GraphBreak, settle_unless_in_blocks


def install(model: nn.Module, settings: Settings) -> None:
    if torch_private.is_compiled(model) or isinstance(model.forward, CompiledForward):
        raise TypeError("This model is compiled already. Give ascwfbp.compile the plain one.")
    model.forward = CompiledForward(model, model.forward, settings)
    GraphBreak(_tied_heads(model))
    neighbours.note_compiled(model)


def _tied_heads(model: nn.Module) -> list[nn.Module]:
    """Each gets a graph of its own, so that its share of the table's gradient can leave first."""
    tables = {
        id(weight)
        for one in model.modules()
        if isinstance(one, nn.Embedding)
        for weight in one.parameters()
    }
    layers = (one for one in model.modules() if isinstance(one, nn.Linear))
    return [one for one in layers if not tables.isdisjoint(map(id, one.parameters()))]


class Backend:
    """Dynamo keeps its backends, so this one refers to neither the model nor its parameters."""

    def __init__(self) -> None:
        self.graphs: list[CompiledGraph] = []
        self.names: dict[int, str] = {}  # The optimizer's, by each parameter's id.
        self.cuts: Sequence[Cut] = ()
        self.timing = False
        self.mode = "regions"  # Or, while that is faster or on trial, "whole" or "eager".
        self.failure = ""

    def __call__(self, module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        self.graphs.append(CompiledGraph(self, module, inputs))
        return self.graphs[-1].forward

    def start_profile(self, names: dict[int, str]) -> None:
        """Forget the cuts, and time each backward whole."""
        self.names, self.cuts, self.timing, self.mode = names, (), True, "regions"
        for graph in self.graphs:
            graph.program, graph.seconds = None, []

    def fail(self, error: BaseException) -> None:
        lines = str(error).strip().splitlines()
        self.failure = self.failure or f"{type(error).__name__}: {' '.join(lines[:2])[:300]}"
        registry.note_change()


class CompiledForward:
    """The module's own hooks stay outside the graph, and so keep working as they come and go."""

    def __init__(self, model: nn.Module, plain: Callable[..., Any], settings: Settings) -> None:
        self.model, self.settings, self.__wrapped__ = model, settings, plain
        self.backend = Backend()
        self.eager = False
        self.claims: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._compiled = torch_private.compile_apart(plain, self.backend, settings.dynamic)
        registry.add(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or torch_private.is_tracing():
            return self.__wrapped__(*args, **kwargs)
        self._notice_failure()
        if self.eager or self.backend.mode == "eager":
            return self.__wrapped__(*args, **kwargs)
        settle_unless_in_blocks(self.model)
        try:
            with torch_private.hidden_from_our_wrapper():
                result = self._compiled(*args, **kwargs)
        except torch_private.CompileError as error:
            failure = error
        else:
            self._notice_failure()
            return result
        result = self.__wrapped__(*args, **kwargs)  # If the input was at fault, this raises.
        self.backend.fail(failure)
        self._notice_failure()
        return result

    def fall_back(self, where: str, failure: str) -> None:
        if not self.eager:
            self.eager = True
            warnings.warn(
                f"ascwfbp.compile failed{where} ({failure}). Training goes on in eager mode.",
                stacklevel=2,
            )

    def _notice_failure(self) -> None:
        if self.backend.failure:
            self.fall_back("", self.backend.failure)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the model compiles for itself when it is first called."""
        return CompiledForward, (self.model, self.__wrapped__, self.settings)
