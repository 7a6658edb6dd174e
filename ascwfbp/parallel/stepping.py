"""Trains a pipeline on one batch: in micro-batches where they add up to it, and else whole."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ascwfbp.parallel import groups, pipeline
from ascwfbp.parallel.captures import Ready, code_of
from ascwfbp.parallel.facts import FIX, copies
from ascwfbp.parallel.outputs import LOSS_FIX
from ascwfbp.parallel.runtime import Runtime, hand_over
from ascwfbp.profiler.graph import CaptureError, Inputs
from ascwfbp.profiler.walks import nodes_behind
from ascwfbp.spread import clipping

OUTSIDE = (
    "{} depends on a parameter by a way outside the model's forward, and only one stage of the "
    "pipeline would get that gradient. Move that part into the model."
)


class Stepper:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._mesh = runtime, runtime.mesh
        self._group = groups.pipeline_group(runtime.mesh)
        self._pipeline: tuple[Ready, pipeline.Pipeline] | None = None
        self._uncut: set[tuple[str, object]] = set()
        clipping.help_torch()

    def step(self, inputs: Inputs, loss_fn: Callable[..., Any], targets: Sequence[Any]) -> float:
        runtime, mesh, joint = self._runtime, self._mesh, inputs.with_loss(loss_fn, targets)
        if any(
            x.grad_fn or (isinstance(x, torch.nn.Parameter) and x.requires_grad)
            for x in joint.tensors
        ):
            raise ValueError(OUTSIDE.format("An input or the target"))
        if (ready := self._cut(joint)) is None:
            ready = runtime.captures.find(inputs, runtime.facts.of(inputs))
        state = runtime.begin(ready, {}, {})
        mesh.lockstep.settle()
        given = joint.tensors[: len(ready.captured.code.inputs)]
        batches = ready.batches.inputs(state, given, mesh.device) if ready.batches else [given]
        if self._pipeline is None or self._pipeline[0] is not ready:
            self._pipeline = (
                ready,
                pipeline.Pipeline(ready.program, mesh, self._group, len(batches)),
            )
        stages, turns, losses, strays = self._pipeline[1], iter(enumerate(batches)), [], []

        def run(received: Sequence[Tensor]) -> list[Tensor]:
            number, tensors = next(turns)
            results = runtime.run(ready, state, tensors, received, number)
            if mesh.stage < mesh.stages - 1:
                return results
            loss = hand_over(ready.captured, inputs, results)
            if ready.batches is None:
                loss = loss_fn(loss, *targets)
                strays.append(_reaches_a_parameter(loss, [*results, *given]))
            losses.append(loss.detach().double())
            return [loss.reshape(()).to(stages.loss_dtype)]

        stages.step(run)
        runtime.gradients.finish()
        loss = pipeline.share_results(ready.program, mesh, state, float(sum(losses)))
        if ready.batches is None:  # The ranks' code for the loss has not been compared.
            mine = torch.tensor(float(losses[0]) if losses else loss, device="cpu")
            if mesh.lockstep.check({}, {"the loss": mine}, LOSS_FIX, any(strays)):
                raise ValueError(OUTSIDE.format("The loss"))
            for at in ready.captured.changed_inputs:
                mesh.lanes.broadcast_into(
                    given[at].detach(), mesh.lanes.size - 1, "Sharing an input"
                )
        return loss

    def _cut(self, joint: Inputs) -> Ready | None:
        """A collective. It takes the most micro-batches that divide the batch, up to the plan's."""
        runtime = self._runtime
        count = max(n for n in range(1, runtime.plan.micro_batches + 1) if joint.batch % n == 0)
        facts, ready, reason = runtime.facts.of(joint), None, "Another rank cannot cut it."
        kind = repr(facts), code_of(joint.loss_fn)
        if tried := count > 1 and kind not in self._uncut:
            try:
                ready = runtime.captures.find(joint, facts, count)
            except CaptureError as error:
                reason = str(error)
        facts = {"the call": "step", **facts}
        able = self._mesh.lockstep.check(facts, copies(joint, False), FIX, ready is not None)
        if able == self._mesh.lanes.size:
            return ready
        if tried:
            self._uncut.add(kind)
            warnings.warn(
                "This step runs as one micro-batch, which is slower and takes more memory than "
                f"planned, since several would not give the whole batch's result. {reason}",
                stacklevel=4,
            )
        return None


def _reaches_a_parameter(loss: Tensor, ends: Sequence[Tensor]) -> bool:
    """Other than through these tensors."""
    leaves = (node.variable for node in nodes_behind([loss], ends) if hasattr(node, "variable"))
    return any(all(leaf is not end for end in ends) for leaf in leaves)
