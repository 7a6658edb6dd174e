"""Faster data-parallel PyTorch training where the network is the bottleneck."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ascwfbp.base.errors import CommunicationError as CommunicationError
    from ascwfbp.base.errors import MismatchError as MismatchError
    from ascwfbp.compiler import compile as compile
    from ascwfbp.frontends.broadcast import broadcast_optimizer_state as broadcast_optimizer_state
    from ascwfbp.frontends.broadcast import broadcast_parameters as broadcast_parameters
    from ascwfbp.frontends.ddp.wrapper import DistributedDataParallel as DistributedDataParallel
    from ascwfbp.frontends.join import join as join
    from ascwfbp.frontends.optimizer.optimizer import Optimizer as Optimizer
    from ascwfbp.lanes.world import local_rank as local_rank
    from ascwfbp.lanes.world import rank as rank
    from ascwfbp.lanes.world import size as size
    from ascwfbp.parallel import parallelize as parallelize
    from ascwfbp.solver import Schedule as Schedule

# Names load on first use, so that `ascwfbp plan` does not pay for importing torch.
_HOMES = {
    "CommunicationError": "base.errors",
    "DistributedDataParallel": "frontends.ddp.wrapper",
    "MismatchError": "base.errors",
    "Optimizer": "frontends.optimizer.optimizer",
    "Schedule": "solver",
    "broadcast_optimizer_state": "frontends.broadcast",
    "broadcast_parameters": "frontends.broadcast",
    "compile": "compiler",
    "join": "frontends.join",
    "local_rank": "lanes.world",
    "parallelize": "parallel",
    "rank": "lanes.world",
    "size": "lanes.world",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ascwfbp' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"ascwfbp.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
