"""A capture tells which models may run their samples apart, and which modules are blocks."""

import peft
import pytest
import torch
from parallel.zoo import ZOO
from torch import nn
from torch.nn import functional

from ascwfbp.profiler.graph import capture, samples

ROWS = 6


class Ending(nn.Module):
    def __init__(self, end):
        super().__init__()
        self.layer, self.end = nn.Linear(4, 4), end
        self.register_buffer("table", torch.ones(50, 4))

    def forward(self, x, labels):
        return self.end(self, self.layer(x), labels)


def mixer_of(end):
    model, inputs = Ending(end), (torch.ones(ROWS, 4), torch.ones(ROWS, dtype=torch.int64))
    captured = capture(model, inputs)
    larger = capture(model, inputs, 2).code
    return captured.graph.mixer or samples.scaled_by_the_batch(captured.code, larger)


@pytest.mark.parametrize(
    "end",
    [
        lambda m, y, t: functional.cross_entropy(y, t) + m.layer.weight.norm(),
        lambda m, y, t: functional.mse_loss(y, torch.zeros_like(y)),
        lambda m, y, t: y[torch.arange(len(y)), t],
        lambda m, y, t: functional.dropout(y) * torch.rand(len(y), 1),
        lambda m, y, t: (y + torch.ones(len(y), 4)).softmax(1).T,
    ],
)
def test_these_keep_samples_apart(end):
    assert mixer_of(end) == ""


@pytest.mark.parametrize(
    "end",
    [
        lambda m, y, t: y.mean(),
        lambda m, y, t: y.softmax(0),
        lambda m, y, t: y @ y.T,
        lambda m, y, t: y[t],
        lambda m, y, t: y.roll(1, 0),
        lambda m, y, t: y[0],
        lambda m, y, t: y + torch.randn(4),
        lambda m, y, t: torch.cat([y, y]),
        lambda m, y, t: torch.cdist(y, y),
        lambda m, y, t: y * len(y),
        lambda m, y, t: y + m.table[: len(y)],
        lambda m, y, t: y + torch.arange(len(y))[:, None],
        lambda m, y, t: y[torch.arange(len(y)).flip(0), t],
        lambda m, y, t: (y, torch.arange(len(y))),
        lambda m, y, t: functional.cross_entropy(y, t, reduction="sum"),
        lambda m, y, t: functional.batch_norm(y, None, None, training=True),
    ],
)
def test_these_do_not(end):
    assert mixer_of(end)


@pytest.mark.parametrize(
    ("name", "blocks"),
    [
        ("llama", ("model.embed_tokens", "model.layers.0", "model.layers.1", "lm_head")),
        ("qwen2", ("model.layers.0", "model.layers.1")),
    ],
)
def test_layers_are_blocks_and_a_tied_table_is_not(name, blocks):
    graph = capture(ZOO[name].model(), ZOO[name].data(0)[0]).graph
    assert graph.blocks == blocks
    assert graph.repeats_safely and not (graph.mixer or graph.checkpoints)


def test_a_refusal_names_the_module():
    branching = Ending(lambda m, y, t: y if y.sum() > 0 else -y)
    model = Ending(lambda m, y, t: m.inner(y, t))
    model.inner = branching
    with pytest.raises(ValueError, match=r"could not be captured in inner \("):
        capture(model, (torch.ones(2, 4), torch.ones(2)))


def test_a_decoder_under_peft_returns_no_cache():
    model = peft.get_peft_model(ZOO["llama"].model(), peft.LoraConfig(task_type="CAUSAL_LM"))
    trained = [
        v.name for v in capture(model, ZOO["llama"].data(0)[0]).graph.parameters if v.needs_grad
    ]
    assert trained and all("lora" in name for name in trained)
