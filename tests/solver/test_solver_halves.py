"""Plans for a script that clips, against brute force and arithmetic."""

from dataclasses import replace
from itertools import product

import pytest
from cycle_cases import cycle_case

from ascwfbp.solver import (
    Gradient,
    Network,
    Schedule,
    Workload,
    cycle_lower_bound,
    simulate,
    solve,
    solve_cycle,
)
from ascwfbp.solver.halves import _hedged, in_halves
from ascwfbp.solver.shortlist import sharded

# Forward takes 0.1 s, backward 0.2 s, and the wire as long as both.
LAYERS = [Gradient(f"layer{i}", 10**6, 0.1 + (i + 1) / 150, (29 - i) / 300) for i in range(30)]
JOB, LINK = Workload(LAYERS, 0.1, 0.2, reads="norm"), Network.linear(0, 1e-8, 2)


def marked(schedule, kinds):
    pairs = zip(schedule.transfers, kinds, strict=True)
    return Schedule([replace(t, collective=kind, needed_at="forward") for t, kind in pairs])


def test_a_mix_beats_both_whole_groups_and_halves_alone():
    groups = solve(JOB, LINK, "wfbp")
    whole, halves = (
        simulate(marked(groups, [kind] * 30), JOB, LINK).step_seconds
        for kind in ("all_reduce", "halves")
    )
    assert (whole, halves) == pytest.approx((0.4 + 1 / 150, 0.3 + 0.005 + 0.15 - 29 / 300))
    found = solve_cycle(JOB, LINK)
    assert {t.collective for t in found.transfers} == {"all_reduce", "halves"}
    assert all((t.lane == 2) == (t.collective == "halves") for t in found.transfers)
    assert 0.3 < found.step_seconds < 0.345 < halves


def test_each_kind_has_half_of_the_lanes():
    found = solve_cycle(JOB, LINK, 4)
    assert {t.lane for t in found.transfers if t.collective == "halves"} == {2, 3}
    assert {t.lane for t in found.transfers if t.collective == "all_reduce"} == {0, 1}


def test_gathers_on_two_lanes_end_together():
    timeline = simulate(marked(solve(JOB, LINK, "wfbp", 2), ["halves"] * 30), JOB, LINK)
    first, second, third = (s.end_seconds - s.ready_seconds for s in timeline.gathers[:-4:-1])
    assert (first, second, third) == pytest.approx((0.01, 0.01, 0.02))


def test_a_gather_takes_processor_time_from_the_forward_beside_it():
    job = Workload([Gradient("a", 10**6, 0.3, 0.1)], 0.1, 0.2, reads="norm")
    plan = marked(solve(job, LINK, "wfbp"), ["halves"])
    steps = [
        simulate(plan, replace(job, send_seconds_per_byte=cost), LINK).step_seconds
        for cost in (None, 2e-9, 1.0)
    ]
    assert steps == pytest.approx([0.305, 0.305 + 0.2 * 0.005, 0.305 + 0.5 * 0.005])


def test_nothing_is_split_on_a_fast_link_or_for_a_script_that_reads_values():
    assert not solve_cycle(JOB, Network.linear(1e-4, 1e-11, 2)).overlaps
    assert not solve_cycle(replace(JOB, reads="values"), LINK).overlaps


def test_halves_are_saved_and_can_be_sharded_but_not_mixed_with_shards():
    found = solve_cycle(JOB, LINK)
    assert Schedule.from_json(found.to_json()) == found and found.format_version == 3
    assert Workload.from_json(JOB.to_json()) == JOB and JOB.format_version == 2
    assert {t.collective for t in sharded(found).transfers} == {"reduce_scatter"}
    with pytest.raises(ValueError, match="no halves"):
        marked(solve(JOB, LINK, "wfbp"), ["halves", "reduce_scatter"] * 15)


@pytest.mark.parametrize("seed", range(30))
def test_the_choice_is_near_brute_force_and_above_the_bound(seed):
    job, network = cycle_case(seed, 6)
    job = replace(job, reads="norm")
    groups = solve(job, network, "wfbp", 1)
    plans = [marked(groups, kinds) for kinds in product(("all_reduce", "halves"), repeat=6)]
    least = min(simulate(plan, job, network).step_seconds for plan in plans)
    assert cycle_lower_bound(job, network) <= least * (1 + 1e-9)
    seconds = _hedged(job, network)
    best = min(map(seconds, plans))
    assert seconds(in_halves(groups, job, network, 1)) <= best * 1.01
