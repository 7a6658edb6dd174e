"""Horovod's special cases: its rules for arguments, Adasum, and its polling thread."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from ascwfbp.compat import horovod_support
from ascwfbp.engine import Config, Extension
from ascwfbp.lanes import Lanes


class Resting(Extension):
    """While an engine carries the gradients, Horovod's thread need not poll."""

    def connected(self, lanes: Lanes | None) -> None:
        horovod_support.let_rest(self, lanes is not None)


def read_op(op: Any) -> str:
    name = "average" if op is None else horovod_support.OPS.get(op, str(op).lower())
    if name not in horovod_support.OPS.values():
        raise ValueError(
            f"op={op!r} is not supported. Use hvd.Average, hvd.Sum or hvd.Adasum, "
            "or without Horovod 'average' or 'sum'."
        )
    return name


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


def check_options(config: Config, process_set: Any) -> None:
    if process_set is not None and not hasattr(process_set, "process_set_id"):
        raise ValueError(
            f"process_set is a {type(process_set).__name__}, but only an hvd.ProcessSet "
            "will do. Launch with horovodrun and use hvd.add_process_set(), or leave it out."
        )
    if config.shard and horovod_support.is_elastic():
        raise ValueError(
            "With shard=True a lost rank takes its part of the optimizer's state with it, so "
            "an elastic job could not go on. Leave shard out."
        )
    if config.op == "adasum" and (config.splits_update or config.wire != "exact"):
        raise ValueError("Horovod runs Adasum, without overlap=, shard= or wire=. Leave them out.")


def hand_over(
    optimizer: torch.optim.Optimizer, pairs: Any, config: Config, process_set: Any
) -> Any:
    if (hvd := horovod_support.loaded()) is None:
        raise ValueError("Adasum needs Horovod. Import horovod.torch and call hvd.init() first.")
    warnings.warn(
        "Adasum is not a sum that can be scheduled, so hvd.DistributedOptimizer runs this job, "
        "and ascwfbp's own options have no effect.",
        stacklevel=3,
    )
    return hvd.DistributedOptimizer(
        optimizer,
        pairs,
        config.compression or hvd.Compression.none,
        config.passes,
        hvd.Adasum,
        process_set=process_set or hvd.global_process_set,
    )
