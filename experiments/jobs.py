"""Each workload as a model, an optimizer and a rank's batch."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import nn

from experiments.replay import Replay
from experiments.workloads import WORKLOADS, read_layers

VOCABULARY, WIDTH, DEPTH, BATCH, LENGTH = 512, 256, 8, 4, 64


@dataclass(frozen=True)
class Job:
    model: nn.Module  # Takes the batch and returns the loss.
    optimizer: torch.optim.Optimizer
    batch: torch.Tensor

    def step(self) -> None:
        self.optimizer.zero_grad()
        self.model(self.batch).backward()
        self.optimizer.step()


class Transformer(nn.Module):
    """A small language model that predicts each next token."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True)
            for _ in range(DEPTH)
        )
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        hidden = self.positions(torch.arange(LENGTH)) + self.tokens(text[:, :-1])
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), text[:, 1:].flatten())


def build_job(name: str, rank: int) -> Job:
    """The same weights on every rank, and different gradients."""
    workload = WORKLOADS[name]
    if workload.compute_seconds is not None:
        replay = Replay(read_layers(name), workload.compute_seconds, workload.scale, rank + 1.0)
        return Job(replay, torch.optim.SGD(replay.parameters(), lr=0.01), torch.zeros(()))
    torch.manual_seed(0)
    model = Transformer()
    generator = torch.Generator().manual_seed(rank)
    text = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=generator)
    return Job(model, torch.optim.AdamW(model.parameters(), lr=1e-4), text)
