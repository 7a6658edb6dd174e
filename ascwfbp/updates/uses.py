"""Learns which module's forward must wait for each parameter, and when it comes."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ascwfbp.compat import devices, torch_private
from ascwfbp.profiler.recorder import Recorder
from ascwfbp.updates import tripwire
from ascwfbp.updates.blocks import blocks_of

LEARNING_STEPS = 2
GRAPHS_PER_BLOCK = 8  # Dynamo's limit for a function. Blocks share theirs, but may differ.

_live: weakref.WeakSet[Uses] = weakref.WeakSet()


class _BeforeForward:
    def __init__(self, modules: list[nn.Module]) -> None:
        self.remove = torch_private.hook_before_forward(modules, self)

    def __reduce__(self) -> tuple[Any, ...]:
        """In a copy or a pickle of the model it becomes `{}.get`, which hands `args` back."""
        return getattr, ({}, "get")


class Hook(_BeforeForward):
    """Calls back before the forward of any of some modules, until it is removed."""

    def __init__(self, modules: list[nn.Module], callback: Callable[[], object]) -> None:
        self._callback = callback
        super().__init__(modules)

    @torch_private.never_compiled
    def __call__(self, module: nn.Module, args: Any) -> None:
        if not torch.compiler.is_compiling():
            _call_uncompiled(self._callback)


@torch_private.outside_compiler
def _call_uncompiled(callback: Callable[[], object]) -> None:
    callback()


class GraphBreak(_BeforeForward):
    """Dynamo then runs the module's other hooks, and compiles its forward by itself."""

    @torch_private.never_compiled
    def __call__(self, module: nn.Module, args: Any) -> None:
        torch_private.break_graph()


def settle_unless_in_blocks(model: nn.Module) -> None:
    """Before compiled code runs. A block that is compiled by itself waits for its own weights."""
    if not any(model in uses.split for uses in _live):
        tripwire.settle(model.parameters())


class Uses:
    """A parameter's guards are the modules that hold it.

    For one that was not seen to run, such as attention's `out_proj` or the inside of a compiled
    or scripted module, the nearest around it that did run stands in. A parameter that is left
    without a guard is updated inside `step()`.
    """

    def __init__(
        self, model: nn.Module, compiled: Callable[[], list[nn.Module]], warns: bool
    ) -> None:
        self.guards: dict[int, list[nn.Module]] = {}  # By the parameter's id. Replaced on a change.
        self.encoders: list[nn.Module] = []  # torch's own, of those that were seen to run.
        self.split: set[nn.Module] = set()  # Compiled, and known to be guarded by their blocks.
        self._model, self._compiled, self._warns = model, compiled, warns
        self._hooks: list[Hook] = []
        self._recorder: Recorder | None = None
        self._called: set[int] = set()
        self._streams: set[object] = set()
        self._steps_left = 0
        self._blocks: dict[nn.Module, GraphBreak] = {}  # Of a model that is compiled as a whole.
        self._has_new_blocks = False
        _live.add(self)

    def was_compiled(self, module: nn.Module) -> None:
        """It may be the model, a part of it, a module around it, or none of these."""
        for block in blocks_of(self._model, module):
            if block not in self._blocks:
                self._blocks[block], self._has_new_blocks = GraphBreak([block]), True
                torch_private.allow_graphs(GRAPHS_PER_BLOCK * len(self._blocks))

    def learn(self) -> None:
        """Begins after a step, so that a copy of the model made during set-up has no hooks."""
        self._unhook()
        self.guards, self._recorder, self._steps_left = {}, None, LEARNING_STEPS
        self._called, self._streams, self._has_new_blocks = set(), set(), False
        compiled = self._compiled()
        self.split = {whole for whole in compiled if self._blocks.keys() & set(whole.modules())}
        graphs = [*(whole for whole in compiled if whole not in self.split), *self._blocks]
        traced = {id(m) for whole in graphs for m in whole.modules() if m is not whole}
        self._hooks = [
            Hook([module], functools.partial(self._note_call, id(module)))
            for module in self._model.modules()
            if not isinstance(module, torch.jit.ScriptModule) and id(module) not in traced
        ]

    def step_ended(self, recorder: Recorder | None, parameters: Mapping[str, torch.Tensor]) -> None:
        if self._has_new_blocks:
            return self.learn()
        self._steps_left -= 1
        if self._steps_left == 0:
            self._unhook()
            self.guards = self._find_guards()
            ran = (module for module in self._model.modules() if id(module) in self._called)
            self.encoders = [module for module in ran if isinstance(module, nn.TransformerEncoder)]
            if len(self._streams) > 1:  # An update on one stream would race with a use on another.
                self.guards = {}
                self._warn("the forward runs on several CUDA streams.")
            elif not self.guards:
                self._warn(
                    "no module with parameters was seen to run. Call modules as module(x), and "
                    "compile the model, not a function around it."
                )
        if self._steps_left <= 0 and recorder is not self._recorder:
            self._unhook()
            self._recorder = recorder
            if recorder is not None:
                self._hooks = list(self._timers(recorder, parameters))

    def close(self) -> None:
        self._unhook()
        self.split = set()
        while self._blocks:
            self._blocks.popitem()[1].remove()

    def _warn(self, reason: str) -> None:
        if self._warns:
            warnings.warn(f"overlap= has no effect, since {reason}", stacklevel=3)

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _note_call(self, module_id: int) -> None:
        self._called.add(module_id)
        self._streams.add(devices.current_stream())

    def _find_guards(self) -> dict[int, list[nn.Module]]:
        guards: dict[int, list[nn.Module]] = {}
        unguarded = set()
        stack: list[tuple[nn.Module, nn.Module | None]] = [(self._model, None)]
        while stack:
            module, guard = stack.pop()
            guard = module if id(module) in self._called else guard
            stack += [(child, guard) for child in module.children()]
            for parameter in module.parameters(recurse=False):
                if guard is None or not tripwire.can_arm(parameter):
                    unguarded.add(id(parameter))
                else:
                    guards.setdefault(id(parameter), []).append(guard)
        return {key: modules for key, modules in guards.items() if key not in unguarded}

    def _timers(self, recorder: Recorder, parameters: Mapping[str, torch.Tensor]) -> Iterator[Hook]:
        names: dict[nn.Module, list[str]] = {}
        for name, parameter in parameters.items():
            for module in self.guards.get(id(parameter), ()):
                names.setdefault(module, []).append(name)
        for module, held in names.items():
            yield Hook([module], functools.partial(recorder.parameters_needed, held))
