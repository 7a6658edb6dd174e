"""torch.compile, with the backward pass cut into regions so that gradients leave early."""

from __future__ import annotations

import os
from typing import TypeVar

import torch

from ascwfbp.compat.versions import require_torch
from ascwfbp.compiler.choice import Fusion, Settings

__all__ = ["Fusion", "compile"]

M = TypeVar("M", bound=torch.nn.Module)
LEAST_TORCH = "2.11"


def compile(
    model: M,
    *,
    search_seconds: float = 20.0,
    estimator: str | os.PathLike[str] | None = None,
    dynamic: bool | None = None,
) -> M:
    """Compile a model in place, and return it. Its optimizer then chooses the regions.

    Args:
        search_seconds: The longest that the search may take.
        estimator: What predicts a region's time: "gnn", "traffic", "sum", or a file of weights.
        dynamic: As in `torch.compile`.
    """
    require_torch("ascwfbp.compile", LEAST_TORCH)
    if not isinstance(model, torch.nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"Expected an unscripted nn.Module, but got {type(model).__name__}.")
    settings = Settings(search_seconds, os.fspath(estimator) if estimator else None, dynamic)
    from ascwfbp.compiler.forward import install  # Loading torch's compiler takes seconds.

    install(model, settings)
    return model
