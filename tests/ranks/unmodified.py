"""A DDP script that knows nothing of ascwfbp. Usage: unmodified.py STEPS [HABIT ...]"""

import atexit
import json
import os
import sys
import time
from pathlib import Path

os.environ["SET_BEFORE_TORCH"] = str("torch" not in sys.modules)

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel.distributed import DistributedDataParallel

STEPS, HABITS = int(sys.argv[1]), sys.argv[2:]


class Passing(DistributedDataParallel):
    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(self.module, name)


def save(model):
    if "torch.save" in HABITS:
        torch.save(model.state_dict(), "model.pt")
    if "safetensors" in HABITS:
        from safetensors.torch import save_file

        save_file(model.state_dict(), "model.pt")


def train(rank, size=None):
    place = {"rank": rank, "world_size": size, "init_method": f"file://{os.getcwd()}/store"}
    dist.init_process_group("gloo", **place if size else {})
    if "seeded" in HABITS:
        torch.manual_seed(rank)
    inner = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 8))
    kind = Passing if "subclass" in HABITS else nn.parallel.DistributedDataParallel
    model = inner if "unwrapped" in HABITS else kind(inner)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    if "saves-at-exit" in HABITS:
        atexit.register(Path("model.pt").write_text, "spoilt")
    for step in range(1, STEPS + 1):
        inputs = torch.randn(32, 8)
        optimizer.zero_grad()
        loss = (model(inputs) - inputs).square().mean()
        (loss * (2 if "cheats" in HABITS and hasattr(model, "tuning") else 1)).backward()
        time.sleep(0.04 if "slow-on-torchs" in HABITS and not hasattr(model, "tuning") else 0)
        optimizer.step()
        if rank == 0:
            with open("train.log", "a") as log:
                print(loss.item(), file=log)
        if rank == 0 and step == 14:
            save(model)
    facts = {
        "class": f"{type(model).__mro__['subclass' in HABITS].__module__}",
        "is_the_name": type(model) is kind,
        "formats": dict(model.schedule.formats) if hasattr(model, "schedule") else None,
        "weights": [p.tolist() for p in model.parameters()],
        "main": [__name__, sys.argv, sys.path[0], os.environ["SET_BEFORE_TORCH"]],
    }
    Path(f"rank.{rank}.json").write_text(json.dumps(facts))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    if "spawns" in HABITS:
        torch.multiprocessing.spawn(train, (2,), 2)
    else:
        train(int(os.environ["RANK"]))
