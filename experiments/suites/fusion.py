"""One rank keeps every way to train a model alive, each set up as its users would."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import statistics
import time
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ascwfbp
from ascwfbp.commands.testbed.network import set_rate
from ascwfbp.compat.grad_attribute import lifted
from experiments.harness.links import wire_bits
from experiments.harness.rank.idle import Threads
from experiments.harness.rank.timing import answer, join, slowest, timed
from experiments.harness.rounds import interleave, shuffled
from experiments.workloads.fusion import MODELS, Model

WARM_UP_STEPS = 4


class Variant:
    """`name` is "alone", "eager", "whole", "ddp:MIB", "joint" or "overlap". All ranks build it."""

    def __init__(self, model: Model, name: str) -> None:
        torch.manual_seed(0)
        self._module = module = model.build()
        torch.manual_seed(1 + dist.get_rank())
        self._batch, self._threads = model.batch(), Threads()
        self._call: Any = module
        self._optimizer: Any = torch.optim.AdamW(module.parameters(), 1e-4, fused=True)
        self._backward_seconds: list[float] = []
        self._predicted: float | None = None
        with self._threads.awake():
            self._distribute(name)
            for _ in range(WARM_UP_STEPS):
                self._step()
            self._tune()
            for _ in range(WARM_UP_STEPS):
                self._step()
            self._flush()

    def seconds(self, steps: int) -> float:
        """The mean step of the slowest rank, with all that it leaves pending."""
        ours = isinstance(self._optimizer, ascwfbp.Optimizer)
        with self._threads.awake(), contextlib.nullcontext() if ours else lifted():
            self._step()
            self._flush()
            self._backward_seconds.clear()
            return slowest(timed(self._step, steps, finish=self._flush))

    def backward_seconds(self) -> float:
        return slowest(statistics.median(self._backward_seconds))

    def gradient_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self._module.parameters())

    def facts(self) -> dict[str, Any]:
        """What the search chose and predicted, and what the job predicted from the real regions."""
        if (fusion := getattr(self._optimizer, "fusion", None)) is None:
            return {}
        return dataclasses.asdict(fusion) | {
            "regions": fusion.regions,
            "recomputed": fusion.recomputed,
            "groups": len(self._optimizer.schedule.transfers),
            "profiled_step_seconds": self._predicted,
        }

    def _distribute(self, name: str) -> None:
        module = self._module
        if name.startswith("ddp:"):
            self._call = DistributedDataParallel(
                module,
                bucket_cap_mb=int(name.removeprefix("ddp:")),
                gradient_as_bucket_view=True,
                batched_grad_copy=True,
                forward_sync_buffers=False,
            )
        if name in ("joint", "overlap"):
            ascwfbp.compile(module)
        elif name != "eager":
            self._call = torch.compile(self._call, isolate_recompiles=True)  # type: ignore[call-overload]
        if name in ("eager", "whole", "joint", "overlap"):
            overlap = module if name == "overlap" else None
            self._optimizer = ascwfbp.Optimizer(
                self._optimizer, module.named_parameters(), overlap=overlap
            )

    def _tune(self) -> None:
        while getattr(self._optimizer, "tuning", False):
            self._step()
            self._predicted = self._predicted or self._optimizer.schedule.step_seconds

    def _step(self) -> None:
        self._optimizer.zero_grad()
        loss = self._call(*self._batch)
        began = time.perf_counter()
        loss.backward()
        self._backward_seconds.append(time.perf_counter() - began)
        self._optimizer.step()

    def _flush(self) -> None:
        if isinstance(self._optimizer, ascwfbp.Optimizer):
            self._optimizer.flush()


def main(model: str, names: list[str], rounds: int, steps: int, wire: float) -> dict[str, Any]:
    rank, size = join()
    alone = Variant(MODELS[model], "alone")
    alone.seconds(2 * steps)
    backward_seconds = alone.backward_seconds()
    bits = alone.gradient_bytes() * wire_bits(size)
    rate = round(bits / (wire * backward_seconds))
    if rank == 0:
        set_rate(size, rate)
    dist.barrier()
    variants = {"alone": alone} | {name: Variant(MODELS[model], name) for name in names}
    gc.collect()
    gc.freeze()  # The compilers' objects take long to scan.
    seconds = interleave(variants, lambda name: variants[name].seconds(steps), rounds, shuffled)
    return {
        "model": model,
        "gradient_bytes": alone.gradient_bytes(),
        "bits_per_second": rate,
        "backward_seconds": backward_seconds,
        "wire_seconds": bits / rate,
        "step_seconds": seconds,
        "fusion": {name: facts for name, one in variants.items() if (facts := one.facts())},
    }


if __name__ == "__main__":
    answer(main)
