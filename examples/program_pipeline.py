"""A model-parallel stage hands its output to the next. Runs alone, or on an even count of ranks."""

from collections.abc import Sequence

import torch
from torch.nn import functional as F

import ascwfbp
from ascwfbp import program as pg


def boundary(
    tokens: int, width: int, first: Sequence[int], second: Sequence[int], dropout: float
) -> pg.Program:
    share = pg.input("share", (tokens, width), pg.Local, ranks=first)  # Of the last matmul's sum.
    bias = pg.input("bias", (width,), pg.Replicated, ranks=first)
    residual = pg.input("residual", (tokens, width), pg.Replicated, ranks=first)
    output = residual + F.dropout(pg.all_reduce(share) + bias, dropout)
    return pg.Program(pg.send(output, to=second))


def main() -> None:
    rank, size = ascwfbp.rank(), ascwfbp.size()
    first, second = range(max(size // 2, 1)), range(size // 2, size)
    tokens, width = 512, 256
    run = boundary(tokens, width, first, second, dropout=0.1).tune()
    inputs = {}
    if rank in first:
        share = torch.ones(tokens, width) / len(first)
        inputs = {"share": share, "bias": torch.ones(width), "residual": torch.ones(tokens, width)}
    received = run(**inputs)
    if rank == second[0]:
        print(f"rank {rank} received {list(received.shape)} with mean {received.mean():.1f}")
        print(run, flush=True)


if __name__ == "__main__":
    main()
