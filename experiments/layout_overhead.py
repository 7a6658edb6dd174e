"""Times `parallelize` against DDP and one process, on the layouts that those have too.

ascwfbp testbed --hosts 2 --rate 1gbit -- python -m experiments.layout_overhead
"""

from __future__ import annotations

import argparse
import operator
from collections.abc import Callable
from pathlib import Path
from statistics import median, quantiles

import torch
from torch.nn.parallel import DistributedDataParallel

import ascwfbp
from ascwfbp.solver import layout
from experiments.harness.driver import new_record, save
from experiments.harness.rank.timing import join, timed
from experiments.harness.rounds import interleave
from experiments.tables.markdown import Row, fastest, milliseconds, table
from experiments.workloads.layout_overhead import JOBS

TUNING_STEPS = 32
PAIRS = {"data plan": "DDP", "replicated plan": "one process"}
DDP_CAPS = {f"DDP {cap} MB": cap for cap in (0.25, 1, 25)}


def make_step(job: str, variant: str) -> Callable[[], None]:
    torch.manual_seed(0)
    model, inputs, loss_of = JOBS[job]()
    if cap := DDP_CAPS.get(variant):
        model = DistributedDataParallel(model, bucket_cap_mb=cap, gradient_as_bucket_view=True)
    elif variant == "data plan":
        model = ascwfbp.parallelize(model, inputs, plan=layout.data_plan, split_batch=True)
    elif variant == "replicated plan":
        model = ascwfbp.parallelize(model, inputs, plan=layout.replicated_plan)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step() -> None:
        optimizer.zero_grad()
        loss_of(model(**inputs)).backward()
        optimizer.step()

    for _ in range(TUNING_STEPS if variant == "data plan" else 3):
        step()
    return step


def measure(job: str, rounds: int) -> dict[str, list[float]]:
    steps = {name: make_step(job, name) for name in (*DDP_CAPS, *PAIRS, "one process")}
    return interleave(steps, lambda name: timed(steps[name]), rounds)


def summarise(job: str, seconds: dict[str, list[float]]) -> Row:
    row = {"Model": job}
    seconds = {**seconds, "DDP": seconds[fastest(seconds, "DDP")]}
    for ours, peer in PAIRS.items():
        a, b = seconds[ours], seconds[peer]
        low, middle, high = quantiles(map(operator.truediv, b, a))
        row[f"{peer}, ms"] = milliseconds(median(b))
        row[f"{ours.capitalize()}, ms"] = milliseconds(median(a))
        row[f"Over {peer}"] = f"{middle:.2f}x ({low:.2f}-{high:.2f})"
    return row


def main() -> None:
    parser = argparse.ArgumentParser("python -m experiments.layout_overhead", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--rounds", type=int, choices=range(2, 1000), default=21, metavar="N")
    parser.add_argument("--output", type=Path, default=Path("results", "layout-overhead.json"))
    args = parser.parse_args()
    rank, _ = join((ascwfbp.rank(), ascwfbp.size()))
    results = {job: measure(job, args.rounds) for job in args.models}
    if rank == 0:
        print(table([summarise(*pair) for pair in results.items()]))
        save(args.output, new_record("layout_overhead", seconds=results))


if __name__ == "__main__":
    main()
