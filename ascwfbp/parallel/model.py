"""The module that `parallelize` returns."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from ascwfbp.parallel import pretrained
from ascwfbp.parallel.planning import Planned
from ascwfbp.parallel.runtime import Runtime
from ascwfbp.parallel.sharded import ShardedRuntime
from ascwfbp.parallel.starting import Start
from ascwfbp.parallel.stepping import Stepper
from ascwfbp.parallel.torch_private import has_call_hooks, share_contents
from ascwfbp.profiler.graph import Inputs
from ascwfbp.profiler.graph.inputs import default_keywords
from ascwfbp.solver.layout import Machine, Plan
from ascwfbp.solver.layout.graph import Graph
from ascwfbp.spread import clipping


class Parallel(torch.nn.Module):
    """It has the model's own modules, parameters and attributes, under their own names.

    All ranks must make each call. A lone rank has no runtime, and just runs the model.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        planned: Planned,
        start: Start,
        runtime: Runtime | ShardedRuntime | None,
    ) -> None:
        super().__init__()
        self.training = model.training
        self._planned, self._start, self._runtime = planned, start, runtime
        self._stepper = None
        if isinstance(runtime, Runtime) and planned.plan.stages > 1:
            self._stepper = Stepper(runtime)
        self._keywords = default_keywords(model)
        vars(self)["_model"] = model  # Not as a child, which would prefix every name.
        share_contents(self, model)
        if runtime is not None:
            weights = runtime.weights
            self.register_load_state_dict_pre_hook(  # type: ignore[no-untyped-call]
                lambda _, state, prefix, *rest: weights.cut_up(state, prefix)
            )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_model" not in vars(self):
            raise AttributeError(name)
        model, runtime = vars(self)["_model"], self._runtime
        found = getattr(model, name)
        if runtime is None or not runtime.weights.is_split:
            return found
        if name == "generate":
            given = model, runtime.weights, runtime.mesh, self._planned
            return functools.partial(pretrained.generate, *given)
        if name == "save_pretrained":
            state = self.full_state_dict
            return functools.partial(pretrained.save_pretrained, model, state, runtime.mesh)
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        """The forward reads the model's attributes, so that is where they go."""
        model = vars(self).get("_model")
        is_own = model is None or name in vars(self) or hasattr(type(self), name)
        if is_own:
            super().__setattr__(name, value)
        if model is not None and (not is_own or (name in vars(model) and name[0] != "_")):
            setattr(model, name, value)

    def __delattr__(self, name: str) -> None:
        if name in vars(self):
            super().__delattr__(name)
        else:
            delattr(self._model, name)

    def __getstate__(self) -> Any:
        raise TypeError("A parallel model cannot be copied or pickled. Save full_state_dict().")

    @property
    def plan(self) -> Plan:
        """`plan.save(path)` keeps it for `parallelize(plan=path)`."""
        return self._planned.plan

    @property
    def graph(self) -> Graph:
        return self._planned.graph

    @property
    def machine(self) -> Machine | None:
        """The speeds that were measured for the plan, if any were."""
        return self._planned.machine

    def report(self) -> str:
        """Each layer's layout, bytes and memory, beside data parallelism and an expert's layout."""
        return self._planned.report()

    def train(self, mode: bool = True) -> Parallel:
        self._model.train(mode)
        self.training = mode
        return self

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = Inputs.of(args, kwargs)
        self._start.require_sure()
        if self._runtime is None:
            return inputs.call(self._model, self._keywords)
        return self._runtime.forward(inputs)

    def step(self, inputs: Any, loss_fn: Callable[..., Any], target: Any = None) -> torch.Tensor:
        """Forward and backward under any plan, and the only way to train a pipelined one.

        `inputs` are as `example_inputs`. The loss is `loss_fn(output)`, or `loss_fn(output,
        target)`. Returns it, for the whole batch.
        """
        if not torch.is_grad_enabled():
            raise RuntimeError("step() runs backward. Under no_grad(), call the model instead.")
        given, targets = Inputs.read(inputs), () if target is None else (target,)
        if self._stepper is None or self._runtime is None:
            loss: torch.Tensor = loss_fn(given.call(self, {}), *targets)
            loss.backward()
            return loss.detach()
        if has_call_hooks(self):
            raise RuntimeError(
                "A pipeline's step() would skip the hooks on what parallelize() has returned. "
                "Register them on the model that it was given."
            )
        self._start.require_sure()
        total = self._stepper.step(given, loss_fn, targets)
        return torch.tensor(total, device=self._runtime.mesh.device)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """As DDP's: backward passes inside leave their sums to the next one outside."""
        return self._runtime.no_sync() if self._runtime else contextlib.nullcontext()

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """As torch's function, but with a deadline, and the norm is always a plain tensor."""
        if not float(norm_type) > 0:
            raise ValueError(f"norm_type is {norm_type!r}. Give a number above 0, or inf.")
        parameters = list(self.parameters())
        if self._runtime is None or not parameters:
            return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)
        return clipping.clip(parameters, float(max_norm), float(norm_type))

    def full_state_dict(self) -> dict[str, Any]:
        """Whole CPU copies on every rank, which the plain model and any layout can load."""
        state: dict[str, Any] = self._model.state_dict()
        parts = self._runtime.weights.parts if self._runtime else {}
        if self._runtime:
            self._runtime.weights.meet_to_gather()
        copies: dict[int, torch.Tensor] = {}
        for name, value in state.items():
            if self._runtime and name in parts:
                if id(parts[name]) not in copies:
                    copies[id(parts[name])] = self._runtime.weights.whole(parts[name])
                state[name] = copies[id(parts[name])]
            elif isinstance(value, torch.Tensor):
                state[name] = value.to("cpu", copy=True)
        return state

    def close(self) -> None:
        """Free the connections now, without waiting for the end of the script."""
        if self._runtime is not None:
            self._runtime.close()
