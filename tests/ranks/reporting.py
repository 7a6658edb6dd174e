"""A job whose rank 1 is slow. Each rank saves what its own report says."""

import json
import time
from pathlib import Path

import torch

import ascwfbp

model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
ascwfbp.broadcast_parameters(model)
optimizer = ascwfbp.Optimizer(torch.optim.SGD(model.parameters(), lr=0.1), model.named_parameters())
rank = ascwfbp.rank()
for _ in range(34):
    time.sleep(0.08 * rank)
    optimizer.zero_grad()
    model(torch.ones(8)).sum().backward()
    optimizer.step()
report = optimizer.report()
written = Path("reports/report.html").exists()
said = [report.cause, report.slowest_rank, report.settled, report.advice[0].name, written]
Path(f"said.{rank}.json").write_text(json.dumps(said))
