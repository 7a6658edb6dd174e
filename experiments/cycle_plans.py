"""Simulated cycles of the planner's overlapped and sharded schedules, and its processor time.

python -m experiments.cycle_plans [--update SHARE] [--tensors N]
"""

from __future__ import annotations

import argparse
import time
from dataclasses import replace

from ascwfbp.solver import Network, Workload, solve, solve_cycle
from experiments import solver_speed
from experiments.workloads.catalog import PAPER_MODELS, replayed_workload


def from_table(model: str, update_share: float) -> tuple[Workload, Network]:
    """A model's layers, and a link on which its gradients take as long as its compute."""
    job, compute = replayed_workload(model), PAPER_MODELS[model].compute_seconds
    assert compute
    job = replace(job, update_seconds=update_share * compute)
    link = Network.linear(solver_speed.PAPER.latency_seconds, compute / job.bytes, contention=2)
    return job, replace(link, ranks=PAPER_MODELS[model].hosts)


def synthetic(shape: str, tensors: int, update_share: float) -> tuple[Workload, Network]:
    """A shape of `solver_speed`, with a forward that mirrors its backward."""
    job = solver_speed.workload(shape, tensors, seed=0)
    last, pace = job.gradients[-1].ready_seconds, job.forward_seconds / job.backward_seconds
    gradients = (replace(g, needed_seconds=(last - g.ready_seconds) * pace) for g in job.gradients)
    update = update_share * job.compute_seconds
    return replace(job, gradients=tuple(gradients), update_seconds=update), solver_speed.PAPER


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--update", type=float, default=0.0, help="as a share of the compute time")
    parser.add_argument("--tensors", type=int, help="use synthetic workloads of this many tensors")
    options = parser.parse_args()
    if options.tensors:
        cases = {s: synthetic(s, options.tensors, options.update) for s in solver_speed.SHAPES}
    else:
        cases = {model: from_table(model, options.update) for model in PAPER_MODELS}
    print(f"{'workload':20} {'strategy':13} cycle ms  /bound  /same-step  transfers  CPU s")
    for name, (job, network) in cases.items():
        same_step = solve(job, network).step_seconds
        for shard in (False, True):
            began = time.process_time()
            plan = solve_cycle(job, network, shard=shard)
            seconds = time.process_time() - began
            assert plan.step_seconds and plan.lower_bound_seconds and same_step
            print(
                f"{name:20} {plan.strategy:13} {plan.step_seconds * 1e3:8.1f} "
                f"{plan.step_seconds / plan.lower_bound_seconds:7.3f} "
                f"{plan.step_seconds / same_step:11.3f} {len(plan.transfers):10} {seconds:6.2f}"
            )


if __name__ == "__main__":
    main()
