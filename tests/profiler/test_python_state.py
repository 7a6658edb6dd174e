"""What a forward reads and does in Python, and the first values of a model on meta."""

import functools
import itertools
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from parallel.parallel_models import MENAGERIE, TASKS
from torch import nn

import ascwfbp
from ascwfbp.profiler.graph import CaptureError, Inputs, capture
from ascwfbp.profiler.graph.micro_batches import cut
from ascwfbp.spread.checksums import checksum

X = torch.ones(2, 4)
SCALE = 1.0


@dataclass(slots=True)
class Settings:
    scale: float = 1.0


class Layer(nn.Linear):
    shared = 1.0

    def __init__(self, function):
        super().__init__(4, 4)
        self.function, self.settings, self.options = function, Settings(), {"scales": [1.0]}
        self.scale_0, self.array, self.plain, self.kept = 1.0, np.ones(4), torch.ones(4), None

    def forward(self, x):
        return self.function(self, super().forward(x))


READ_AND_CHANGED = {
    "global": (lambda m, y: y * SCALE, lambda m, patch: patch.setitem(globals(), "SCALE", 2.0)),
    "class": (lambda m, y: y * m.shared, lambda m, patch: patch.setattr(Layer, "shared", 2.0)),
    "shadow": (lambda m, y: y * m.shared, lambda m, _: setattr(m, "shared", 2.0)),
    "slot": (lambda m, y: y * m.settings.scale, lambda m, _: setattr(m.settings, "scale", 2.0)),
    "item": (lambda m, y: y * m.options["scales"][-1], lambda m, _: m.options["scales"].append(2)),
    "made name": (
        lambda m, y: y * getattr(m, f"scale_{y.dim() - 2}"),
        lambda m, _: setattr(m, "scale_0", 2),
    ),
    "array": (lambda m, y: y * float(m.array[0]), lambda m, _: m.array.fill(2)),
    "tensor": (lambda m, y: y * m.plain, lambda m, _: m.plain.data.mul_(2)),
}


@pytest.mark.parametrize("name", READ_AND_CHANGED)
def test_a_change_to_what_was_read_outdates_a_capture(name, monkeypatch):
    read, change = READ_AND_CHANGED[name]
    model = Layer(read)
    options, effects = model.options, capture(model, X).effects
    model.unread = random.random()
    assert not effects and not effects.outdated_by() and model.options is options
    change(model, monkeypatch)
    assert effects.outdated_by()


def test_writes_and_draws_wait_for_a_real_call():
    def forward(model, y):
        model.scale_0 += 1
        model.plain += 1
        return y * generator.random() * np.random.rand()

    generator, model = np.random.default_rng(0), Layer(forward)
    np.random.seed(0)
    expected = np.random.default_rng(0).random(2)[1], np.random.RandomState(0).rand(2)[1]
    capture(model, X)
    assert model.scale_0 == 1 and model.plain.eq(1).all()
    assert capture(model, X).effects.perform() and model.scale_0 == 2
    assert (generator.random(), np.random.rand()) == expected


@pytest.mark.parametrize("draw", [lambda: np.random.default_rng().random(), None])
def test_what_cannot_be_taken_back_is_never_repeated(draw):
    numbers = itertools.count()
    model = Layer(lambda m, y: y * (draw() if draw else next(numbers)))
    assert capture(model, X).effects.outdated_by()


def test_a_cache_gets_its_value_and_a_stored_activation_raises():
    def forward(model, y):
        if model.kept is None:
            model.kept = torch.arange(4).type_as(y)
        model.options["last"] = model.last = y.mean()
        return y * model.kept

    model = Layer(forward)
    assert capture(model, X).effects.perform() and model.kept.tolist() == [0, 1, 2, 3]
    for stored in (model.last, model.options["last"]):
        with pytest.raises(RuntimeError, match=r"stores a tensor in model.*last.*Return it"):
            stored + 1
    effects = capture(model, X).effects
    assert not effects.perform() and not effects.outdated_by()


def test_a_hook_that_makes_a_weight_settles():
    with pytest.warns(FutureWarning):
        model = nn.utils.weight_norm(nn.Linear(4, 4))
    assert [bool(capture(model, X).effects.perform()) for _ in range(2)] == [True, False]


@pytest.mark.parametrize("task", [TASKS["bert"], TASKS["gpt2"], MENAGERIE])
def test_usual_models_are_captured_once(task):
    effects = capture(task.model(), task.data(0)[0]).effects
    assert not effects and not effects.outdated_by()


def test_hooks_on_activations_are_refused():
    with pytest.raises(CaptureError, match="hook on a tensor"):
        capture(Layer(lambda m, y: (y.register_hook(torch.neg), y)[1]), X)
    (model := nn.Linear(4, 4)).register_full_backward_hook(lambda *_: None)
    with pytest.raises(CaptureError, match="backward hook"):
        capture(model, X)


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (lambda y: y.square().mean().sqrt(), "needs a sum over the whole batch"),
        (lambda y: (y - y.mean(0)).square().sum(), "may mix the rows"),
        (lambda y: y.softmax(0).sum(), "may mix the rows"),
        (lambda y: y.sum(1), "not one number"),
    ],
)
def test_rows_that_depend_on_each_other_are_not_cut(loss_fn, message):
    captured = capture(nn.Linear(4, 4), Inputs.read(X).with_loss(loss_fn, ()))
    with pytest.raises(CaptureError, match=message):
        cut(captured, 2)


def test_a_parents_rules_reach_a_model_on_meta():
    from transformers import T5Config, T5Model

    config = T5Config(vocab_size=128, d_model=64, d_kv=16, d_ff=128, num_layers=1, num_heads=4)
    with torch.device("meta"):
        empty = T5Model(config)
    ids = torch.ones(2, 4, dtype=torch.int64)
    inputs = {"input_ids": ids, "decoder_input_ids": ids}
    model = ascwfbp.parallelize(empty, inputs)
    found = model.full_state_dict()
    for name, expected in T5Model(config).state_dict().items():
        assert found[name].std() == pytest.approx(expected.std().item(), rel=0.25), name
    assert model(**inputs).last_hidden_state.isfinite().all()


@pytest.mark.parametrize("name", ["weight", "mask"])
def test_a_value_that_only_the_constructor_knows_must_be_loaded(name):
    def build():
        model = nn.Linear(4, 4)
        if name == "weight":
            nn.init.zeros_(model.weight)
        else:
            model.register_buffer("mask", torch.ones(4, dtype=torch.bool))
        return model

    with torch.device("meta"):
        empty = build()
    model = ascwfbp.parallelize(empty, X)
    with pytest.raises(ValueError, match=rf"'{name}' was built on the meta device.*init="):
        model(X)
    model.load_state_dict((plain := build()).state_dict())
    assert torch.equal(model(X), plain(X))


@pytest.mark.parametrize("rows", [4, 4096])
def test_a_checksum_sees_order_and_single_bits_but_not_strides(rows):
    x = torch.randn(rows, 33, dtype=torch.float32)
    nudged = x.clone()
    nudged[rows // 2, 7] = nudged[rows // 2, 7].nextafter(torch.tensor(9.0))
    assert len(set(map(checksum, (x, nudged, x.flip(0), x.roll(1, 1), -x)))) == 5
    assert checksum(x) == checksum(x.T.contiguous().T) and checksum(x[1:]) == checksum(x[1:] + 0)


def test_a_cached_function_keeps_no_traced_tensor():
    table = functools.cache(lambda length: torch.arange(length) / 2)
    capture(Layer(lambda m, y: y + table(y.shape[1])), X)
    assert table(4).tolist() == [0, 0.5, 1, 1.5]
