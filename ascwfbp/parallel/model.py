"""The module that `parallelize` returns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ascwfbp.parallel.planning import Planned
from ascwfbp.parallel.runtime import Runtime
from ascwfbp.parallel.torch_private import share_contents
from ascwfbp.profiler.graph import Inputs
from ascwfbp.profiler.graph.inputs import default_keywords
from ascwfbp.solver.layout import Machine, Plan
from ascwfbp.solver.layout.graph import Graph


class Parallel(torch.nn.Module):
    """It has the model's own modules, parameters and attributes, under their own names.

    All ranks must make each call. A lone rank has no runtime, and just runs the model.
    """

    def __init__(self, model: torch.nn.Module, planned: Planned, runtime: Runtime | None) -> None:
        super().__init__()
        self.training = model.training
        self._planned, self._runtime = planned, runtime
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
        return getattr(vars(self)["_model"], name)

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
        return self._forward(Inputs.of(args, kwargs))

    def step(self, inputs: Any, loss_fn: Callable[..., Any], target: Any = None) -> torch.Tensor:
        """Forward and backward under any plan, and the only way to train a pipelined one.

        `inputs` are as `example_inputs`. The loss is `loss_fn(output)`, or `loss_fn(output,
        target)`, and should be a mean. Returns its mean over the micro-batches.
        """
        if not torch.is_grad_enabled():
            raise RuntimeError("step() runs backward. Under no_grad(), call the model instead.")
        given, targets = Inputs.read(inputs), Inputs.of(() if target is None else (target,), {})
        if self._runtime is None or self.plan.stages == 1:
            loss: torch.Tensor = loss_fn(self._forward(given), *targets.arguments[0])
            loss.backward()
            return loss.detach()
        if targets.tensors and targets.batch != given.batch:
            raise ValueError(
                f"The inputs have {given.batch} rows but the target has {targets.batch}. Both "
                "must have the batch as their first dimension, to be cut into micro-batches."
            )
        mean = self._runtime.pipelined_step(
            given, lambda output, a, b: loss_fn(output, *targets.rows(a, b).arguments[0])
        )
        return torch.tensor(mean, device=self._runtime.mesh.device)

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """As torch's function, which in a pipeline would see only one stage's gradients."""
        if not float(norm_type) > 0:
            raise ValueError(f"norm_type is {norm_type!r}. Give a number above 0, or inf.")
        if self._runtime is None:
            return torch.nn.utils.clip_grad_norm_(self.parameters(), max_norm, norm_type)
        return self._runtime.gradients.clip(max_norm, float(norm_type))

    def full_state_dict(self) -> dict[str, Any]:
        """Whole CPU copies on every rank, which the plain model and any layout can load."""
        state: dict[str, Any] = self._model.state_dict()
        parts = self._runtime.weights.parts if self._runtime else {}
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

    def _forward(self, inputs: Inputs) -> Any:
        if self._runtime is None:
            return inputs.call(self._model, self._keywords)
        return self._runtime.forward(inputs)
