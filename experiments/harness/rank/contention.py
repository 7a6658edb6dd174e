"""A rank's side of the contention curve: equal all-reduces that start together on our lanes."""

from __future__ import annotations

import time
from typing import Any

import torch
import torch.distributed as dist

from ascwfbp.engine.planning.profiling import USUAL_LANES
from ascwfbp.lanes import Lanes
from ascwfbp.lanes.probe import measure_network
from ascwfbp.lanes.world import find_world
from ascwfbp.profiler.network import fit
from experiments.harness.links import AT_ONCE, MESSAGE_BYTES
from experiments.harness.rank.jobs import clock
from experiments.harness.rank.peers import TIMEOUT_SECONDS

WHAT = "Measuring contention"
POINT_SECONDS = 0.05


def measure(device: str, rounds: int) -> dict[str, Any]:
    """The network as a job's profiler fits it, and separate measurements to hold against it."""
    lanes = Lanes(find_world(), TIMEOUT_SECONDS)
    place = torch.empty(0, device=device).device
    lanes.open([place], max(*AT_ONCE, USUAL_LANES), None)

    def send(size: int, used: int, repeats: int) -> float:
        buffers = torch.zeros((used, size // 4), device=device)
        began = time.perf_counter()
        for _ in range(repeats):
            works = [lanes.all_reduce(i, buffers[i]) for i in range(used)]
            for work in works:
                lanes.wait(work, WHAT)
        seconds = torch.tensor([(clock() - began) / repeats])
        return float(lanes.combine(seconds, WHAT, dist.ReduceOp.MAX))

    fitted = fit(measure_network(lanes, place, USUAL_LANES, max(MESSAGE_BYTES)), lanes.size)
    # Back to back, or a rate limiter's burst would flatter each message.
    repeats = {
        (size, used): max(2, round(POINT_SECONDS / send(size, used, 2)))
        for size in MESSAGE_BYTES
        for used in AT_ONCE
    }
    rows = [
        {"round": number, "bytes": size, "at_once": used, "seconds": send(size, used, count)}
        for number in range(1, rounds + 1)
        for (size, used), count in repeats.items()
    ]
    lanes.close()
    return {"network": fitted.to_json(), "rows": rows}
