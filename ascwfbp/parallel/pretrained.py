"""Hugging Face's `generate` and `save_pretrained`, for a model whose weights are split."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ascwfbp.parallel import randomness
from ascwfbp.parallel.facts import FIX
from ascwfbp.parallel.mesh import Mesh
from ascwfbp.parallel.planning import Planned
from ascwfbp.parallel.starting import on_first_rank
from ascwfbp.parallel.weights import Weights
from ascwfbp.profiler.walks import leaves_in


@torch.no_grad()
def generate(
    model: Any, weights: Weights, mesh: Mesh, planned: Planned, /, *args: Any, **kwargs: Any
) -> Any:
    """Blocks may be gathered as they run, so all ranks go on until the last has finished."""
    is_split = planned.plan.split_batch
    tensors = [] if is_split else leaves_in((args, kwargs), torch.Tensor)
    seed = mesh.lockstep.check(
        {"the call": "generate()"},
        {f"input {at}": x for at, x in enumerate(tensors)},
        f"Call generate() on every rank, or on a plain model with full_state_dict(). {FIX}",
        randomness.next_draw() if mesh.lanes.rank == 0 else 0,
    )
    if hasattr(model, "generation_config"):
        kwargs["synced_gpus"] = True
    with (
        weights.for_methods(planned.graph.blocks if planned.memory else ()),
        randomness.seeded(mesh.device, seed + mesh.lanes.rank * is_split),
    ):
        return model.generate(*args, **kwargs)


def save_pretrained(
    model: Any, state_of: Callable[[], dict[str, Any]], mesh: Mesh, /, *args: Any, **kwargs: Any
) -> None:
    """Rank 0 writes, and the files are there when any rank returns."""
    state = state_of()
    kwargs["state_dict"] = kwargs.get("state_dict") or state

    def write() -> None:
        model.save_pretrained(*args, **kwargs)

    on_first_rank(mesh.lanes, write)
