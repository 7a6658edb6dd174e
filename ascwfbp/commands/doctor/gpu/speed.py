"""The checks of a steady step: how often it stops the host, and its time against DDP's."""

from __future__ import annotations

import contextlib
import functools
import statistics
import time
from collections.abc import Callable

import torch
from torch import nn

import ascwfbp
from ascwfbp.commands.doctor.gpu.training import TIMEOUT, Check, Result
from ascwfbp.commands.doctor.probes import OK, WARNING
from ascwfbp.compat import devices
from ascwfbp.compat.grad_attribute import lifted

WIDTH, LAYERS, ROWS = 512, 8, 128
MOST_TUNING_STEPS, SETTLING_STEPS = 60, 4
ROUNDS, ROUND_STEPS = 5, 5
BUCKET_MEGABYTES = (1, 25)

Step = Callable[[], None]


def waits(device: torch.device) -> Result:
    step, optimizer = _ours(device)
    with contextlib.closing(optimizer):
        lanes, schedule = optimizer._ascwfbp.engine.lanes, optimizer.schedule
        assert lanes is not None and schedule is not None
        before = lanes.gpu_waits
        with devices.noting_synchronizations() as stops:
            step()
        count = lanes.gpu_waits - before
    fact = (
        f"With {len(schedule.transfers)} group(s), the host waits {count} time(s) for the "
        f"transfers, and {len(stops)} more time(s) for the GPU"
        f"{': ' * bool(stops)}{', '.join(stops[:5])}."
    )
    figures = {"groups": len(schedule.transfers), "network_waits": count, "gpu_waits": len(stops)}
    return {"state": WARNING if stops or count > 1 else OK, "fact": fact, **figures}


def speed(device: torch.device) -> Result:
    step, optimizer = _ours(device)
    steps = {"ascwfbp": step, **{f"DDP, {n} MiB": _ddp(device, n) for n in BUCKET_MEGABYTES}}
    times: dict[str, list[float]] = {name: [] for name in steps}
    with contextlib.closing(optimizer):
        lanes = optimizer._ascwfbp.engine.lanes
        assert lanes is not None
        for _ in range(ROUNDS):
            for name, step in steps.items():
                step()
                devices.synchronize(device)
                began = time.perf_counter()
                for _ in range(ROUND_STEPS):
                    step()
                devices.synchronize(device)
                seconds = lanes.slowest(time.perf_counter() - began, "Timing")
                times[name].append(1e3 * seconds / ROUND_STEPS)
    ours, *peers = times.values()
    best = min(peers, key=statistics.median)
    ratio = statistics.median(best) / statistics.median(ours)
    tie = min(ours) <= max(best) and min(best) <= max(ours)
    fact = (
        f"A step takes {_spread(ours)} ms, and the best DDP's {_spread(best)}: {ratio:.2f}x"
        f"{', a tie' if tie else ''}. "
    )
    if devices.gpu_count() == 1:
        fact += "The ranks take turns on one GPU, so this says nothing of a cluster."
    else:
        fact += "Both ranks are on one host, so this shows overheads, and no slow network."
    return {"state": OK, "fact": fact, "step_ms": times, "over_ddp": ratio, "tie": tie}


def _spread(times: list[float]) -> str:
    return f"{statistics.median(times):.1f} ({min(times):.1f}-{max(times):.1f})"


def _model(device: torch.device) -> nn.Module:
    torch.manual_seed(0)
    layers = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(LAYERS))
    return nn.Sequential(*layers).to(device)


def _inputs(device: torch.device) -> torch.Tensor:
    return torch.full((ROWS, WIDTH), ascwfbp.rank() + 1.0, device=device)


def _step(model: nn.Module, optimizer: torch.optim.Optimizer, inputs: torch.Tensor) -> None:
    optimizer.zero_grad()
    model(inputs).square().mean().backward()
    optimizer.step()


def _ours(device: torch.device) -> tuple[Step, ascwfbp.Optimizer]:
    model = _model(device)
    plain = torch.optim.AdamW(model.parameters())
    optimizer = ascwfbp.Optimizer(plain, model.named_parameters(), timeout=TIMEOUT)
    step = functools.partial(_step, model, optimizer, _inputs(device))
    for _ in range(MOST_TUNING_STEPS):
        if optimizer.tuning:
            step()
    for _ in range(SETTLING_STEPS):
        step()
    return step, optimizer


def _ddp(device: torch.device, megabytes: int) -> Step:
    model = nn.parallel.DistributedDataParallel(
        _model(device), bucket_cap_mb=megabytes, gradient_as_bucket_view=True
    )
    optimizer = torch.optim.AdamW(model.parameters())
    step = functools.partial(_step, model, optimizer, _inputs(device))
    for _ in range(SETTLING_STEPS):
        step()
    return lifted()(step)


CHECKS: dict[str, Check] = {"waits": waits, "speed": speed}
