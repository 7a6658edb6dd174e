"""A job to diagnose: 8.4 MB of gradients, and layers that sleep as if a GPU were at work."""

import argparse
import time

import torch
from torch import nn

import ascwfbp

LAYERS = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compute", type=float, default=0.24, help="seconds of sleep in a step")
    parser.add_argument("--slow-rank", type=int, help="a rank that sleeps twice as long")
    parser.add_argument("--steps", type=int, default=36)
    args = parser.parse_args()
    pause = args.compute / LAYERS / 3 * (2 if ascwfbp.rank() == args.slow_rank else 1)

    def work(layer: nn.Module, inputs: object, output: torch.Tensor) -> None:
        time.sleep(pause)
        output.register_hook(lambda gradient: time.sleep(2 * pause))

    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(LAYERS)))
    for layer in model:
        layer.register_forward_hook(work)
    optimizer = ascwfbp.Optimizer(
        torch.optim.SGD(model.parameters(), lr=0.01), named_parameters=model.named_parameters()
    )
    torch.manual_seed(1 + ascwfbp.rank())
    for _ in range(args.steps):
        optimizer.zero_grad()
        model(torch.randn(4, 512)).square().mean().backward()
        optimizer.step()
    if ascwfbp.rank() == 0:
        print(optimizer.report())


if __name__ == "__main__":
    main()
