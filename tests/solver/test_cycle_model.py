"""The simulated cycle and its bounds on cases worked by hand, the format, and `split_large`."""

import json
import random
from dataclasses import astuple, replace

import pytest

from ascwfbp.solver import (
    Gradient,
    Network,
    Schedule,
    Slice,
    Transfer,
    Workload,
    cycle_lower_bound,
    simulate,
    split_large,
)

# 100 bytes hold the link for 1 s, after a start-up of 1 s.
NETWORK = Network.linear(1.0, 0.01, 2)
JOB = Workload([Gradient("head", 400, 5, 3), Gradient("stem", 100, 6, 0)], 4, 2, 5)
HEAD, STEM = Slice("head", 0, 400), Slice("stem", 0, 100)


def spans(values):
    return [pytest.approx(astuple(span)) for span in values]


def forward(*slices, lane=0):
    return Transfer(slices, lane, needed_at="forward")


def sharded(needed_at):
    parts = enumerate([HEAD, STEM])
    return Schedule([Transfer([p], i, "reduce_scatter", needed_at=needed_at) for i, p in parts])


def test_a_plain_step_waits_after_backward():
    timeline = simulate(Schedule([Transfer([HEAD]), Transfer([STEM], 1)]), JOB, NETWORK)
    assert (timeline.step_seconds, timeline.waits, timeline.gathers) == (16, ((6, 11),), ())
    assert (timeline.backward_start_seconds, timeline.backward_end_seconds) == (4, 6)


def test_the_forward_waits_for_a_deferred_transfer():
    # After backward: 2 s for the stem and 1 to update it. The head comes 3 s into the forward.
    schedule = Schedule([Transfer([STEM]), forward(HEAD)])
    timeline = simulate(schedule, JOB, NETWORK)
    assert timeline.step_seconds == pytest.approx(14)
    assert (timeline.backward_start_seconds, timeline.backward_end_seconds) == (9, 11)
    assert spans(timeline.transfers) == [(11, 11, 13), (10, 13, 18)]
    assert timeline.waits == ((3, 4), (11, 13))


def test_a_blocked_thread_updates_what_has_arrived():
    job = replace(JOB, gradients=[Gradient("head", 400, 5, 3), Gradient("stem", 400, 6, 0)])
    schedule = Schedule([forward(HEAD), forward(Slice("stem", 0, 400))])
    timeline = simulate(schedule, job, NETWORK)
    # The head arrives at 10 and is updated by 12.5. The stem arrives at 15.
    assert timeline.step_seconds == pytest.approx(17.5)
    assert timeline.waits == ((0, 3), (5.5, 8), (16.5, 17.5))


def test_a_split_tensor_is_updated_when_all_of_it_is_in():
    job = Workload([Gradient("a", 400, 1)], 0, 1, 8)
    schedule = Schedule([forward(Slice("a", 0, 200)), forward(Slice("a", 200, 400))])
    assert simulate(schedule, job, NETWORK).step_seconds == pytest.approx(1 + 3 + 3 + 8)


def test_no_update_starts_before_the_agreement():
    job = Workload([Gradient("a", 100, 1, 1)], 1, 9, 2)
    assert simulate(Schedule([forward(Slice("a", 0, 100))]), job, NETWORK).step_seconds == 13


def test_a_sharded_step_gathers_in_reverse():
    timeline = simulate(sharded("step"), JOB, NETWORK)
    assert spans(timeline.transfers) == [(5, 5, 8), (6, 6, 8.5)]
    assert spans(timeline.gathers) == [(11, 11, 14), (9, 9, 10.5)]
    assert (timeline.step_seconds, timeline.waits) == (14, ((6, 8.5), (11, 14)))
    assert simulate(sharded("step"), JOB, replace(NETWORK, ranks=5)).step_seconds == 12.5


def test_the_forward_hides_a_gather():
    timeline = simulate(sharded("forward"), JOB, NETWORK)
    assert (timeline.step_seconds, timeline.waits) == (11, ((6, 8.5),))


@pytest.mark.parametrize(
    ("gradients", "update", "bound"),
    [
        ([("a", 10, 4, 4)], 3, 13),  # Compute and the update.
        ([("a", 2000, 4, 3)], 0, 4 + 1 + 20 - 3),  # The link.
        ([("a", 100, 4, 3), ("b", 400, 10, 0)], 5, 10 + 1 + 4 + 4),  # The first weight needed.
        ([("a", 400, 10, 4), ("b", 400, 10, 0)], 8, 10 + 1 + 4 + 8),  # Nothing else to update.
    ],
)
def test_what_the_bound_counts(gradients, update, bound):
    job = Workload([Gradient(*fields) for fields in gradients], 4, 6, update)
    assert cycle_lower_bound(job, NETWORK) == pytest.approx(bound)


MIXED = Schedule([Transfer([HEAD], collective="reduce_scatter"), Transfer([STEM])])
ROWS = Schedule([Transfer([HEAD], collective="rows", sent_bytes=50), Transfer([STEM])])


@pytest.mark.parametrize(
    ("value", "version", "newest"),
    [
        (JOB, 1, 3),
        (NETWORK, 1, 2),
        (Schedule([forward(HEAD)]), 2, 4),
        (sharded("step"), 2, 4),
        (MIXED, 3, 4),
        (ROWS, 3, 4),
    ],
)
def test_only_the_new_values_need_a_new_version(value, version, newest):
    fields = json.loads(value.to_json())
    assert fields["version"] == version
    assert ("sent_bytes" in value.to_json()) == (value is ROWS)
    assert type(value).from_json(value.to_json()) == value
    with pytest.raises(ValueError, match=f"reads up to {newest}: upgrade"):
        type(value).from_json(json.dumps(fields | {"version": newest + 1}))


def test_in_a_mixed_schedule_only_the_scattered_groups_are_gathered():
    timeline = simulate(MIXED, JOB, NETWORK)
    assert spans(timeline.transfers) == [(5, 5, 8), (6, 8, 10)]
    assert spans(timeline.gathers) == [(13, 13, 16), (11, 11, 11)]
    assert timeline.step_seconds == 16


@pytest.mark.parametrize(("ranks", "end"), [(2, 6.5), (8, 8)])
def test_rows_cost_what_all_ranks_send_and_not_their_size(ranks, end):
    timeline = simulate(ROWS, JOB, replace(NETWORK, ranks=ranks))
    assert spans(timeline.transfers)[0] == (5, 5, end)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [Transfer([HEAD, STEM], collective="rows")], "one slice"),
        (lambda: [Transfer([HEAD], collective="rows", needed_at="forward")], "needed at 'step'"),
        (lambda: [Transfer([HEAD], sent_bytes=4)], "sent_bytes is for rows"),
        (lambda: [Transfer([HEAD], collective="rows", sent_bytes=-1)], "sent_bytes must be"),
        (lambda: [ROWS.transfers[0], Transfer([Slice("head", 400, 800)])], "cannot be cut"),
    ],
)
def test_bad_rows_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        Schedule(make())


def test_split_large_cuts_evenly_and_deals_the_lanes():
    whole = Schedule([Transfer([STEM]), forward(Slice("a", 0, 960))], "overlap", 2.0, 1.0)
    parts = [forward(Slice("a", 320 * i, 320 * (i + 1)), lane=(i + 1) % 2) for i in range(3)]
    assert split_large(whole, 400, 2) == Schedule([Transfer([STEM]), *parts], "overlap")
    assert split_large(whole, 960, 1) == whole


def test_split_large_prefers_the_edge_of_a_tensor():
    whole = Schedule([Transfer([Slice("a", 0, 1100), Slice("b", 0, 900)])])
    assert [t.tensors for t in split_large(whole, 1200, 2).transfers] == [("a",), ("b",)]


def test_split_large_keeps_every_byte_in_order():
    for seed in range(100):
        rng = random.Random(seed)
        sizes = rng.choices([0, 1, 4, 100, 1024, 5003], k=rng.randint(1, 9))
        slices = [Slice(f"g{i}", 0, size) for i, size in enumerate(sizes)]
        whole = Schedule([Transfer(slices, 3, "reduce_scatter", needed_at="forward")])
        first = rng.choice([16, 50, 1000, rng.randint(200, 6000)])
        for limit in (first, max(first // 2, 16)):
            count = sum(-(-t.bytes // (limit - limit % 16)) or 1 for t in whole.transfers)
            whole = split_large(whole, limit, 3)
            assert list(whole.tensor_bytes.items()) == [(s.tensor, s.bytes) for s in slices], seed
            assert len(whole.transfers) <= count * 1.25 + len(sizes), seed
            for index, transfer in enumerate(whole.transfers):
                assert transfer.bytes <= limit, seed
                assert astuple(transfer)[1:5] == (index % 3, "reduce_scatter", "auto", "forward")
                assert all(part.start_byte % 16 == 0 for part in transfer.slices), seed


@pytest.mark.parametrize(
    ("max_bytes", "lanes", "message"),
    [(0, 1, "max_bytes must be"), (100, 1, "give at least 244141"), (10**9, 0, "lanes must be")],
)
def test_split_large_refuses_bad_limits(max_bytes, lanes, message):
    with pytest.raises(ValueError, match=message):
        split_large(Schedule([Transfer([Slice("a", 0, 10**9)])]), max_bytes, lanes)
