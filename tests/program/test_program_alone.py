"""Programs in one process: operators against torch, the runner's manners, and the tuner's parts."""

import copy

import pytest
import torch
from program.program_property import check_seed
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from ascwfbp import program as pg
from ascwfbp.base.race import race_now
from ascwfbp.program import costs, schedules, torch_private, tuner
from ascwfbp.program.functions import POINTWISE
from ascwfbp.solver import Network
from examples import program_layer

ARGUMENTS = {
    **dict.fromkeys(["addcdiv", "addcmul", "lerp"], 3),
    **dict.fromkeys(["add", "sub", "mul", "div", "pow", "maximum", "minimum", "clamp", "clip"], 2),
    **dict.fromkeys(["eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or"], 2),
}
FUNCTIONS = {
    **{n: lambda *xs, n=n: POINTWISE[n](*xs[: ARGUMENTS.get(n, 1)]) * xs[0] for n in POINTWISE},
    "where": lambda x, y, z: x.where((x > y) | (z == 0), 2**z),
    "linear": lambda x, y, z: F.linear(x, x * z, y.sum(0, keepdim=True)),
    "bmm": lambda x, y, z: x.mT @ (x + y),
    "rms_norm": lambda x, y, z: F.rms_norm(x, (5,), y),
    "layer_norm": lambda x, y, z: F.layer_norm(x, (5,), y, y * z),
    "norms": lambda x, y, z: torch.norm(x, 1, -1) + torch.linalg.vector_norm(y * 0) + x.mean(-1),
    "casts": lambda x, y, z: (x.double() * y).to(torch.float32) - z,
}


def compiled(function, *tensors):
    inputs = [pg.input(f"x{i}", t.shape, pg.Replicated, t.dtype) for i, t in enumerate(tensors)]
    program = pg.Program(function(*inputs))
    run, names = program.compile(), [f"x{i}" for i in range(len(tensors))]
    used = [name for name in names if f"input {name}" in str(program)]
    return lambda *values: run(**{n: v for n, v in zip(names, values, strict=True) if n in used})


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_operator_has_torchs_value_and_gradient(name):
    torch.manual_seed(0)
    shapes = [(3, 5) if name == "linear" else (2, 3, 5), (5,), ()]
    tensors = [(torch.rand(shape) + 0.5).requires_grad_() for shape in shapes]
    seen = []
    for function in (FUNCTIONS[name], compiled(FUNCTIONS[name], *tensors)):
        result = function(*tensors)
        seen.append(
            [result, torch.autograd.grad(result.square().sum(), tensors, allow_unused=True)]
        )
    assert_close(seen[1], seen[0], rtol=1e-4, atol=1e-4)


def test_random_schedules_in_one_process():
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        assert any([check_seed(seed, rank=0, size=1) for seed in range(10)])
    finally:
        torch.set_default_dtype(default)


def test_dropout_masks_are_fair_and_unrelated():
    ones = torch.ones(400, 500)
    run = compiled(lambda x: F.dropout(x, 0.25), ones)
    first, second = run(ones), run(ones)
    assert_close(first.unique(), torch.tensor([0, 4 / 3]))
    assert abs(first.mean() - 1) < 0.006
    for other in (second, first.roll(1, 0), first.roll(1, 1), first.view(-1).roll(256)):
        assert abs(torch.corrcoef(torch.stack([first.view(-1), other.view(-1)]))[0, 1]) < 0.012


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_mask(reentrant):
    x = torch.ones(200, requires_grad=True)
    run = compiled(lambda x: F.dropout(x, 0.5).square(), x)
    y = checkpoint(run, x, use_reentrant=reentrant)
    y.sum().backward()
    assert_close(x.grad, 2 * y)


def test_updates_reach_a_strided_tensor_and_autograd_notices():
    x = pg.input("x", (2, 3), pg.Replicated)
    old = x + 0
    x += 1
    run = pg.Program(x, old).compile()
    for given in (torch.zeros(3, 2).T, torch.zeros(2, 3)):
        loss = (given * torch.ones(2, 3, requires_grad=True)).sum()
        new, before = run(x=given)
        assert new is given and given.sum() == 6 and before.sum() == 0
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_bad_calls_are_refused_and_change_nothing():
    x, y = pg.input("x", (3,), pg.Replicated), pg.input("y", (3,), pg.Replicated)
    run, ones = pg.Program(x.add_(y + pg.state("m", (3,)))).compile(), torch.ones(3)
    calls = {
        "y is missing": {"x": ones},
        "no input 'm'": {"x": ones, "y": ones, "m": ones},
        "y is a list": {"x": ones, "y": [1, 2, 3]},
        "y is torch.float64": {"x": ones, "y": ones.double()},
        "on meta": {"x": ones, "y": ones.to("meta")},
        "another input has its memory": {"x": ones, "y": ones},
        "under torch.no_grad": {"x": ones, "y": torch.ones(3, requires_grad=True)},
    }
    for reason, inputs in calls.items():
        with pytest.raises(ValueError, match=reason):
            run(**inputs)
    with pytest.raises(ValueError, match=r"state m is \[2\], but must be \[3\]"):
        run.load_state_dict(run.state_dict() | {"state": {"m": torch.ones(2)}})
    assert ones.tolist() == [1, 1, 1]


def test_a_copy_has_its_own_state_and_autocast_changes_no_dtype():
    x, total = pg.input("x", (2, 2), pg.Replicated), pg.state("total", (2, 2))
    run = pg.Program(total.add_(x @ x)).compile()
    first, twin = run(x=torch.eye(2)), copy.deepcopy(run)
    with torch.autocast("cpu"):
        assert_close(run(x=torch.eye(2) * 1.001), torch.eye(2) * 2.002001)
    assert_close([first, twin.state_dict()["state"]["total"]], [torch.eye(2)] * 2)


def test_plain_wins_a_tie(monkeypatch):
    def winner(plain, fused):
        times = [lambda: plain, lambda: fused]
        monkeypatch.setattr(tuner, "race_now", lambda _: race_now(times))
        return program.tune(again=True).schedule

    monkeypatch.setattr(torch_private, "inductor", lambda module, _: module.forward)
    program = pg.Program((pg.input("x", (4,), pg.Replicated) + 1).relu())
    assert winner(1.0, 0.995) == "plain"
    assert winner(1.0, 0.9) == "fuse"


def test_the_cost_model_keeps_overlap_only_where_it_can_pay():
    machine = costs.Machine(Network.linear(1e-3, 1.6e-8, 2), 2, 1.3e-11, 1e-10)

    def shortlist(tokens):
        graphs = schedules.candidates(program_layer.feed_forward(tokens, 512, 2048, 0.1)._graph, 2)
        return graphs, costs.shortlist(graphs, machine)

    graphs, chosen = shortlist(2048)
    assert len(graphs) == 36 and len(chosen) <= 10 and chosen[0] == ()
    assert chosen[1][-1].startswith("overlap")
    assert not any("overlap 4" in steps for steps in shortlist(4)[1][:3])


def test_torch_still_has_the_private_names():
    from torch import _inductor

    traced = torch_private.trace(torch.sin, [torch.ones(3)], "symbolic")
    assert isinstance(next(iter(traced.graph.nodes)).meta["val"].shape[0], torch.SymInt)
    assert callable(_inductor.compile)
