"""Usage: averaging.py [TRANSPORT]. Trains, checks against one process, and writes rank.N.json."""

import json
import os
import sys
from pathlib import Path

import psutil
import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import ascwfbp
from ranks.jobs import Job, OneProcess, assert_same, layers, sgd, train


def model_and_optimizer():
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    model = layers()
    return model, sgd(model.parameters())


def listening():
    return {link.laddr for link in psutil.Process().net_connections() if link.status == "LISTEN"}


def check(job, model, optimizer, folder=".", others=()):
    train(job, model, optimizer, steps=range(3))
    assert_same(model, train(OneProcess(), *model_and_optimizer(), steps=range(3)))
    new = listening().difference(others)
    ours = {address for address, port in new if str(port) != os.environ.get("MASTER_PORT")}
    facts = {
        "size": job.size,
        "local_rank": ascwfbp.local_rank(),
        "listens": sorted(ours),
        "restarts": os.environ.get("TORCHELASTIC_RESTART_COUNT"),
    }
    Path(folder, f"rank.{job.rank}.json").write_text(json.dumps(facts))


def main(transport=None, folder="."):
    job, (model, plain) = Job(transport=transport), model_and_optimizer()
    mpis = listening()
    check(job, model, job.wrap(plain, model, timeout=60), folder, mpis)


if __name__ == "__main__":
    main(*sys.argv[1:])
