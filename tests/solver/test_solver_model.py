"""The data types, their files, the simulator and the baselines."""

import json
import os

import numpy as np
import pytest

from ascwfbp.solver import (
    Curve,
    Gradient,
    Network,
    Schedule,
    Slice,
    Transfer,
    Workload,
    buckets,
    check_strategy,
    document,
    is_strategy,
    lower_bound,
    simulate,
    solve,
)

NETWORK = Network.linear(1.0, 0.01, 1.5)
WORKLOAD = Workload(
    [Gradient(name, 100, ready) for name, ready in zip("abcd", [1, 1.5, 2.5, 9], strict=True)], 1, 8
)
SCHEDULE = solve(WORKLOAD, NETWORK)


def send(*spans):
    return Schedule([Transfer([Slice("a", *span)]) for span in spans])


def test_curve_is_flat_below_and_keeps_its_slope_above():
    curve = Curve((10, 20, 40), (1.0, 2.0, 3.0))
    assert curve(np.array([0, 15, 40, 80])).tolist() == [1.0, 1.5, 3.0, 5.0]
    assert curve(15) == 1.5 and type(curve(15)) is float
    assert Curve((10,), (2.0,))(1000) == 2.0


def test_two_equal_messages_end_as_the_paper_says():
    job = Workload([Gradient("a", 100, 0), Gradient("b", 100, 0)], 0, 0)
    assert solve(job, NETWORK, "wfbp", lanes=2).step_seconds == pytest.approx(1 + 1.5 * 1)
    assert solve(job, NETWORK, "wfbp").step_seconds == pytest.approx(2 * (1 + 1))
    assert lower_bound(job, NETWORK) == pytest.approx(2.5)


def test_simulates_slices_in_any_order_with_packing_and_update():
    job = Workload([Gradient("a", 200, 1), Gradient("b", 100, 2)], 1, 1, 10, 0.001)
    first = Transfer([Slice("b", 0, 100), Slice("a", 100, 200)])
    timeline = simulate(Schedule([first, Transfer([Slice("a", 0, 100)], 1)]), job, NETWORK)
    times = [(span.start_seconds, span.end_seconds) for span in timeline.transfers]
    assert np.allclose(times, [(2.2, 5.2), (2.2, 5.45)])
    assert timeline.step_seconds == pytest.approx(15.45)


def test_a_cost_per_message_raises_the_bound_once():
    network = Network(0.0, Curve((0,), (0.0,)), Curve((0, 100), (5.0, 6.0)))
    job = Workload([Gradient("a", 100, 0), Gradient("b", 100, 0)], 0, 0)
    assert lower_bound(job, network) == pytest.approx(7) == solve(job, network).step_seconds


@pytest.mark.parametrize(
    ("strategy", "lanes", "groups"),
    [
        ("wfbp", None, "a0 b0 c0 d0"),
        ("wfbp", 3, "a0 b1 c2 d0"),
        ("single", 2, "abcd0"),
        ("buckets", None, "abcd0"),
        ("buckets:0.25kB", 2, "ab0 cd1"),
        ("buckets:1", None, "a0 b0 c0 d0"),
        ("mg-wfbp", None, "ab0 c0 d0"),
        ("asc-wfbp", None, "a0 bc1 d0"),
        ("asc-wfbp", 1, "a0 bc0 d0"),
    ],
)
def test_baselines(strategy, lanes, groups):
    schedule = solve(WORKLOAD, NETWORK, strategy, lanes)
    assert " ".join("".join(t.tensors) + str(t.lane) for t in schedule.transfers) == groups
    assert schedule.lower_bound_seconds <= schedule.step_seconds


def test_buckets_need_no_model():
    schedule = buckets([("a", 5), ("b", 20), ("c", 0), ("d", 10)], 10, lanes=2)
    assert [t.tensors for t in schedule.transfers] == [("a",), ("b",), ("c", "d")]
    assert (schedule.lanes, schedule.gap) == (2, None)
    assert buckets([], 10, 1).transfers == ()


def test_strategy_names():
    assert is_strategy("buckets:oops") and not is_strategy("buckets.json")
    for name in ("buckets:", "buckets:0", "buckets:-1", "buckets:4 parsecs", "buckets:1,5MB"):
        with pytest.raises(ValueError, match="bad size"):
            check_strategy(name)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Gradient("", 1, 0), "non-empty"),
        (lambda: Gradient("a", 1.5, 0), "whole number"),
        (lambda: Gradient("a", True, 0), "whole number"),
        (lambda: Gradient("a", 1, float("nan")), "ready_seconds"),
        (lambda: Workload([Gradient("a", 1, 0)] * 2, 0, 0), "two gradients"),
        (lambda: Workload(WORKLOAD.gradients[::-1], 0, 0), "ready order"),
        (lambda: Workload((), -1, 0), "forward_seconds"),
        (lambda: Curve((1, 1), (1, 2)), "must increase"),
        (lambda: Curve((1, 2), (2, 1)), "must not decrease"),
        (lambda: Curve((), ()), "at least one point"),
        (lambda: Transfer(()), "at least one slice"),
        (lambda: Transfer([Slice("a", 0, 1)], lane=16), "lane"),
        (lambda: Transfer([Slice("a", 0, 1)], collective="gather"), "unknown collective"),
        (lambda: send((0, 4), (6, 8)), "bytes 4 to 6 of 'a' are never sent"),
        (lambda: send((0, 4), (2, 8)), "more than once"),
        (lambda: send((0, 0), (0, 0)), "empty slice"),
        (lambda: simulate(send((0, 100)), WORKLOAD, NETWORK), "never sends 'b'"),
        (lambda: simulate(send((0, 8)), WORKLOAD, NETWORK), "8 bytes in the schedule"),
        (lambda: simulate(send((0, 8)), Workload((), 0, 0), NETWORK), "no gradient 'a'"),
    ],
)
def test_bad_values_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("value", [WORKLOAD, NETWORK, SCHEDULE, Schedule(())])
def test_files_round_trip(tmp_path, value):
    path = tmp_path / "saved.json"
    value.save(path)
    assert type(value).load(path) == value
    assert type(value).from_json("\ufeff" + value.to_json()) == value
    path.write_text(value.to_json(), encoding="utf-16")
    assert type(value).load(path) == value


def edited(**changes):
    return json.dumps(json.loads(SCHEDULE.to_json()) | changes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (NETWORK.to_json(), "not a schedule: its kind is 'network'"),
        (edited(version=5), "upgrade ascwfbp"),
        (SCHEDULE.to_json()[:-9], "truncated"),
        ("[]", "expected a JSON object"),
        pytest.param("[" * 100_000, "not a schedule", id="deep"),
        (edited(colour=1), "unknown field 'colour'"),
        (edited(transfers=[{}]), r"transfers\[0\] lacks the field 'slices'"),
        (edited(transfers=3), "must be a JSON object"),
        (edited(step_seconds="1"), "step_seconds must be a number"),
    ],
)
def test_bad_files_are_explained(tmp_path, text, message):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(ValueError, match=f"bad.json: .*{message}"):
        Schedule.load(tmp_path / "bad.json")


def test_an_oversized_file_is_refused(monkeypatch):
    monkeypatch.setattr(document, "MAX_FILE_BYTES", 10)
    with pytest.raises(ValueError, match="at most"):
        Schedule.from_json(SCHEDULE.to_json())


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "saved.json"
    SCHEDULE.save(path)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"saved\.json"):
        Schedule(()).save(path)
    assert list(tmp_path.iterdir()) == [path] and Schedule.load(path) == SCHEDULE
