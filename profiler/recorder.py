"""Times a job's real steps: when each gradient is ready, and how long the update takes."""

from __future__ import annotations

import contextlib
import itertools
import resource
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ascwfbp.compat.devices import Clock, Mark, is_gpu, paused
from ascwfbp.profiler.codecs import Sample
from ascwfbp.profiler.rows import Touches
from ascwfbp.solver import Gradient, Workload

Array = NDArray[np.float64]
USUAL_FAULTS = 500  # So many more page faults than in the best step, or a quarter more, are usual.


class Table(NamedTuple):
    touched_bytes: int
    shared_seconds: float | None = None  # When a tied one's first share came, in the whole cycle.


@dataclass
class _Step:
    """One cycle. It begins when a reduction ends, a moment that all ranks share."""

    began: Mark
    faults: int  # Of this process, until then.
    preempted_seconds: float  # Of this thread, likewise.
    updated: Mark | None = None
    computed: Mark | None = None
    ready: dict[str, Mark] = field(default_factory=dict)
    needed: dict[str, Mark] = field(default_factory=dict)
    shared: dict[str, Mark] = field(default_factory=dict)
    counted: list[tuple[Mark, Mark]] = field(default_factory=list)
    reader: str = ""  # What read the gradients' values.


class Recorder:
    """Whoever waits for the network meanwhile pauses `clock`."""

    def __init__(
        self,
        device: torch.device,
        tables: Mapping[str, torch.Tensor],
        may_be_tied: list[str],
        total_bytes: int = 0,
    ) -> None:
        """`tables` has the forms of the gradients whose touched rows are counted."""
        self.clock, self._touches = Clock(device), Touches(tables)
        self.sample = Sample(total_bytes)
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
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        preempted = 0.0 if is_gpu(self.clock.device) else _preempted_seconds()
        self._steps.append(_Step(now, faults, preempted))

    def update_ended(self) -> None:
        if self._steps:
            self._steps[-1].updated = self.clock.now()

    def gradient_ready(self, name: str) -> None:
        if self._steps:
            self._steps[-1].ready[name] = self.clock.now()

    def share_ready(self, name: str, share: torch.Tensor) -> None:
        if self._steps:
            self._steps[-1].shared[name], self._shares[name] = self.clock.now(), share

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        """Around `gradient_packed`, whose time later steps will not take."""
        began = self.clock.now()
        with paused([self.clock]):
            yield
        if self._steps:
            self._steps[-1].counted.append((began, self.clock.now()))

    def gradient_packed(self, name: str, grad: torch.Tensor | None) -> None:
        self._touches.count(name, grad)
        self.sample.take(name, grad)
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

    def preempted_seconds(self) -> float:
        """For how long in a step the thread was ready to run, but another had its core."""
        seconds = np.diff([step.preempted_seconds for step in self._steps])
        return max(float(np.median(seconds)), 0.0) if seconds.size else 0.0

    def packed(self, seconds: float) -> None:
        self._pack_seconds.append(seconds)

    def times(self, names: list[str]) -> Array:
        """A row for each step: update's end, backward's end, packing, ready and needed times.

        The heap still grows in some early steps, whose new pages can double their time. They take
        the times of the others.
        """
        packing = 0.0 if is_gpu(self.clock.device) else float(np.median(self._pack_seconds))
        rows = np.array(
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
        usual = self._usual()
        rows[~usual] = np.resize(rows[usual], rows[~usual].shape)
        return rows

    def step_seconds(self) -> float:
        """The usual step, with its waits."""
        elapsed = self.clock.elapsed
        seconds = [
            elapsed(step.began, step.computed) - sum(elapsed(*marks) for marks in step.counted)
            for step in itertools.compress(self._steps, self._usual())
            if step.computed is not None
        ]
        return float(np.median(seconds))

    def tables(self, most: Callable[[torch.Tensor], object]) -> dict[str, Table]:
        """`most` raises each of some numbers to its largest over the ranks."""
        times = [self._shared_at(name) for name in self.may_be_tied]
        most(latest := torch.tensor([*times, 0], dtype=torch.float64, device="cpu"))
        shared = dict(zip(self.may_be_tied, latest.tolist(), strict=False))
        rests = self._rests.sent_bytes(most)
        tied = {
            name: Table(size, shared[name]) for name, size in rests.items() if size and shared[name]
        }
        return tied | {name: Table(size) for name, size in self._touches.sent_bytes(most).items()}

    def _usual(self) -> NDArray[np.bool_]:
        faults = np.diff([step.faults for step in self._steps])
        return faults <= 1.25 * min(faults, default=0) + USUAL_FAULTS

    def _shared_at(self, name: str) -> float:
        steps = [step for step in itertools.compress(self._steps, self._usual()) if step.shared]
        times = [self._since(step, step.shared.get(name)) for step in steps]
        return float(np.median(times or [0]))

    def _since(self, step: _Step, mark: Mark | None) -> float:
        return 0.0 if mark is None else self.clock.between(step.began, mark)


def _preempted_seconds() -> float:
    with contextlib.suppress(OSError):  # Only Linux tells.
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) * 1e-9
    return 0.0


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
