"""One rank of the soak: trains, suffers or survives a fault, and checks its weights."""

from __future__ import annotations

import contextlib
import gc
import os
import random
import re
import signal
import socket
import time
import traceback
import warnings
from dataclasses import dataclass, field
from datetime import timedelta
from multiprocessing.connection import Connection

import psutil
import torch
import torch._dynamo  # Every optimizer imports it, so let the ranks inherit it.
import torch.distributed as dist
from torch import nn

import ascwfbp
import ascwfbp.frontends.optimizer.optimizer  # Or a new rank spends its short timeout on scipy.

RANKS = 4
FAULTS = ("killed", "frozen", "raises", "skips", "cut")
TIMEOUT_SECONDS = 2.5
TOLERANCE = 1e-9
WIDTH = 16


@dataclass(frozen=True)
class Episode:
    store: str
    seed: int
    steps: int  # The fault, if any, strikes in the step after these.
    fault: str = ""
    victim: int = -1


@dataclass
class Report:
    problem: str = ""
    error: float = 0.0
    seconds: float = 0.0
    named: bool = False
    usage: list[dict[str, float]] = field(default_factory=list)


def serve(rank: int, pipe: Connection) -> None:
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    warnings.filterwarnings("ignore", ".* has waited ")
    while pipe.poll(3600):
        episode, report = pipe.recv(), Report()
        try:
            _run(rank, episode, report)
        except Exception:
            report.problem = traceback.format_exc()
        pipe.send(report)


def _run(rank: int, episode: Episode, report: Report) -> None:
    dist.init_process_group(
        "gloo", f"file://{episode.store}", timedelta(seconds=60), world_size=RANKS, rank=rank
    )
    if episode.fault:  # Measured before the fault, when the last one's sockets have all closed.
        report.usage.append(_usage(0))
    model, plain = _build(episode.seed)
    others = _sockets()
    timeout = TIMEOUT_SECONDS if episode.fault else 60
    dist.barrier()
    optimizer = ascwfbp.Optimizer(
        plain, model.named_parameters(), schedule="buckets:5kB", lanes=2, timeout=timeout
    )
    jitter = random.Random(rank)
    for step in range(episode.steps):
        if jitter.random() < 0.02:
            time.sleep(jitter.uniform(0, 0.03))
        optimizer.zero_grad()
        _loss(model, episode.seed, rank, step).backward()
        optimizer.step()
        if not episode.fault and (step + 1) % max(episode.steps // 5, 1) == 0:
            report.usage.append(_usage(step + 1))
    if episode.fault:
        dist.barrier()
        _suffer(rank, episode, model, optimizer, _sockets() - others, report)
    optimizer.close()
    dist.destroy_process_group()
    report.error = _distance(model, episode)
    assert report.error < TOLERANCE, f"the weights are off by {report.error}"


def _suffer(
    rank: int,
    episode: Episode,
    model: nn.Sequential,
    optimizer: ascwfbp.Optimizer,
    lane_sockets: set[int],
    report: Report,
) -> None:
    def strike(_: torch.Tensor) -> None:
        if episode.fault == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        elif episode.fault == "frozen":
            os.kill(os.getpid(), signal.SIGSTOP)
        elif episode.fault == "skips":
            time.sleep(TIMEOUT_SECONDS + 0.3)
        elif episode.fault == "cut":
            for descriptor in lane_sockets:
                with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as link:
                    link.shutdown(socket.SHUT_RDWR)
            time.sleep(2)
        raise InterruptedError

    if rank == episode.victim:
        next(model[0].parameters()).register_post_accumulate_grad_hook(strike)
    optimizer.zero_grad()
    try:
        _loss(model, episode.seed, rank, episode.steps).backward()
    except InterruptedError:
        return
    began = time.monotonic()
    try:
        optimizer.step()
    except ascwfbp.CommunicationError as error:
        report.seconds = time.monotonic() - began
        reason = str(error).partition(f"on rank {rank}.")[2]
        report.named = bool(re.search(rf"[Rr]ank {episode.victim}\b", reason))
    else:
        raise AssertionError("the step went through without one of the ranks")


def _build(seed: int) -> tuple[nn.Sequential, torch.optim.Optimizer]:
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(4)))
    return model, torch.optim.SGD(model.parameters(), 0.02, momentum=0.5, weight_decay=1e-3)


def _loss(model: nn.Sequential, seed: int, rank: int, step: int) -> torch.Tensor:
    """Now and then a rank leaves out a layer or uses one twice, which calls for a correction."""
    rng = random.Random(f"{seed} {rank} {step}")
    path = rng.choices([(0, 1, 2, 3), (0, 1, 3), (0, 2, 1, 2)], [50, 1, 1])[0]
    inputs = torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(rng.getrandbits(32)))
    values = inputs
    for index in path:
        values = model[index](values)
    return (values - inputs.flip(1).tanh()).square().mean()


def _distance(model: nn.Sequential, episode: Episode) -> float:
    reference, optimizer = _build(episode.seed)
    for step in range(episode.steps):
        optimizer.zero_grad()
        for rank in range(RANKS):
            (_loss(reference, episode.seed, rank, step) / RANKS).backward()
        optimizer.step()
    pairs = zip(model.state_dict().values(), reference.state_dict().values(), strict=True)
    return max(float((ours - theirs).abs().max()) for ours, theirs in pairs)


def _sockets() -> set[int]:
    return {link.fd for link in psutil.Process().net_connections() if link.raddr}


def _usage(step: int) -> dict[str, float]:
    gc.collect()
    me = psutil.Process()
    megabytes = round(me.memory_info().rss / 1e6, 1)
    return {"step": step, "rss_mb": megabytes, "threads": me.num_threads(), "fds": me.num_fds()}
