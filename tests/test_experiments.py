import csv
import json
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from ascwfbp.tools.processes import CommandError
from ascwfbp.tools.testbed import unshare_command
from experiments import bench, replay, report
from experiments.make_tables import trace_layers
from experiments.trials import Outcome, Record, Trial
from experiments.workloads import Layer, read_layers

LAYERS = [Layer("a", 100, (95, 10)), Layer("b", 0, (1,)), Layer("c", 300, (200,))]


@pytest.fixture
def clock(monkeypatch):
    """A clock for the replay whose every sleep is a millisecond too long."""
    clock = SimpleNamespace(now=0.0)

    def sleep(seconds):
        clock.now += seconds + 1e-3

    fake = SimpleNamespace(perf_counter=lambda: clock.now, sleep=sleep)
    monkeypatch.setattr(replay, "time", fake)
    return clock


@pytest.mark.parametrize(
    ("model", "tensors", "parameters"),
    [
        ("resnet152", 467, 60_192_808),
        ("densenet201", 604, 20_013_928),
        ("inceptionv4", 449, 42_679_816),
        ("bert-base", 199, 109_482_240),
    ],
)
def test_tables_hold_the_whole_model(model, tensors, parameters):
    sizes = [size for layer in read_layers(model) for size in layer.elements]
    assert (len(sizes), sum(sizes)) == (tensors, parameters)


def test_tracing_follows_the_forward_pass_and_keeps_work_between_layers():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.last = nn.Linear(3, 1, bias=False)
            self.first = nn.Linear(2, 3)

        def forward(self, sample):
            return self.last(self.first(sample) @ torch.ones(3, 3))

    layers = trace_layers(Model(), torch.ones(1, 2))
    assert layers == [Layer("first", 12 + 18, (6, 3)), Layer("last", 6, (3,))]


def test_replayed_gradients_arrive_in_order_at_their_times(clock):
    model = replay.Replay(LAYERS, compute_seconds=1.2, scale=0.1, gradient=2.0)
    arrivals = []
    for index, layer in enumerate(model.layers):
        layer.weight0.register_post_accumulate_grad_hook(
            lambda _, index=index: arrivals.append((index, clock.now))
        )
    loss = model(torch.zeros(()))
    assert clock.now == pytest.approx(0.4, abs=2e-3)
    loss.backward()
    assert [index for index, _ in arrivals] == [2, 1, 0]
    assert [when for _, when in arrivals] == pytest.approx([1.0, 1.0, 1.2], abs=2e-3)
    assert [p.grad.tolist() for p in model.parameters()] == [[2.0] * n for n in (10, 1, 1, 20)]


def test_replayed_gradients_are_fresh(clock):
    model = replay.Replay(LAYERS, compute_seconds=1.2, scale=0.1, gradient=2.0)
    model(torch.zeros(())).backward()
    earlier = [parameter.grad.zero_() for parameter in model.parameters()]
    model.zero_grad()
    model(torch.zeros(())).backward()
    assert not any(gradient.any() for gradient in earlier)
    assert all((parameter.grad == 2).all() for parameter in model.parameters())


@pytest.mark.parametrize("hook_seconds", [0.0, 1e-4])
def test_overshoot_is_made_up_and_hooks_are_not(clock, hook_seconds):
    def hook(_):
        clock.now += hook_seconds

    model = replay.Replay(read_layers("densenet201"), 0.219, scale=1e-3, gradient=1.0)
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(hook)
    model(torch.zeros(())).backward()
    assert clock.now == pytest.approx(0.219 + 604 * hook_seconds, abs=1.1e-3)


def test_rounds_rotate_the_peers():
    order = list(bench.interleave(["m", "n"], ["a", "b"], rounds=2))
    assert " ".join(f"{n}{m}{p}" for n, m, p in order) == "1ma 1mb 1na 1nb 2mb 2ma 2nb 2na"


@pytest.mark.parametrize(("mib", "batched"), [(0.25, False), (2.0, True), (16.0, False)])
def test_the_sweep_finds_the_best_settings(mib, batched):
    def measure(trial):
        return abs(trial.bucket_mib - mib) + 0.01 * (trial.batched_copy != batched)

    best = bench.tune_ddp("resnet152", measure)
    assert (best.bucket_mib, best.batched_copy) == (mib, batched)


def test_report():
    times = {
        ("resnet152", "horovod-gloo"): [0.20, 0.20, 0.21],
        ("resnet152", "horovod-mpi"): [0.15, 0.40, 0.40],
        ("resnet152", "best-ddp"): [0.10, 0.11, 0.12],
        ("resnet152", "ours"): [0.09, 0.10, 0.11],
        ("transformer", "horovod-gloo"): [0.90, 0.90, 0.90],
        ("transformer", "horovod-mpi"): [0.80, 0.80, 0.80],
        ("transformer", "best-ddp"): [0.05, 0.05, 0.05],
        ("transformer", "ours"): [0.10, 0.10, 0.10],
    }
    records = [Record(0, Trial("resnet152", "best-ddp", 3, 8.0), Outcome(0.001, 0.0))]
    for (model, peer), rounds in times.items():
        trial = Trial(model, peer, 4, 2.0 if peer == "best-ddp" else None)
        records += [Record(n, trial, Outcome(s, 0.0)) for n, s in enumerate(rounds, 1)]
    text = report.render(records)
    assert text.startswith("CPU replay")
    assert "| ResNet-152 | 200 (200-210) | 400 (150-400) | 110 (100-120) | 100 (90-110) |" in text
    assert "| ResNet-152 | 2.00x | 1.10x (tie) |" in text
    assert "| Transformer (real) | 8.00x | 0.50x |" in text
    assert "| **Geometric mean, with the real job** | 4.00x | 0.74x |" in text
    assert "| ResNet-152 | 2 MiB |" in text


@pytest.mark.parametrize("option", ["--rounds=0", "--steps=-1", "--ddp-bucket-mib=nan"])
def test_bad_options(option, capsys):
    with pytest.raises(SystemExit):
        bench.main([option])
    assert "must be positive" in capsys.readouterr().err


@pytest.mark.horovod
def test_a_short_bench_from_launch_to_table(tmp_path, capsys):
    try:
        unshare_command()
    except CommandError as error:
        pytest.skip(str(error))
    peers = ["horovod-gloo", "best-ddp", "ours"]
    options = ["--models=transformer", "--rounds=1", "--steps=1", "--ddp-bucket-mib=2"]
    assert bench.main([*options, "--peers", *peers, f"--output={tmp_path}"]) == 0

    assert "Over the best DDP" in capsys.readouterr().out
    assert json.loads((tmp_path / "environment.json").read_text())["options"]["peers"] == peers
    with open(tmp_path / "trials.csv") as file:
        horovod, ddp, ours = rows = list(csv.DictReader(file))
    assert [row["peer"] for row in rows] == peers
    assert float(horovod["weight_sum"]) == pytest.approx(float(ddp["weight_sum"]), abs=0.01)
    assert float(ours["predicted_seconds"]) > 0
    assert int(ours["transfers"]) >= 1
