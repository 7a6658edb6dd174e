"""Sums gradients along the axes that replicate their parameters, and hands them to `.grad`."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator

import torch

from ascwfbp.engine import Config, Engine
from ascwfbp.parallel import optimizers
from ascwfbp.parallel.collector import Collector
from ascwfbp.parallel.hooks import accumulate
from ascwfbp.parallel.mesh import Mesh
from ascwfbp.parallel.torch_private import gradient_hooks, laid_out_like
from ascwfbp.parallel.weights import Part
from ascwfbp.solver import buckets
from ascwfbp.solver.layout.plan import DEFERRED
from ascwfbp.spread.torch_private import local_part

SMALL_BYTES = 128 << 10  # Up to this, one group is not worth a pause to tune.


class Gradients(Collector):
    """Parameters that are summed among the same ranks share an engine."""

    def __init__(
        self, parts: list[Part], mesh: Mesh, passes: int, schedule: str, wire: str
    ) -> None:
        self._parts, self._is_held, self._is_piped = parts, False, mesh.stages > 1
        self._rings: dict[Part, int] = {}  # How many ranks sum each gradient, where several do.
        groups: dict[tuple[int, ...], dict[str, torch.Tensor]] = defaultdict(dict)
        for part in parts:
            axes = [axis for axis, choice in enumerate(part.axes) if choice == DEFERRED]
            if len(ranks := mesh.along(axes, part.stages)) > 1:
                groups[ranks][part.slot.name], self._rings[part] = part.leaf, len(ranks)
        # Connecting and reducing both block, so all ranks take the groups in one order.
        self._engines = [
            _engine(mesh, key, groups[key], passes, schedule, wire) for key in sorted(groups)
        ]
        super().__init__()

    def parameters(self) -> list[torch.Tensor]:
        return [part.slot.get() for part in self._parts if part.leaf.requires_grad]

    def begin(self) -> None:
        super().begin()
        for part, ring in self._rings.items() if not self._is_held else ():
            parameter = part.slot.get()
            if optimizers.was_unsummed(parameter) and parameter.grad is not None:
                part.leaf.grad, parameter.grad = local_part(parameter.grad).div_(ring), None

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Inside, `.grad` is such that its mean over the ranks is the gradient, as under DDP.

        A parameter's hooks need the whole gradient, and so does a pipeline's end of a step.
        """
        has_hooks = any(any(gradient_hooks(parameter)) for parameter in self.parameters())
        with contextlib.ExitStack() as stack:
            if not (has_hooks or self._is_piped or self._is_held):
                for engine in self._engines:
                    stack.enter_context(engine.hold())
                stack.callback(setattr, self, "_is_held", False)
                self._is_held = True
            yield

    @torch.no_grad()
    def finish(self) -> None:
        for engine in self._engines if not self._is_held else ():
            engine.reduce()
            engine.end_step()
        for part, ring in self._rings.items() if self._is_held else ():
            if part.leaf.grad is not None:
                part.leaf.grad = part.leaf.grad.to_dense().mul_(ring)
                optimizers.mark_unsummed(part.slot.get())
        direct = self._ended()
        grads = [part.leaf.grad for part in self._parts]
        for part in self._parts:
            part.leaf.grad = None
        for part, grad in zip(self._parts, grads, strict=True):
            parameter = part.slot.get()
            if parameter in direct or any(gradient_hooks(parameter)):
                own = None if grad is None else laid_out_like(grad, parameter)
                terms = [own, direct.get(parameter)]
                if given := [term for term in terms if term is not None]:
                    accumulate(parameter, given)
            elif grad is not None and parameter.grad is None:
                parameter.grad = laid_out_like(grad, parameter)
            elif grad is not None and parameter.grad is not None:
                local_part(parameter.grad).add_(grad)

    def close(self) -> None:
        super().close()
        for engine in self._engines:
            engine.close()

    def _abandon(self) -> None:
        for part in self._parts:
            part.leaf.grad = None


def _engine(
    mesh: Mesh,
    ranks: tuple[int, ...],
    leaves: dict[str, torch.Tensor],
    passes: int,
    schedule: str,
    wire: str,
) -> Engine:
    sizes = [(name, leaf.nbytes) for name, leaf in leaves.items()]
    small = sum(size for _, size in sizes) <= SMALL_BYTES and schedule == "optimal"
    config = Config(
        op="sum",
        sparse_as_dense=True,
        passes=passes,
        schedule=buckets(sizes, SMALL_BYTES, 1) if small else schedule,
        wire=wire,
        timeout=mesh.lanes.timeout,
        sends_early=ranks[0] // mesh.size == ranks[-1] // mesh.size,  # All in one stage.
    )
    return Engine(lambda: leaves, config, lambda: mesh.lanes.world_among(ranks))
