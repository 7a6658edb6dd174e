import json
import random
from dataclasses import replace

import pytest

from ascwfbp.commands.cli import main
from ascwfbp.solver import (
    Curve,
    Gradient,
    Network,
    Schedule,
    Slice,
    Transfer,
    Workload,
    cycle_lower_bound,
    lower_bound,
    simulate,
    solve,
    solve_cycle,
    solve_robustly,
)
from ascwfbp.solver.extrapolate import with_per_byte, with_ranks
from ascwfbp.solver.shortlist import shortlist

RING = replace(Network.linear(0.001, 3e-8, 2), ranks=4)
NETWORK = RING.with_hosts(2, Network.linear(0.003, 2e-8, 2))
WORKLOAD = Workload((Gradient("large", 10**7, 0.1), Gradient("small", 100, 1.0)), 0.05, 0.95)


def alone(size, algorithm):
    return Schedule([Transfer([Slice("g", 0, size)], algorithm=algorithm)])


def test_a_transfer_costs_what_its_own_way_does():
    workload = Workload((Gradient("g", 10**6, 1.0),), 0.0, 1.0)
    steps = [simulate(alone(10**6, a), workload, NETWORK).step_seconds for a in ("auto", "hosts")]
    assert steps == pytest.approx([1.031, 1.023])
    assert simulate(alone(10**6, "hosts"), workload, RING).step_seconds == pytest.approx(1.031)


@pytest.mark.parametrize(
    "plan",
    [
        solve,
        lambda *job: solve_robustly(*job, 2, max_lanes=2, group_seconds=0, budget_seconds=9),
        lambda *job: solve_cycle(*job, shard=True, overlap=False),
    ],
)
def test_large_groups_go_by_hosts_and_small_ones_do_not(plan):
    found = plan(WORKLOAD, NETWORK)
    assert {t.tensors: t.algorithm for t in found.transfers} == {
        ("large",): "hosts",
        ("small",): "auto",
    }
    assert found.step_seconds == simulate(found, WORKLOAD, NETWORK).step_seconds
    assert found.outline.endswith(f" {len(found.transfers) - 1} by hosts")


def test_hosts_that_do_not_pay_and_named_strategies_keep_the_ring():
    assert not solve(WORKLOAD, RING.with_hosts(2, Network.linear(0.003, 4e-8, 2))).by_hosts
    late = replace(NETWORK.for_algorithm("hosts"), latency_seconds=1)
    assert not solve(WORKLOAD, RING.with_hosts(2, late)).by_hosts
    assert not solve(WORKLOAD, NETWORK, "mg-wfbp").by_hosts


@pytest.mark.parametrize("mode", [{}, {"overlap": True}, {"shard": True}])
def test_the_race_has_the_ring_in_it(mode):
    options = {"max_lanes": 2, "overlap": False, "shard": False, "budget_seconds": 1, **mode}
    first, *_, last = shortlist(WORKLOAD, NETWORK, "optimal", None, **options)
    assert first.by_hosts
    assert not last.by_hosts


@pytest.mark.parametrize("seed", range(30))
def test_no_mix_of_ways_beats_the_bounds(seed):
    rng = random.Random(seed)

    def way():
        sizes = sorted(rng.sample(range(1, 10**6), 3))
        link = Curve(sizes, sorted(rng.uniform(0, 0.05) for _ in sizes))
        return Network(0.001, Curve(sizes, [s + 0.001 for s in link.seconds]), link, 4)

    network = way().with_hosts(2, way())
    times = sorted(rng.uniform(0.02, 0.06) for _ in range(6))
    gradients = [Gradient(str(n), rng.randrange(1, 10**6), at) for n, at in enumerate(times)]
    workload = Workload(gradients, 0.02, 0.04)
    for plan, bound in ((solve, lower_bound), (solve_cycle, cycle_lower_bound)):
        found = plan(workload, network)
        assert found.step_seconds >= found.lower_bound_seconds - 1e-12
        any_way = [replace(t, algorithm=rng.choice(["auto", "hosts"])) for t in found.transfers]
        step = simulate(Schedule(any_way), workload, network).step_seconds
        assert step >= bound(workload, network) - 1e-12


def test_only_files_with_hosts_need_the_newer_versions():
    pairs = ((RING, 1), (NETWORK, 2), (alone(4, "auto"), 1), (alone(4, "hosts"), 3))
    for document, version in pairs:
        assert json.loads(document.to_json())["version"] == version
        assert type(document).from_json(document.to_json()) == document
    assert "by_hosts" not in RING.to_json()
    for hosts in (1, 3, 4, 99):
        with pytest.raises(ValueError, match=r"by_hosts.*hosts"):
            Network.from_json(NETWORK.to_json().replace('"hosts": 2', f'"hosts": {hosts}'))


def test_more_ranks_are_more_hosts_of_the_same_size():
    way = with_ranks(NETWORK, 4, 8).by_hosts
    assert (way.hosts, way.alone(0), way.link.last_slope) == pytest.approx((4, 0.009, 3e-8))
    assert with_ranks(NETWORK, 4, 2).by_hosts is with_ranks(NETWORK, 4, 5).by_hosts is None


def test_the_commands_show_the_hosts(tmp_path, monkeypatch, capsys):
    def said(command):
        assert main(command.split()) == 0
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    NETWORK.save("network.json")
    WORKLOAD.save("layers.json")
    assert "inside each of 2 hosts" in said("show network.json")
    assert json.loads(said("show network.json --json"))["by_hosts"]["points"][0] == [0, 0.003]
    plan = "plan layers.json --network network.json"
    assert "large, by hosts" in said(plan)
    assert [g["algorithm"] for g in json.loads(said(f"{plan} --json"))["groups"]] == [
        "hosts",
        "auto",
    ]
    assert "8 ranks instead of 4, on 4 hosts" in said(f"{plan} --ranks 8")
    assert "not by hosts, which have 2 each" in said(f"{plan} --ranks 5")


@pytest.mark.parametrize("per_byte", [1.5e-8, 6e-8])
def test_another_link_changes_both_ways_alike(per_byte):
    changed = with_per_byte(NETWORK, per_byte)
    assert changed.alone.last_slope == pytest.approx(per_byte)
    assert changed.by_hosts.alone.last_slope == pytest.approx(per_byte * 2 / 3)
