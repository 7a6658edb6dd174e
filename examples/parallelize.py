"""Trains a model with wide layers under the best layout for the job's ranks and network.

torchrun --standalone --nproc-per-node 2 examples/parallelize.py
"""

import torch
from torch import nn

import ascwfbp

torch.manual_seed(0)  # Every rank draws the same batches.
plain = nn.Sequential(
    nn.Linear(256, 2048), nn.GELU(), nn.Linear(2048, 2048), nn.GELU(), nn.Linear(2048, 10)
)
teacher = torch.randn(256, 10)

model = ascwfbp.parallelize(plain, torch.randn(64, 256))
optimizer = torch.optim.AdamW(model.parameters())
if ascwfbp.rank() == 0:
    print(model.report())

for step in range(1, 31):
    inputs = torch.randn(64, 256)
    loss = nn.functional.cross_entropy(model(inputs), (inputs @ teacher).argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if ascwfbp.rank() == 0 and step % 10 == 0:
        print(f"step {step}: loss {loss.item():.3f}")
