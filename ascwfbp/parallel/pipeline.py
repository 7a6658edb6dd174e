"""Runs a stage's program under torch.distributed.pipelining, one micro-batch at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from ascwfbp.base.errors import CommunicationError
from ascwfbp.compat.versions import torch_is_at_least
from ascwfbp.parallel.mesh import Mesh
from ascwfbp.parallel.program import Program

Forward = Callable[[Sequence[Tensor]], list[Tensor]]
"""Runs this stage on what it has received. The last stage of a step returns only the loss."""


class _Stage(torch.nn.Module):
    """Before 2.13, torch wants a gradient back for all that a stage receives, even for a mask."""

    def __init__(self, received: Sequence[Tensor]) -> None:
        super().__init__()
        self.run: Forward | None = None
        self._kinds = [(tensor.dtype, tensor.requires_grad) for tensor in received]
        self._only_floats = not torch_is_at_least("2.13")

    def forward(self, *received: Tensor) -> tuple[Tensor, ...]:
        assert self.run is not None
        pairs = zip(received, self._kinds, strict=False)  # The first stage's input is a stand-in.
        return self.wrap(self.run([self._unwrap(tensor, *kind) for tensor, kind in pairs]))

    def wrap(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """As they travel."""
        if self._only_floats:
            tensors = [t.long().view(torch.float64) if _is_whole(t.dtype) else t for t in tensors]
        return tuple(tensor.contiguous() for tensor in tensors)

    def _unwrap(self, tensor: Tensor, dtype: torch.dtype, has_gradient: bool) -> Tensor:
        if has_gradient or not self._only_floats:
            return tensor
        tensor.grad = torch.zeros_like(tensor)
        return tensor.detach().view(torch.int64).to(dtype) if _is_whole(dtype) else tensor.detach()


def _is_whole(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


class Pipeline:
    """For one program and number of micro-batches. Every stage reads the model's inputs itself."""

    def __init__(self, program: Program, mesh: Mesh, group: Any, count: int) -> None:
        received, sent = program.buffers_for(program.received), program.buffers_for(program.sent)
        self._mesh, self._module = mesh, _Stage(received)
        self._numbers = torch.zeros(count, device=mesh.device)  # Stands in for inputs and targets.
        self.loss_dtype = self._numbers.dtype
        stage = PipelineStage(
            self._module,
            mesh.stage,
            mesh.stages,
            mesh.device,
            input_args=self._module.wrap(received) or self._numbers[:1],
            output_args=self._module.wrap(sent) or self._numbers[0],
            group=group,
        )
        kind = Schedule1F1B if count >= mesh.stages else ScheduleGPipe
        self._schedule = kind(stage, count, loss_fn=lambda loss, _: loss[0], scale_grads=False)

    def step(self, run: Forward) -> None:
        first = [self._numbers] if self._mesh.stage == 0 else []
        self._module.run = run
        try:
            self._schedule.step(*first, target=self._numbers, return_outputs=False)
        except BaseException as wrapped:
            error = wrapped.__cause__ or wrapped  # torch wraps what a stage raises.
            reason = f"{type(error).__name__}: {error}"[:500]
            self._mesh.lanes.close(f"raised {reason}")
            from_gloo = type(error) is RuntimeError and "gloo" in reason.lower()
            if from_gloo or isinstance(error, torch.distributed.DistError):
                raise CommunicationError(
                    f"Stage {self._mesh.stage} on rank {self._mesh.lanes.rank} lost a neighbouring "
                    f"stage, or waited past timeout={self._mesh.lanes.timeout:g} s. ({reason})"
                ) from error
            raise error from None
        finally:
            self._module.run = None


def evaluate(program: Program, mesh: Mesh, run: Forward) -> list[Tensor]:
    """Take a whole batch through the stages in turn, and give every rank the outputs."""
    line = mesh.along((), range(mesh.stages))
    received = program.buffers_for(program.received)
    for tensor in received:
        _hand_on(mesh, line[mesh.stage - 1 : mesh.stage + 1], tensor)
    results = run(received)
    if mesh.stage < mesh.stages - 1:
        for tensor in results:
            _hand_on(mesh, line[mesh.stage : mesh.stage + 2], tensor.contiguous())
        outputs = program.layout.captured.code.outputs
        results = [torch.empty(ref.shape, dtype=ref.dtype, device=mesh.device) for ref in outputs]
    for tensor in results:
        mesh.among(line).broadcast_into(tensor, mesh.stages - 1, "Sharing the outputs")
    return results


@torch.no_grad()
def share_results(program: Program, mesh: Mesh, state: list[Tensor], loss: float) -> float:
    """Give all ranks the last stage's loss, and the buffers that each stage has updated."""
    code = program.layout.captured.code
    positions = {ref: at for at, ref in enumerate(code.state)}
    total = torch.tensor(loss, dtype=torch.float64, device="cpu")
    owners = {
        state[positions[ref]]: choice.stage
        for call, choice in zip(code.calls, program.layout.choices, strict=True)
        for ref in call.updated
        if ref in positions
    }
    owners[total] = mesh.stages - 1
    pieces = [
        (tensor if mesh.lanes.rank == stage * mesh.size else torch.zeros_like(tensor)).reshape(-1)
        for tensor, stage in owners.items()
    ]
    message = torch.cat([piece.to("cpu", torch.float64) for piece in pieces])
    mesh.lanes.wait(mesh.lanes.sum_now(message), "Sharing the loss")
    for tensor, piece in zip(owners, message.split(list(map(len, pieces))), strict=True):
        tensor.copy_(piece.view(tensor.shape))
    return float(total)


def _hand_on(mesh: Mesh, pair: tuple[int, ...], tensor: Tensor) -> None:
    lanes, flat = mesh.among(pair), tensor.detach().view(-1)
    nothing = flat.new_empty(0)
    if lanes.rank == 0:
        work = lanes.exchange(0, flat, [0, len(flat)], nothing, [0, 0])
    else:
        work = lanes.exchange(0, nothing, [0, 0], flat, [len(flat), 0])
    lanes.wait(work, f"Passing a value from rank {pair[0]} to rank {pair[1]}")
