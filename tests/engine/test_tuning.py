"""The choice among candidates, and the watch for drift. contract.py runs both on real ranks."""

import itertools

import pytest

from ascwfbp.base.race import race
from ascwfbp.engine.planning.drift import Drift
from ascwfbp.solver import Curve, Gradient, Network, Workload, simulate
from ascwfbp.solver.shortlist import shortlist


def run_race(*steps):
    """Each candidate's steps take the given seconds, in turn. Returns the winner and the cost."""
    sources = [itertools.cycle(seconds) for seconds in steps]
    heats, rounds, seconds = race([[] for _ in steps]), 0, None
    try:
        while True:
            candidate, count = heats.send(seconds)
            rounds += 1 + count
            seconds = list(itertools.islice(sources[candidate], count))
    except StopIteration as finish:
        return finish.value, rounds


@pytest.mark.parametrize(
    ("steps", "winner"),
    [
        ([[1.0]], 0),
        ([[1.0], [1.2], [1.1], [0.9]], 3),
        ([[1.0], [0.995]], 0),
        ([[0.9, 1.0, 1.1], [0.87, 0.97, 1.07]], 0),
        ([[1.0], [9.0, 0.9, 0.9, 0.9, 0.9], [0.95]], 1),
    ],
    ids=["alone", "clear", "too close", "inside the noise", "one step saved a checkpoint"],
)
def test_the_favourite_loses_only_to_a_clear_winner(steps, winner):
    found, rounds = run_race(*steps)
    assert found == winner and 8 + rounds < 30


def windows_until_due(seconds, cost_seconds=0.0, earlier_plans=0):
    drift = Drift(1.0, cost_seconds, earlier_plans)
    windows = itertools.islice(itertools.cycle(seconds), 100)
    return next((n for n, step in enumerate(windows, 1) if drift.is_due(step)), None)


def test_only_a_lasting_drift_brings_a_new_plan():
    assert windows_until_due([1.3]) == windows_until_due([0.7]) == 2
    for passing in ([1.1], [1.0, 2.0], [0.5, 2.0]):
        assert windows_until_due(passing) is None


def test_a_new_plan_waits_until_the_last_has_paid_for_itself():
    assert [windows_until_due([2.0], 10.0, earlier) for earlier in range(3)] == [5, 10, 20]


@pytest.mark.parametrize(("overlap", "shard"), [*itertools.product([False, True], repeat=2)])
@pytest.mark.parametrize("lanes", [None, 1])
def test_the_shortlist_is_valid_and_has_plain_buckets(overlap, shard, lanes):
    sizes = [400_000] * 40 + [9_000_000]
    gradients = [Gradient(f"g{i}", n, 0.1 + i / 200, 0.1 - i / 400) for i, n in enumerate(sizes)]
    workload, network = Workload(gradients, 0.1, 0.2, 0.01), Network.linear(1e-3, 12e-9, 2)
    options = {"max_lanes": 3, "overlap": overlap, "shard": shard, "budget_seconds": 9}
    plans = shortlist(workload, network, "optimal", lanes, **options)
    assert 2 <= len({plan.transfers for plan in plans}) == len(plans) <= 4
    assert plans[0].overlaps == overlap and plans[-1].strategy.startswith("buckets")
    for plan in plans:
        assert plan.sharded == shard and plan.lanes <= (lanes or 3)
        assert plan.lower_bound_seconds <= plan.step_seconds * (1 + 1e-9)
        assert plan.step_seconds == simulate(plan, workload, network).step_seconds


def favourite(sizes, seconds_per_byte):
    gradients = [Gradient(f"g{i}", n, 0.1 + 0.2 * i / len(sizes)) for i, n in enumerate(sizes)]
    alone, link = (Curve((0, 10**9), (s, s + 10**9 * seconds_per_byte)) for s in (3e-3, 1e-3))
    workload, network = Workload(gradients, 0.1, 0.2), Network(2e-3, alone, link)
    options = {"max_lanes": 3, "overlap": False, "shard": False, "budget_seconds": 60}
    return shortlist(workload, network, "optimal", None, **options)[0].transfers


def test_a_link_with_time_to_spare_gets_fewer_groups_than_a_full_one():
    spare, full = (favourite([100_000] * 100, per_byte) for per_byte in (4e-9, 40e-9))
    assert len(spare) < 8 < len(full)


def test_the_favourite_splits_a_large_tensor_over_the_lanes():
    transfers = favourite([100_000] * 40 + [9_000_000], 12e-9)
    assert {t.lane for t in transfers if "g40" in t.tensors} == {0, 1, 2}
