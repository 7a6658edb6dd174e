"""Sums gradients along the axes that replicate their parameters, and hands them to `.grad`."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist

from ascwfbp import devices
from ascwfbp.backward_end import BackwardEnd
from ascwfbp.options import Options
from ascwfbp.parallel.mesh import Mesh
from ascwfbp.parallel.torch_private import laid_out_like, local_part
from ascwfbp.parallel.weights import Part
from ascwfbp.reducer import Wire
from ascwfbp.solver import buckets
from ascwfbp.solver.layout.moves import share
from ascwfbp.solver.layout.plan import DEFERRED
from ascwfbp.synchronizer import Synchronizer
from ascwfbp.torch_private import after_backward
from ascwfbp.updates import Updater

SMALL_BYTES = 128 << 10  # Up to this, one group is not worth a pause to tune.


class _Summing(Options):
    """A leaf's gradient is reduced once, so it needs none of the care that op="sum" takes."""

    def wire(self, ranks: int) -> Wire:
        return Wire()


class Gradients:
    """Parameters that are summed among the same ranks share a synchronizer."""

    def __init__(self, parts: list[Part], mesh: Mesh, passes: int, schedule: str) -> None:
        self._parts, self._mesh = parts, mesh
        # Queued once more, so that it follows the synchronizers' own callbacks.
        self._end = BackwardEnd(lambda: after_backward(self.finish))
        groups: dict[tuple[int, ...], dict[str, torch.Tensor]] = defaultdict(dict)
        for part in parts:
            axes = [axis for axis, choice in enumerate(part.axes) if choice == DEFERRED]
            if len(ranks := mesh.along(axes, part.stages)) > 1:
                groups[ranks][part.slot.name] = part.leaf
        # Connecting and reducing both block, so all ranks take the groups in one order.
        self._synchronizers = [
            _synchronizer(mesh, ranks, groups[ranks], passes, schedule) for ranks in sorted(groups)
        ]
        devices.backward_on_callers_thread(self, True)

    def watch(self, output: torch.Tensor, scale: float) -> torch.Tensor:
        """The output, such that a backward through it ends in `finish`."""
        if output.requires_grad:
            output = _Watched.apply(output, self._end, scale)
        return output

    @torch.no_grad()
    def finish(self) -> None:
        for synchronizer in self._synchronizers:
            synchronizer.reduce()
            synchronizer.updated()
        for part in self._parts:
            if (grad := part.leaf.grad) is not None:
                parameter, part.leaf.grad = part.slot.get(), None
                if parameter.grad is None:
                    parameter.grad = laid_out_like(grad, parameter)
                else:
                    local_part(parameter.grad).add_(grad)

    @torch.no_grad()
    def clip(self, max_norm: float, order: float) -> torch.Tensor:
        mesh, grads = self._mesh, []
        total = torch.zeros(1, dtype=torch.float64, device=mesh.device)
        for part in self._parts:
            if (grad := part.slot.get().grad) is not None:
                grads.append(local_part(grad))
                norm = torch.linalg.vector_norm(grads[-1], order).double()
                copies = len(part.stages) * mesh.size * share(mesh.sizes, part.labels)
                total = total.maximum(norm) if order == math.inf else total + norm**order / copies
        op = dist.ReduceOp.MAX if order == math.inf else dist.ReduceOp.SUM
        total = mesh.lanes.combine(total.cpu(), "Clipping the gradients", op)[0]
        total = total if order == math.inf else total ** (1 / order)
        factor = float((max_norm / (total + 1e-6)).clamp(max=1))
        for grad in grads if factor != 1 else ():
            grad.mul_(factor)
        return total

    def close(self) -> None:
        devices.backward_on_callers_thread(self, False)
        for synchronizer in self._synchronizers:
            synchronizer.close()


class _Watched(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, end: BackwardEnd, scale: float) -> torch.Tensor:
        ctx.end, ctx.scale = end, scale
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        ctx.end.watch()
        return (grad if ctx.scale == 1 else grad * ctx.scale), None, None


def _synchronizer(
    mesh: Mesh, ranks: tuple[int, ...], leaves: dict[str, torch.Tensor], passes: int, schedule: str
) -> Synchronizer:
    sizes = [(name, leaf.nbytes) for name, leaf in leaves.items()]
    small = sum(size for _, size in sizes) <= SMALL_BYTES and schedule == "optimal"
    options = _Summing(
        compression=None,
        passes=passes,
        op="average",
        predivide=1.0,
        sparse_as_dense=True,
        process_set=None,
        schedule=buckets(sizes, SMALL_BYTES, 1) if small else schedule,
        lanes=None,
        transport=None,
        interface=None,
        timeout=mesh.lanes.timeout,
        sync="step",
        overlap=None,
        shard=False,
        world=mesh.lanes.world_among(ranks),
        sends_early=ranks[0] // mesh.size == ranks[-1] // mesh.size,  # All in one stage.
    )
    return Synchronizer(options, lambda: leaves, Updater(torch.optim.Optimizer, None))
