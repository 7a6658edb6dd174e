"""Times one call on the CPU or a GPU."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable

import torch

from ascwfbp.compat import devices

SAMPLES = 5
SHORTEST_SAMPLE_SECONDS = 2e-4


def mean_seconds(call: Callable[[], object], device: torch.device, calls: int = 1) -> float:
    """Until the device has finished them."""
    devices.synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        call()
    devices.synchronize(device)
    return (time.perf_counter() - start) / calls


def seconds_of(call: Callable[[], object], device: torch.device) -> float:
    """The median time of a call, after one to warm up. Slow calls get fewer samples."""
    sample = functools.partial(mean_seconds, call, device)
    warm_up = sample(1)
    if warm_up > 1:
        return warm_up
    first = sample(1)
    calls = min(max(int(SHORTEST_SAMPLE_SECONDS / max(first, 1e-9)), 1), 20)
    more = 0 if first > 0.1 else SAMPLES // 2 if first > 0.005 else SAMPLES - 1
    return statistics.median([first, *(sample(calls) for _ in range(more))])
