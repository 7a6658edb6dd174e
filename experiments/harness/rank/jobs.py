"""Each model as a job: a module, an optimizer and a rank's batches."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from experiments.harness.rank.idle import Threads
from experiments.harness.trials import Settings
from experiments.workloads import hugging_face, networks
from experiments.workloads.catalog import (
    HUGGING_FACE_MODELS,
    MODELS,
    PAPER_MODELS,
    TRANSFORMERS,
    read_layers,
)
from experiments.workloads.replay import Replay

BATCHES = 4  # Few, so that the loss of random data visibly falls.
KEPT_LOSSES = 30


@dataclass
class Job:
    model: nn.Module  # Takes a batch and returns the loss.
    make_optimizer: Callable[..., torch.optim.Optimizer]
    batches: list[tuple[torch.Tensor, ...]]
    max_norm: float | None = None
    steps: int = 0
    losses: list[torch.Tensor] = field(default_factory=list)
    threads: Threads = field(default_factory=Threads)
    optimizer: Any = None  # A peer sets this, and may replace the model.
    on_horovod: bool = False
    favourite: Any = None  # The planner's, with its forecast from before the race.
    loop: Callable[..., object] | None = None  # A framework's, which each call takes a step on.

    @property
    def planner(self) -> Any:
        """What has our schedule, if the peer is ours."""
        return self.model if hasattr(self.model, "tuning") else self.optimizer

    def forward(self) -> torch.Tensor:
        self.optimizer.zero_grad()
        loss: torch.Tensor = self.model(*self.batches[self.steps % len(self.batches)])
        return self.note(loss)

    def note(self, loss: torch.Tensor) -> torch.Tensor:
        self.steps += 1
        if len(self.losses) < KEPT_LOSSES:
            self.losses.append(loss.detach())
        return loss

    def step(self) -> None:
        if self.loop is not None:
            self.loop()
        else:
            self.forward().backward()
            self.update()

    def update(self) -> None:
        by_hand = self.on_horovod and self.max_norm is not None
        if by_hand:
            self.optimizer.synchronize()
        if self.max_norm is not None:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.max_norm)
        with self.optimizer.skip_synchronize() if by_hand else contextlib.nullcontext():
            self.optimizer.step()


def clock() -> float:
    """The time, once a GPU has finished what it was given."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def keep_freed_memory(below_bytes: int = 2**25) -> None:
    """As a GPU's allocator does. Otherwise luck decides which peer pays for new pages."""
    trim_threshold, mmap_threshold = -1, -3
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(trim_threshold, 2**30)
        mallopt(mmap_threshold, below_bytes)


def build_job(name: str, rank: int, settings: Settings) -> Job:
    """The same weights on every rank, and different gradients."""
    sgd = functools.partial(torch.optim.SGD, lr=0.01)
    if settings.replays(name):
        seconds = PAPER_MODELS[name].compute_seconds or 0.0
        gradient = math.pi * (rank + 1)  # A round number would code to fewer bytes than real ones.
        replay = Replay(read_layers(name), seconds, settings.scale, gradient)
        return Job(replay, sgd, [(torch.zeros(()),)])
    torch.manual_seed(0)
    data = torch.Generator().manual_seed(rank)
    if tensors := MODELS[name].tensors:
        job = Job(networks.Crumbs(tensors), sgd, [(torch.tensor(rank + 1.0),)])
    elif name in HUGGING_FACE_MODELS | TRANSFORMERS:
        keep_freed_memory()
        model, batches = hugging_face.build(name, data)
        fused = functools.partial(torch.optim.AdamW, lr=1e-4, fused=True)
        job = Job(model, fused, list(batches), max_norm=1.0)
    elif name == "transformer":
        shape = (BATCHES, 4, networks.LENGTH + 1)
        texts = torch.randint(networks.VOCABULARY, shape, generator=data)
        adam = functools.partial(torch.optim.AdamW, lr=1e-4)
        job = Job(networks.Transformer(), adam, [(text,) for text in texts])
    else:
        if name == "cnn":
            network, inputs = networks.cnn(), torch.randn(BATCHES, 16, 3, 32, 32, generator=data)
        else:
            network, sample = networks.paper_model(name, settings.batch or 1)
            network = networks.Pooled(network) if name == "bert-base" else network
            inputs = sample[None]
        labels = torch.randint(networks.CLASSES, inputs.shape[:2], generator=data)
        momentum = functools.partial(torch.optim.SGD, lr=1e-3, momentum=0.9)
        job = Job(networks.Classifier(network), momentum, list(zip(inputs, labels, strict=True)))
    job.model.to(settings.device)
    job.batches = [tuple(part.to(settings.device) for part in batch) for batch in job.batches]
    return job
