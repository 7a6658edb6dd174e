"""Capturing real graphs, and gathering real times from Inductor."""

import json
import random

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.fx.experimental.proxy_tensor import make_fx

from ascwfbp.commands import cli
from ascwfbp.profiler.operators import Operand, estimator
from ascwfbp.profiler.operators.capturing import Timings, capture, outline
from ascwfbp.profiler.operators.training import gathering, torch_private
from ascwfbp.profiler.operators.training.choosing import cut_out, random_regions
from ascwfbp.profiler.operators.training.models import MODELS


def layer(x, w):
    y = (x @ w.t()).tanh()
    return (y * y + torch.rand_like(y)).sum(0)


def traced(function=layer, *inputs):
    return make_fx(function, tracing_mode="fake")(*(inputs or (torch.ones(8, 4), torch.ones(6, 4))))


def test_operators_have_their_kinds_sizes_and_edges():
    graph = capture(traced())
    kinds = ["view", "matmul", "transcendental", "pointwise", "random", "pointwise", "reduction"]
    assert [operator.kind for operator in graph.operators] == kinds
    product = graph["mm"]
    assert (product.shape, product.bytes, product.flops) == ((8, 6), 192, 2 * 8 * 6 * 4)
    assert product.reads == (Operand("x_1", (8, 4), 128), Operand("t", (4, 6), 96, dense=False))
    assert graph.outputs == {"sum_1"}
    assert all(o.measured and (o.seconds > 0) == (o.kind != "view") for o in graph.operators)


def test_capture_leaves_the_inputs_and_the_random_numbers_alone():
    given = torch.ones(5)
    module, state = traced(lambda x: x.add_(torch.rand_like(x)) * 2, given), torch.get_rng_state()
    assert capture(module, timings=Timings())["mul"].shape == (5,)
    assert given.tolist() == [1] * 5
    assert torch.equal(state, torch.get_rng_state())


def test_a_call_is_timed_once_and_past_the_budget_is_guessed():
    timings = Timings()
    guessed = capture(traced(), budget_seconds=0, timings=timings)
    assert all(not o.measured and o.seconds > 0 for o in guessed.operators if o.kind != "view")
    first = capture(traced(), timings=timings)
    assert capture(traced(), budget_seconds=0, timings=timings).operators == first.operators


def test_what_cannot_run_on_made_up_tensors_is_guessed():
    calls = []

    @torch.library.custom_op("estimator_test::send", mutates_args=())
    def send(x: torch.Tensor) -> torch.Tensor:
        calls.append(x)
        return x.clone()

    send.register_fake(torch.empty_like)
    graph = capture(traced(lambda n: send(n % n), torch.ones(4, dtype=torch.int64)))
    assert [(o.kind, o.measured) for o in graph.operators] == [
        ("pointwise", False),
        ("other", False),
    ]
    assert not calls


def test_capture_inside_a_backend_keeps_the_batch_size_free():
    graphs = []

    def compiler(module, inputs):
        graphs.append(capture(module))
        return make_boxed_func(module.forward)

    weight = torch.ones(6, 4, requires_grad=True)
    compiled = torch.compile(layer, backend=aot_autograd(fw_compiler=compiler), dynamic=True)
    for rows in (8, 9):
        compiled(torch.ones(rows, 4), weight).sum().backward()
    forward, backward = graphs
    assert forward["mm"].shape == (8, 6)
    assert all(operator.measured for operator in (*forward.operators, *backward.operators))
    assert estimator().predict([backward.region(backward.positions)])[0] > 0


@pytest.mark.parametrize("name", MODELS)
def test_each_built_in_model_gives_a_loss(name):
    with torch.device("meta"):
        model, example = MODELS[name](random.Random(0))
        assert model(example).shape == ()


def test_regions_built_together_compute_what_their_operators_do():
    module = traced(lambda x, w: ((x @ w.t()).tanh() * 3 + 1).sum(0).exp(), *torch.ones(2, 4, 4))
    regions = random_regions(outline(module), 5, random.Random(0))
    with torch_private.built_together():
        functions = [
            torch_private.compile_with_inductor(cut_out(module, r), False) for r in regions
        ]
    assert len(functions) == 5
    for region, function in zip(regions, functions, strict=True):
        part = cut_out(module, region)
        inputs = [torch.rand(n.meta["val"].shape) for n in part.graph.find_nodes(op="placeholder")]
        expected = part(*inputs)
        torch.testing.assert_close(tuple(function(inputs)), expected)


def test_the_command_goes_on_after_a_stop_and_later_jobs_use_its_file(
    tmp_path, monkeypatch, capsys
):
    def tiny(_):
        model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
        model.register_forward_hook(lambda _, __, y: y.square().sum())
        return model, torch.ones(8, 8)

    measured, measure = [], gathering.measure

    def stopped_once(model, *rest):
        measured.append(model)
        if len(measured) == 2:
            raise KeyboardInterrupt
        return measure(model, *rest)

    monkeypatch.setenv("ASCWFBP_CACHE", str(tmp_path))
    monkeypatch.setitem(MODELS, "one", tiny)
    monkeypatch.setitem(MODELS, "two", tiny)
    monkeypatch.setattr(gathering, "measure", stopped_once)
    before = estimator().identity
    command = "estimator --models one two --rounds 1 --regions 3 --steps 2 --device cpu".split()  # noqa: SIM905
    assert cli.main(command) == 130
    assert "goes on from there" in capsys.readouterr().err
    assert cli.main([*command, "--json"]) == 0
    assert measured == ["one", "two", "two"]
    report = json.loads(capsys.readouterr().out)
    medians = {name: report["all"][name]["median"] for name in ("sum", "traffic", "gnn")}
    assert report["all"]["gnn"]["regions"] == 6
    assert estimator().name == report["default"] == min(medians, key=medians.get)
    assert estimator().identity != before

    assert cli.main(command) == 0
    assert "All, 6 regions" in capsys.readouterr().out
    (path,) = tmp_path.rglob("one-1.json")
    path.write_text(json.dumps({**json.loads(path.read_text()), "setting": "a GPU"}))
    assert cli.main(command) == 2
    assert "was timed on 'a GPU'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--models gpt gpt", "two or more"),
        ("--rounds 0", "--rounds must be a whole number from 1 to 100"),
        ("--threads 0", "--threads must be"),
        ("-o no/such/folder.json", "a folder that exists"),
    ],
)
def test_bad_options_are_refused_before_any_work(options, message, capsys):
    assert cli.main(["estimator", *options.split()]) == 2
    assert message in capsys.readouterr().err
