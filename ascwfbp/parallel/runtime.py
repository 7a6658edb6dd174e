"""Runs a model under a plan on several ranks."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ascwfbp.parallel import groups, pipeline
from ascwfbp.parallel.fitting import Fitter
from ascwfbp.parallel.gradients import Gradients
from ascwfbp.parallel.mesh import Mesh
from ascwfbp.parallel.program import Program
from ascwfbp.parallel.randomness import Randomness
from ascwfbp.parallel.weights import Weights
from ascwfbp.profiler.graph import Captured, Inputs, capture
from ascwfbp.profiler.graph.inputs import default_keywords
from ascwfbp.profiler.graph.slots import Slot
from ascwfbp.solver.layout.moves import BROADCAST
from ascwfbp.solver.layout.plan import Plan

KEPT_PROGRAMS = 64
Loss = Callable[[Any, int, int], Tensor]  # From an output, and the rows of the batch that it has.


class Runtime:
    """There is a program for each kind of call: its shapes, its modes and what is frozen."""

    def __init__(
        self,
        model: torch.nn.Module,
        example: tuple[Inputs, Captured],
        values: Iterable[tuple[Slot, Tensor]],
        plan: Plan,
        mesh: Mesh,
        seed: int,
        schedule: str,
    ) -> None:
        self._model, self._plan, self.mesh = model, plan, mesh
        self._modules, self._keywords = list(model.modules()), default_keywords(model)
        self._fitter = Fitter(example[1], plan)
        self.weights = Weights(values, plan, self._fitter.holders, mesh)
        self.gradients = Gradients(self.weights.held, mesh, plan.micro_batches, schedule)
        self._randomness = Randomness(seed, mesh.device)
        self._group = groups.pipeline_group(mesh) if plan.stages > 1 else None
        self._parts = mesh.size if plan.split_batch else 1
        cut = any(max(choice.axes) >= 0 for choice in plan.operators + plan.parameters)
        self._is_whole = not (cut or plan.split_batch or plan.stages > 1)
        self._example = (self._facts(example[0]), example[1])
        self._programs: dict[str, Program] = {}
        self._pipeline: tuple[Program, int, pipeline.Pipeline] | None = None

    def forward(self, inputs: Inputs) -> Any:
        if self._is_whole:
            return self._forward_whole(inputs)
        program, state = self._begin(inputs, inputs), self.weights.state()
        run = functools.partial(self._run, program, state, inputs.tensors)
        if self.mesh.stages == 1:
            # A gradient that differs between the ranks is one term of their losses' mean.
            shared = [BROADCAST in (place.gradient or ()) for place in program.layout.returned]
            scales = [1 if is_shared else 1 / self._parts for is_shared in shared]
            outputs = list(map(self.gradients.watch, run(()), scales))
        elif torch.is_grad_enabled():
            raise RuntimeError(
                "A pipelined model trains through model.step(inputs, loss_fn). To evaluate it, "
                "call it under torch.no_grad()."
            )
        else:
            outputs = pipeline.evaluate(program, self.mesh, run)
        self.mesh.lockstep.settle()
        return program.layout.captured.result.holding(outputs)

    def pipelined_step(self, inputs: Inputs, loss_of: Loss) -> float:
        """A batch that the plan's micro-batches do not divide takes the most that do."""
        mesh, batch = self.mesh, inputs.batch
        count = max(n for n in range(1, self._plan.micro_batches + 1) if batch % n == 0)
        rows = batch // count
        program, state = self._begin(inputs, inputs.rows(0, rows)), self.weights.state()
        mesh.lockstep.settle()
        if self._pipeline is None or self._pipeline[:2] != (program, count):
            self._pipeline = program, count, pipeline.Pipeline(program, mesh, self._group, count)
        starts, losses = iter(range(0, batch, rows)), []

        def run(received: Sequence[Tensor]) -> list[Tensor]:
            start = next(starts)
            results = self._run(program, state, inputs.rows(start, start + rows).tensors, received)
            if mesh.stage < mesh.stages - 1:
                return results
            output = program.layout.captured.result.holding(results)
            loss = loss_of(output, start, start + rows).reshape(()) / count
            losses.append(loss.detach())
            return [loss]

        self._pipeline[2].step(run)
        self.gradients.finish()
        return pipeline.share_results(program, mesh, state, float(sum(losses)))

    def close(self) -> None:
        self.gradients.close()
        self.mesh.lanes.close()

    def _forward_whole(self, inputs: Inputs) -> Any:
        """With nothing split, the model's own forward is the program."""
        self.mesh.lockstep.begin({}, inputs.tensors, sends=False)
        self.mesh.lockstep.settle()
        with self._randomness.drawing() as reseed:
            reseed(0)
            return inputs.call(self._model, self._keywords)

    def _run(
        self,
        program: Program,
        state: list[Tensor],
        inputs: list[Tensor],
        received: Sequence[Tensor],
    ) -> list[Tensor]:
        with self._randomness.drawing() as reseed:
            results = program.run(state, inputs, received, reseed)
        if program.sent:  # Under autocast, the receiver may expect another type.
            results = [x.to(ref.dtype) for x, ref in zip(results, program.sent, strict=True)]
        return results

    def _begin(self, whole: Inputs, inputs: Inputs) -> Program:
        """The program for `inputs`, which are a micro-batch of the `whole`, or all of it."""
        facts = self._facts(inputs)
        if (program := self._programs.pop(repr(facts), None)) is None:
            is_example = facts == self._example[0]
            captured = self._example[1] if is_example else capture(self._model, inputs, self._parts)
            program = Program(self._fitter.fit(captured), self.mesh)
            if len(self._programs) >= KEPT_PROGRAMS:
                del self._programs[next(iter(self._programs))]
        self._programs[repr(facts)] = program
        same = () if self._plan.split_batch else whole.tensors
        self.mesh.lockstep.begin({**facts, "the batch size": str(whole.batch)}, same, sends=True)
        return program

    def _facts(self, inputs: Inputs) -> dict[str, str]:
        """All that a capture depends on, short of the model's plain attributes."""
        kind = self.mesh.device.type
        modes = bytes([module.training for module in self._modules])
        tensors = [slot.get() for slot in self.weights.slots]
        frozen = bytes([tensor.requires_grad + 2 * tensor.itemsize for tensor in tensors])
        leaves = [
            (list(x.shape), x.dtype, x.requires_grad) if isinstance(x, Tensor) else x
            for x in inputs.leaves
        ]
        return {
            "the list of inputs": str(leaves),
            "the way they are passed": " ".join(str(inputs.structure).split()),
            "the digest of train() and eval() modes": str(zlib.crc32(modes)),
            "the digest of frozen parameters": str(zlib.crc32(frozen)),
            "autocast": str(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)),
        }
