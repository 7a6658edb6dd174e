"""The choice between rows and whole tables, judged by the simulator."""

import random
from dataclasses import replace

import pytest
from cycle_cases import cycle_case

from ascwfbp.solver import (
    Gradient,
    Network,
    Schedule,
    Workload,
    cycle_lower_bound,
    lower_bound,
    simulate,
    solve,
    solve_cycle,
    split_large,
)
from ascwfbp.solver.extrapolate import with_batch
from ascwfbp.solver.shortlist import shortlist

LAYERS = [Gradient(f"layer{i}", 10**6, 0.05 + 0.01 * i, 0.045 - 0.005 * i) for i in range(9)]
JOB = Workload([*LAYERS, Gradient("table", 2 * 10**7, 0.15, 0, 10**6)], 0.05, 0.1, 0.02, 1e-10)


def link(ranks):
    return replace(Network.linear(5e-4, 8e-9, 2), ranks=ranks)


def rows_of(schedule):
    return {t.tensors[0]: t.sent_bytes for t in schedule.transfers if t.collective == "rows"}


@pytest.mark.parametrize("plan", [solve, solve_cycle])
def test_rows_pay_for_few_ranks_and_small_batches(plan):
    assert rows_of(plan(JOB, link(2))) == rows_of(plan(JOB, link(32))) == {"table": 10**6}
    assert not rows_of(plan(JOB, link(40))) and not rows_of(plan(with_batch(JOB, 20), link(2)))
    assert plan(JOB, link(2)).step_seconds < 0.185  # The whole table would take 0.16 s more.


@pytest.mark.parametrize("plan", [solve, solve_cycle])
def test_a_tied_table_leaves_early_and_its_rows_last(plan):
    table = Gradient("table", 4 * 10**6, 0.15, 0, 10**5, early_seconds=0.05)
    found = plan(replace(JOB, gradients=[*LAYERS, table], reads="norm"), link(2))
    assert found.tied == ["table"] and found.transfers[-1].collective == "tied_rows"
    assert found.tensor_bytes["table"] == table.bytes
    assert found.step_seconds < 0.18  # At the end, the table would take 0.03 s more.
    with pytest.raises(ValueError, match="must follow its all-reduces"):
        Schedule(found.transfers[::-1])


def test_a_tied_table_goes_whole_where_sending_is_the_processors_work():
    table = Gradient("table", 12 * 10**6, 0.15, 0, 10**5, early_seconds=0.05)
    job = replace(JOB, gradients=[*LAYERS, table])
    fast = replace(Network.linear(1e-4, 8e-10, 2), ranks=2)
    assert solve(job, fast).tied == ["table"]
    assert not solve(replace(job, send_seconds_per_byte=6e-10), fast).tied
    assert solve(replace(job, send_seconds_per_byte=6e-10), link(2)).tied == ["table"]


def test_published_strategies_and_shards_send_tables_whole():
    assert not rows_of(solve(JOB, link(2), "mg-wfbp"))
    assert not rows_of(solve_cycle(JOB, link(2), shard=True))


@pytest.mark.parametrize("overlap", [False, True])
def test_a_job_races_rows_against_whole_tables(overlap):
    options = {"max_lanes": 3, "overlap": overlap, "shard": False, "budget_seconds": 1}
    *first, last = shortlist(JOB, link(2), "optimal", None, **options)
    assert first and all(map(rows_of, first)) and not rows_of(last)


def test_rows_are_never_cut():
    assert rows_of(split_large(solve(JOB, link(2)), 10**5, 2)) == {"table": 10**6}


def test_only_files_that_need_it_have_a_new_version():
    assert '"version": 2' in JOB.to_json() and Workload.from_json(JOB.to_json()) == JOB
    plain = replace(JOB, gradients=LAYERS).to_json()
    assert '"version": 1' in plain and "touched" not in plain


@pytest.mark.parametrize("seed", range(40))
def test_plans_send_everything_and_respect_the_bounds(seed):
    (job, network), rng = cycle_case(seed), random.Random(seed)
    shares = [rng.choice([None, None, 0, 0.02, 0.3, 0.9]) for _ in job.gradients]
    gradients = [
        g if share is None else replace(g, touched_bytes=int(g.bytes * share))
        for g, share in zip(job.gradients, shares, strict=True)
    ]
    if gradients[-1].touched_bytes is not None and seed % 2:
        gradients[-1] = replace(gradients[-1], early_seconds=gradients[0].ready_seconds)
    job = replace(job, gradients=gradients, reads=rng.choice([None, "norm"]))
    for plan, bound in ((solve, lower_bound), (solve_cycle, cycle_lower_bound)):
        found = Schedule.from_json(plan(job, network).to_json())
        step = simulate(found, job, network).step_seconds
        assert step == pytest.approx(found.step_seconds)
        assert max(bound(job, network), found.lower_bound_seconds) <= step * (1 + 1e-9)
