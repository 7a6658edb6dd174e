"""Runs a model under a plan on several ranks."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ascwfbp.parallel import outputs, pipeline, randomness
from ascwfbp.parallel.captures import Captures, Ready
from ascwfbp.parallel.facts import FIX, Facts, copies, unregistered
from ascwfbp.parallel.fitting import Fitter
from ascwfbp.parallel.gradients import Gradients
from ascwfbp.parallel.mesh import Mesh
from ascwfbp.parallel.own_forward import Kind, OwnForward
from ascwfbp.parallel.weights import Placed
from ascwfbp.profiler.graph import Captured, Inputs
from ascwfbp.profiler.graph.inputs import default_keywords
from ascwfbp.profiler.graph.slots import Slot, replaced
from ascwfbp.solver.layout.moves import BROADCAST
from ascwfbp.solver.layout.plan import DEFERRED, Plan
from ascwfbp.spread import marks

SAME_SHAPES = (
    "This call runs a generated program, so every rank must make it alike: with batches of one "
    "shape, the same attributes, and the same seeds for what its Python code draws. Pad all ranks' "
    "batches to one length. Or pass plan=data_plan or sharded_plan, which take any lengths where "
    "samples do not depend on each other, with the memory= that report() shows for them."
)
CHECKPOINTING = (
    "This layout ignores the model's activation checkpointing, and keeps all activations, as its "
    "report counts them. The plans data_plan and sharded_plan follow it."
)


class Runtime:
    def __init__(
        self,
        model: torch.nn.Module,
        example: tuple[Inputs, Captured],
        values: Iterable[tuple[Slot, Tensor]],
        plan: Plan,
        mesh: Mesh,
        schedule: str,
        wire: str = "exact",
    ) -> None:
        self._model, self.plan, self.mesh = model, plan, mesh
        self._keywords, fitter = default_keywords(model), Fitter(example[1], plan)
        self.weights = Placed(model, values, plan, fitter.holders, mesh)
        self.gradients = Gradients(self.weights.held, mesh, plan.micro_batches, schedule, wire)
        self._parts = mesh.size if plan.split_batch else 1
        cut = any(max(choice.axes) >= 0 for choice in plan.operators + plan.parameters)
        self._is_whole = not (cut or plan.split_batch or plan.stages > 1)
        self.facts = Facts(model, self.weights.slots, mesh.device)
        self.captures = Captures(model, self.facts, fitter, mesh, self._parts)
        self._summed = {choice.name for choice in plan.parameters if {*choice.axes} == {DEFERRED}}
        self._own: OwnForward | None = None
        if self._summed and not self.weights.is_split:
            self._own = OwnForward(model, self.facts, mesh, plan.split_batch)
        if not self._is_whole:
            self.captures.keep(*example)
        self.runs_own_modules = False  # For the example.
        if self._own is not None and self._own.can_divide(example[0]):
            kind = self._own.kind(example[0], self.facts.of(example[0], shapes=False), example[1])
            self.runs_own_modules = self._suits(kind)
        marks.register(self.weights)

    def forward(self, inputs: Inputs) -> Any:
        if self._is_whole:
            return self._forward_whole(inputs)
        mesh = self.mesh
        if mesh.stages > 1 and torch.is_grad_enabled():
            raise RuntimeError(
                "A pipelined model trains through model.step(inputs, loss_fn). To evaluate it, "
                "call it under torch.no_grad()."
            )
        if self._own is not None and self._own.can_divide(inputs):
            facts = self.facts.of(inputs, shapes=False)
            if self._suits(kind := self._own.kind(inputs, facts)):
                self.gradients.drop_unfinished()
                return self._own.run(inputs, facts, kind, self._call_on_leaves, self.gradients)
        facts = self.facts.of(inputs)
        ready = self.captures.find(inputs, facts)
        state = self.begin(ready, facts, copies(inputs, self.plan.split_batch))
        run = functools.partial(self.run, ready, state, inputs.tensors)
        if mesh.stages == 1:
            shared = [BROADCAST in (at.gradient or ()) for at in ready.program.layout.returned]
            results = outputs.watch(run(()), shared, self._parts, self.gradients, mesh.lockstep)
        else:
            mesh.lockstep.settle()
            results = pipeline.evaluate(ready.program, mesh, run)
            pipeline.share_results(ready.program, mesh, state, 0.0)
        mesh.lockstep.settle()
        return hand_over(ready.captured, inputs, results)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        return self.gradients.no_sync()

    def begin(self, ready: Ready, facts: dict[str, str], alike: dict[str, Tensor]) -> list[Tensor]:
        """Starts comparing the ranks' calls, and returns the state that the program reads."""
        self.captures.use(ready)
        if ready.captured.graph.checkpoints and torch.is_grad_enabled() and self.mesh.lanes.speaks:
            warnings.warn(CHECKPOINTING, stacklevel=2)
        self.gradients.drop_unfinished()
        alike = alike | unregistered(ready.captured)
        facts = facts | {"the digest of the captured operators": ready.digest}
        self._compare(facts, alike, randomness.draw() if ready.is_random else 0)
        return self.weights.state()

    def run(
        self,
        ready: Ready,
        state: list[Tensor],
        inputs: list[Tensor],
        received: Sequence[Tensor],
        micro_batch: int = 0,
    ) -> list[Tensor]:
        program, changed = ready.program, ready.captured.changed_inputs
        inputs = [x.clone() if at in changed else x for at, x in enumerate(inputs)]
        with randomness.drawing(self.mesh.device) as seed_with:

            def reseed(offset: int, on_rows: bool) -> None:
                seed_with(self.mesh.lockstep.settle() + offset + on_rows * micro_batch)

            results = program.run(state, inputs, received, reseed)
        if program.sent:  # Under autocast, the receiver may expect another type.
            results = [x.to(ref.dtype) for x, ref in zip(results, program.sent, strict=True)]
        return results

    def close(self) -> None:
        self.gradients.close()
        self.mesh.lanes.close()

    def _suits(self, kind: Kind) -> bool:
        """Whether the plan is data parallel for this call, which needs no program then."""
        trained = (part.slot for part in self.weights.held if part.slot.get().requires_grad)
        is_summed = all(s.name in self._summed or s.name not in kind.read for s in trained)
        # What the forward stores is the whole batch's, unless each rank has its own, as under DDP.
        stores = kind.captured.effects.accumulate and not self.plan.split_batch
        return is_summed and not (kind.mixer or stores)

    def _call_on_leaves(self, inputs: Inputs) -> tuple[Any, str]:
        self.weights.state()
        slots, leaves = zip(*((part.slot, part.leaf) for part in self.weights.held), strict=True)
        with replaced(slots, leaves):
            return inputs.call(self._model, self._keywords), ""

    def _forward_whole(self, inputs: Inputs) -> Any:
        """With nothing split, the model's own forward is the program."""
        device, lockstep = self.mesh.device, self.mesh.lockstep
        plain = [leaf for leaf in inputs.leaves if not isinstance(leaf, Tensor)]
        facts = {"the list of plain inputs": str(plain)}
        self._compare(facts, copies(inputs, False), randomness.next_draw())
        with randomness.seeded(device, lockstep.settle()):
            result = inputs.call(self._model, self._keywords)
        return outputs.watch_whole(result, lockstep)

    def _compare(self, facts: dict[str, str], alike: dict[str, Tensor], seed: int) -> None:
        """Rank 0's seed travels with the digest."""
        facts = {
            "the call": "forward",
            **facts,
            "recording gradients": str(torch.is_grad_enabled()),
        }
        fix = SAME_SHAPES if self.plan.split_batch else FIX
        self.mesh.lockstep.begin(facts, alike, fix, seed if self.mesh.lanes.rank == 0 else 0)


def hand_over(captured: Captured, inputs: Inputs, results: list[Tensor]) -> Any:
    """What the model returns. Its changes to its inputs reach the caller's tensors."""
    count = len(results) - len(captured.changed_inputs)
    for at, value in zip(captured.changed_inputs, results[count:], strict=True):
        inputs.tensors[at].copy_(value)
    return captured.result.holding(results[:count])
