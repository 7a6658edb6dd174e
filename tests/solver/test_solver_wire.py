"""The choice of formats, against arithmetic."""

import json
from dataclasses import replace

import pytest

from ascwfbp.commands.cli import main
from ascwfbp.solver import CodecCost, Gradient, Network, Schedule, Workload, simulate, solve
from ascwfbp.solver.shortlist import sharded, shortlist
from ascwfbp.solver.wire import WIRES, in_format, sent_bytes, with_wire

# Forward takes 0.1 s and backward 0.2 s, for 100 MB of gradients.
LAYERS = [Gradient(f"layer{i}", 10**7, 0.1 + (i + 1) / 50) for i in range(10)]
SHARES = {"lossless": 0.9, "bf16": 0.5, "int8": 0.25, "int4": 0.125}
JOB = Workload(LAYERS, 0.1, 0.2, codecs=[CodecCost(*pair) for pair in SHARES.items()])


def link(seconds):
    """On which all the gradients take so long."""
    return replace(Network.linear(0, seconds / 1e8, 2), ranks=4)


def planned(wire, seconds, job=JOB):
    return with_wire(lambda *given: [solve(*given, "wfbp")], job, link(seconds), wire)[0]


@pytest.mark.parametrize("wire", ["bf16", "int8", "int4"])
def test_a_fixed_format_is_used_on_any_link_and_costs_its_share(wire):
    assert planned(wire, 1e-6).formats == {wire: 10}
    slow = planned(wire, 80)
    assert slow.step_seconds == pytest.approx(0.12 + 80 * SHARES[wire], rel=0.002)
    assert slow.lower_bound_seconds == pytest.approx(0.12 + 80 * SHARES[wire], rel=0.001)
    assert sent_bytes(slow, JOB) == 1e8 * SHARES[wire]


@pytest.mark.parametrize("wire", ["exact", "auto"])
def test_nothing_is_coded_on_a_fast_link(wire):
    assert planned(wire, 0.02).formats == {}


def test_exact_codes_without_loss_but_only_if_that_was_measured_and_pays():
    assert planned("exact", 2).formats == {"lossless": 10}
    assert planned("exact", 2, replace(JOB, codecs=None)).formats == {}
    costly = replace(JOB, codecs=[CodecCost("lossless", 0.9, seconds_per_byte=1e-8)])
    assert planned("exact", 2, costly).formats == {}


@pytest.mark.parametrize("seconds", [0.1, 0.2, 0.3, 0.5, 0.8, 2, 20])
def test_auto_is_as_exact_as_two_percent_allow_and_never_below_eight_bits(seconds):
    found, ladder = planned("auto", seconds), ["lossless", "bf16", "int8"]
    limit = 1.02 * planned("int8", seconds).step_seconds
    assert found.step_seconds <= limit and "int4" not in found.formats
    for number, transfer in enumerate(found.transfers):
        for wider in ladder[: ladder.index(transfer.wire or "lossless")]:
            tried = in_format(found, wider, numbers=[number])
            assert simulate(tried, JOB, link(seconds)).step_seconds > limit


def test_auto_mixes_formats_where_compute_hides_some_groups():
    assert len(planned("auto", 0.5).formats) > 1


def test_a_small_gain_is_raced_against_plain_rivals():
    def plans(*given):
        options = {"max_lanes": 3, "overlap": False, "shard": False, "budget_seconds": 0.1}
        return shortlist(*given, "optimal", None, **options)

    first, *rest = with_wire(plans, JOB, link(2), "exact")
    assert first.formats and len(rest) <= 3 and not rest[-1].formats
    assert all(plan.formats for plan in with_wire(plans, JOB, link(2), "auto"))


def test_rows_keep_their_size_and_weights_their_bits():
    table = Gradient("table", 10**8, LAYERS[-1].ready_seconds, touched_bytes=10**6)
    job = replace(JOB, gradients=[*LAYERS, table])
    (found,) = with_wire(lambda *given: [solve(*given)], job, link(8), "int8")
    assert [(t.sent_bytes, t.wire) for t in found.transfers if t.is_rows] == [(10**6, None)]
    split = in_format(sharded(solve(JOB, link(80), "single")), "int8")
    assert simulate(split, JOB, link(80)).step_seconds == pytest.approx(0.3 + 10 + 40, rel=0.001)
    assert sent_bytes(split, JOB) == 1e8 * (0.25 + 1) / 2


def test_only_files_that_need_the_new_versions_have_them():
    coded = planned("int8", 2)
    assert (coded.format_version, in_format(coded, None).format_version) == (4, 1)
    assert Schedule.from_json(coded.to_json()) == coded
    assert JOB.format_version == 3 and Workload.from_json(JOB.to_json()) == JOB
    with pytest.raises(ValueError, match="unknown wire 'int2': use lossless, bf16"):
        Schedule.from_json(coded.to_json().replace("int8", "int2"))
    with pytest.raises(ValueError, match="share of bf16 must be at least"):
        Workload.from_json(JOB.to_json().replace('"share": 0.5', '"share": 0'))


@pytest.mark.parametrize("wire", WIRES)
def test_the_plan_command_shows_each_groups_format(wire, tmp_path, capsys):
    JOB.save(tmp_path / "job.json")
    slow = ["--latency", "1ms", "--per-byte", "200ns"]
    assert main(["plan", str(tmp_path / "job.json"), *slow, "--wire", wire, "--json"]) == 0
    formats = {group["wire"] for group in json.loads(capsys.readouterr().out)["groups"]}
    assert formats == {{"exact": "lossless", "auto": "int8"}.get(wire, wire)}
