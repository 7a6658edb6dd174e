"""An engine's options, checked."""

from __future__ import annotations

import hashlib
import os
from dataclasses import dataclass
from typing import Any

from ascwfbp.lanes import TRANSPORTS
from ascwfbp.reducer import Summing
from ascwfbp.solver import MAX_LANES, Schedule, check_strategy, is_strategy
from ascwfbp.solver.schedule import NARROW
from ascwfbp.solver.wire import check_wire

DEFAULT_TIMEOUT = 600.0
MAX_TIMEOUT = 7 * 24 * 3600


@dataclass(frozen=True)
class Config:
    op: str = "average"  # Or "sum".
    predivide: float = 1.0
    compression: Any = None
    sparse_as_dense: bool = False
    passes: int = 1
    schedule: str | Schedule = "optimal"
    lanes: int | None = None
    transport: str | None = None
    interface: str | None = None
    timeout: float = DEFAULT_TIMEOUT
    sync: str = "step"  # When the front end has `.grad` reduced.
    overlap: bool = False
    shard: bool = False
    wire: str = "exact"
    sends_early: bool = True  # False if the ranks' graphs differ by design. It matters on NCCL.
    connects_late: bool = False  # At the first round. Other ranks may be elsewhere until then.
    has_deputy: bool = False  # Whether one rank alone may ask for the sums.
    # A framework's integration built it in DDP's place. Then the script has not asked for overlap,
    # and a closure's loss stays this rank's.
    is_implicit: bool = False

    def __post_init__(self) -> None:
        check_passes(self.passes)
        check_timeout(self.timeout)
        if self.predivide != 1 and self.op != "average":
            raise ValueError("gradient_predivide_factor is not supported with op != Average.")
        if not self.predivide > 0:
            raise ValueError(f"gradient_predivide_factor is {self.predivide}. It must be above 0.")
        methods = [getattr(self.compression, name, None) for name in ("compress", "decompress")]
        if self.compression is not None and not all(map(callable, methods)):
            raise ValueError(
                f"compression is {self.compression!r}. It needs compress and decompress methods, "
                "as hvd.Compression.fp16 has."
            )
        if self.lanes is not None and (
            not isinstance(self.lanes, int) or not 1 <= self.lanes <= MAX_LANES
        ):
            raise ValueError(f"lanes is {self.lanes!r}. Give 1 to {MAX_LANES}, or leave it out.")
        if isinstance(self.schedule, Schedule) and self.schedule.lanes > (self.lanes or MAX_LANES):
            raise ValueError(
                f"The schedule uses {self.schedule.lanes} lanes, but lanes={self.lanes}. "
                "Leave lanes out."
            )
        if self.transport is not None and self.transport not in TRANSPORTS:
            raise ValueError(f"transport is {self.transport!r}. Use one of {TRANSPORTS}.")
        if self.sync not in ("use", "step", "backward"):
            raise ValueError(f"sync is {self.sync!r}. Use 'use', 'step' or 'backward'.")
        self._check_modes()
        self._check_wire()

    def _check_modes(self) -> None:
        if not isinstance(self.shard, bool):
            raise TypeError(f"shard is {self.shard!r}. Give True or False.")
        if self.shard and self.compression is not None:
            raise ValueError(
                "shard=True sends weights where the gradients were, and compressing them would "
                "lose precision. Leave compression out: wire='bf16' narrows the gradients alone."
            )
        if isinstance(self.schedule, Schedule):
            if self.schedule.sharded and not self.shard:
                raise ValueError("The schedule is for a sharded update. Pass shard=True with it.")
            if self.schedule.overlaps and not self.overlap:
                raise ValueError("The schedule overlaps the next forward. Pass overlap=model too.")

    def _check_wire(self) -> None:
        check_wire(self.wire)
        if self.wire != "exact" and self.compression is not None:
            raise ValueError(
                f"wire={self.wire!r} and compression would both round the gradients. "
                "Leave compression out."
            )
        if not isinstance(self.schedule, Schedule):
            return
        narrow = [wire for wire in self.schedule.formats if wire in NARROW]
        if narrow and self.wire == "exact":
            raise ValueError(
                f"The schedule rounds gradients to {' and '.join(narrow)}, and wire is 'exact'. "
                "Pass wire='auto' to follow the schedule, or use one that an exact job saved."
            )

    @property
    def fixed_wire(self) -> str | None:
        """The format of every group, unless the schedule chooses."""
        return self.wire if self.wire in NARROW else None

    @property
    def splits_update(self) -> bool:
        return self.shard or self.overlap

    def summing(self, ranks: int) -> Summing:
        before, after = 1.0, 1.0
        if self.op == "average":
            divisor = ranks if self.predivide == 1 else self.predivide
            if self.compression is not None and self.predivide == 1:
                divisor = 1 << (ranks - 1).bit_length()  # No part is rounded up, into an overflow.
            before, after = 1 / divisor, divisor / ranks
        return Summing(before, after, self.compression, self.sparse_as_dense)

    def shared(self) -> dict[str, str]:
        """The options that every rank must give alike."""
        schedule = self.schedule
        if isinstance(schedule, Schedule):
            digest = hashlib.sha256(repr(schedule.transfers).encode()).hexdigest()[:8]
            schedule = f"{len(schedule.transfers)} groups (digest {digest})"
        compression = self.compression
        if compression is not None:
            compression = getattr(compression, "__name__", type(compression).__name__)
        values = {
            "compression": compression,
            "op": self.op,
            "gradient_predivide_factor": float(self.predivide),
            "sparse_as_dense": bool(self.sparse_as_dense),
            "schedule": schedule,
            "lanes": self.lanes,
            "transport": self.transport,
            "sync": self.sync,
            "overlap": self.overlap,
            "shard": self.shard,
            "wire": self.wire,
        }
        return {f"option {name}": str(value) for name, value in values.items()}


def check_passes(passes: int) -> None:
    if not passes >= 1:
        raise ValueError(f"backward_passes_per_step must be > 0, but it is {passes}.")


def check_timeout(timeout: float) -> None:
    if not isinstance(timeout, int | float) or not 0 < timeout <= MAX_TIMEOUT:
        raise ValueError(f"timeout is {timeout!r}. Give seconds, above 0 and up to {MAX_TIMEOUT}.")


def read_schedule(schedule: str | os.PathLike[str] | Schedule) -> str | Schedule:
    if isinstance(schedule, Schedule):
        return schedule
    if not isinstance(schedule, str | os.PathLike):
        raise ValueError(f"schedule is {schedule!r}. Give a strategy, a path or a Schedule.")
    if isinstance(schedule, str):
        looks_like_path = os.path.exists(schedule) or "." in schedule or os.sep in schedule
        if is_strategy(schedule) or not looks_like_path:
            check_strategy(schedule)
            return schedule
    return Schedule.load(schedule)
