"""Programs on real ranks. Only `inductor_*` cases compile kernels."""

import functools
import io
import os
import sys
import time
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import pytest
import torch
from program.program_property import check_seed
from torch.nn import functional as F
from torch.nn.utils import clip_grad_norm_
from torch.testing import assert_close

sys.path.append(str(Path(__file__).resolve().parents[2]))

import ascwfbp
from ascwfbp import program as pg
from ascwfbp.program import torch_private
from ascwfbp.program.nodes import same
from examples import program_layer, program_optimizers, program_pipeline
from ranks.jobs import case, cases_of

INDUCTOR_SEEDS = (16, 153)  # All four transformations: on state, and on dropout and a sum.


def only_on(ranks):
    """A case for one number of ranks. `cases_on` leaves it out of the other launches' tests."""

    def decorate(function):
        def guarded(job):
            if job.size == ranks:
                function(job)

        guarded.ranks = ranks
        return case(guarded)

    return decorate


def cases_on(ranks):
    cases = cases_of(sys.modules[__name__])
    return [name for name, function in cases.items() if getattr(function, "ranks", ranks) == ranks]


def _snippet(job, n=7, k=5, m=6):
    x = pg.input("x", (n, k), pg.Sliced(1))
    w = pg.input("w", (k, m), pg.Sliced(0))
    b = pg.input("b", (m,), pg.Replicated)
    torch.manual_seed(0)
    a, weight, bias = torch.randn(n, k), torch.randn(k, m), torch.randn(m)
    inputs = {"x": a.chunk(job.size, 1)[job.rank], "w": weight.chunk(job.size)[job.rank], "b": bias}
    return pg.Program(torch.relu(pg.all_reduce(x @ w) + b)), inputs, torch.relu(a @ weight + bias)


def _schedules(program):
    moved = program.split().reorder()
    return [program, program.fuse().overlap(chunks=3), moved, moved.fuse().overlap(chunks=2)]


@case
def random_schedules_equal_the_plain_program_and_one_process(job):
    seeds = range(100 * job.size, 100 * job.size + 72 // job.size)
    applied = Counter(step for seed in seeds for step in check_seed(seed, job.rank, job.size))
    assert min(applied[name] for name in ("split", "reorder", "fuse", "overlap")) >= 10, applied


@case
def large_uneven_halves_take_a_connection_each_way(job):
    x = pg.input("x", (301, 211), pg.Local)
    program = pg.Program(pg.all_reduce(x) * 2)
    values = torch.arange(301.0 * 211).view(301, 211)
    for dim in (0, 1):
        run = program.split(dim=dim).reorder().compile()
        assert_close(run(x=values * (job.rank + 1)), values * job.size * (job.size + 1))


@case
def every_schedule_sums_in_the_dtypes_that_users_train_in(job):
    for dtype in (torch.float32, torch.bfloat16):
        x = pg.input("x", (7, 5), pg.Local, dtype)
        values = torch.arange(-17, 18, dtype=dtype).view(7, 5)
        for program in _schedules(pg.Program(torch.relu(pg.all_reduce(x) + 1))):
            found = program.compile(kernels=False)(x=values * job.rank)
            assert_close(found, torch.relu(values * sum(range(job.size)) + 1), rtol=0, atol=0)


@case
def adam_and_lamb_match_one_process_and_resume_under_another_schedule(job):
    for lamb in (False, True):
        torch.manual_seed(0)
        gradients, expected = torch.randn(4, job.size, 101), torch.randn(101)
        weights, saved = torch.nn.Parameter(expected.clone()), None
        direction = torch.zeros(101)
        adam = torch.optim.Adam([direction], lr=1)
        schedules = _schedules(program_optimizers.optimizer(101, lamb))
        assert ["state", "m", "float64[101]", "Sliced(0)"] in map(
            str.split, str(schedules[2]).split("\n")
        )
        for step, program in enumerate(schedules[::-1], start=1):
            run = program.compile(kernels=False)
            if saved:
                run.load_state_dict(saved)
            gradient = gradients[step - 1, job.rank].clone()
            with torch.no_grad():
                settings = program_optimizers.settings(step, 0.1)
                assert run(gradient=gradient, weights=weights, **settings) is weights
            assert torch.equal(gradient, gradients[step - 1, job.rank])
            saved = run.state_dict()
            direction.zero_().grad = gradients[step - 1].mean(0)
            adam.step()
            if lamb:
                direction -= program_optimizers.DECAY * expected
                direction *= expected.norm() / direction.norm()
            expected += 0.1 * direction
            assert_close(weights.detach(), expected)
            assert_close(saved["state"]["v"], adam.state[direction]["exp_avg_sq"])


@case
def dropout_has_one_mask_on_all_ranks_and_a_new_one_each_call(job):
    torch.manual_seed(job.rank)
    x = pg.input("x", (9, 40), pg.Local)
    program = pg.Program(F.dropout(pg.all_reduce(x) + 1, 0.5), F.dropout(x + 1, 0.5))
    runs = [one.compile(kernels=False) for one in _schedules(program)]
    calls = [[run(x=torch.zeros(9, 40)) for _ in range(2)] for run in runs]
    for other in calls[1:]:
        assert_close(other, calls[0], rtol=0, atol=0)
    (shared, own), (later, _) = calls[0]
    assert not torch.equal(shared, later)
    total = pg.Program(pg.all_reduce(x)).compile()
    assert torch.equal(total(x=shared), shared * job.size)
    assert not torch.equal(total(x=own), own * job.size)


@case
def a_transformer_layer_has_the_gradients_of_one_process(job):
    torch.manual_seed(0)
    width = 4 * job.size

    def schedule(program):
        sends = "all_reduce" in str(program)
        return (_schedules(program)[-1] if sends else program).compile(kernels=False)

    with mock.patch.object(pg.Program, "tune", schedule):
        layer = program_layer.Layer(5, width, head_width=2, dropout=0.0)
    x, target = torch.randn(5, width, requires_grad=True), torch.randn(5, width)
    F.mse_loss(layer(x), target).backward()

    torch.manual_seed(0)
    shapes = dict.fromkeys("qkvw", (width, width)) | {"w1": (width, 4 * width)}
    p = {n: torch.randn(s) / s[0] ** 0.5 for n, s in (shapes | {"w2": (4 * width, width)}).items()}
    p |= {"b": torch.zeros(width), "b1": torch.zeros(4 * width), "b2": torch.zeros(width)}
    p = {name: tensor.detach().requires_grad_() for name, tensor in (p | {"x": x}).items()}
    normal = F.layer_norm(p["x"], (width,))
    q, k, v = ((normal @ p[name]).view(5, -1, 2).transpose(0, 1) for name in "qkv")
    heads = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(0, 1).flatten(1)
    y = p["x"] + heads @ p["w"] + p["b"]
    y = y + F.gelu(F.layer_norm(y, (width,)) @ p["w1"] + p["b1"]) @ p["w2"] + p["b2"]
    F.mse_loss(y, target).backward()
    dims = {"q": 1, "k": 1, "v": 1, "w1": 1, "w": 0, "w2": 0, "b1": 0}
    for name, tensor in [("x", x), *layer.named_parameters()]:
        whole = p[name].grad
        assert_close(
            tensor.grad, whole.chunk(job.size, dims[name])[job.rank] if name in dims else whole
        )


@case
def a_boundary_sends_slices(job):
    first, second = [0, 1], [job.size - 1, 0]
    program = program_pipeline.boundary(7, 3, first, second, dropout=0.0)
    program = program.split().reorder().overlap(chunks=2)
    assert "Sliced(0)" in next(line for line in str(program).splitlines() if "send(" in line)
    values = torch.arange(21.0).view(7, 3)
    inputs = {"share": values * job.rank, "bias": torch.ones(3), "residual": values}
    result = program.compile()(**inputs if job.rank in first else {})
    assert_close(result, 2 * values + 1 if job.rank in second else torch.empty(0))


@case
def ranks_tune_alike_and_rank_0s_cache_decides(job):
    program, inputs, expected = _snippet(job, n=64, k=9, m=32)
    generator = torch.get_rng_state()
    with mock.patch.dict(os.environ, ASCWFBP_CACHE=os.path.abspath(f"cache{job.rank}")):
        first, second = program.tune(kernels=False), program.tune(kernels=False)
    assert torch.equal(generator, torch.get_rng_state())
    assert Path(f"cache{job.rank}").exists() == (job.rank == 0)
    assert "plain" in first.timings and not second.timings and second.schedule == first.schedule
    names = pg.input("names", (40,), pg.Local)
    mine = torch.tensor(list(map(float, first.schedule.ljust(40).encode())))
    assert_close(pg.Program(pg.all_reduce(names)).compile()(names=mine), mine * job.size)
    assert_close([first(**inputs), second(**inputs)], [expected] * 2)


@case
def one_ranks_broken_compiler_warns_all(job):
    program, inputs, expected = _snippet(job)

    def inductor(module, examples):
        if job.rank == 1:
            raise RuntimeError("no C++ compiler")
        return functools.partial(pytest.fail, "This rank kept its kernel")

    with (
        mock.patch.object(torch_private, "inductor", inductor),
        pytest.warns(UserWarning, match=r"kernel on rank 1, .* no C\+\+ compiler") as caught,
    ):
        runs = [program.fuse().compile(), program.tune(again=True)]
    assert len(caught) == 2
    assert_close([run(**inputs) for run in runs], [expected] * 2)


@only_on(2)
def inductor_runs_the_snippet_and_random_programs(job):
    program, inputs, expected = _snippet(job)
    assert_close(program.tune()(**inputs), expected)
    for seed in INDUCTOR_SEEDS:
        assert "fuse" in check_seed(seed, job.rank, job.size, schedules=1, kernels=True)


@only_on(2)
def the_examples_run(job):
    untuned = functools.partialmethod(pg.Program.compile, kernels=False)
    with mock.patch.object(pg.Program, "tune", untuned), redirect_stdout(io.StringIO()) as output:
        for example in (program_optimizers, program_layer, program_pipeline):
            example.main()
    expected = ["from 1 to 2.0", "step 30  loss 0."] if job.rank == 0 else ["with mean 3.0"]
    assert all(text in output.getvalue() for text in expected), output.getvalue()


@only_on(2)
def a_decoder_with_programs_for_its_mlps_trains_as_the_plain_one(job):
    from examples import program_decoder

    def losses(change):
        torch.manual_seed(0)
        return program_decoder.train(change(program_decoder.decoder()), 8)

    untuned = functools.partialmethod(pg.Program.compile, kernels=False)
    with mock.patch.object(pg.Program, "tune", untuned):
        found = losses(program_decoder.split)
    assert found == pytest.approx(losses(lambda model: model), rel=1e-5) and found[-1] < found[0]
    assert program_decoder.gated_mlp.cache_info().currsize == 2


@case
def different_programs_are_refused_on_every_rank(job):
    x = pg.input("x", (4,), pg.Local)
    program = pg.Program(pg.all_reduce(x) * (3 if job.rank == 1 else 2))
    for start in (program.compile, program.tune):
        with pytest.raises(ascwfbp.MismatchError, match=r"mul\(%1, 2\).* rank 0 .*3\).* rank 1"):
            start()


@case
def a_wrong_shape_on_all_ranks_loses_nothing(job):
    program, inputs, expected = _snippet(job)
    run = program.compile()
    run(**inputs)
    with pytest.raises(
        ValueError, match=r"input b is torch.float64 \[2\].* pass torch.float64 \[6\]"
    ):
        run(**inputs | {"b": torch.ones(2)})
    assert_close(run(**inputs), expected)


@case
def a_wrong_shape_on_one_rank_reaches_the_others(job):
    program, inputs, expected = _snippet(job)
    run, began = program.compile(), time.monotonic()
    with pytest.raises(
        ValueError if job.rank == 1 else ascwfbp.CommunicationError, match="input b"
    ):
        run(**inputs | ({"b": torch.ones(2)} if job.rank == 1 else {}))
    assert time.monotonic() - began < 60
    assert_close(program.compile()(**inputs), expected)


@case
def calls_in_different_orders_are_refused(job):
    def summing(length):
        return pg.Program(pg.all_reduce(pg.input("x", (length,), pg.Local))).compile()

    first = summing(4)
    for length in (4, 4000):
        run, x = (summing(length), torch.ones(length))
        with pytest.raises(ascwfbp.MismatchError, match=r"the program is number.* in one order"):
            run(x=x) if job.rank == 1 else first(x=torch.ones(4))
        assert_close(run(x=x), x * job.size)


@case
def replicated_values_that_differ_are_refused_in_any_call(job):
    program, inputs, expected = _snippet(job)
    run, bias = program.compile(), inputs["b"]
    for _ in range(3):
        assert_close(run(**inputs | {"b": bias * (1 + 1e-12 * job.rank)}), expected)
    with pytest.raises(ascwfbp.MismatchError, match=r"input b has other values on rank 1 "):
        run(**inputs | {"b": bias + (job.rank == 1)})
    bias.requires_grad_()
    with pytest.raises(ascwfbp.MismatchError, match="gradient of output 0 has other values"):
        (run(**inputs) * job.rank).sum().backward()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(run(**inputs).sum(), bias, create_graph=True)
    run = pg.Program(pg.state("total", (2,)).add_(1)).compile()
    run.load_state_dict(run.state_dict() | {"state": {"total": torch.ones(2) * job.rank}})
    with pytest.raises(ascwfbp.MismatchError, match="loaded state total"):
        run()


@case
def slices_are_clipped_together_and_never_averaged(job):
    program, inputs, _ = _snippet(job, k=2 * job.size)
    run = program.compile()
    torch.manual_seed(0)
    x, weight, bias = torch.randn(7, 2 * job.size), torch.randn(2 * job.size, 6), torch.randn(6)

    def train(forward, tensors, wrap, clip):
        parameters = [torch.nn.Parameter(tensor.clone()) for tensor in (*tensors, torch.ones(6))]
        optimizer = wrap(torch.optim.SGD(parameters, lr=0.5))
        for _ in range(4):
            optimizer.zero_grad()
            (forward(*parameters[:2]) * parameters[2]).square().mean().backward()
            norm = clip(optimizer, parameters)
            optimizer.step()
        return norm, *(parameter.detach() for parameter in parameters)

    def ours(w, b):
        return run(x=inputs["x"], w=w.T.T, b=b)

    def by_torch(optimizer, parameters):
        return clip_grad_norm_(parameters, 0.5)

    norm, whole, *rest = train(lambda w, b: torch.relu(x @ w + b), (weight, bias), same, by_torch)
    expected = (norm, whole.chunk(job.size)[job.rank], *rest)
    assert_close(train(ours, (inputs["w"], bias), same, by_torch), expected)
    found = train(ours, (inputs["w"], bias), ascwfbp.Optimizer, lambda o, _: o.clip_grad_norm_(0.5))
    assert_close(found, expected)
    sharded = functools.partial(ascwfbp.Optimizer, shard=True)
    with pytest.raises(ValueError, match=r"is a slice.*plain optimizer"):
        train(ours, (inputs["w"], bias), sharded, lambda *_: None)
    if total_norm := getattr(torch.nn.utils, "get_total_norm", None):
        with pytest.raises(RuntimeError, match="only this rank's part"):
            train(ours, (inputs["w"], bias), same, lambda _, ps: total_norm([p.grad for p in ps]))


@case
def what_is_each_ranks_own_is_neither_averaged_nor_left_out_of_a_norm(job):
    share = torch.nn.Parameter(torch.ones(3))
    pg.Program(pg.all_reduce(pg.input("x", (3,), pg.Local))).compile()(x=share).sum().backward()
    with pytest.raises(ValueError, match=r"Local input.*plain optimizer"):
        ascwfbp.Optimizer(torch.optim.SGD([share])).step()
    other = torch.nn.Parameter(torch.ones(3))
    other.grad = torch.full((3,), float(job.rank))
    with pytest.raises(ascwfbp.MismatchError, match="the whole model's norm is unknown"):
        clip_grad_norm_([share, other], 0.5)


@only_on(3)
def one_groups_mismatch_reaches_the_others(job):
    run = program_pipeline.boundary(7, 3, [0, 1], [2], dropout=0.0).compile()
    values = torch.ones(7, 3)
    inputs = {"share": values, "bias": torch.ones(3) * job.rank, "residual": values}
    errors = ascwfbp.MismatchError, ascwfbp.CommunicationError
    with pytest.raises(errors, match="input bias has other values"):
        run(**inputs if job.rank < 2 else {})
