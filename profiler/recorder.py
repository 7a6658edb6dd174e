"""Times a job's real steps: when each gradient is ready, and how long the update takes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ascwfbp.compat.devices import Clock, Mark, is_gpu
from ascwfbp.profiler.rows import Touches
from ascwfbp.solver import Gradient, Workload

Array = NDArray[np.float64]


class Table(NamedTuple):
    touched_bytes: int
    shared_seconds: float | None = None  # When a tied one's first share came, in the whole cycle.


@dataclass
class _Step:
    """One cycle. It begins when a reduction ends, a moment that all ranks share."""

    began: Mark
    updated: Mark | None = None
    computed: Mark | None = None
    ready: dict[str, Mark] = field(default_factory=dict)
    needed: dict[str, Mark] = field(default_factory=dict)
    shared: dict[str, Mark] = field(default_factory=dict)
    reader: str = ""  # What read the gradients' values.


class Recorder:
    """Whoever waits for the network meanwhile pauses `clock`."""

    def __init__(
        self, device: torch.device, tables: Mapping[str, torch.Tensor], may_be_tied: list[str]
    ) -> None:
        """`tables` has the forms of the gradients whose touched rows are counted."""
        self.clock, self._touches = Clock(device), Touches(tables)
        self._rests = Touches({name: tables[name] for name in may_be_tied})
        self.may_be_tied = self._rests.names
        self._shares: dict[str, torch.Tensor] = {}
        self._steps: list[_Step] = []
        self._pack_seconds: list[float] = []
        self._reads_norm = False

    def reduction_ended(self) -> None:
        """All that the thread has done since backward counts as compute, such as the vote."""
        now = self.clock.now()
        if self._steps:
            self._steps[-1].computed = now
        self._steps.append(_Step(now))

    def update_ended(self) -> None:
        if self._steps:
            self._steps[-1].updated = self.clock.now()

    def gradient_ready(self, name: str) -> None:
        if self._steps:
            self._steps[-1].ready[name] = self.clock.now()

    def share_ready(self, name: str, share: torch.Tensor) -> None:
        if self._steps:
            self._steps[-1].shared[name], self._shares[name] = self.clock.now(), share

    def gradient_packed(self, name: str, grad: torch.Tensor | None) -> None:
        self._touches.count(name, grad)
        if (share := self._shares.pop(name, None)) is not None and grad is not None:
            grad = share.sub_(grad.detach()) if grad.shape == share.shape else grad
        self._rests.count(name, grad)

    def parameters_needed(self, names: list[str]) -> None:
        if self._steps:
            needed, now = self._steps[-1].needed, self.clock.now()
            for name in names:
                needed.setdefault(name, now)

    def norm_read(self) -> None:
        self._reads_norm = True

    def values_read(self, reader: str) -> None:
        if self._steps:
            self._steps[-1].reader = self._steps[-1].reader or reader

    def habit(self) -> tuple[bool, str]:
        """Whether the script reads the norm, and what reads the values in most steps, if any."""
        readers = [step.reader for step in self._steps if step.reader]
        return self._reads_norm, readers[-1] if 2 * len(readers) > len(self._steps) else ""

    def packed(self, seconds: float) -> None:
        self._pack_seconds.append(seconds)

    def times(self, names: list[str]) -> Array:
        """A row for each step: update's end, backward's end, packing, ready and needed times."""
        packing = 0.0 if is_gpu(self.clock.device) else float(np.median(self._pack_seconds))
        return np.array(
            [
                [
                    self._since(step, step.updated),
                    self._since(step, step.computed),
                    packing,
                    *(self._since(step, step.ready.get(name)) for name in names),
                    *(self._since(step, step.needed.get(name)) for name in names),
                ]
                for step in self._steps
                if step.computed is not None
            ]
        )

    def tables(self, most: Callable[[torch.Tensor], object]) -> dict[str, Table]:
        """`most` raises each of some numbers to its largest over the ranks."""
        times = [self._shared_at(name) for name in self.may_be_tied]
        most(latest := torch.tensor([*times, 0], dtype=torch.float64, device="cpu"))
        shared = dict(zip(self.may_be_tied, latest.tolist(), strict=False))
        rests = self._rests.sent_bytes(most)
        tied = {name: Table(size, shared[name]) for name, size in rests.items() if shared[name]}
        return tied | {name: Table(size) for name, size in self._touches.sent_bytes(most).items()}

    def _shared_at(self, name: str) -> float:
        times = [
            self._since(step, step.shared[name]) for step in self._steps if name in step.shared
        ]
        return float(np.median(times or [0]))

    def _since(self, step: _Step, mark: Mark | None) -> float:
        return 0.0 if mark is None else self.clock.between(step.began, mark)


def summarise(times: Array, sizes: dict[str, int], tables: dict[str, Table]) -> Workload:
    """The typical step, from `Recorder.times` with each cell at its largest over the ranks.

    A gradient that no rank produced is ready at once, as its zeros need no waiting for.
    """
    update, computed, packing = map(float, np.median(times[:, :3], axis=0))
    ready, needed = (
        {
            name: max(float(np.median(column[column > 0])) - update, 0.0)
            for name, column in zip(sizes, times[:, first:].T, strict=False)
            if column.any()
        }
        for first in (3, 3 + len(sizes))
    )
    forward = min(ready.values(), default=max(computed - update, 0.0))
    end = max(computed - update, forward, *ready.values())
    gradients = []
    for name, size in sizes.items():
        gradient = Gradient(
            name, size, ready.get(name, forward), min(needed.get(name, 0.0), forward)
        )
        if name in tables:
            touched, shared = tables[name]
            early = shared and min(max(shared - update, 0.0), gradient.ready_seconds)
            gradient = replace(gradient, touched_bytes=touched, early_seconds=early)
        gradients.append(gradient)
    return Workload(
        gradients=tuple(sorted(gradients, key=lambda gradient: gradient.ready_seconds)),
        forward_seconds=forward,
        backward_seconds=end - forward,
        update_seconds=update,
        pack_seconds_per_byte=packing / max(sum(sizes.values()), 1),
    )
