"""A rank's side of `experiments.peak_memory --models`: one peer's job, in a new process."""

from __future__ import annotations

import importlib

from experiments.harness.environment import peak_bytes
from experiments.harness.rank import timing
from experiments.harness.rank.jobs import build_job, keep_freed_memory
from experiments.harness.rank.peers import distribute
from experiments.harness.rank.training import tune
from experiments.harness.trials import PEERS, Settings, Trial

IMPORTS = "scipy.optimize", "torch._dynamo", "ascwfbp.frontends.optimizer.optimizer"
SETTLED_STEPS = 4


def main(model: str, peer: str) -> tuple[float, float]:
    """The larger of the ranks' peaks: in MiB, and above that of the imports in model sizes."""
    rank, _ = timing.join()
    frameworks = ["experiments.harness.rank.frameworks"] * PEERS[peer].has_framework
    for module in (*IMPORTS, *frameworks):
        importlib.import_module(module)
    job = build_job(model, rank, Settings())
    size, built = sum(p.nbytes for p in job.model.parameters()), peak_bytes()
    keep_freed_memory(2**16)  # Holes in the heap would make the peak vary by half.
    distribute(job, Trial(model, peer, SETTLED_STEPS), Settings())
    tune(job, peer)
    for _ in range(SETTLED_STEPS):
        job.step()
    peak = peak_bytes()
    return timing.slowest(peak / 2**20), timing.slowest(1 + (peak - built) / size)


if __name__ == "__main__":
    timing.answer(main)
