"""Trains a compiled model, and shows its regions. A slow link, as on the testbed, gets more."""

import argparse

import torch
from torch import nn

import ascwfbp


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    args = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(0)
    teacher = nn.Linear(32, 10).requires_grad_(False)
    hidden = [nn.Sequential(nn.Linear(512, 512), nn.LayerNorm(512), nn.GELU()) for _ in range(4)]
    model = ascwfbp.compile(nn.Sequential(nn.Linear(32, 512), *hidden, nn.Linear(512, 10)))
    ascwfbp.broadcast_parameters(model.state_dict(), root_rank=0)
    optimizer = ascwfbp.Optimizer(
        torch.optim.AdamW(model.parameters(), lr=5e-4), model.named_parameters()
    )

    torch.manual_seed(1 + ascwfbp.rank())
    for step in range(1, args.steps + 1):
        inputs = torch.randn(512, 32)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), teacher(inputs).argmax(dim=1))
        loss.backward()
        optimizer.step()
        if ascwfbp.rank() == 0 and (step == 1 or step % 10 == 0):
            print(f"step {step:3}  loss {loss.item():.3f}", flush=True)

    if ascwfbp.rank() == 0 and optimizer.fusion is not None:
        for number, gradients in enumerate(optimizer.fusion.regions, start=1):
            print(f"region {number}: {', '.join(gradients)}")


if __name__ == "__main__":
    main()
