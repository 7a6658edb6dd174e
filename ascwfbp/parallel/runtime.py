"""Runs a model under a plan on several ranks."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ascwfbp.parallel import outputs, pipeline, randomness
from ascwfbp.parallel.captures import Captures, Ready
from ascwfbp.parallel.fitting import Fitter
from ascwfbp.parallel.gradients import Gradients
from ascwfbp.parallel.mesh import Mesh
from ascwfbp.parallel.weights import Weights
from ascwfbp.profiler.graph import Captured, Inputs
from ascwfbp.profiler.graph.inputs import default_keywords
from ascwfbp.profiler.graph.slots import Slot
from ascwfbp.solver.layout.moves import BROADCAST, share
from ascwfbp.solver.layout.plan import Plan
from ascwfbp.spread import marks
from ascwfbp.spread.marks import Kind, Mark

FIX = (
    "Every rank must call the model alike: with the same whole batch, the same attributes, and the "
    "same seeds for what its Python code draws. To give each rank a batch of its own, of equal "
    "size, pass split_batch=True."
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
        self.weights = Weights(values, plan, fitter.holders, mesh)
        self.gradients = Gradients(self.weights.held, mesh, plan.micro_batches, schedule, wire)
        self._parts = mesh.size if plan.split_batch else 1
        cut = any(max(choice.axes) >= 0 for choice in plan.operators + plan.parameters)
        self._is_whole = not (cut or plan.split_batch or plan.stages > 1)
        self.captures = Captures(model, self.weights.slots, fitter, mesh, self._parts)
        if not self._is_whole:
            self.captures.keep(*example)
        marks.register(self)

    def forward(self, inputs: Inputs) -> Any:
        if self._is_whole:
            return self._forward_whole(inputs)
        mesh = self.mesh
        if mesh.stages > 1 and torch.is_grad_enabled():
            raise RuntimeError(
                "A pipelined model trains through model.step(inputs, loss_fn). To evaluate it, "
                "call it under torch.no_grad()."
            )
        facts = self.captures.facts(inputs)
        ready = self.captures.find(inputs, facts)
        state = self.begin(ready, facts, self.copies(inputs))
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

    def copies(self, inputs: Inputs) -> dict[str, Tensor]:
        """The inputs that all ranks must pass alike."""
        pairs = enumerate(zip(inputs.tensors, inputs.batched(), strict=True))
        return {f"input {at}": x for at, (x, rows) in pairs if not (rows and self.plan.split_batch)}

    def begin(self, ready: Ready, facts: dict[str, str], copies: dict[str, Tensor]) -> list[Tensor]:
        """Starts comparing the ranks' calls, and returns the state that the program reads."""
        self.captures.use(ready)
        self.gradients.drop_unfinished()
        constants = enumerate(ready.captured.code.constants.values())
        copies = copies | {f"unregistered tensor {at} (make it a buffer)": x for at, x in constants}
        facts = facts | {"the digest of the captured operators": ready.digest}
        self._compare(facts, copies, randomness.draw() if ready.is_random else 0)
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

    def marks(self) -> list[Mark]:
        mesh, parts, found = self.mesh, self.weights.parts, []
        for name, parameter in self._model.named_parameters():
            kind = Kind.DTENSOR if isinstance(parameter, DTensor) else Kind.COPY
            copies: float = mesh.lanes.size
            if (part := parts.get(name)) is not None:
                copies = len(part.stages) * mesh.size * share(mesh.sizes, part.labels)
            kind = Kind.PART if mesh.stages > 1 else kind
            found.append(Mark(parameter, kind, copies, mesh.lockstep))
        return found

    def close(self) -> None:
        self.gradients.close()
        self.mesh.lanes.close()

    def _forward_whole(self, inputs: Inputs) -> Any:
        """With nothing split, the model's own forward is the program."""
        device, lockstep = self.mesh.device, self.mesh.lockstep
        plain = [leaf for leaf in inputs.leaves if not isinstance(leaf, Tensor)]
        facts = {"the list of plain inputs": str(plain)}
        self._compare(facts, self.copies(inputs), randomness.next_draw())
        with randomness.drawing(device) as reseed:
            reseed(lockstep.settle())
            seeded = randomness.states(device)
            result = inputs.call(self._model, self._keywords)
            is_random = not all(map(torch.equal, seeded, randomness.states(device)))
        if is_random:
            randomness.draw()
        return outputs.watch_whole(result, lockstep)

    def _compare(self, facts: dict[str, str], copies: dict[str, Tensor], seed: int) -> None:
        """Rank 0's seed travels with the digest."""
        facts = {
            "the call": "forward",
            **facts,
            "recording gradients": str(torch.is_grad_enabled()),
        }
        self.mesh.lockstep.begin(facts, copies, FIX, seed if self.mesh.lanes.rank == 0 else 0)


def hand_over(captured: Captured, inputs: Inputs, results: list[Tensor]) -> Any:
    """What the model returns. Its changes to its inputs reach the caller's tensors."""
    count = len(results) - len(captured.changed_inputs)
    for at, value in zip(captured.changed_inputs, results[count:], strict=True):
        inputs.tensors[at].copy_(value)
    return captured.result.holding(results[:count])
