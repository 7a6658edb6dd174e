"""`ascwfbp.compile` in one process. Inductor itself runs in test_compiled_ranks.py."""

import copy
import gc
import inspect
import pickle
import subprocess
import sys
import weakref
from unittest import mock

import pytest
import torch
from fusion_models import Cnn, Pointwise, Transformer, cut_at_random, mlp, without_inductor
from torch import nn

import ascwfbp
from ascwfbp.compiler import torch_private
from ascwfbp.compiler.choice import Cut, Fusion


@pytest.fixture(autouse=True)
def calls():
    torch.manual_seed(0)
    with without_inductor() as log:
        yield log


def pair(make, seed=0):
    """A compiled model that has been cut, and its eager twin."""
    eager = make()
    model = ascwfbp.compile(copy.deepcopy(eager))
    assert_same_gradients(model, eager)
    cut_at_random(model, seed)
    return model, eager


def assert_same_gradients(model, eager, rows=8, run=lambda m, x: m(x).square().sum().backward()):
    x, found = torch.randn(rows, 8), []
    for one in (model, eager):
        one.zero_grad()
        given = x.clone().requires_grad_()
        torch.manual_seed(1)
        result = run(one, given)
        found.append([result, given.grad, [p.grad for p in one.parameters()], list(one.buffers())])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("make", [Transformer, Cnn, Pointwise])
def test_any_regions_give_eager_gradients(make, calls):
    model, eager = pair(make)
    recomputed = []
    for seed in range(4):
        (cut,) = cut_at_random(model, seed)
        recomputed += cut.recomputed
        calls.clear()
        assert_same_gradients(model, eager)
        assert calls == ["forward"] + ["region"] * len(cut.operators)
    assert recomputed


def test_a_recomputed_operator_is_in_several_regions_and_leaves_none():
    model, _ = pair(Pointwise)
    (cut,), (graph,) = model.forward.backend.cuts, model.forward.backend.graphs
    pieces = [piece for piece, _ in graph.program.regions]
    assert cut.recomputed
    for name in cut.recomputed:
        assert sum(name in [node.name for node in piece.nodes] for piece in pieces) > 1
        assert not any(node.name == name for piece in pieces for node in piece.writes)


def test_gradients_arrive_as_their_region_ends(calls):
    model, _ = pair(mlp)
    for name, parameter in model.named_parameters():
        parameter.register_post_accumulate_grad_hook(lambda _, name=name: calls.append(name))
    loss = model(torch.randn(8, 8, requires_grad=True)).sum()
    calls.clear()
    loss.backward()
    bursts = [sorted(burst.split()) for burst in " ".join(calls).split("region")]
    assert bursts == [[], *map(sorted, model.forward.backend.cuts[0].gradients)]


def test_a_changing_batch_size_keeps_its_regions(calls):
    model, eager = pair(Transformer)
    for rows in (12, 16, 20):
        calls.clear()
        assert_same_gradients(model, eager, rows)
        assert calls.count("region") > 1
    assert len(model.forward.backend.graphs) == 2


def test_dropout_and_evaluation(calls):
    with torch._inductor.config.patch(fallback_random=True):  # Then the masks are eager's.
        model, eager = pair(lambda: mlp(nn.Dropout(0.3)))
        assert_same_gradients(model, eager)
    assert "region" in calls
    x = torch.randn(8, 8, requires_grad=True)
    assert not torch.equal(model(x), model(x))
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(x), eager.eval()(x))


def test_autograd_keeps_its_meaning(calls):
    model, eager = pair(mlp)

    def some_gradients(one, x):
        return torch.autograd.grad(one(x).sum(), [one[0][0].weight, x])

    def only_some_inputs(one, x):
        one(x).sum().backward(inputs=[one[2][0].bias])

    def two_forwards(one, x):
        (one(x) * one(x * 2 - x.detach())).sum().backward()

    def with_a_hook(one, x):
        with one[1][0].weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1)):
            one(x).sum().backward()

    for run in (some_gradients, only_some_inputs, two_forwards, with_a_hook):
        calls.clear()
        assert_same_gradients(model, eager, run=run)
        assert "region" in calls


def test_a_retained_graph_and_double_backward():
    def twice(one, x):
        loss = one(x).sum()
        loss.backward(retain_graph=True)
        loss.backward()

    with torch._functorch.config.patch(donated_buffer=False):
        model, eager = pair(mlp)
        assert_same_gradients(model, eager, run=twice)
        x = torch.randn(8, 8, requires_grad=True)
        (gradient,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="does not support double backward"):
        (gradient.sum() + x.sum()).backward()


def test_the_regions_may_change_between_forward_and_backward():
    model, eager = pair(mlp)
    for change in (
        lambda: cut_at_random(model, 7),
        lambda: model.forward.backend.start_profile({}),
    ):

        def run(one, x, change=change):
            loss = one(x).sum()
            change()
            loss.backward()

        assert_same_gradients(model, eager, run=run)


class Shifted(nn.Module):
    """The shift's gradient is in the memory of a result that later regions read."""

    def __init__(self):
        super().__init__()
        self.before, self.shift, self.after = mlp(), nn.Parameter(torch.zeros(64)), mlp()

    def forward(self, x):
        return self.after(self.before(x) + self.shift.view(8, 8))


def test_changing_an_early_gradient_does_not_reach_later_regions():
    def clear(parameter):
        parameter.grad.zero_()

    model, eager = pair(Shifted)
    cut_at_random(model, 0, moves=0)
    model.shift.register_post_accumulate_grad_hook(clear)
    eager.shift.register_hook(torch.zeros_like)
    assert_same_gradients(model, eager)


def test_a_graph_that_changes_its_input_stays_whole(calls):
    def run(one, x):
        hidden = x * 1
        (one(hidden).sum() + hidden.square().sum()).backward()

    eager = nn.Sequential(nn.ReLU(inplace=True), mlp())
    model = ascwfbp.compile(copy.deepcopy(eager))
    assert_same_gradients(model, eager, run=run)
    assert cut_at_random(model, 0) == []
    assert calls == ["forward", "backward"]


def test_it_stays_the_same_module(calls):
    plain = mlp()
    keys, x = list(plain.state_dict()), torch.randn(8, 8)
    expected = plain(x)
    model = ascwfbp.compile(plain)
    optimizer = ascwfbp.Optimizer(torch.optim.SGD(plain.parameters(), 0.0))
    for _ in range(10):
        model(x).sum().backward()
        optimizer.step()
    assert calls == ["forward", "backward"] * 10 and optimizer.fusion is None
    assert model is plain and list(model.state_dict()) == keys
    assert list(inspect.signature(model.forward).parameters) == ["input"]
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    nn.init.zeros_(model[0][0].weight)
    for other in copies:
        calls.clear()
        torch.testing.assert_close(other(x), expected)
        assert calls == ["forward"]
    torch.testing.assert_close(torch.compile(copies[0], backend="eager")(x), expected)


def test_a_dropped_model_is_freed():
    model, _ = pair(mlp)
    weight = weakref.ref(model[0][0].weight)
    del model
    gc.collect()
    assert weight() is None


def test_a_bad_input_raises_as_in_eager_and_the_model_stays_compiled(calls):
    model = ascwfbp.compile(mlp())
    with pytest.raises(RuntimeError, match="mat1 and mat2 shapes cannot be multiplied"):
        model(torch.randn(8, 7))
    model(torch.randn(8, 8))
    assert calls == ["forward"]


def test_a_failure_in_tracing_falls_back_to_eager(calls):
    eager = mlp()
    model = ascwfbp.compile(copy.deepcopy(eager))
    with (
        mock.patch.object(torch_private, "compile_with", side_effect=KeyError("lost")),
        pytest.warns(UserWarning, match="compile failed.*lost.*eager mode"),
    ):
        assert_same_gradients(model, eager)
    assert_same_gradients(model, eager)
    assert calls == []


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: torch.relu, {}, "Expected an unscripted nn.Module"),
        (lambda: torch.compile(mlp()), {}, "compiled already"),
        (lambda: ascwfbp.compile(mlp()), {}, "compiled already"),
        (mlp, {"search_seconds": 0}, "search_seconds is 0"),
        (mlp, {"search_seconds": "1"}, "search_seconds is '1'"),
        (mlp, {"dynamic": "yes"}, "dynamic is 'yes'"),
        (mlp, {"estimator": "oracle"}, "oracle"),
    ],
)
def test_bad_arguments_are_refused(make, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ascwfbp.compile(make(), **options)


def test_many_models_of_one_class_are_all_compiled(calls):
    count = torch._dynamo.config.recompile_limit + 2
    for model in [ascwfbp.compile(nn.Linear(8, 8)) for _ in range(count)]:
        model(torch.ones(2, 8))
    assert calls.count("forward") == count


def test_the_optimizer_does_not_load_inductor():
    code = "import sys; from ascwfbp import Optimizer; "
    code += "sys.exit('torch._inductor.compile_fx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0


def test_regions_that_would_need_a_new_guard_are_not_used(calls):
    def specialise(module, inputs, **options):
        bool(next(size for size in inputs if isinstance(size, torch.SymInt)) < 100)
        return compile_pass(module, inputs, **options)

    eager, compile_pass = mlp(), torch_private.compile_pass
    model = ascwfbp.compile(copy.deepcopy(eager), dynamic=True)
    assert_same_gradients(model, eager, 12)
    with mock.patch.object(torch_private, "compile_pass", specialise):
        cut_at_random(model, 0)
    assert_same_gradients(model, eager, 200)
    assert calls == ["forward", "backward"] * 2


def test_cuts_reorder_gradients_only_within_their_graphs():
    cuts = Cut("a", [], [], [["y"], ["x"]]), Cut("b", [], [], [["w"], ["v"]])
    assert Fusion(cuts, 0, 0, 0, False).reorder([*"vwtxy"]) == [*"wvtyx"]
