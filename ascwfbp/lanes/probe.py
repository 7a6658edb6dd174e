"""Times all-reduces on real lanes, for the profiler to fit."""

from __future__ import annotations

import functools
import time

import torch

from ascwfbp.compat.pages import own_pages, return_holes
from ascwfbp.lanes import Lanes
from ascwfbp.profiler import network


def measure_network(
    lanes: Lanes, device: torch.device, count: int, largest_bytes: int
) -> list[network.Sample]:
    """A collective. `count` lanes must be open for the device, and idle."""
    what = "Measuring the network"
    return_holes()  # That makes room for the messages.

    @functools.lru_cache(1)  # New pages for each trial would make the ranks begin it apart.
    def room(size: int) -> torch.Tensor:
        return own_pages(count * (size // 4), torch.float32, device).view(count, -1)

    def trial(size: int, used: int, repeats: int) -> float:
        buffers = room(size)[:used].zero_()
        began = time.perf_counter()
        works = [lanes.all_reduce(i, buffers[i]) for _ in range(repeats) for i in range(used)]
        for work in works:
            lanes.wait(work, what)
        return lanes.slowest(time.perf_counter() - began, what)

    return network.measure(trial, count, min(largest_bytes, 4 * network.LARGEST_BYTES // count))
