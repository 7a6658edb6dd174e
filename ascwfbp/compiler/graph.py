"""One graph from Dynamo: its forward compiled whole, and its backward whole or in regions."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from ascwfbp.compat import devices
from ascwfbp.compiler import gates, torch_private
from ascwfbp.compiler.backward import Backward
from ascwfbp.compiler.regions import Program, compile_regions
from ascwfbp.compiler.torch_private import Boxed

if TYPE_CHECKING:
    from ascwfbp.compiler.forward import Backend


class CompiledGraph:
    def __init__(self, backend: Backend, module: fx.GraphModule, inputs: list[Any]) -> None:
        self.backward: Backward | None = None  # None until it first runs, or if it cannot be cut.
        self.program: Program | None = None
        self.seconds: list[float] = []  # Of each whole backward, while they are timed.
        self._backend = backend
        self._identities = [id(value) for value in inputs]
        tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
        self._devices = {tensor.device for tensor in tensors if tensor.is_cuda}
        self._can_cut = all(type(t) in (torch.Tensor, torch.nn.Parameter) for t in tensors)
        self._forward = torch_private.compile_with(module, inputs, self._compile_pass)

    def forward(self, *inputs: Any) -> Any:
        if self.program is None or self._backend.mode != "regions":
            return self._forward(*inputs)
        return self._forward(*gates.behind_gates(inputs, self.program.gradients))

    def names(self) -> dict[int, str]:
        """Of the inputs that the optimizer trains, by position."""
        known = self._backend.names
        return {i: known[key] for i, key in enumerate(self._identities) if key in known}

    def cut(self) -> Iterator[None]:
        """Compile the backend's choice, pausing after each region."""
        if self.backward is None:
            return
        try:
            regions = self.backward.regions_for(self._backend.cuts, self.names())
            if len(regions) > 1:
                self.program = yield from compile_regions(self.backward, regions)
        except torch_private.NewGuardError:
            return  # The whole backward is still right for every size.
        except Exception as error:
            self._backend.fail(error)

    def _compile_pass(self, module: fx.GraphModule, inputs: list[Any], **options: Any) -> Any:
        untouched = torch_private.portable_copy(module)
        try:
            whole = torch_private.compile_pass(module, inputs, **options)
        except Exception as error:
            self._backend.fail(error)
            return torch_private.boxed(lambda arguments: untouched(*arguments))
        count = len(self._identities)
        if not options.get("is_backward"):
            self._can_cut = self._can_cut and torch_private.leaves_inputs_alone(count)
            return whole
        if self._can_cut:
            self.backward = Backward.of(untouched, inputs, count)
            list(self.cut())
        return torch_private.boxed(functools.partial(self._run_backward, whole))

    def _run_backward(self, whole: Boxed, arguments: list[Any]) -> Sequence[Any]:
        if gates.hand_over(self.program, arguments):
            return [None] * len(self._identities)
        if not self._backend.timing:
            return whole(arguments)
        began = self._now()
        gradients = whole(arguments)
        self.seconds.append(self._now() - began)
        return gradients

    def _now(self) -> float:
        for device in self._devices:
            devices.synchronize(device)
        return time.perf_counter()
