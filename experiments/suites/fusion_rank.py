"""One rank on the testbed. It keeps every variant of a model alive, and times them in turn."""

from __future__ import annotations

import gc
import json
import os
import sys
from datetime import timedelta
from pathlib import Path
from random import Random

import torch
import torch.distributed as dist

from ascwfbp.commands.testbed.network import set_rate
from experiments.harness.links import FRAMING
from experiments.suites.fusion import Variant
from experiments.workloads.fusion import MODELS


def main(model: str, names: list[str], rounds: int, steps: int, wire: float, path: str) -> None:
    torch.set_num_threads(1)
    rank, size = int(os.environ["HOROVOD_RANK"]), int(os.environ["HOROVOD_SIZE"])
    dist.init_process_group("gloo", rank=rank, world_size=size, timeout=timedelta(minutes=10))
    alone = Variant(MODELS[model], "alone")
    alone.seconds(2 * steps)
    backward_seconds = alone.backward_seconds()
    bits = alone.gradient_bytes() * 8 * FRAMING * 2 * (size - 1) / size
    rate = round(bits / (wire * backward_seconds))
    if rank == 0:
        set_rate(size, rate)
    dist.barrier()
    variants = {"alone": alone} | {name: Variant(MODELS[model], name) for name in names}
    gc.collect()
    gc.freeze()  # The compilers' objects take long to scan.
    seconds: dict[str, list[float]] = {name: [] for name in variants}
    for number in range(rounds):
        for name in Random(number).sample(list(variants), len(variants)):
            seconds[name].append(variants[name].seconds(steps))
    result = {
        "model": model,
        "gradient_bytes": alone.gradient_bytes(),
        "bits_per_second": rate,
        "backward_seconds": backward_seconds,
        "wire_seconds": bits / rate,
        "step_seconds": seconds,
        "fusion": {name: facts for name, one in variants.items() if (facts := one.facts())},
    }
    if rank == 0:
        Path(path).write_text(json.dumps(result))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(**json.loads(Path(sys.argv[1]).read_text()))
