from types import SimpleNamespace

import pytest
import torch
from torch import nn

from experiments.make_tables import trace_layers
from experiments.workloads import replay
from experiments.workloads.catalog import Layer, read_layers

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
