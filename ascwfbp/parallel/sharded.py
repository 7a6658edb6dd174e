"""Runs a model under a fully sharded plan."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch

from ascwfbp.compat.torch_private import backward_id
from ascwfbp.parallel.collector import Collector
from ascwfbp.parallel.facts import Facts
from ascwfbp.parallel.hooks import accumulate
from ascwfbp.parallel.mesh import Mesh
from ascwfbp.parallel.own_forward import Kind, OwnForward
from ascwfbp.parallel.shards import Shards
from ascwfbp.profiler.graph import Inputs
from ascwfbp.profiler.graph.inputs import default_keywords
from ascwfbp.spread import marks


class ShardedRuntime(Collector):
    """A batch that the ranks cannot run apart runs whole on each, if each has it."""

    def __init__(
        self, model: torch.nn.Module, shards: Shards, mesh: Mesh, split_batch: bool
    ) -> None:
        self._model, self.weights, self.mesh, self._split = model, shards, mesh, split_batch
        self._keywords = default_keywords(model)
        self._facts = Facts(model, shards.slots, mesh.device)
        self._own = OwnForward(model, self._facts, mesh, split_batch)
        super().__init__()
        marks.register(shards)

    def forward(self, inputs: Inputs) -> Any:
        if backward_id() != -1:
            raise RuntimeError(
                "A fully sharded model cannot be called during backward. Do not checkpoint it as a "
                "whole: with memory=, its plan recomputes blocks where it must."
            )
        self.drop_unfinished()
        self.weights.rest()
        facts = self._facts.of(inputs, shapes=False)
        return self._own.run(inputs, facts, self._kind(inputs, facts), self._call, self)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """There is no room for whole gradients, so every pass is summed."""
        return contextlib.nullcontext()

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for parameter in self.weights.parameters if parameter.requires_grad]

    def begin(self) -> None:
        super().begin()
        self.weights.show_gathered()

    @torch.no_grad()
    def finish(self) -> None:
        self.weights.sums.finish()
        for parameter, grad in self._ended().items():
            if grad is not None:
                accumulate(parameter, [grad])

    def close(self) -> None:
        super().close()
        self.mesh.lanes.close()

    def _abandon(self) -> None:
        self.weights.abandon()

    def _kind(self, inputs: Inputs, facts: dict[str, str]) -> Kind | None:
        if not self._own.can_divide(inputs):
            return None
        with self.weights.bypassed():
            kind = self._own.kind(inputs, facts)
        if kind.mixer and self._split:
            raise ValueError(
                f"In this call, {kind.mixer} may need the other ranks' samples, which a fully "
                "sharded plan does not send. Leave split_batch out, or pass another plan=, such "
                "as expert_plan."
            )
        return None if kind.mixer else kind

    def _call(self, inputs: Inputs) -> tuple[Any, str]:
        self.mesh.lockstep.settle()
        return self.weights.run(functools.partial(inputs.call, self._model, self._keywords))
