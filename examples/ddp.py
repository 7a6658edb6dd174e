"""A DDP script. Run it with `torchrun --nproc-per-node 2`.

With --stock it keeps torch's class, as a script for `-m ascwfbp.run` or `ascwfbp compare` would.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn

import ascwfbp


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--stock", action="store_true")
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("gloo" if device.type == "cpu" else "nccl")
    torch.manual_seed(dist.get_rank())

    hidden = [nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256), nn.GELU()) for _ in range(4)]
    network = nn.Sequential(nn.Embedding(20000, 256), *hidden, nn.Linear(256, 10)).to(device)
    wrap = nn.parallel.DistributedDataParallel if args.stock else ascwfbp.DistributedDataParallel
    model = wrap(network)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, fused=True)

    for step in range(1, args.steps + 1):
        tokens = (20000 ** torch.rand(512)).long().to(device) - 1  # Few are common, as in text.
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(tokens), tokens % 10)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if dist.get_rank() == 0 and (step == 1 or step % 10 == 0):
            print(f"step {step:3}  loss {loss.item():.3f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
