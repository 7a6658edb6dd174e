"""The checks that rank 0 survives the loss of rank 1: an error in time, and its weights intact."""

from __future__ import annotations

import functools
import os
import signal
import time

import torch

import ascwfbp
from ascwfbp.commands.doctor.gpu.training import Check, Job, Result, flat
from ascwfbp.commands.doctor.probes import FAILED, OK
from ascwfbp.compat import devices

TIMEOUT, SLACK_SECONDS = 5.0, 5.0
GOOD_STEPS = 3


def survive(fault: signal.Signals, device: torch.device, synchronize: bool = False) -> Result:
    job = Job(device, alone=False)
    optimizer = job.optimizer()
    job.train(optimizer, GOOD_STEPS)
    optimizer._ascwfbp.engine.lanes.timeout = TIMEOUT  # Connecting may take longer.
    before = flat(job.model.parameters())
    if ascwfbp.rank() == 1:
        middle = job.model.get_parameter("2.0.weight")
        middle.register_post_accumulate_grad_hook(lambda _: os.kill(os.getpid(), fault))
    began = time.monotonic()
    try:
        optimizer.zero_grad()
        next(job.losses(GOOD_STEPS)).backward()
        if synchronize:
            devices.synchronize(device)
        optimizer.step()
    except ascwfbp.CommunicationError as error:
        message = str(error)
    else:
        return {"state": FAILED, "fact": "The step went through without the other rank."}
    devices.synchronize(device)
    seconds = time.monotonic() - began
    problems = {
        "It does not name rank 1.": "rank 1" not in message,
        "It came too late.": seconds > TIMEOUT + SLACK_SECONDS,
        "The weights changed.": not torch.equal(flat(job.model.parameters()), before),
    }
    found = " ".join(text for text, applies in problems.items() if applies)
    return {
        "state": FAILED if found else OK,
        "fact": f"An error came after {seconds:.1f} s, with timeout={TIMEOUT:g}. "
        + (found or "It names the rank, the weights are intact, and the GPU works."),
        "error_seconds": seconds,
        "message": message,
    }


CHECKS: dict[str, Check] = {
    "killed": functools.partial(survive, signal.SIGKILL),
    "frozen": functools.partial(survive, signal.SIGSTOP),
    "stuck": functools.partial(survive, signal.SIGSTOP, synchronize=True),
}
