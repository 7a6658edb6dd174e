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
MOST_BYTES, MOST_MESSAGES = 32 << 20, 16
MOST_SHARE = 0.9


def busy_share(lanes: Lanes, network: Network, device: torch.device, most_bytes: int) -> float:
    """A collective on idle lanes. Near 0 where a core is spare, and taken as 0 on a GPU."""
    if device.type != "cpu":
        return 0.0
    what, size = "Measuring the network", trial_bytes(network, most_bytes)
    buffer = torch.zeros(size // 4 + 1, dtype=torch.float32, device=device)
    count = int(np.clip(TRIAL_SECONDS / max(network.alone(size), 1e-6), 1, MOST_MESSAGES))
    shares = []
    for _ in range(TRIALS):
        works = [lanes.all_reduce(0, buffer) for _ in range(count)]
        turns, elapsed = _turns(works[-1].is_done, 10 * TRIAL_SECONDS)
        for work in works:
            lanes.wait(work, what)
        usual, idle = _turns(lambda: False, elapsed)
        lost = elapsed - turns * idle / usual
        shares.append(lost / max(count * network.link(size), elapsed / 2))
    share = torch.tensor([np.median(shares).clip(0, MOST_SHARE)], device="cpu")
    return float(lanes.combine(share, what, dist.ReduceOp.MAX))


def trial_bytes(network: Network, most_bytes: int) -> int:
    """As large a message as a short trial has time for."""
    size = min(most_bytes, MOST_BYTES)
    while size > 4096 and network.alone(size) > TRIAL_SECONDS:
        size //= 2
    return size


def _turns(done: Callable[[], bool], most_seconds: float) -> tuple[int, float]:
    """Computes in short turns. Returns their number, and their time."""
    square = torch.ones(128, 128, dtype=torch.float32, device="cpu")
    began, turns, elapsed = time.perf_counter(), 0, 0.0
    while not (turns and (done() or elapsed > most_seconds)):
        torch.mm(square, square)
        turns, elapsed = turns + 1, time.perf_counter() - began
    return turns, elapsed
