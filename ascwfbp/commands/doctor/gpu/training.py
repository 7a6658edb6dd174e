"""A small training job, written once and run both on the ranks and as one process."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

import ascwfbp
from ascwfbp.commands.doctor.probes import FAILED, OK
from ascwfbp.solver import Schedule, buckets

WIDTH, LAYERS, ROWS = 129, 4, 16  # An odd width leaves the halves a remainder.
STEPS = 12
TIMEOUT = 60.0
TOLERANCE = 1e-3

Result = dict[str, Any]
Check = Callable[[torch.device], Result]


class Job:
    """This rank's share of the batches, or with `alone` all of them, on a plain optimizer."""

    def __init__(self, device: torch.device, alone: bool) -> None:
        self.device, self.alone = device, alone
        self.ranks = range(ascwfbp.size()) if alone else [ascwfbp.rank()]
        self.closing = contextlib.ExitStack()
        self.model = new_model(device)

    def optimizer(
        self, module: nn.Module | None = None, fused: bool | None = None, **options: Any
    ) -> Any:
        """Unless `schedule` says otherwise, every gradient travels alone."""
        module = self.model if module is None else module
        plain = adam(module.parameters(), fused)
        if self.alone:
            return plain
        options = {"schedule": one_by_one(module), "timeout": TIMEOUT, **options}
        wrapped = ascwfbp.Optimizer(plain, module.named_parameters(), **options)
        return self.closing.enter_context(contextlib.closing(wrapped))

    def losses(
        self, step: int, model: Callable[[torch.Tensor, int], torch.Tensor] | None = None
    ) -> Iterator[torch.Tensor]:
        for rank in self.ranks:
            inputs, targets = batch(rank, step, self.device)
            outputs = self.model(inputs) if model is None else model(inputs, rank)
            yield (outputs.float() - targets).square().mean() / len(self.ranks)

    def train(self, optimizer: Any, steps: int = STEPS, clip: bool = True) -> None:
        for step in range(steps):
            optimizer.zero_grad()
            for loss in self.losses(step):
                loss.backward()
            if clip and self.alone:
                nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
            elif clip:
                optimizer.clip_grad_norm_(0.1)
            optimizer.step()


def new_model(device: torch.device) -> nn.Sequential:
    torch.manual_seed(0)
    layers = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(LAYERS))
    return nn.Sequential(*layers).to(device)


def adam(parameters: Iterable[torch.Tensor], fused: bool | None = None) -> torch.optim.AdamW:
    """With `eps` near the gradients' size, a wrong scale shows, and rounding is not magnified."""
    return torch.optim.AdamW(parameters, lr=0.01, eps=1e-3, fused=fused)


def one_by_one(module: nn.Module) -> Schedule:
    return buckets([(name, p.nbytes) for name, p in module.named_parameters()][::-1], 1, 1)


def batch(rank: int, step: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    generator = torch.Generator().manual_seed(1000 * step + rank)
    inputs = torch.randn(ROWS, WIDTH, generator=generator).to(device)
    return inputs, inputs.roll(1, 1).tanh()


def against_one_process(script: Callable[[Job], object], tolerance: float = TOLERANCE) -> Check:
    def check(device: torch.device) -> Result:
        ours, reference = Job(device, alone=False), Job(device, alone=True)
        with ours.closing:
            script(ours)
            mine = flat(ours.model.parameters())
        script(reference)
        return compare(mine, flat(reference.model.parameters()), tolerance)

    return check


def flat(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.detach().cpu().reshape(-1) for tensor in tensors])


def compare(weights: torch.Tensor, reference: torch.Tensor, tolerance: float = TOLERANCE) -> Result:
    """The error is a share of the way that training moved the weights."""
    moved = reference - flat(new_model(torch.device("cpu")).parameters())
    error = float((weights - reference).norm() / moved.norm())
    fact = f"The weights are {error:.1e} from one process's, and may be {tolerance:.0e}."
    if not error <= tolerance:
        return {"state": FAILED, "fact": fact}
    return {"state": OK, "fact": fact, "error": error}
