"""A rank's side of `driver.launch`: joining the other ranks, and timing steps with them."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

PATIENCE = timedelta(minutes=10)


def answer(main: Callable[..., object]) -> None:
    request, path = sys.argv[1:]
    result = main(**json.loads(request))
    if dist.get_rank() == 0:
        Path(path).write_text(json.dumps(result))
    dist.destroy_process_group()


def join(place: tuple[int, int] | None = None) -> tuple[int, int]:
    """Start torch.distributed with this rank and size, or else with horovodrun's."""
    torch.set_num_threads(1)
    rank, size = place or (int(os.environ["HOROVOD_RANK"]), int(os.environ["HOROVOD_SIZE"]))
    dist.init_process_group("gloo", rank=rank, world_size=size, timeout=PATIENCE)
    return rank, size


def timed(
    step: Callable[[], object],
    steps: int = 1,
    meet: Callable[[], object] = dist.barrier,
    finish: Callable[[], object] = lambda: None,
) -> float:
    """This rank's mean seconds for a step, from when the ranks meet until `finish` returns."""
    meet()
    began = time.perf_counter()
    for _ in range(steps):
        step()
    finish()
    return (time.perf_counter() - began) / steps


def slowest(seconds: float) -> float:
    value = torch.tensor([seconds], dtype=torch.float64)
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return float(value)
