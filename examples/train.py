"""Trains a small network on synthetic data. Runs alone, or under horovodrun, torchrun or mpirun."""

import argparse

import torch
from torch import nn

import ascwfbp


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--schedule", default="optimal", help="a strategy or a saved schedule")
    parser.add_argument("--save-schedule", metavar="FILE")
    args = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(0)
    teacher = nn.Linear(32, 10).requires_grad_(False)  # The same labels on every rank ...
    torch.manual_seed(1 + ascwfbp.rank())  # ... for different inputs.

    hidden = [nn.Sequential(nn.Linear(384, 384), nn.LayerNorm(384), nn.GELU()) for _ in range(6)]
    model = nn.Sequential(nn.Linear(32, 384), *hidden, nn.Linear(384, 10))
    ascwfbp.broadcast_parameters(model.state_dict(), root_rank=0)
    optimizer = ascwfbp.Optimizer(
        torch.optim.AdamW(model.parameters(), lr=5e-4),
        named_parameters=model.named_parameters(),
        schedule=args.schedule,
    )

    for step in range(1, args.steps + 1):
        inputs = torch.randn(256, 32)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), teacher(inputs).argmax(dim=1))
        loss.backward()
        optimizer.step()
        if ascwfbp.rank() == 0 and (step == 1 or step % 10 == 0):
            print(f"step {step:3}  loss {loss.item():.3f}", flush=True)

    if ascwfbp.rank() == 0 and (schedule := optimizer.schedule) is not None:
        for transfer in schedule.transfers:
            first, last = transfer.tensors[0], transfer.tensors[-1]
            print(f"lane {transfer.lane}  {transfer.bytes / 1e6:5.2f} MB  {first} .. {last}")
        if args.save_schedule:
            schedule.save(args.save_schedule)


if __name__ == "__main__":
    main()
