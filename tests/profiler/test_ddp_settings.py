"""The DDP settings that `ascwfbp plan` prints make real DDP build the planned buckets."""

import inspect
import json
import re
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import launching
import pytest
from format_samples import seeded
from hypothesis import given
from hypothesis import strategies as st

from ascwfbp.commands.cli import main
from ascwfbp.commands.plan import stock_ddp
from ascwfbp.profiler.formats import read_layers
from ascwfbp.solver import Gradient, Network, Workload, buckets, solve

WIDTHS = [30, 7, 300, 501, 640, 333, 900, 1100, 700, 2100, 3300, 90]


def groups(schedule):
    return [list(transfer.tensors) for transfer in schedule.transfers]


def test_real_ddp_builds_the_planned_buckets(tmp_path, capsys):
    from torch.nn.parallel import DistributedDataParallel

    if "bucket_cap_mb_list" not in inspect.signature(DistributedDataParallel).parameters:
        pytest.skip("this torch has no bucket_cap_mb_list")
    shapes = list(enumerate(pairwise(WIDTHS)))
    tables = {
        "tensors": [f"{i}.weight,{4 * a * b},0\n{i}.bias,{4 * b},6\n" for i, (a, b) in shapes],
        "layers": [f"{i},{4 * a * b + 4 * b},6\n" for i, (a, b) in shapes],
    }
    settings, expected = [], []
    for name, rows in tables.items():
        path = tmp_path / f"{name}.csv"
        path.write_text("name,bytes,backward_ms\n" + "".join(rows))
        assert main(["plan", str(path), "--latency", "2ms", "--per-byte", "1ns"]) == 0
        printed = re.search(r"bucket_cap_mb_list=(\[.*?\])", capsys.readouterr().out, re.DOTALL)
        settings.append({"bucket_cap_mb_list": json.loads(printed[1])})
        expected.append(groups(solve(read_layers(path), Network.linear(2e-3, 1e-9, 1.5), lanes=1)))
        assert len(expected[-1]) > 2
    expected[1] = [[f"{i}.{p}" for i in group for p in ("bias", "weight")] for group in expected[1]]
    for options, caps in (({}, stock_ddp.DEFAULT_CAPS_MB), ({"bucket_cap_mb": 3}, [3])):
        settings.append(options)
        expected.append(groups(stock_ddp.buckets(read_layers(tmp_path / "tensors.csv"), caps)))

    script = Path(__file__).with_name("ddp_buckets.py")
    command = launching.command("torchrun", 2, script, json.dumps([WIDTHS, settings]))
    outcome = launching.run(command, tmp_path)
    assert outcome.status == 0, outcome.output
    for rank in range(2):
        assert json.loads((tmp_path / f"buckets.{rank}.json").read_text()) == expected


@seeded
@given(st.lists(st.integers(1, 9) | st.integers(1, 10**10), min_size=1), st.integers(1, 10**10))
def test_caps_reproduce_any_grouping(sizes, limit):
    workload = Workload(tuple(Gradient(str(i), size, 0) for i, size in enumerate(sizes)), 0, 0)
    plan = buckets([(g.name, g.bytes) for g in workload.gradients], limit, 1)
    assert groups(stock_ddp.buckets(workload, stock_ddp.caps_for(plan))) == groups(plan)


@seeded
@given(st.lists(st.integers(10**3, 10**8), min_size=1, max_size=12))
def test_the_list_is_no_slower_than_one_cap_although_ddp_does_not_reduce_by_hosts(sizes):
    gradients = tuple(Gradient(str(i), size, 0.05 * i) for i, size in enumerate(sizes))
    ring = replace(Network.linear(0.05, 3e-8, 2), ranks=4)
    network = ring.with_hosts(2, Network.linear(1e-4, 1e-9, 2))
    found = stock_ddp.nearest_settings(Workload(gradients, 0, 0.05 * len(sizes)), network)
    assert found.with_list.step_seconds <= found.with_cap.step_seconds + 1e-9
