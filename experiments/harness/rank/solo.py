"""A model's workload, from steps without communication: the bounds owe nothing to our runtime."""

from __future__ import annotations

import contextlib
from collections import Counter
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist

from ascwfbp.profiler.rows import Touches
from ascwfbp.solver import Gradient, Workload
from experiments.harness.rank.jobs import Job, clock

WARMUP_STEPS, PLAIN_STEPS, HOOKED_STEPS = 2, 7, 3


def measure_workload(job: Job) -> Workload:
    """Every rank runs this at once, and gets the medians over the steps and the ranks."""
    job.optimizer = job.make_optimizer(job.model.parameters())
    for _ in range(WARMUP_STEPS):
        job.step()
    dist.barrier()
    phases = [np.diff(_step(job)) for _ in range(PLAIN_STEPS)]
    forward, backward, update = _median(np.array(phases)).tolist()
    # Hooks slow a step down, so they give only each event's place within its phase.
    needed, ready = _median(np.array([_places(job) for _ in range(HOOKED_STEPS)]))
    named = dict(job.model.named_parameters())
    touches = Touches(named)
    for name, parameter in named.items():
        touches.count(name, parameter.grad)
    touched = touches.sent_bytes()
    gradients = [
        Gradient(
            name, p.nbytes, forward + backward * ready[i], forward * needed[i], touched.get(name)
        )
        for i, (name, p) in enumerate(named.items())
    ]
    # For a bound, a tied table's share from the head is there as backward starts.
    holders = Counter(p for _, p in job.model.named_parameters(remove_duplicate=False))
    gradients = [
        replace(g, touched_bytes=0, early_seconds=forward) if holders[named[g.name]] > 1 else g
        for g in gradients
    ]
    gradients.sort(key=lambda gradient: gradient.ready_seconds)
    return Workload(tuple(gradients), forward, backward, update)


def _step(job: Job) -> list[float]:
    """When the step began, and when forward, backward and the update ended."""
    times = [clock()]
    loss = job.forward()
    times.append(clock())
    loss.backward()
    times.append(clock())
    job.update()
    return [*times, clock()]


def _places(job: Job) -> list[list[float]]:
    """How far into forward each parameter is needed, and how far into backward it is ready."""
    entered: dict[str, float] = {}
    ready: dict[torch.Tensor, float] = {}

    def note_ready(parameter: torch.Tensor) -> None:
        ready[parameter] = clock()

    with contextlib.ExitStack() as hooks:
        for name, module in job.model.named_modules():

            def note_entry(*_: object, name: str = name) -> None:
                entered.setdefault(name, clock())

            hooks.enter_context(module.register_forward_pre_hook(note_entry))
        for parameter in job.model.parameters():
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(note_ready))
        began, turned, ended, _ = _step(job)

    def needed(name: str) -> float:
        # Attention reads its output layer's weights without calling that layer.
        return entered[name] if name in entered else needed(name.rpartition(".")[0])

    return [
        [(needed(name) - began) / (turned - began) for name, _ in job.model.named_parameters()],
        [(ready[parameter] - turned) / (ended - turned) for parameter in job.model.parameters()],
    ]


def _median(samples: np.ndarray) -> np.ndarray:
    everyone = [samples] * dist.get_world_size()
    dist.all_gather_object(everyone, samples)
    medians: np.ndarray = np.median(np.concatenate(everyone), axis=0)
    return medians
