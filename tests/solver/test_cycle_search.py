"""`solve_cycle` against brute force, and the bounds against any schedule."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest
from cycle_cases import brute_force, cycle_case

from ascwfbp.solver import (
    Gradient,
    Network,
    Schedule,
    Slice,
    Transfer,
    Workload,
    cycle_lower_bound,
    simulate,
    solve,
    solve_cycle,
    split_large,
)
from ascwfbp.solver.cycle.bounds import sharded_lower_bound
from ascwfbp.solver.cycle.grid import Grid
from ascwfbp.solver.cycle.model import Layouts, Model
from experiments.cycle_plans import from_table, synthetic
from experiments.workloads.catalog import PAPER_MODELS

ROUNDING = 1 + 1e-9
MODES = [{}, {"shard": True}, {"shard": True, "overlap": False}]


def random_schedule(job, rng, collective):
    pieces = []
    for gradient in job.gradients:
        cuts = {0, gradient.bytes, *rng.choices(range(gradient.bytes + 1), k=rng.randrange(3))}
        pieces += [Slice(gradient.name, *span) for span in pairwise(sorted(cuts))]
    if rng.random() < 0.5:
        rng.shuffle(pieces)
    edges = sorted({0, len(pieces), *rng.choices(range(len(pieces) + 1), k=rng.randrange(20))})
    marks = rng.choice([["step"], ["forward"], ["step", "forward"]])
    return Schedule(
        Transfer(pieces[begin:stop], begin % 16, collective, needed_at=rng.choice(marks))
        for begin, stop in pairwise(edges)
    )


def test_no_schedule_beats_the_bounds():
    for seed in range(600):
        job, network = cycle_case(seed)
        if seed % 5 == 0:  # Gradients ready outside backward, and weights needed after forward.
            job = replace(job, forward_seconds=job.forward_seconds * [0.5, 1.5][seed % 2])
        rng = random.Random(seed)
        step = simulate(random_schedule(job, rng, "all_reduce"), job, network).step_seconds
        assert cycle_lower_bound(job, network) <= step * ROUNDING, seed
        if (schedule := random_schedule(job, rng, "reduce_scatter")).sharded:
            step = simulate(schedule, job, network).step_seconds
            assert sharded_lower_bound(job, network, schedule.overlaps) <= step * ROUNDING, seed


def test_the_thread_either_waits_or_works():
    for seed in range(300):
        job, network = cycle_case(seed)
        collective = ["all_reduce", "reduce_scatter"][seed // 2 % 2]
        schedule = random_schedule(job, random.Random(seed), collective)
        timeline = simulate(schedule, job, network)
        edges = [0.0, *(edge for wait in timeline.waits for edge in wait), timeline.step_seconds]
        assert all(left <= right * ROUNDING for left, right in pairwise(edges)), seed
        update = job.update_seconds / (network.shards if schedule.sharded else 1)
        waited = sum(end - begin for begin, end in timeline.waits)
        assert timeline.step_seconds == pytest.approx(job.compute_seconds + update + waited), seed


@pytest.mark.parametrize("shard", [False, True])
def test_the_closed_form_is_the_simulator(shard):
    for seed in range(150):
        job, network = cycle_case(seed)
        if not job.bytes:
            continue
        rng, grid = random.Random(seed), Grid(job, job.bytes, overlap=True)
        rows = []
        for _ in range(3):
            points = sorted({0, grid.last, *rng.choices(range(grid.last), k=rng.randrange(9))})
            rows.append((points, [rng.random() < 0.5 for _ in points[1:]]))
        scores = Model(grid, network, shard, 0.0, 1.0).score(Layouts.of(rows), 1 + seed % 3)
        collective = "reduce_scatter" if shard else "all_reduce"
        for index, (points, deferred) in enumerate(rows):
            issued = zip(scores.order[index, : len(deferred)], scores.lanes[index], strict=False)
            schedule = Schedule(
                Transfer(
                    grid.slices(*points[group : group + 2]), lane, collective, "auto", "forward"
                )
                for group, lane in issued
            )
            step = simulate(schedule, job, network).step_seconds
            assert scores.cycle[index] == pytest.approx(step, rel=1e-9), seed


@pytest.mark.parametrize("collective", ["all_reduce", "reduce_scatter"])
def test_comes_close_to_brute_force(collective):
    ratios = []
    for seed in range(48, 96):
        job, network = cycle_case(seed, count=1 + seed // 6 % 4)
        lanes = 1 + seed // 24 % 2
        best = brute_force(job, network, lanes, collective)
        schedule = solve_cycle(job, network, lanes, shard=collective == "reduce_scatter")
        assert schedule.lower_bound_seconds <= best * ROUNDING, seed
        ratios.append(schedule.step_seconds / best)
    assert max(ratios) <= 1.01 and sum(ratio > 1.001 for ratio in ratios) <= 2
    assert min(ratios) < 0.9  # Brute force cannot split a tensor.


@pytest.mark.parametrize("mode", MODES)
def test_plans_keep_the_runtimes_rules(mode):
    for seed in range(20):
        job, network = cycle_case(seed, count=2 + seed % 11)
        limit = 1_000_000 if seed % 3 == 0 else None
        schedule = solve_cycle(job, network, max_lanes=3, max_group_bytes=limit, **mode)
        assert schedule.step_seconds == simulate(schedule, job, network).step_seconds
        assert schedule.lower_bound_seconds <= schedule.step_seconds and schedule.lanes <= 3
        name = "+".join(["shard"] * schedule.sharded + ["overlap"] * schedule.overlaps)
        assert schedule.strategy == (name or "optimal")
        assert schedule.sharded == ("shard" in mode)
        assert not schedule.overlaps or "overlap" not in mode
        place = {gradient.name: index for index, gradient in enumerate(job.gradients)}
        assert set(schedule.tensor_bytes) == set(place)
        for transfer in schedule.transfers:
            assert not (limit and name) or transfer.bytes <= limit
            assert all(part.start_byte % 16 == 0 for part in transfer.slices)
            for left, right in pairwise(transfer.slices):
                assert place[right.tensor] == place[left.tensor] + 1 and right.start_byte == 0
                assert left.stop_byte == job.gradients[place[left.tensor]].bytes
        if not mode:
            plain = solve(job, network, max_lanes=3, max_group_bytes=limit)
            if schedule.overlaps:
                assert schedule.step_seconds < plain.step_seconds, seed
            else:
                assert schedule.transfers == plain.transfers, seed


@pytest.mark.parametrize("model", PAPER_MODELS)
def test_real_models_come_within_2_percent_of_the_bound(model):
    job, network = from_table(model, update_share=0.1)
    schedule = solve_cycle(job, network, 3)
    assert schedule.strategy == "overlap" and schedule.gap < 0.02
    assert 8 <= len(schedule.transfers) <= 30
    assert solve_cycle(job, network, 3, shard=True).gap < 0.02
    # Slices and lanes bring a schedule closer to the bound than any random one comes.
    finer = split_large(schedule, job.bytes // 500, 16)
    assert schedule.lower_bound_seconds <= simulate(finer, job, network).step_seconds * ROUNDING


def test_the_embedding_overtakes_what_is_needed_later():
    job, network = from_table("bert-base", update_share=0)
    schedule = solve_cycle(job, network, 3, max_group_bytes=job.bytes // 12)
    holding = [i for i, t in enumerate(schedule.transfers) if "word_embeddings" in str(t.tensors)]
    assert len(holding) >= 3 and holding == list(range(holding[0], holding[-1] + 1))
    needed = {gradient.name: gradient.needed_seconds for gradient in job.gradients}
    deferred = schedule.transfers[holding[-1] + 1 :]
    dues = [min(needed[name] for name in transfer.tensors) for transfer in deferred]
    assert dues and dues == sorted(dues) and {t.needed_at for t in deferred} == {"forward"}
    assert schedule.transfers[0].needed_at == "step"
    assert schedule == solve_cycle(job, network, 3, max_group_bytes=job.bytes // 12)


def test_a_charge_buys_fewer_transfers_and_is_not_predicted():
    job, network = from_table("bert-base", update_share=0)
    free, charged = (solve_cycle(job, network, 3, group_seconds=s) for s in (0, 0.01))
    assert len(charged.transfers) < len(free.transfers) / 2
    assert charged.step_seconds == simulate(charged, job, network).step_seconds


def test_hidden_communication_stays_in_the_step():
    job = Workload([Gradient(f"g{i}", 1000, 0.5 + 0.001 * i) for i in range(100)], 0.5, 1.0)
    network = Network.linear(1e-3, 1e-9, 1.5)
    assert solve_cycle(job, network) == solve(job, network)
    assert solve_cycle(job, network, overlap=False) == solve(job, network)
    schedule = solve_cycle(job, network, shard=True)
    assert (schedule.strategy, len(schedule.transfers), schedule.lanes) == ("shard", 1, 1)


def test_a_long_workload():
    assert solve_cycle(*synthetic("layers", 3000, update_share=0.1), 3).gap < 0.02


@pytest.mark.parametrize("mode", MODES)
def test_nothing_to_send_and_a_free_network(mode):
    free = Network.linear(0, 0, 0)
    assert solve_cycle(Workload((), 1, 2, 4), free, **mode).step_seconds == 7
    for size in (0, 4, 4000):
        job = Workload([Gradient("a", size, 0), Gradient("b", 0, 0)], 0, 0)
        schedule = solve_cycle(job, free, max_group_bytes=1 + size // 3, **mode)
        assert (schedule.step_seconds, schedule.tensor_bytes) == (0, {"a": size, "b": 0})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lanes": 0}, "lanes must be"),
        ({"max_lanes": 17}, "max_lanes must be"),
        ({"group_seconds": -1}, "group_seconds must be"),
        ({"max_group_bytes": 0}, "max_group_bytes must be"),
        ({"max_group_bytes": 100}, "more than 4096 transfers: give at least"),
    ],
)
def test_bad_options_are_refused(options, message):
    job = Workload([Gradient("a", 10**9, 1)], 0, 1)
    with pytest.raises(ValueError, match=message):
        solve_cycle(job, Network.linear(1e-3, 1e-9, 1.5), **options)
