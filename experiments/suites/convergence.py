"""A rank's side of `experiments.convergence`.

Losses do not depend on the link, so they are found on a fast one. Steps are timed on a slow one.
"""

from __future__ import annotations

import contextlib
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook

import ascwfbp
from ascwfbp.commands.testbed.network import set_rate
from experiments.harness.driver import progress
from experiments.harness.links import wire_bits
from experiments.harness.rank.jobs import keep_freed_memory
from experiments.harness.rank.timing import answer, join, slowest, timed
from experiments.harness.rounds import interleave, rotated
from experiments.workloads import real_data
from experiments.workloads.real_data import Task

CHECKS, TIMED_STEPS, WIRE_SHARE = 6, 3, 4


class Run:
    """AdamW, with clipping at 1, and a rate that rises for a tenth of the steps and then falls."""

    def __init__(self, task: Task, variant: str, seed: int) -> None:
        self.model, self._task = task.model(seed), task
        self._call: nn.Module = self.model
        plain = torch.optim.AdamW(self.model.parameters(), task.learning_rate, fused=True)
        self._optimizer: Any = plain
        if variant.startswith("powersgd:"):
            self._call = _with_power_sgd(self.model, int(variant.removeprefix("powersgd:")))
        elif variant != "alone":
            named = self.model.named_parameters()
            self._optimizer = ascwfbp.Optimizer(plain, named, overlap=self.model, wire=variant)
        self._rates = torch.optim.lr_scheduler.LambdaLR(
            self._optimizer, lambda n: max(min(10 * (n + 1), task.steps - n), 0) / task.steps
        )
        order = torch.randperm(len(task.training[0]), generator=torch.Generator().manual_seed(seed))
        self._order, self._steps = order[dist.get_rank() :: dist.get_world_size()], 0
        self.compute_seconds: list[float] = []

    def step(self) -> None:
        places = torch.arange(self._task.rows) + self._steps * self._task.rows
        rows, self._steps = self._order[places % len(self._order)], self._steps + 1
        self._optimizer.zero_grad()
        began = time.perf_counter()
        self._call(*(part[rows] for part in self._task.training)).backward()
        self.compute_seconds.append(time.perf_counter() - began)
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self._optimizer.step()
        self._rates.step()

    @torch.no_grad()
    def validation_loss(self) -> float:
        batches = list(zip(*(p.split(self._task.rows) for p in self._task.validation), strict=True))
        mine = batches[dist.get_rank() :: dist.get_world_size()]
        total = torch.stack([self.model(*batch) * len(batch[0]) for batch in mine]).sum()
        dist.all_reduce(total)
        return float(total) / len(self._task.validation[0])

    def settle(self) -> None:
        while getattr(self._optimizer, "tuning", False) or self._steps < 4:
            self.step()
        self._finish("flush")

    def seconds(self) -> float:
        """The first timed step inherits as much from the one before as the last leaves."""
        self.step()
        seconds = timed(self.step, TIMED_STEPS, meet=lambda: None)
        self._finish("flush")
        return slowest(seconds)

    def close(self) -> None:
        self._finish("close")

    def _finish(self, method: str) -> None:
        if isinstance(self._optimizer, ascwfbp.Optimizer):
            getattr(self._optimizer, method)()


def _with_power_sgd(model: nn.Module, rank: int) -> nn.Module:
    """In one bucket: the hook waits inside its callbacks, which several would deadlock on Gloo."""
    ddp = nn.parallel.DistributedDataParallel(
        model, bucket_cap_mb=1024, gradient_as_bucket_view=True
    )
    state = PowerSGDState(None, rank, start_powerSGD_iter=2, batch_tensors_with_same_shape=True)
    ddp.register_comm_hook(state, powerSGD_hook)
    return ddp


def _losses(task: Task, variant: str, seed: int) -> list[float]:
    with contextlib.closing(Run(task, variant, seed)) as run:
        losses = [run.validation_loss()]
        for _ in range(CHECKS):
            for _ in range(task.steps // CHECKS):
                run.step()
            losses.append(run.validation_loss())
    if dist.get_rank() == 0:
        progress(f"{task.name}, {variant}, seed {seed}: {losses[-1]:.4f}")
    return losses


def _slow_down(task: Task) -> int:
    alone = Run(task, "alone", 0)
    timed(alone.step, 8)
    bits = sum(p.nbytes for p in alone.model.parameters()) * wire_bits(dist.get_world_size())
    rate = round(bits / (WIRE_SHARE * slowest(median(alone.compute_seconds))))
    if dist.get_rank() == 0:
        set_rate(dist.get_world_size(), rate)
    dist.barrier()
    return rate


def main(
    name: str, folder: str, variants: list[str], seeds: int, rounds: int, steps: int | None
) -> dict[str, Any]:
    join()
    keep_freed_memory(2**30)
    task = real_data.text() if name == "text" else real_data.images(Path(folder))
    task = replace(task, steps=(steps or task.steps) // CHECKS * CHECKS)
    losses = {v: [_losses(task, v, seed) for seed in range(seeds)] for v in variants}
    rate, runs = _slow_down(task), {}
    for variant in variants:
        runs[variant] = Run(task, variant, 0)
        runs[variant].settle()
    seconds = interleave(runs, lambda variant: runs[variant].seconds(), rounds, rotated)
    for run in runs.values():
        run.close()
    facts = {"task": name, "steps": task.steps, "bits_per_second": rate}
    return facts | {"losses": losses, "step_seconds": seconds}


if __name__ == "__main__":
    answer(main)
