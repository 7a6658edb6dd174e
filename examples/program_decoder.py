"""Splits each MLP of a Hugging Face decoder over the ranks with a program, and trains it.

torchrun --standalone --nproc-per-node 2 examples/program_decoder.py
"""

import functools
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn import functional as F

import ascwfbp
from ascwfbp import program as pg

LEAST_TOKENS = 64


@functools.cache
def gated_mlp(tokens: int, width: int, hidden: int) -> Any:
    """Each rank has some of the hidden units. All layers share the program of a size."""
    x = pg.input("x", (tokens, width), pg.Replicated)
    gate, up = (pg.input(name, (hidden, width), pg.Sliced(0)) for name in ("gate", "up"))
    down = pg.input("down", (width, hidden), pg.Sliced(1))
    inner = F.silu(F.linear(x, gate)) * F.linear(x, up)
    return pg.Program(pg.all_reduce(F.linear(inner, down))).tune(kernels=False)


class SplitMlp(nn.Module):
    """A program's shapes are fixed, so the tokens are padded to a power of two."""

    def __init__(self, mlp: Any) -> None:
        super().__init__()

        def part(layer: nn.Linear, dim: int) -> nn.Parameter:
            mine = pg.Sliced(dim).part(layer.weight.detach(), ascwfbp.rank(), ascwfbp.size())
            return nn.Parameter(mine.clone())

        self.hidden = mlp.up_proj.out_features
        self.gate, self.up = part(mlp.gate_proj, 0), part(mlp.up_proj, 0)
        self.down = part(mlp.down_proj, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.flatten(0, -2)
        tokens = max(1 << (len(rows) - 1).bit_length(), LEAST_TOKENS)
        run = gated_mlp(tokens, x.shape[-1], self.hidden)
        padded = F.pad(rows, (0, 0, 0, tokens - len(rows)))
        y: torch.Tensor = run(x=padded, gate=self.gate, up=self.up, down=self.down)
        return y[: len(rows)].view_as(x)


def decoder() -> Any:
    library: Any = transformers
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4}
    config = library.LlamaConfig(vocab_size=100, num_hidden_layers=2, use_cache=False, **sizes)
    return library.LlamaForCausalLM(config)


def split(model: Any) -> Any:
    for layer in model.model.layers:
        layer.mlp = SplitMlp(layer.mlp)
    return model


def train(model: Any, steps: int) -> list[float]:
    """It learns to count. Every rank draws the same batches."""
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    data = torch.Generator().manual_seed(0)
    for _ in range(steps):
        length = int(torch.randint(8, 33, (), generator=data))
        tokens = (torch.randint(100, (4, 1), generator=data) + torch.arange(length)) % 100
        optimizer.zero_grad()
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # The whole model's norm.
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    torch.manual_seed(0)
    losses = train(split(decoder()), 40)
    if ascwfbp.rank() == 0:
        print(*(f"step {at + 1:2}  loss {losses[at]:.3f}" for at in range(9, 40, 10)), sep="\n")


if __name__ == "__main__":
    main()
