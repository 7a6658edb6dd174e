"""One rank on the testbed. It trains a Hugging Face decoder under torch's plans and under ours."""

from __future__ import annotations

import gc
import re
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import ascwfbp
from ascwfbp.solver import layout
from ascwfbp.spread.torch_private import local_part
from experiments.harness.rank.timing import answer, join, slowest, timed
from experiments.harness.rounds import interleave, shuffled
from experiments.workloads import hugging_face

BUCKETS_MIB = (1, 4, 25)
TUNED_STEPS = 31
COLUMNS = "self_attn.q_proj self_attn.k_proj self_attn.v_proj mlp.gate_proj mlp.up_proj"
ROWS = "self_attn.o_proj mlp.down_proj"


class Variant:
    def __init__(self, model: Any, batch: hugging_face.Batch, warming: int = 2) -> None:
        self.model, self.batch = model, batch
        kinds: dict[type, list[torch.Tensor]] = {}
        for parameter in model.parameters():  # torch cannot update DTensors and others together.
            kinds.setdefault(type(parameter), []).append(parameter)
        groups = [{"params": p, "foreach": k is not torch.nn.Parameter} for k, p in kinds.items()]
        self.optimizer = torch.optim.AdamW(groups, lr=1e-4)
        self.seconds(warming)

    def seconds(self, steps: int) -> float:
        return slowest(timed(self._step, steps))

    def peak_bytes(self) -> int:
        """What rests between steps, and the most that a step of two passes adds to the process."""
        self.optimizer.zero_grad()
        states = [x for state in self.optimizer.state.values() for x in state.values()]
        resting = sum(local_part(x).nbytes for x in (*self.model.parameters(), *states))
        gc.collect()
        Path("/proc/self/clear_refs").write_text("5")
        before = _most_resident()
        for _ in range(2):
            self.model(*self.batch).backward()
        self.optimizer.step()
        return round(slowest(resting + _most_resident() - before))

    def _step(self) -> None:
        self.optimizer.zero_grad()
        self.model(*self.batch).backward()
        self.optimizer.step()


def _most_resident() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _build() -> tuple[Any, list[hugging_face.Batch]]:
    torch.manual_seed(0)
    return hugging_face.build("decoder", torch.Generator().manual_seed(0))


def _peers(rank: int, size: int) -> dict[str, Variant]:
    batches, mesh, variants = _build()[1], init_device_mesh("cpu", (size,)), {}
    for cap in BUCKETS_MIB:
        ddp = DistributedDataParallel(_build()[0], bucket_cap_mb=cap, gradient_as_bucket_view=True)
        variants[f"DDP, {cap} MiB"] = Variant(ddp, batches[rank])
    for name, reshards in (("FSDP2, freeing", True), ("FSDP2, keeping", False)):
        model = _build()[0]
        inner = model.model
        for module in (inner.model.embed_tokens, *inner.model.layers, inner.lm_head, model):
            fully_shard(module, mesh=mesh, reshard_after_forward=reshards)
        variants[name] = Variant(model, batches[rank])
    model = _build()[0]
    for layer in model.model.model.layers:
        styles: dict[str, Any] = {name: ColwiseParallel() for name in COLUMNS.split()}
        parallelize_module(layer, mesh, styles | {name: RowwiseParallel() for name in ROWS.split()})
    variants["tensor parallel"] = Variant(model, _whole(batches, size))
    return variants


def _whole(batches: list[hugging_face.Batch], size: int) -> hugging_face.Batch:
    inputs, labels = (torch.cat(column) for column in zip(*batches[:size], strict=True))
    return inputs, labels


def _ours(rank: int, size: int, split_batch: bool, **options: Any) -> Variant:
    model, batches = _build()
    batch = batches[rank] if split_batch else _whole(batches, size)
    parallel = ascwfbp.parallelize(model, batch, split_batch=split_batch, **options)
    is_summed = any(layout.plan.DEFERRED in choice.axes for choice in parallel.plan.parameters)
    return Variant(parallel, batch, TUNED_STEPS if is_summed else 2)


def main(rounds: int, steps: int, memory: bool) -> dict[str, Any]:
    """The limits are what our roomiest sharded plan needs, and our leanest. DDP meets neither."""
    rank, size = join()
    graph = _ours(rank, size, True, plan=layout.sharded_plan).model.graph
    limits = {"ours, roomy limit": None, "ours, tight limit": 1}
    variants = {
        name: _ours(
            rank, size, True, memory=layout.sharded_plan(graph, size, True, at).memory_bytes
        )
        for name, at in limits.items()
    }
    if not memory:
        variants["ours, own batches"] = _ours(rank, size, True)
        variants["ours, whole batch"] = _ours(rank, size, False)
    plans = {name: variant.model.plan for name, variant in variants.items()}
    if rank == 0:
        print(*(variant.model.report() for variant in variants.values()), sep="\n")
    variants |= _peers(rank, size)
    gc.collect()
    gc.freeze()

    def measure(name: str) -> float:
        return variants[name].peak_bytes() if memory else variants[name].seconds(steps)

    found = interleave(variants, measure, rounds, shuffled)
    dist.barrier()
    for name in plans:
        variants[name].model.close()
    predicted = {name: p.memory_bytes if memory else p.seconds for name, p in plans.items()}
    return {"hosts": size, "memory": memory, "measured": found, "predicted": predicted}


if __name__ == "__main__":
    answer(main)
