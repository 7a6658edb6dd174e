"""The search against brute force, and its proven gap on workloads too large for that."""

import itertools
import random
from dataclasses import replace

import pytest

from ascwfbp.solver import (
    STRATEGIES,
    Curve,
    Gradient,
    Network,
    Schedule,
    Slice,
    Transfer,
    Workload,
    lower_bound,
    simulate,
    solve,
)
from ascwfbp.solver.problem import Problem
from ascwfbp.solver.sweep import Pass, sweep
from experiments.solver_speed import PAPER, SHAPES, workload


def random_curve(rng, at_zero):
    sizes = sorted(rng.sample(range(0, 4_000_000, 1000), rng.randint(1, 5)))
    rises = [rng.choice([0, 1e-3, 4e-3]) * rng.random() for _ in sizes[1:]]
    return Curve(sizes, list(itertools.accumulate([at_zero, *rises])))


def random_case(seed, count=None):
    rng = random.Random(seed)
    pace = rng.choice([1e-4, 1e-3, 3e-3])
    now, gradients = 0.002, []
    for index in range(count or rng.randint(1, 7)):
        now += rng.choice([0, pace, pace * rng.expovariate(1)])
        size = rng.choice([0, 1000, 500_000, rng.randrange(3_000_000), rng.randrange(3_000_000)])
        gradients.append(Gradient(f"g{index}", size, now))
    backward = now - 0.002 + rng.choice([0, 0, 0.004])
    job = Workload(gradients, 0.002, backward, rng.choice([0, 1e-3]), rng.choice([0, 0, 1e-9]))
    latency = rng.choice([0, 2e-4, 1.369e-3, 1.369e-3])
    if seed % 2:
        return job, Network.linear(latency, 1.657e-9, rng.choice([1, 1.5, 2, 2.5]))
    alone = random_curve(rng, 2e-3 * rng.random())
    return job, Network(latency, alone, random_curve(rng, rng.choice([0, 3e-4])))


def brute_force(job, network, lanes, max_group_bytes=None):
    """(step, groups) of every grouping on every assignment of lanes, with its own recurrence."""
    gradients, results = job.gradients, []
    groups = {}
    for first, stop in itertools.combinations(range(len(gradients) + 1), 2):
        size = sum(gradient.bytes for gradient in gradients[first:stop])
        if stop == first + 1 or size <= (max_group_bytes or size):
            ready = gradients[stop - 1].ready_seconds + job.pack_seconds_per_byte * size
            cost = (stop, ready, network.alone(size), network.link(size))
            groups.setdefault(first, []).append(cost)

    def extend(first, previous, link_free, free, count):
        if first == len(gradients):
            compute = job.forward_seconds + job.backward_seconds
            results.append((max(compute, *free) + job.update_seconds, count))
            return
        for stop, ready, alone, link in groups[first]:
            for lane in range(min(len(free) + 1, lanes)):  # Unused lanes are all alike.
                start = max(ready, previous, *free[lane : lane + 1])
                drained = max(link_free, start + network.latency_seconds) + link
                after = [*free[:lane], max(drained, start + alone), *free[lane + 1 :]]
                extend(stop, start, drained, after, count + 1)

    extend(0, 0.0, 0.0, [], 0)
    return results


@pytest.mark.parametrize("lanes", [1, 2, 3, 4])
def test_equals_brute_force(lanes):
    for seed in range(100):
        job, network = random_case(seed + 1000 * lanes)
        limit = 2_000_000 if seed % 5 == 0 else None
        best, _ = min(brute_force(job, network, lanes, limit))
        schedule = solve(job, network, lanes=lanes, max_group_bytes=limit)
        assert schedule.step_seconds == pytest.approx(best, rel=1e-11), seed
        assert schedule.gap == 0, seed
        assert schedule.lanes <= lanes
        assert simulate(schedule, job, network).step_seconds == schedule.step_seconds
        assert list(schedule.tensor_bytes) == [gradient.name for gradient in job.gradients]
        if limit:
            assert all(t.bytes <= limit or len(t.tensors) == 1 for t in schedule.transfers)


def test_takes_the_fewest_lanes_near_the_best():
    for seed in range(100):
        job, network = random_case(seed)
        steps = [min(brute_force(job, network, lanes))[0] for lanes in (1, 2, 3, 4)]
        fewest = next(k for k, step in enumerate(steps, 1) if step <= steps[-1] * 1.001)
        schedule = solve(job, network)
        assert schedule.lanes == fewest, seed
        assert schedule.step_seconds == pytest.approx(steps[fewest - 1], rel=1e-11), seed
        assert schedule.lower_bound_seconds == pytest.approx(steps[-1], rel=1e-9), seed


def test_ties_go_to_the_fewest_groups():
    for seed in range(200):
        job, network = random_case(seed)
        lanes = 1 + seed % 3
        results = brute_force(job, network, lanes)
        best = min(results)[0]
        fewest = min(groups for step, groups in results if step <= best * (1 + 1e-13))
        assert len(solve(job, network, lanes=lanes).transfers) == fewest, seed


@pytest.mark.parametrize("width", [1, 2, 3])
def test_narrow_passes_never_claim_a_false_bound(width):
    for seed in range(32):
        job, network = random_case(seed, count=8)
        best, _ = min(brute_force(job, network, 2 + seed % 4 // 3))
        problem = Problem(job, network, None)
        for relax, margin in itertools.product([True, False], [1.001, 1.5]):
            found = sweep(problem, 2 + seed % 4 // 3, Pass(width, relax), best * margin)
            assert found.bound_seconds <= best * (1 + 1e-11), seed
            assert found.bound_seconds > 0 or not relax


def test_no_slicing_or_order_beats_the_lower_bound():
    for seed in range(300):
        job, network = random_case(seed)
        rng = random.Random(seed)
        pieces = []
        for gradient in job.gradients:
            cuts = sorted({0, gradient.bytes, *rng.choices(range(gradient.bytes + 1), k=seed % 4)})
            pieces += [Slice(gradient.name, *span) for span in itertools.pairwise(cuts)]
        if seed % 3 == 0:
            rng.shuffle(pieces)
        sliced = Schedule([Transfer([piece], i % 16) for i, piece in enumerate(pieces)])
        for schedule in (sliced, solve(job, network, lanes=8)):
            step = simulate(schedule, job, network).step_seconds
            assert lower_bound(job, network) <= step * (1 + 1e-12), seed


def test_closes_the_gap_beyond_the_reach_of_brute_force():
    for seed in range(12):
        assert solve(*random_case(seed, count=30), lanes=2 + seed % 3).gap == 0, seed


@pytest.mark.parametrize("shape", SHAPES)
def test_proves_a_small_gap_for_600_tensors(shape):
    job = workload(shape, 600, seed=0)
    # On this shape the budget runs out first: docs/benchmarks.md gives the figures.
    allowed = 1.5e-3 if shape == "short-step-equal" else 1e-3
    for lanes in (2, None):
        assert solve(job, PAPER, lanes=lanes).gap <= allowed


def test_never_loses_to_a_baseline_and_repeats_itself():
    job = workload("balanced", 200, seed=1)
    schedule = solve(job, PAPER, lanes=2)
    assert solve(job, PAPER, lanes=2) == schedule
    for strategy in STRATEGIES[1:]:
        assert schedule.step_seconds <= solve(job, PAPER, strategy, lanes=2).step_seconds


def test_a_long_workload_keeps_to_its_group_limit():
    job = replace(workload("link-bound", 2500, seed=0), pack_seconds_per_byte=1e-10)
    schedule = solve(job, PAPER, lanes=3, max_group_bytes=8_000_000)
    assert all(t.bytes <= 8_000_000 or len(t.tensors) == 1 for t in schedule.transfers)
    assert schedule.gap < 0.01


def test_hidden_communication_needs_one_group():
    job = Workload([Gradient(f"g{i}", 1000, 0.001 * i) for i in range(100)], 0.0, 1.0)
    schedule = solve(job, PAPER)
    assert (len(schedule.transfers), schedule.step_seconds, schedule.gap) == (1, 1.0, 0)


def test_a_free_network_and_an_empty_workload():
    job = Workload([Gradient("a", 0, 0.0), Gradient("b", 0, 0.0)], 0.0, 0.0)
    assert solve(job, Network.linear(0, 0, 0)).step_seconds == 0
    for strategy in STRATEGIES:
        assert solve(Workload((), 1, 2, 4), PAPER, strategy) == Schedule((), strategy, 7, 7)
