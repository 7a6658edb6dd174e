"""The profiler recovers a known network and workload from noisy timings."""

import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ascwfbp.compat import devices
from ascwfbp.profiler import forecast, network, recorder
from ascwfbp.profiler.recorder import summarise
from ascwfbp.solver import (
    Gradient,
    Network,
    Schedule,
    Workload,
    buckets,
    simulate,
    solve,
    solve_robustly,
)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(("latency", "per_byte"), [(1e-3, 1.2e-8), (5e-5, 1e-10), (2e-2, 1e-7)])
def test_the_fit_ignores_outliers_and_keeps_to_its_budget(seed, latency, per_byte):
    rng, spent, calls = random.Random(seed), [], iter(range(10**6))

    def trial(size, lanes, count):
        each = latency + per_byte * size if lanes == 1 else 0.8 * per_byte * size + latency / 2
        spent.append(each * lanes * count * rng.uniform(0.98, 1.02))
        return spent[-1] * (3 if next(calls) % 7 == seed % 7 else 1)

    samples = network.measure(trial, 2, 1 << 30)
    found = network.fit(samples, 4)
    for size in (4096, samples[-1].bytes // 2, samples[-1].bytes):
        assert found.alone(size) == pytest.approx(latency + per_byte * size, rel=0.05)
        idle = found.latency_seconds if samples[0].at_once else 0
        assert idle + 2 * found.link(size) == pytest.approx(
            1.6 * per_byte * size + latency, rel=0.08
        )
    assert sum(spent) < 1.2 * network.BUDGET_SECONDS


def shaped(latency, flow_per_byte, per_byte):
    def trial(size, lanes, count):
        return count * (latency + size * max(flow_per_byte, lanes * per_byte))

    return trial


@pytest.mark.parametrize("latency", [0.015, 0.075, 0.4])
def test_a_long_delay_does_not_hide_the_bandwidth(latency):
    found = network.fit(network.measure(shaped(latency, 0, 1.2e-8), 3, 1 << 30), 4)
    assert found.link(1 << 28) == pytest.approx(1.2e-8 * (1 << 28), rel=0.25)
    assert found.alone(4096) == pytest.approx(latency, rel=0.01)


@pytest.mark.parametrize("lanes", [3, 6, 12])
def test_the_latency_is_not_counted_as_time_on_the_link(lanes):
    found = network.fit(network.measure(shaped(0.064, 0, 1.2e-8), lanes, 4 << 20), 4)
    assert found.link(1 << 20) == pytest.approx(1.2e-8 * (1 << 20), rel=0.05)
    assert found.latency_seconds == pytest.approx(0.064, rel=0.05)


def test_windows_that_are_still_opening_do_not_slow_a_distant_link():
    steady, stalls = shaped(0.064, 0, 1.2e-8), itertools.cycle([1.8, 1.8, 1.5, 1.5, 1, 1, 1])

    def trial(size, lanes, count):
        return steady(size, lanes, count) * (next(stalls) if size >= 1 << 20 else 1)

    found = network.fit(network.measure(trial, 12, 4 << 20), 4)
    assert found.link(4 << 20) == pytest.approx(1.2e-8 * (4 << 20), rel=0.05)
    assert found.alone(4 << 20) == pytest.approx(0.064 + 1.2e-8 * (4 << 20), rel=0.05)


def test_a_flow_s_cap_holds_for_messages_larger_than_those_timed():
    found = network.fit(network.measure(shaped(0.001, 4.8e-8, 1.2e-8), 6, 4 << 20), 4)
    assert found.alone(64 << 20) == pytest.approx(4.8e-8 * (64 << 20), rel=0.05)
    assert found.link(64 << 20) == pytest.approx(1.2e-8 * (64 << 20), rel=0.05)


@pytest.mark.parametrize(
    ("link", "lanes", "backward", "wanted"),
    [
        ((0.001, 0, 1e-8), 3, 0.1, False),  # One flow fills the link.
        ((0.001, 1.5e-8, 1e-8), 3, 0.1, False),  # Two do.
        ((0.001, 4e-8, 1e-8), 3, 0.1, True),
        ((0.001, 3e-8, 1e-8), 6, 0.1, False),
        ((0.001, 4e-8, 1e-8), 3, 1.0, False),  # Backward hides it anyway.
        ((0.075, 0, 1e-8), 3, 0.1, True),
    ],
)
def test_more_lanes_are_tried_only_where_they_could_help(link, lanes, backward, wanted):
    samples = network.measure(shaped(*link), lanes, 24 << 20)
    assert network.needs_more_lanes(samples, lanes, 24 << 20, backward) == wanted


def test_the_workload_is_the_median_step_in_order_of_arrival():
    #         update, backward's end, packing, a, b, never used
    times = np.array([[1, 9, 0.6, 8, 4, 0], [1, 9, 0.6, 8, 0, 0], [50, 90, 9, 80, 4, 0]])
    workload = summarise(times, {"a": 100, "b": 150, "unused": 50}, {})
    assert [(g.name, g.ready_seconds) for g in workload.gradients] == [
        ("b", 3),
        ("unused", 3),
        ("a", 7),
    ]
    assert (workload.forward_seconds, workload.backward_seconds, workload.update_seconds) == (
        3,
        5,
        1,
    )
    assert workload.pack_seconds_per_byte == pytest.approx(0.002)


def test_a_robust_plan_is_near_the_optimum_and_better_on_a_slower_link():
    gradients = tuple(Gradient(f"g{i}", 100_000, 0.1 + i / 500) for i in range(100))
    workload, link = Workload(gradients, 0.1, 0.2), Network.linear(1e-3, 1e-8, 2)
    plain = solve(workload, link, lanes=2)
    robust = solve_robustly(workload, link, 2, max_lanes=2, group_seconds=1e-4, budget_seconds=60)
    assert robust.lower_bound_seconds <= robust.step_seconds < 1.02 * plain.step_seconds
    slower = Network.linear(2e-3, 1.3e-8, 2)
    assert (
        simulate(robust, workload, slower).step_seconds
        < simulate(plain, workload, slower).step_seconds
    )


def test_steps_that_grew_the_heap_take_the_times_of_the_others(monkeypatch):
    faults, ends = iter([0, 9000, 9010, 15000, 21000, 21300]), [0, 9, 10, 17, 25, 27]
    usage = lambda _: SimpleNamespace(ru_minflt=next(faults))  # noqa: E731
    monkeypatch.setattr(recorder.resource, "getrusage", usage)
    found = recorder.Recorder(torch.device("cpu"), {}, [])
    found.clock = SimpleNamespace(
        now=iter(ends).__next__, between=lambda a, b: b - a, device=found.clock.device
    )
    for _ in ends:
        found.packed(0.0)
        found.reduction_ended()
    assert found.times([])[:, 1].tolist() == [1, 1, 2, 1, 2]


@pytest.mark.parametrize(("wire", "per_byte"), [(0.1, 2e-5), (0.4, 4e-5)])
def test_lost_time_is_put_down_to_the_bytes_that_fit_beside_backward(wire, per_byte):
    job, link = Workload([Gradient("a", 1000, 0.3)], 0.1, 0.2), Network.linear(0, wire / 1000, 2)
    found = forecast.with_sending(job, link, 0.02)
    assert found.send_seconds_per_byte == pytest.approx(per_byte)
    assert Workload.from_json(found.to_json()) == found and found.format_version == 2


@pytest.mark.parametrize(("measured", "jitter"), [(0.45, 0), (0.53, 0.03), (0.9, 0.05)])
def test_jitter_is_what_the_profiled_steps_took_beyond_their_simulation(measured, jitter):
    job, link = Workload([Gradient("a", 1000, 0.1)], 0.05, 0.05), Network.linear(0, 4e-4, 2)
    found = forecast.jitter_seconds(measured, solve(job, link, "single"), job, link)
    assert found == pytest.approx(jitter)


@pytest.mark.parametrize(
    ("sizes", "per_byte", "seconds"),
    [
        ((400, 200, 1), 1e-6, 0.01),  # Half as many bytes again travel beside backward.
        ((1, 900, 1), 1e-6, 0.02),
        ((400, 200, 1), 1e-2, 0),  # The link is full either way.
    ],
)
def test_bytes_that_move_into_backward_slow_it_down(sizes, per_byte, seconds):
    job = Workload(list(map(Gradient, "abc", sizes, (0.1, 0.2, 0.3))), 0.1, 0.2)
    link, named = Network.linear(0, per_byte, 2), list(zip("abc", sizes, strict=True))
    early = solve(job, link, "wfbp")
    late = Schedule([early.transfers[0], *buckets(named[1:], 1 << 20, 1).transfers])
    found = forecast.crowding_seconds(0.02, late, early, job, link)
    assert found == pytest.approx(seconds, abs=1e-4)
    assert forecast.crowding_seconds(0.02, early, late, job, link) == 0


def test_a_step_s_time_has_its_waits_but_not_the_counting_of_rows(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(devices.time, "perf_counter", lambda: now[0])
    found = recorder.Recorder(torch.device("cpu"), {}, [])
    found.reduction_ended()
    now[0] += 1
    with found.counting():
        now[0] += 2
    with devices.paused([found.clock]):
        now[0] += 4
    found.packed(0.0)
    found.reduction_ended()
    assert (found.step_seconds(), found.times([])[0, 1]) == (5, 1)
