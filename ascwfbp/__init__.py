"""Faster data-parallel PyTorch training where the network is the bottleneck."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ascwfbp.base.errors import CommunicationError, MismatchError
    from ascwfbp.compiler import compile
    from ascwfbp.frontends.broadcast import broadcast_optimizer_state, broadcast_parameters
    from ascwfbp.frontends.join import join
    from ascwfbp.frontends.optimizer.optimizer import Optimizer
    from ascwfbp.lanes.world import local_rank, rank, size
    from ascwfbp.parallel import parallelize
    from ascwfbp.solver import Schedule

__all__ = [
    "CommunicationError",
    "MismatchError",
    "Optimizer",
    "Schedule",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "compile",
    "join",
    "local_rank",
    "parallelize",
    "rank",
    "size",
]

# Names load on first use, so that `ascwfbp plan` does not pay for importing torch.
_HOMES = {
    "CommunicationError": "base.errors",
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

# In a checkout, solver/ and profiler/ lie beside this package. setup.py installs them inside it.
_parent = Path(__file__).resolve().parent.parent
if (_parent / "profiler" / "__init__.py").exists() and (_parent / "setup.py").exists():
    __path__.append(str(_parent))


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ascwfbp' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"ascwfbp.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
