"""Measures how much of the training thread's time an all-reduce takes away."""

from __future__ import annotations

import time
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist

from ascwfbp.lanes import Lanes
from ascwfbp.solver import Network

TRIALS, TRIAL_SECONDS = 5, 0.04
MOST_BYTES = 32 << 20
MOST_SHARE = 0.9


def busy_share(lanes: Lanes, network: Network, device: torch.device, most_bytes: int) -> float:
    """A collective on idle lanes. Near 0 where a core is spare, and taken as 0 on a GPU."""
    if device.type != "cpu":
        return 0.0
    what, size = "Measuring the network", trial_bytes(network, most_bytes)
    buffer = torch.zeros(size // 4 + 1, dtype=torch.float32, device=device)
    shares = []
    for _ in range(TRIALS):
        work = lanes.all_reduce(0, buffer)
        lost, elapsed = _interruptions(work.is_done, 10 * TRIAL_SECONDS)
        lanes.wait(work, what)
        anyway, idle = _interruptions(lambda: False, elapsed)
        shares.append((lost - anyway * elapsed / idle) / max(network.link(size), elapsed / 2))
    share = torch.tensor([np.median(shares).clip(0, MOST_SHARE)], device="cpu")
    return float(lanes.combine(share, what, dist.ReduceOp.MAX))


def trial_bytes(network: Network, most_bytes: int) -> int:
    """As large a message as a short trial has time for."""
    size = min(most_bytes, MOST_BYTES)
    while size > 4096 and network.alone(size) > TRIAL_SECONDS:
        size //= 2
    return size


def _interruptions(done: Callable[[], bool], most_seconds: float) -> tuple[float, float]:
    """Compute in turns so short that most run undisturbed. Returns the time lost, and all of it."""
    square = torch.ones(64, 64, dtype=torch.float32, device="cpu")
    marks = [time.perf_counter()]
    while len(marks) < 2 or not (done() or marks[-1] - marks[0] > most_seconds):
        torch.mm(square, square)
        marks.append(time.perf_counter())
    turns = np.diff(marks)
    return float(turns.sum() - len(turns) * np.median(turns)), float(turns.sum())
