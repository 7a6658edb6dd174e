"""Measures what collectives and compute cost each other where they share the processor."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable

import numpy as np
import torch

from ascwfbp.lanes import Lanes
from ascwfbp.solver import Network

TRIALS, TRIAL_SECONDS = 5, 0.04
MOST_BYTES, MOST_MESSAGES = 32 << 20, 16
MOST_SHARE = 0.9
MOVES = 6


def busy_share(lanes: Lanes, network: Network, device: torch.device, most_bytes: int) -> float:
    """A collective on idle lanes. Near 0 where a core is spare, and taken as 0 on a GPU."""
    if device.type != "cpu":
        return 0.0
    what, size = "Measuring the network", trial_bytes(network, most_bytes)
    buffer = torch.zeros(size // 4 + 1, dtype=torch.float32, device=device)
    count = int(np.clip(TRIAL_SECONDS / max(network.alone(size), 1e-6), 1, MOST_MESSAGES))
    shares = []
    for _ in range(TRIALS):
        lanes.gather(b"", what)
        works = [lanes.all_reduce(0, buffer) for _ in range(count)]
        beside = _turns(works[-1].is_done, 10 * TRIAL_SECONDS)
        for work in works:
            lanes.wait(work, what)
        alone = _turns(lambda: False, lanes.slowest(beside[1], what))
        # The mean over the ranks, since those that share a core do not share it evenly.
        mine = torch.tensor([*beside, *alone], dtype=torch.float64, device="cpu") / lanes.size
        turns, elapsed, usual, idle = lanes.combine(mine, what).tolist()
        lost = elapsed - turns * idle / usual
        shares.append(lost / count / max(network.link(size), network.alone(size) / 2, 1e-6))
    return float(np.median(shares).clip(0, MOST_SHARE))


def wait_seconds(lanes: Lanes, device: torch.device, seconds: float) -> float:
    """A collective on idle lanes. How much longer a move takes between `seconds` of compute.

    Ranks drift apart, and those that share a core must wait for it. Taken as 0 on a GPU.
    """
    if device.type != "cpu":
        return 0.0
    what, message = "Timing the moves", torch.zeros(lanes.size, dtype=torch.float32, device=device)
    turns = math.ceil(lanes.slowest(_turns(lambda: False, seconds)[0], what))

    def each(computes: bool, moves: bool) -> float:
        lanes.gather(b"", what)
        began = time.perf_counter()
        for _ in range(MOVES):
            for _ in range(turns * computes):
                _turn()
            if moves:
                lanes.wait(lanes.all_gather(0, message), what)
        return lanes.slowest(time.perf_counter() - began, what) / MOVES

    extra = [each(True, True) - each(True, False) - each(False, True) for _ in range(TRIALS)]
    return max(float(np.median(extra)), 0.0)


def trial_bytes(network: Network, most_bytes: int) -> int:
    """As large a message as a short trial has time for."""
    size = min(most_bytes, MOST_BYTES)
    while size > 4096 and network.alone(size) > TRIAL_SECONDS:
        size //= 2
    return size


def _turns(done: Callable[[], bool], most_seconds: float) -> tuple[int, float]:
    """Computes in short turns. Returns their number, and their time."""
    began, turns, elapsed = time.perf_counter(), 0, 0.0
    while not (turns and (done() or elapsed > most_seconds)):
        _turn()
        turns, elapsed = turns + 1, time.perf_counter() - began
    return turns, elapsed


def _turn() -> None:
    torch.mm(_square(), _square())


@functools.cache
def _square() -> torch.Tensor:
    return torch.ones(128, 128, dtype=torch.float32, device="cpu")
