"""A rank's side of the contention curve: equal all-reduces that start together on our lanes."""

from __future__ import annotations

import time
from typing import Any

import torch
import torch.distributed as dist

from ascwfbp.lanes import Lanes
from ascwfbp.profiler import network
from ascwfbp.world import find_world
from experiments.jobs import clock
from experiments.links import AT_ONCE, MESSAGE_BYTES
from experiments.peers import TIMEOUT_SECONDS

WHAT = "Measuring contention"
POINT_SECONDS = 0.05
FITTED_LANES = 3


def measure(device: str, rounds: int) -> dict[str, Any]:
    """The network as a job's profiler fits it, and separate measurements to hold against it."""
    lanes = Lanes(find_world(), TIMEOUT_SECONDS)
    lanes.open([torch.empty(0, device=device).device], max(AT_ONCE), None)

    def send(size: int, used: int, queued: int, repeats: int = 1) -> float:
        buffers = torch.zeros((used, size // 4), device=device)
        began = time.perf_counter()
        for _ in range(repeats):
            works = [lanes.all_reduce(i, buffers[i]) for _ in range(queued) for i in range(used)]
            for work in works:
                lanes.wait(work, WHAT)
        seconds = torch.tensor([(clock() - began) / repeats])
        return float(lanes.combine(seconds, WHAT, dist.ReduceOp.MAX))

    fitted = network.fit(network.measure(send, FITTED_LANES, max(MESSAGE_BYTES)), lanes.size)
    # Back to back, or a rate limiter's burst would flatter each message.
    repeats = {
        (size, used): max(2, round(POINT_SECONDS / send(size, used, 1, 2)))
        for size in MESSAGE_BYTES
        for used in AT_ONCE
    }
    rows = [
        {"round": number, "bytes": size, "at_once": used, "seconds": send(size, used, 1, count)}
        for number in range(1, rounds + 1)
        for (size, used), count in repeats.items()
    ]
    lanes.close()
    return {"network": fitted.to_json(), "rows": rows}
