"""Seeded small inputs for the cycle, and a brute force over them that uses only `simulate`."""

import random
from dataclasses import replace
from itertools import combinations, pairwise, permutations, product

from test_solver_search import random_case

from ascwfbp.solver import Schedule, Slice, Transfer, simulate


def cycle_case(seed, count=None):
    """Most cases need their parameters in the reverse of ready order, as a chain of layers does."""
    job, network = random_case(seed, count)
    rng = random.Random(-seed)
    forward = rng.choice([0.002, 0.002, 0.006, 0.02])
    needed = [forward * rng.random() for _ in job.gradients[1:]]
    needed = [*sorted(needed, reverse=True), rng.choice([0, 0, 1e-4])]
    if seed % 3 == 0:
        rng.shuffle(needed)
    gradients = [
        replace(g, ready_seconds=g.ready_seconds + forward - 0.002, needed_seconds=need)
        for g, need in zip(job.gradients, needed, strict=True)
    ]
    update = rng.choice([0, 1e-3, 1e-2])
    job = replace(job, gradients=gradients, forward_seconds=forward, update_seconds=update)
    return job, replace(network, ranks=rng.choice([None, 4]))


def brute_force(job, network, lanes, collective="all_reduce"):
    """The best cycle over runs of whole tensors: every grouping, order and choice of lanes."""
    slices = [Slice(gradient.name, 0, gradient.bytes) for gradient in job.gradients]
    marks = ("step", "forward") if collective == "all_reduce" else ("forward",)
    steps = []
    for count in range(len(slices)):
        for cuts in combinations(range(1, len(slices)), count):
            groups = [slices[begin:stop] for begin, stop in pairwise([0, *cuts, len(slices)])]
            others = product(range(lanes), repeat=count)
            for order, rest, mark in product(permutations(groups), others, marks):
                placed = zip(order, (0, *rest), strict=True)
                transfers = [Transfer(g, lane, collective, needed_at=mark) for g, lane in placed]
                steps.append(simulate(Schedule(transfers), job, network).step_seconds)
    return min(steps)
