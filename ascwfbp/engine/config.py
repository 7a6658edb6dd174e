"""The optimizer's arguments, checked."""

from __future__ import annotations

import hashlib
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from ascwfbp.compat import horovod_support
from ascwfbp.lanes import TRANSPORTS
from ascwfbp.lanes.world import World
from ascwfbp.reducer import Wire
from ascwfbp.solver import MAX_LANES, Schedule, check_strategy, is_strategy

DEFAULT_TIMEOUT = 600.0
MAX_TIMEOUT = 7 * 24 * 3600


@dataclass(frozen=True)
class Options:
    compression: Any
    passes: int
    op: str
    predivide: float
    sparse_as_dense: bool
    process_set: Any
    schedule: str | Schedule
    lanes: int | None
    transport: str | None
    interface: str | None
    timeout: float
    sync: str
    overlap: torch.nn.Module | None
    shard: bool
    world: World | None = None  # In place of the launcher's.
    sends_early: bool = True  # False if the ranks' graphs differ by design. It matters on NCCL.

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
        if self.process_set is not None and not hasattr(self.process_set, "process_set_id"):
            raise ValueError(
                f"process_set is a {type(self.process_set).__name__}, but only an hvd.ProcessSet "
                "will do. Launch with horovodrun and use hvd.add_process_set(), or leave it out."
            )
        self._check_modes()

    def _check_modes(self) -> None:
        if self.overlap is not None and not isinstance(self.overlap, torch.nn.Module):
            raise TypeError(f"overlap is {self.overlap!r}. Give the model, as in overlap=model.")
        if not isinstance(self.shard, bool):
            raise TypeError(f"shard is {self.shard!r}. Give True or False.")
        if self.shard and self.compression is not None:
            raise ValueError(
                "shard=True sends weights where the gradients were, and compressing them would "
                "lose precision. Leave out either shard or compression."
            )
        if self.shard and horovod_support.is_elastic():
            raise ValueError(
                "With shard=True a lost rank takes its part of the optimizer's state with it, so "
                "an elastic job could not go on. Leave shard out."
            )
        if self.op == "adasum" and self.splits_update:
            raise ValueError("Horovod runs Adasum, without overlap= or shard=. Leave them out.")
        if isinstance(self.schedule, Schedule):
            if self.schedule.sharded and not self.shard:
                raise ValueError("The schedule is for a sharded update. Pass shard=True with it.")
            if self.schedule.overlaps and self.overlap is None:
                raise ValueError("The schedule overlaps the next forward. Pass overlap=model too.")

    @property
    def splits_update(self) -> bool:
        return self.shard or self.overlap is not None

    def wire(self, ranks: int) -> Wire:
        before, after = 1.0, 1.0
        if self.op == "average":
            divisor = ranks if self.predivide == 1 else self.predivide
            if self.compression is not None and self.predivide == 1:
                divisor = 1 << (ranks - 1).bit_length()  # No part is rounded up, into an overflow.
            before, after = 1 / divisor, divisor / ranks
        return Wire(before, after, self.compression, self.sparse_as_dense)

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
            "overlap": self.overlap is not None,
            "shard": self.shard,
        }
        return {f"option {name}": str(value) for name, value in values.items()}


def check_passes(passes: int) -> None:
    if not passes >= 1:
        raise ValueError(f"backward_passes_per_step must be > 0, but it is {passes}.")


def check_timeout(timeout: float) -> None:
    if not isinstance(timeout, int | float) or not 0 < timeout <= MAX_TIMEOUT:
        raise ValueError(f"timeout is {timeout!r}. Give seconds, above 0 and up to {MAX_TIMEOUT}.")


def read_op(op: Any) -> str:
    name = "average" if op is None else horovod_support.OPS.get(op, str(op).lower())
    if name not in horovod_support.OPS.values():
        raise ValueError(
            f"op={op!r} is not supported. Use hvd.Average, hvd.Sum or hvd.Adasum, "
            "or without Horovod 'average' or 'sum'."
        )
    return name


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


def check_groups(groups: Any) -> None:
    """Horovod's rules. The groups themselves are the schedule's to choose."""
    if groups is None or (isinstance(groups, int) and groups > 0):
        return
    if not isinstance(groups, list):
        raise ValueError(
            f"groups is {groups!r}. It should be a positive integer or a list of lists of tensors."
        )
    members = [member for group in groups for member in group]
    if not all(isinstance(member, torch.Tensor) for member in members):
        raise ValueError("groups must consist of torch.Tensor.")
    if len(set(map(id, members))) < len(members):
        raise ValueError("A parameter can only appear once in groups.")


def read_names(
    named_parameters: Iterable[tuple[str, torch.Tensor]] | None, optimizer: torch.optim.Optimizer
) -> dict[torch.Tensor, str]:
    if named_parameters is None:
        return {}
    pairs = list(named_parameters)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError(
            "named_parameters should be a sequence of tuples (name, parameter), such as "
            "model.named_parameters()."
        )
    if repeated := [str(name) for name, n in Counter(name for name, _ in pairs).items() if n > 1]:
        raise ValueError(
            f"Parameter names in named_parameters must be unique. Repeated: {', '.join(repeated)}."
        )
    names = {parameter: str(name) for name, parameter in reversed(pairs)}
    unnamed = [p for group in optimizer.param_groups for p in group["params"] if p not in names]
    if unnamed:
        raise ValueError(
            f"named_parameters was given, but {len(unnamed)} of the optimizer's parameters were "
            f"not named. The first has shape {list(unnamed[0].shape)}."
        )
    return names
