"""A rank that trains under real DDP with each of the given settings, and records its buckets."""

import json
import sys
from itertools import pairwise
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook


def buckets(widths, options):
    layers = [torch.nn.Linear(a, b) for a, b in pairwise(widths)]
    model = torch.nn.Sequential(*layers)
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    seen = []

    def hook(state, bucket):
        seen.append([names[id(parameter)] for parameter in bucket.parameters()])
        return allreduce_hook(state, bucket)

    wrapped = torch.nn.parallel.DistributedDataParallel(model, **options)
    wrapped.register_comm_hook(None, hook)
    for _ in range(2):  # DDP builds its buckets anew after the first step.
        seen.clear()
        wrapped(torch.ones(1, widths[0])).sum().backward()
    return seen


if __name__ == "__main__":
    dist.init_process_group("gloo")
    widths, settings = json.loads(sys.argv[1])
    found = [buckets(widths, options) for options in settings]
    Path(f"buckets.{dist.get_rank()}.json").write_text(json.dumps(found))
    dist.destroy_process_group()
