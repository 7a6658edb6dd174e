"""One rank on the testbed. It keeps every variant of a model alive, and times them in turn."""

from __future__ import annotations

import gc
import json
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ascwfbp
from ascwfbp.commands.testbed.network import set_rate
from ascwfbp.solver import layout
from experiments.harness.rank.timing import answer, join, slowest, timed
from experiments.harness.rounds import interleave, shuffled
from experiments.workloads.layouts import MODELS, Built

BUCKETS_MIB = (0.125, 1, 4, 25)
TUNED_STEPS, PROFILED_STEPS = 31, 9
WARMING_BITS_PER_SECOND = 10**10


class Variant:
    """`batch` is what this rank passes. A rank with none sits the steps out."""

    def __init__(self, model: Any, batch: tuple[torch.Tensor, ...] | None, warming: int) -> None:
        self.model, self.batch = model, batch
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        self.seconds(warming)

    def seconds(self, steps: int) -> float:
        """For a step, on the slowest rank."""
        return slowest(timed(self._step, steps))

    def _step(self) -> None:
        if not self.batch:
            return
        self.optimizer.zero_grad()
        if hasattr(self.model, "plan"):
            self.model.step(self.batch, lambda loss: loss)
        else:
            self.model(*self.batch).backward()
        self.optimizer.step()


def peers(build: Callable[[], Built], rank: int, size: int) -> dict[str, Variant]:
    model, batch = build()
    variants = {"one process": Variant(model, batch if rank == 0 else None, 3)}
    share = tuple(tensor.chunk(size)[rank] for tensor in batch)
    for cap in BUCKETS_MIB:
        ddp = DistributedDataParallel(build()[0], bucket_cap_mb=cap, gradient_as_bucket_view=True)
        variants[f"DDP, {cap:g} MiB"] = Variant(ddp, share, 3)
    return variants


def laid_out(build: Callable[[], Built], **options: Any) -> Variant:
    """It is warmed until its gradients' schedule is settled, if it has any to all-reduce."""
    model, batch = build()
    parallel = ascwfbp.parallelize(model, batch, **options)
    reduces = any(layout.plan.DEFERRED in choice.axes for choice in parallel.plan.parameters)
    settling = PROFILED_STEPS if "schedule" in options else TUNED_STEPS
    return Variant(parallel, batch, settling if reduces else 3)


def main(model: str, rate: int, rounds: int, steps: int, ranking: bool) -> dict[str, Any]:
    rank, size = join()

    def build() -> Built:
        torch.manual_seed(0)
        return MODELS[model]()

    def shape(bits_per_second: int) -> None:
        dist.barrier()
        if rank == 0:
            set_rate(size, bits_per_second)
        dist.barrier()

    shape(rate)
    variants = {"profiled": laid_out(build), "symbolic": laid_out(build, profile=False)}
    variants["expert"] = laid_out(build, plan=layout.expert_plan)
    chosen = variants["profiled"].model
    shape(WARMING_BITS_PER_SECOND)  # These learn nothing from the link, so they need not wait.
    variants |= peers(build, rank, size)
    if ranking:
        plans = layout.named_plans(chosen.graph, size)
        plans["2 stages"] = layout.pipelined_plan(chosen.graph, size, 2, 4, size // 2)
        for name, plan in plans.items():
            if name != "expert":
                variants[f"plan: {name}"] = laid_out(build, plan=plan, schedule="buckets:4MiB")
    shape(rate)
    gc.collect()
    gc.freeze()  # The captured graphs take long to scan.
    seconds = interleave(variants, lambda name: variants[name].seconds(steps), rounds, shuffled)
    plans = {name: v.model.plan for name, v in variants.items() if hasattr(v.model, "plan")}
    result = {"model": model, "hosts": size, "bits_per_second": rate, "step_seconds": seconds}
    if rank == 0:
        print(chosen.report(), variants["symbolic"].model.report(), sep="\n")
        result["plans"] = {name: _facts(chosen, plan, plans) for name, plan in plans.items()}
        result["machine"] = {
            name: json.loads(value.to_json()) if hasattr(value, "to_json") else value
            for name, value in vars(chosen.machine).items()
        }
    dist.barrier()
    for name in plans:
        variants[name].model.close()
    return result


def _facts(chosen: Any, plan: layout.Plan, plans: dict[str, layout.Plan]) -> dict[str, Any]:
    def choices(of: layout.Plan) -> object:
        return of.mesh, of.operators, of.parameters

    return {
        "predicted_seconds": layout.predict(chosen.graph, plan, chosen.machine).seconds,
        "sent_bytes": plan.sent_bytes,
        "search": plan.search,
        "same_as": next(name for name, other in plans.items() if choices(other) == choices(plan)),
    }


if __name__ == "__main__":
    answer(main)
