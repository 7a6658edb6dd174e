"""One rank on the testbed. It trains a Hugging Face decoder under torch's plans and under ours."""

from __future__ import annotations

import gc
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import ascwfbp
from ascwfbp.compat.pages import return_holes
from ascwfbp.solver import layout
from experiments.harness.rank.timing import answer, join, slowest, timed
from experiments.harness.rounds import interleave, shuffled
from experiments.workloads import hugging_face
from experiments.workloads.hugging_face import Batch

BUCKETS_MIB = (1, 4, 25)
TUNED_STEPS = 31
COLUMNS = "self_attn.q_proj self_attn.k_proj self_attn.v_proj mlp.gate_proj mlp.up_proj"
ROWS = "self_attn.o_proj mlp.down_proj"


class Variant:
    """`spread` puts the plain model on the ranks."""

    def __init__(self, spread: Callable[[Any], Any], batch: Batch) -> None:
        before = _held_bytes()
        self.model, self.batch = (model := spread(_build()[0])), batch
        kinds: dict[type, list[torch.Tensor]] = {}
        for parameter in model.parameters():  # torch cannot update DTensors and others together.
            kinds.setdefault(type(parameter), []).append(parameter)
        groups = [{"params": p, "foreach": k is not torch.nn.Parameter} for k, p in kinds.items()]
        self.optimizer = torch.optim.AdamW(groups, lr=1e-4)
        plan = getattr(model, "plan", None)
        is_summed = plan and any(layout.plan.DEFERRED in choice.axes for choice in plan.parameters)
        self.seconds(TUNED_STEPS if is_summed else 3)
        self.optimizer.zero_grad()
        self._resting = _held_bytes() - before

    def seconds(self, steps: int) -> float:
        return slowest(timed(self._step, steps))

    def peak_bytes(self) -> int:
        """What rests between steps, and the most that a step of two passes adds to the process."""
        self.optimizer.zero_grad()
        gc.collect()
        Path("/proc/self/clear_refs").write_text("5")
        before = _resident("VmHWM")
        for _ in range(2):
            self.model(*self.batch).backward()
        self.optimizer.step()
        return round(slowest(self._resting + _resident("VmHWM") - before))

    def _step(self) -> None:
        self.optimizer.zero_grad()
        self.model(*self.batch).backward()
        self.optimizer.step()


def _held_bytes() -> int:
    gc.collect()
    return_holes()
    return _resident("RssAnon")


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _build() -> tuple[Any, list[Batch]]:
    torch.manual_seed(0)
    return hugging_face.build("decoder", torch.Generator().manual_seed(0))


def _fully_sharded(model: Any, mesh: DeviceMesh, reshards: bool) -> Any:
    inner = model.model
    for module in (inner.model.embed_tokens, *inner.model.layers, inner.lm_head, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=reshards)
    return model


def _tensor_parallel(model: Any, mesh: DeviceMesh) -> Any:
    for layer in model.model.model.layers:
        styles: dict[str, Any] = {name: ColwiseParallel() for name in COLUMNS.split()}
        parallelize_module(layer, mesh, styles | {name: RowwiseParallel() for name in ROWS.split()})
    return model


def _peers(size: int, own: Batch, whole: Batch) -> dict[str, Variant]:
    mesh, variants = init_device_mesh("cpu", (size,)), {}
    for cap in BUCKETS_MIB:
        ddp = partial(DistributedDataParallel, bucket_cap_mb=cap, gradient_as_bucket_view=True)
        variants[f"DDP, {cap} MiB"] = Variant(ddp, own)
    for name, reshards in (("FSDP2, freeing", True), ("FSDP2, keeping", False)):
        variants[name] = Variant(partial(_fully_sharded, mesh=mesh, reshards=reshards), own)
    variants["tensor parallel"] = Variant(partial(_tensor_parallel, mesh=mesh), whole)
    variants["all of it on each rank"] = Variant(lambda model: model, whole)
    return variants


def _ours(batch: Batch, **options: Any) -> Variant:
    return Variant(partial(ascwfbp.parallelize, example_inputs=batch, **options), batch)


def main(rounds: int, steps: int, memory: bool) -> dict[str, Any]:
    """The limits are what our roomiest sharded plan needs, and our leanest. DDP meets neither."""
    rank, size = join()
    batches = _build()[1]
    inputs, labels = (torch.cat(column) for column in zip(*batches[:size], strict=True))
    own, whole = batches[rank], (inputs, labels)
    first = _ours(own, split_batch=True, plan=layout.sharded_plan).model  # It loads the libraries.
    first.close()
    variants = {
        "ours, own batches": _ours(own, split_batch=True),
        "ours, whole batch": _ours(whole),
    }
    for name, at in {"ours, roomy limit": None, "ours, tight limit": 1}.items():
        limit = layout.sharded_plan(first.graph, size, True, at).memory_bytes
        variants[name] = _ours(own, split_batch=True, memory=limit)
    plans = {name: variant.model.plan for name, variant in variants.items()}
    if rank == 0:
        print(*(variant.model.report() for variant in variants.values()), sep="\n")
    variants |= _peers(size, own, whole)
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
