"""Times all-reduces on real lanes, for the profiler to fit."""

from __future__ import annotations

import time

import torch

from ascwfbp.lanes import Lanes
from ascwfbp.profiler import network


def measure_network(
    lanes: Lanes, device: torch.device, count: int, largest_bytes: int
) -> list[network.Sample]:
    """A collective. `count` lanes must be open for the device, and idle."""
    what = "Measuring the network"

    def trial(size: int, used: int, repeats: int) -> float:
        buffers = torch.zeros((used, size // 4), dtype=torch.float32, device=device)
        began = time.perf_counter()
        works = [lanes.all_reduce(i, buffers[i]) for _ in range(repeats) for i in range(used)]
        for work in works:
            lanes.wait(work, what)
        return lanes.slowest(time.perf_counter() - began, what)

    return network.measure(trial, count, min(largest_bytes, 4 * network.LARGEST_BYTES // count))
