"""Usage: elastic.py HOSTS_FILE. Three workers lose one in step 12, and gain one after step 26."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import horovod.torch as hvd
import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import ascwfbp
from ranks.jobs import assert_same, deferred, layers, loss, one_by_one

hvd.init()
torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
model = layers()
plain, options = torch.optim.AdamW(model.parameters(), 0.01), {}
if os.environ.get("OVERLAP"):
    options = {"overlap": model, "schedule": deferred(one_by_one(plain, model))}
optimizer = ascwfbp.Optimizer(plain, model.named_parameters(), timeout=60, **options)
hosts = Path(sys.argv[1])


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@hvd.elastic.run
def train(state):
    while state.sizes[-12:] != [3] * 12 or 2 not in state.sizes:
        step = len(state.sizes)
        assert step < 400, "the new worker never came"
        optimizer.zero_grad()
        loss(model, hvd.rank(), step).backward()
        if step == 12 and os.environ["HOROVOD_HOSTNAME"] == "127.0.0.1":
            if options:  # After the agreement, so that the others are left with a pending update.
                lanes = optimizer._ascwfbp.engine.lanes
                lanes.all_reduce = lambda *_: time.sleep(0.5) or die()
            else:
                die()
        optimizer.step()
        if options:
            hvd.allreduce(torch.zeros(1))  # Horovod is the first to notice.
        state.sizes = [*state.sizes, hvd.size()]
        state.plans = [*state.plans, optimizer.schedule.strategy != "warm-up"]
        if step >= 26 and hvd.size() == 2:
            if hvd.rank() == 0:
                hosts.with_suffix(".new").write_text("localhost:3\n")
                hosts.with_suffix(".new").replace(hosts)
            time.sleep(0.2)
        state.commit()


state = hvd.elastic.TorchState(model, optimizer, sizes=[], plans=[])
train(state)

torch.manual_seed(0)
reference = layers()
alone = torch.optim.AdamW(reference.parameters(), 0.01)
for step, size in enumerate(state.sizes):
    alone.zero_grad()
    (sum(loss(reference, rank, step) for rank in range(size)) / size).backward()
    alone.step()
assert_same(model, reference, 1e-7, gradients=not options)
Path(f"done.{hvd.rank()}.json").write_text(json.dumps([state.sizes, state.plans]))
hvd.barrier()
