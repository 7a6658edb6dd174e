"""Times `parallelize` against DDP and one process, on the layouts that those have too.

ascwfbp testbed --hosts 2 --rate 1gbit -- python -m experiments.layout_overhead
"""

from __future__ import annotations

import argparse
import json
import operator
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ascwfbp
from ascwfbp.base.files import write_whole
from ascwfbp.solver import layout
from experiments.harness.environment import describe_machine
from experiments.tables import markdown

VERSION = 1
TUNING_STEPS = 32
Step = Callable[[], None]
Job = tuple[nn.Module, dict[str, torch.Tensor], Callable[[Any], torch.Tensor]]


def mlp() -> Job:
    layers = [layer for _ in range(8) for layer in (nn.Linear(256, 256), nn.ReLU())]
    return nn.Sequential(*layers), {"input": torch.randn(1024, 256)}, lambda y: y.square().mean()


def cnn(norm: bool = False) -> Job:
    layers: list[nn.Module] = []
    for before, after in ((3, 32), (32, 64), (64, 128), (128, 128)):
        layers += [nn.Conv2d(before, after, 3, padding=1), *[nn.BatchNorm2d(after)] * norm]
        layers += [nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 10))
    return model, {"input": torch.randn(32, 3, 32, 32)}, lambda y: y.square().mean()


def gpt2() -> Job:
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 1024, "n_embd": 128, "n_layer": 3, "n_head": 4, "n_positions": 64}
    config = GPT2Config(use_cache=False, bos_token_id=0, eos_token_id=0, **sizes)
    ids = torch.randint(1024, (8, 64))
    return GPT2LMHeadModel(config), {"input_ids": ids, "labels": ids}, lambda y: y.loss


JOBS = {"mlp": mlp, "cnn": cnn, "cnn-batchnorm": lambda: cnn(norm=True), "gpt2": gpt2}
PAIRS = {"data plan": "DDP", "replicated plan": "one process"}
DDP_CAPS = {f"DDP {cap} MB": cap for cap in (0.25, 1, 25)}


def make_step(job: str, variant: str) -> Step:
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


def timed(step: Step) -> float:
    dist.barrier()
    began = time.perf_counter()
    step()
    return time.perf_counter() - began


def summarise(job: str, seconds: dict[str, list[float]]) -> markdown.Row:
    row = {"Model": job}
    seconds = {**seconds, "DDP": min((seconds[name] for name in DDP_CAPS), key=median)}
    for ours, peer in PAIRS.items():
        a, b = seconds[ours], seconds[peer]
        low, middle, high = quantiles(map(operator.truediv, b, a))
        row[f"{peer}, ms"] = markdown.milliseconds(median(b))
        row[f"{ours.capitalize()}, ms"] = markdown.milliseconds(median(a))
        row[f"Over {peer}"] = f"{middle:.2f}x ({low:.2f}-{high:.2f})"
    return row


def main() -> None:
    parser = argparse.ArgumentParser("python -m experiments.layout_overhead", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--rounds", type=int, choices=range(2, 1000), default=21, metavar="N")
    parser.add_argument("--output", type=Path, default=Path("results", "layout-overhead.json"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo", rank=ascwfbp.rank(), world_size=ascwfbp.size())
    results = {}
    for job in args.models:
        steps = {name: make_step(job, name) for name in (*DDP_CAPS, *PAIRS, "one process")}
        rounds = [[timed(step) for step in steps.values()] for _ in range(args.rounds)]
        results[job] = dict(zip(steps, map(list, zip(*rounds, strict=True)), strict=True))
    if dist.get_rank() == 0:
        print(markdown.table([summarise(*pair) for pair in results.items()]))
        document = {"version": VERSION, "machine": describe_machine(), "seconds": results}
        args.output.parent.mkdir(parents=True, exist_ok=True)
        write_whole(args.output, json.dumps(document, indent=1).encode())


if __name__ == "__main__":
    main()
