"""This rank's place among a plan's devices, and its lanes to the others."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch

from ascwfbp.lanes import Lanes
from ascwfbp.solver.layout.moves import Labels, box
from ascwfbp.solver.layout.plan import Plan
from ascwfbp.spread.lockstep import Lockstep


class Mesh:
    """`ranks` has the stage first, and then the plan's axes."""

    def __init__(self, plan: Plan, lanes: Lanes, device: torch.device) -> None:
        self.sizes, self.stages, self.lanes, self.device = plan.mesh, plan.stages, lanes, device
        self.size = math.prod(plan.mesh)
        self.ranks = np.arange(plan.devices).reshape(plan.stages, *plan.mesh)
        self.stage, self.coordinates = lanes.rank // self.size, self.coordinates_of(lanes.rank)
        self.lockstep = Lockstep(lanes)

    def coordinates_of(self, rank: int) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(rank % self.size, self.sizes)))

    def along(self, axes: Sequence[int], stages: Sequence[int] = ()) -> tuple[int, ...]:
        """The ranks that differ from this one only along these axes, in its stage or in those."""
        index = [slice(None) if a in axes else at for a, at in enumerate(self.coordinates)]
        found = [np.ravel(self.ranks[stage][tuple(index)]) for stage in stages or [self.stage]]
        return tuple(map(int, np.concatenate(found)))

    def box(self, shape: Sequence[int], labels: Labels) -> tuple[slice, ...]:
        return box(shape, self.sizes, labels, self.coordinates)

    def local_shape(self, shape: Sequence[int], labels: Labels) -> tuple[int, ...]:
        return tuple(part.stop - part.start for part in self.box(shape, labels))

    def among(self, ranks: tuple[int, ...]) -> Lanes:
        """Lane 0 is open. Nothing is sent until all ranks are known to run the same program."""
        self.lockstep.settle()
        lanes = self.lanes.among(ranks)
        lanes.open([self.device], 1, None, two_way=True, exchanges=True)
        return lanes
