"""The most memory that a rank holds under Adam, with `shard=True` and with DDP.

Four new ranks on loopback for each trial, since a process's peak never falls. With `--models`, it
is the benchmark's jobs on 2 hosts at 1 Gb/s, with and without `overlap=`.
"""

from __future__ import annotations

import argparse
import importlib
import multiprocessing
import os
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ascwfbp
from experiments.harness.driver import launch, progress
from experiments.harness.environment import peak_bytes
from experiments.harness.rounds import interleave
from experiments.harness.trials import PEERS as BENCHMARK_PEERS
from experiments.suites.memory import IMPORTS, SETTLED_STEPS
from experiments.tables.markdown import spread, table
from experiments.workloads.catalog import HUGGING_FACE_MODELS, MODELS

RANKS, WIDTH, TRIAL_SECONDS = 4, 1024, 600
PEERS = SHARDED, DDP, DDP_VIEWS = ("`shard=True`", "DDP", "DDP with `gradient_as_bucket_view`")


def train(rank: int, store: str, peer: str, layers: int) -> float:
    """The peak above that of the imports, in model sizes. Ours includes all of its tuning."""
    torch.set_num_threads(1)
    for module in IMPORTS:
        importlib.import_module(module)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    before = peak_bytes()
    torch.manual_seed(0)
    model: nn.Module = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(layers)))
    optimizer: torch.optim.Optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
    if peer == SHARDED:
        optimizer = ascwfbp.Optimizer(optimizer, model.named_parameters(), shard=True)
    else:
        model = DistributedDataParallel(model, gradient_as_bucket_view=peer == DDP_VIEWS)
    settled = 0
    while settled < SETTLED_STEPS:
        settled += not getattr(optimizer, "tuning", False)
        optimizer.zero_grad()
        model(torch.full((1, WIDTH), rank + 1.0)).sum().backward()
        optimizer.step()
    dist.barrier()
    return (peak_bytes() - before) / sum(p.nbytes for p in model.parameters())


def trial(peer: str, layers: int) -> float:
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, context.Pool(RANKS) as pool:
        jobs = [(rank, f"{folder}/store", peer, layers) for rank in range(RANKS)]
        peak = max(pool.starmap_async(train, jobs, chunksize=1).get(TRIAL_SECONDS))
    progress(f"{peer}: {peak:.2f}")
    return peak


def benchmark_row(model: str, peers: list[str], rounds: int) -> dict[str, str]:
    def measure(peer: str) -> list[float]:
        return list(launch("memory", 2, {"model": model, "peer": peer}))

    peaks = interleave(peers, measure, rounds)
    row = {"Model": MODELS[model].title}
    for at, (unit, digits) in enumerate([("MiB", 0), ("above the imports", 2)]):
        for peer, some in peaks.items():
            row[f"{BENCHMARK_PEERS[peer].title}, {unit}"] = spread([p[at] for p in some], digits)
    return row


def main() -> None:
    parser = argparse.ArgumentParser("python -m experiments.peak_memory", description=__doc__)
    parser.add_argument("--layers", type=int, choices=range(1, 1000), default=48, metavar="N")
    parser.add_argument("--rounds", type=int, choices=range(1, 1000), default=5, metavar="N")
    parser.add_argument("--models", nargs="+", choices=HUGGING_FACE_MODELS)
    usual = ["ddp", "ours", "ours-overlap"]
    parser.add_argument(
        "--peers", nargs="+", choices=BENCHMARK_PEERS, default=usual, metavar="PEER"
    )
    args = parser.parse_args()
    if args.models:
        print(table([benchmark_row(model, args.peers, args.rounds) for model in args.models]))
        return
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    peaks = interleave(PEERS, lambda peer: trial(peer, args.layers), args.rounds)
    print(table([{peer: spread(some, 2) for peer, some in peaks.items()}]))


if __name__ == "__main__":
    main()
