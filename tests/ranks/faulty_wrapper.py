"""Usage: faulty_wrapper.py LAUNCHER FAULT VICTIM TRANSPORT. One rank misbehaves in step 5."""

import os
import signal
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import ascwfbp
from ranks.jobs import layers, loss, sgd

_, fault, victim, transport = sys.argv[1:]
torch.set_default_dtype(torch.float64)
torch.distributed.init_process_group("gloo")
module = layers()
module.register_buffer("mean", torch.zeros(3))
model = ascwfbp.DistributedDataParallel(module, transport=transport, timeout=3)
optimizer = sgd(model.parameters())
for step in range(6):
    if step == 4 and ascwfbp.rank() == int(victim):
        if fault == "finishes":
            break
        if fault == "raises":
            raise KeyError("bad batch")
        number = signal.SIGKILL if fault == "killed" else signal.SIGSTOP
        module[1][0].weight.register_hook(lambda _, number=number: os.kill(os.getpid(), number))
    optimizer.zero_grad()
    loss(model, ascwfbp.rank(), step).backward()
    optimizer.step()
    print(f"Took step {step + 1}.", file=sys.stderr)
