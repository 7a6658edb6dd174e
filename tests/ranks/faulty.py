"""Usage: faulty.py LAUNCHER FAULT VICTIM TRANSPORT [MODE]. One rank misbehaves in step 5."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import ascwfbp
import ascwfbp.frontends.optimizer.optimizer  # Loading it must not count against TIMEOUT.
from ranks.jobs import Job, OneProcess, assert_same, layers, loss, sgd, train

TIMEOUT = 3
launcher, fault, victim, transport, *mode = sys.argv[1:]
if launcher.startswith("horovod"):
    import horovod.torch as hvd

    hvd.init()
torch.set_default_dtype(torch.float64)
job, models = Job(transport=transport, mode="".join(mode)), []
for _ in range(2):
    torch.manual_seed(0)
    models.append(layers())
model, reference = models
train(OneProcess(), reference, sgd(reference.parameters()), steps=range(4))
ascwfbp.broadcast_parameters(model, 0)  # Ranks start at different times, and TIMEOUT is short.
if fault == "absent" and job.rank == int(victim):
    time.sleep(TIMEOUT + 2)
    sys.exit()
patient = fault in ("ctrl-c", "killed-connecting")  # These must not wait for the timeout.
optimizer = job.wrap(sgd(model.parameters()), model, timeout=60 if patient else TIMEOUT)
train(job, model, optimizer, steps=range(4))


def misbehave(*_):
    """In the middle of backward, when some of the step's transfers have left."""
    if fault in ("killed", "killed-connecting"):
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "frozen":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif fault == "raises":
        raise KeyError("bad batch")
    elif fault == "cut":
        subprocess.run(["ip", "link", "set", "eth0", "down"], check=True)
    elif fault == "finishes":
        sys.exit()
    else:
        time.sleep(TIMEOUT + 2)
        os._exit(0)


def die_before_the_last_transfers(lanes):
    """After the ranks have agreed to take the step."""

    def started(lane, buffer, awaited=False):
        if agreed:
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGKILL)
        return all_reduce(lane, buffer, awaited)

    def agree(flags):
        agreed.append(True)
        return sum_now(flags)

    agreed, all_reduce, sum_now = [], lanes.all_reduce, lanes.sum_now
    lanes.all_reduce, lanes.all_gather, lanes.sum_now = started, started, agree


if job.rank == int(victim) and fault == "killed-late":
    die_before_the_last_transfers(optimizer._ascwfbp.engine.lanes)
elif job.rank == int(victim) and fault == "killed-connecting":
    optimizer._ascwfbp.engine.lanes._connect_all = misbehave
elif job.rank == int(victim):
    model[1][0].weight.register_post_accumulate_grad_hook(misbehave)
elif fault == "ctrl-c":
    threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
optimizer.zero_grad()
loss(model, job.rank, 4).backward()
try:
    if fault == "killed-connecting":
        optimizer._ascwfbp.engine.lanes.open([torch.device("cpu")], 3, None)
    optimizer.step()
    loss(model, job.rank, 5)
except BaseException as error:
    cut_short = pytest.raises(RuntimeError, match="Step 5 was cut short")
    if fault == "killed-late":
        with cut_short:
            optimizer.state_dict()
    if fault == "killed-late" and mode != ["shard"]:
        with cut_short:
            model.state_dict()
    else:
        assert_same(model, reference, gradients=False)  # Nothing of the step was applied.
    if isinstance(error, ascwfbp.CommunicationError) and not mode:
        with pytest.raises(ascwfbp.CommunicationError):
            model[0][0].weight.grad.norm()  # This rank's own must not pass for the mean.
        optimizer.close()
        assert model[0][0].weight.grad.norm() > 0
    Path(f"error.{job.rank}.json").write_text(json.dumps(f"{type(error).__name__}: {error}"))
    raise
