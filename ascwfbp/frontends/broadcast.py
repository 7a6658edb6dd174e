"""Gives every rank one rank's weights or optimizer state. Neither needs Horovod."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from ascwfbp.engine.config import DEFAULT_TIMEOUT, check_timeout
from ascwfbp.lanes import Lanes
from ascwfbp.lanes.agreement import require_same, send_tensors
from ascwfbp.lanes.world import find_world

Tensors = Mapping[str, Any] | Iterable[torch.Tensor | tuple[str, torch.Tensor]]


def broadcast_parameters(
    params: torch.nn.Module | Tensors,
    root_rank: int = 0,
    *,
    interface: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> None:
    """Overwrite tensors with the root's. A module or its `state_dict()` includes the buffers."""
    if isinstance(params, torch.nn.Module):
        params = params.state_dict()
    if isinstance(params, Mapping):
        tensors = {str(name): value for name, value in params.items() if torch.is_tensor(value)}
    else:
        pairs = [item if isinstance(item, tuple) else (i, item) for i, item in enumerate(params)]
        repeats = len(dict(pairs)) < len(pairs)  # Two models' names, chained.
        tensors = {f"{i}:{name}" if repeats else str(name): t for i, (name, t) in enumerate(pairs)}
    with _connection(root_rank, interface, timeout) as lanes:
        if lanes is not None:
            send_tensors(lanes, tensors, root_rank)


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer,
    root_rank: int = 0,
    *,
    interface: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> None:
    """Load the root's optimizer state and settings on every rank, without taking a step."""
    if hasattr(optimizer, "_ascwfbp"):
        optimizer.consolidate_state_dict()  # type: ignore[attr-defined]
    with _connection(root_rank, interface, timeout) as lanes:
        if lanes is not None:
            send_state(lanes, optimizer, root_rank)


def send_state(lanes: Lanes, optimizer: torch.optim.Optimizer, root: int) -> None:
    shapes = {
        f"parameter {i} of group {g}": str(list(parameter.shape))
        for g, group in enumerate(optimizer.param_groups)
        for i, parameter in enumerate(group["params"])
    }
    require_same(lanes, shapes, "Give every rank's optimizer the same parameters, in one order.")
    saved = io.BytesIO()
    if lanes.rank == root:
        torch.save(optimizer.state_dict(), saved)
    message = lanes.broadcast(saved.getvalue(), root, "Broadcasting the optimizer's state")
    if lanes.rank != root:
        # State may hold any object. As in Horovod and DDP, a job's ranks trust each other.
        optimizer.load_state_dict(torch.load(io.BytesIO(message), "cpu", weights_only=False))


@contextlib.contextmanager
def _connection(root: int, interface: str | None, timeout: float) -> Iterator[Lanes | None]:
    check_timeout(timeout)
    world = find_world()
    if not 0 <= root < world.size:
        raise ValueError(f"root_rank is {root}, but the ranks are 0 to {world.size - 1}.")
    if world.size == 1:
        yield None
        return
    with contextlib.closing(Lanes(world, timeout, interface)) as lanes:
        require_same(lanes, {"root_rank": str(root)}, "Give every rank the same root.")
        yield lanes
        lanes.gather(b"", "Ending the broadcast")  # The root must outlast what it has sent.
