"""Times all-reduces on real lanes, for the profiler to fit."""

from __future__ import annotations

import functools
import time

import torch

from ascwfbp.compat.pages import own_pages, return_holes
from ascwfbp.lanes import Lanes, Route
from ascwfbp.profiler import network


def measure_network(
    lanes: Lanes, device: torch.device, count: int, largest_bytes: int, by_hosts: bool = False
) -> list[network.Sample]:
    """A collective. `count` lanes must be open for the device, and idle.

    With `by_hosts` it times their twins, and has no samples if the job has none.
    """
    if by_hosts and not lanes.open_twins(device.type, count):
        return []
    what = "Measuring the network"
    timed = [Route(lane, by_hosts) for lane in range(count)]
    return_holes()  # That makes room for the messages.

    @functools.lru_cache(1)  # New pages for each trial would make the ranks begin it apart.
    def room(size: int) -> torch.Tensor:
        return own_pages(count * (size // 4), torch.float32, device).view(count, -1)

    def trial(size: int, used: int, repeats: int) -> float:
        messages = list(zip(timed, room(size)[:used].zero_(), strict=False))
        began = time.perf_counter()
        works = [lanes.all_reduce(*message) for message in messages * repeats]
        for work in works:
            lanes.wait(work, what)
        return lanes.slowest(time.perf_counter() - began, what)

    fitting = network.LARGEST_BYTES // (1 if count <= 4 else 4)  # Each lane has a message.
    return network.measure(trial, count, min(largest_bytes, fitting))
