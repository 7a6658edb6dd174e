"""One rank keeps every way to train a model alive, each set up as its users would."""

from __future__ import annotations

import contextlib
import gc
import os
import statistics
import tempfile
import time
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch._inductor.utils import clear_caches
from torch.nn.parallel import DistributedDataParallel

import ascwfbp
from ascwfbp.commands.testbed.network import set_rate
from ascwfbp.compat.grad_attribute import lifted
from ascwfbp.compiler.fusing import Fusing
from experiments.harness.links import WIRE_SHARES, wire_bits
from experiments.harness.rank.jobs import build_job
from experiments.harness.rank.timing import answer, join, slowest, timed
from experiments.harness.rounds import interleave, shuffled
from experiments.harness.trials import Settings

WARM_UP_STEPS = 3
BUCKETS_MIB = (1, 2, 4, 8, 25)
WAIT_SECONDS = 600


class Variant:
    """All ranks build it. `name` is "alone", one of `experiments.fusion`'s, or a DDP's."""

    def __init__(self, model: str, name: str) -> None:
        job = self._job = build_job(model, dist.get_rank(), Settings())
        job.optimizer = job.make_optimizer(job.model.parameters())
        self.size = sum(parameter.nbytes for parameter in job.model.parameters())
        began = time.perf_counter()
        with job.threads.awake(), contextlib.ExitStack() as stack:
            if name.startswith("regions:"):  # They run even if they would lose the race.
                stack.enter_context(mock.patch.object(Fusing, "_try_out", lambda *_: iter([None])))
            self._distribute(*name.split(":"))
            while job.steps < WARM_UP_STEPS or getattr(job.planner, "tuning", False):
                job.step()
            self._set_up = slowest(time.perf_counter() - began), job.steps
            for _ in range(WARM_UP_STEPS):
                job.step()
            self._flush()

    def seconds(self, steps: int) -> float:
        """The slowest rank's mean step. The first inherits as much as the last leaves pending."""
        job = self._job
        with job.threads.awake(), contextlib.nullcontext() if self._is_ours else lifted():
            job.step()
            seconds = timed(job.step, steps)
            self._flush()
        return slowest(seconds)

    def compute_seconds(self, steps: int) -> float:
        """Of forward and backward."""
        times = [timed(lambda: self._job.forward().backward()) for _ in range(steps)]
        return slowest(statistics.median(times))

    def facts(self, step_seconds: float) -> dict[str, Any]:
        """`extra_seconds` is what the first steps took beyond as many usual ones."""
        seconds, steps = self._set_up
        facts: dict[str, Any] = {"extra_seconds": seconds - steps * step_seconds}
        facts["losses"] = [loss.item() for loss in self._job.losses]
        if fusion := getattr(self._job.planner, "fusion", None):
            facts |= {"kept": fusion.kept, "regions": len(fusion.regions)}
            facts |= {"search_seconds": fusion.search_seconds}
        return facts

    @property
    def _is_ours(self) -> bool:
        return hasattr(self._job.planner, "tuning")

    def _distribute(self, kind: str, setting: str | None = None) -> None:
        job, module = self._job, self._job.model
        if kind.endswith("ddp"):
            job.model = DistributedDataParallel(
                module,
                bucket_cap_mb=int(setting or 25),
                gradient_as_bucket_view=True,
                batched_grad_copy=True,
                forward_sync_buffers=False,
            )
        if kind in ("compiled ddp", "torch.compile"):
            job.model = torch.compile(job.model, isolate_recompiles=True)  # type: ignore[call-overload]
        if kind in ("wrapper", "overlap", "regions"):
            ascwfbp.compile(module, estimator=setting)
        if kind in ("wrapper", "regions"):
            job.model = ascwfbp.DistributedDataParallel(module, timeout=WAIT_SECONDS)
        if kind in ("overlap", "eager"):
            job.optimizer = ascwfbp.Optimizer(
                job.optimizer, module.named_parameters(), overlap=module, timeout=WAIT_SECONDS
            )

    def _flush(self) -> None:
        if isinstance(self._job.optimizer, ascwfbp.Optimizer):
            self._job.optimizer.flush()


def main(
    model: str, names: list[str], link: str, rounds: int, steps: int, folder: str
) -> dict[str, Any]:
    rank, size = join()
    alone = Variant(model, "alone")
    bits = alone.size * wire_bits(size)
    rate = round(bits / (WIRE_SHARES[link] * alone.compute_seconds(5 * steps)))
    if rank == 0:
        set_rate(size, rate)
    torch.compile(lambda x: x + 1)(torch.ones(1))  # What any first compilation pays for.

    def build(name: str, is_cold: bool = False) -> Variant:
        """With empty caches, as on each of a cluster's new hosts."""
        if is_cold:
            clear_caches()
            for variable in ("TORCHINDUCTOR_CACHE_DIR", "ASCWFBP_CACHE"):
                os.environ[variable] = tempfile.mkdtemp(dir=folder)
        variant = Variant(model, name)
        gc.collect()
        gc.freeze()  # The compilers' objects take long to scan.
        return variant

    def measure(variants: dict[str, Variant], count: int) -> dict[str, list[float]]:
        return interleave(variants, lambda name: variants[name].seconds(steps), count, shuffled)

    def sweep(kind: str, caps: tuple[int, ...]) -> int:
        """Adds the variant with the best bucket size, and returns that size's place."""
        built = {f"{kind}:{cap}": build(f"{kind}:{cap}") for cap in caps}
        swept = measure(built, 2)
        best = min(swept, key=lambda name: sum(swept[name]))
        variants[best] = built[best]
        return list(built).index(best)

    variants = {name: build(name, is_cold=":" not in name) for name in names}
    if "torch.compile" in variants:
        best = sweep("ddp", BUCKETS_MIB)
        sweep("compiled ddp", BUCKETS_MIB[best : best + 2])  # Each bucket is a graph, which costs.
    seconds = measure(variants, rounds)
    facts = {name: v.facts(statistics.median(seconds[name])) for name, v in variants.items()}
    return {"model": model, "bits_per_second": rate, "step_seconds": seconds, "facts": facts}


if __name__ == "__main__":
    answer(main)
