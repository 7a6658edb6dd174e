"""Measures the solver's time, memory and proven gap on many shapes of workload.

python -m experiments.solver_speed [--tensors 600] [--seed 0] [--shapes SHAPE ...]
"""

from __future__ import annotations

import argparse
import time

import numpy as np

from ascwfbp.solver import Gradient, Network, Workload, solve
from experiments.harness.environment import peak_bytes
from experiments.harness.links import (
    PAPER_CONTENTION,
    PAPER_LATENCY_SECONDS,
    PAPER_SECONDS_PER_BYTE,
)

PAPER = Network.linear(PAPER_LATENCY_SECONDS, PAPER_SECONDS_PER_BYTE, PAPER_CONTENTION)

# name: (kind of tensors, seconds of backward, time on a saturated link / time of backward)
SHAPES = {
    "link-bound": ("mixed", 0.2, 3.0),
    "compute-bound": ("mixed", 0.2, 0.3),
    "balanced": ("mixed", 0.2, 1.0),
    "layers": ("layers", 0.18, 1.6),
    "layers-balanced": ("layers", 0.18, 0.9),
    "equal-link-bound": ("equal", 0.2, 2.0),
    "equal-balanced": ("equal", 0.2, 1.0),
    "equal-compute-bound": ("equal", 0.2, 0.7),
    "equal-tiny": ("equal", 0.06, 0.05),
    "huge-last": ("huge-last", 0.2, 2.0),
    "huge-first": ("huge-first", 0.2, 1.2),
    "short-step": ("mixed", 0.03, 1.0),
    "short-step-equal": ("equal", 0.03, 0.9),
}


def workload(shape: str, count: int, seed: int) -> Workload:
    kind, backward, load = SHAPES[shape]
    random = np.random.default_rng(seed)
    sizes, times = random.lognormal(0, 2, count), random.exponential(1, count)
    if kind == "equal":
        sizes, times = np.ones(count), np.ones(count)
    elif kind == "layers":  # A weight and two tiny vectors, with the large layers first.
        sizes = np.where(np.arange(count) % 3 == 2, np.geomspace(16, 1, count), 0.004)
        sizes *= random.choice([1, 2.25], count)
        times *= np.where(np.arange(count) % 3 == 2, 1, 0.05)
    elif kind != "mixed":
        sizes[-1 if kind == "huge-last" else 0] = sizes.sum() / 2
    sizes *= load * backward / (0.75 * PAPER_SECONDS_PER_BYTE) / sizes.sum()
    ready = backward / 2 + np.cumsum(times) * backward / times.sum()
    gradients = (Gradient(f"g{i}", int(sizes[i]) + 1, ready[i]) for i in range(count))
    return Workload(tuple(gradients), backward / 2, backward)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    args = parser.parse_args()
    choices = (1, 2, 3, 4, None)
    print(f"{args.tensors} tensors. Each cell: CPU seconds, proven gap, groups/lanes.")
    print(f"{'lanes':20}" + "".join(f"{lanes or 'not given':>22}" for lanes in choices))
    slowest = widest = 0.0
    for shape in args.shapes:
        job = workload(shape, args.tensors, args.seed)
        cells = []
        for lanes in choices:
            started = time.process_time()
            schedule = solve(job, PAPER, lanes=lanes)
            seconds, gap = time.process_time() - started, schedule.gap or 0.0
            slowest, widest = max(slowest, seconds), max(widest, gap)
            cells.append(f"{seconds:.2f} {gap:.3%} {len(schedule.transfers):3}/{schedule.lanes}")
        print(f"{shape:20}" + "".join(f"{cell:>22}" for cell in cells), flush=True)
    peak_mb = peak_bytes() / 1e6
    print(f"slowest {slowest:.2f} s, widest gap {widest:.3%}, peak memory {peak_mb:.0f} MB")


if __name__ == "__main__":
    main()
