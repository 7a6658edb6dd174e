"""What the optimizer promises beyond its weights: state, errors, warnings and clean-up."""

# ruff: noqa: B023

import contextlib
import copy
import functools
import gc
import io
import pickle
import time
import warnings
from unittest import mock

import psutil
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR, StepLR

import ascwfbp
from ascwfbp.engine import Config, Engine, Extension
from ascwfbp.lanes import Lanes
from ascwfbp.solver import Schedule, Slice, Transfer
from ranks.jobs import (
    OneProcess,
    assert_same,
    batch,
    case,
    layers,
    like_one_process,
    loss,
    one_by_one,
    sgd,
    train,
)


def fresh(job, make=sgd, **options):
    torch.manual_seed(0)
    model = layers()
    return model, job.wrap(make(model.parameters()), model, **options)


class Custom(torch.optim.SGD):
    def __init__(self, parameters, required):
        super().__init__(parameters, lr=0.1, momentum=0.5)
        self.required = required


@case
def keeps_class_state_defaults_and_hooks(job):
    torch.manual_seed(0)
    model, calls = layers(), []
    original = Custom(model.parameters(), "kept")
    train(OneProcess(), model, original, steps=[0])
    original.register_step_pre_hook(lambda *_: calls.append("before wrapping"))
    optimizer = job.wrap(original, model)
    optimizer.register_step_post_hook(lambda *_: calls.append("after wrapping"))
    assert isinstance(optimizer, Custom) and isinstance(optimizer, ascwfbp.Optimizer)
    assert (type(optimizer).__name__, optimizer.required) == ("Custom", "kept")
    assert optimizer.defaults["momentum"] == 0.5 and len(optimizer.state) == 8
    optimizer.load_state_dict(optimizer.state_dict())
    train(job, model, optimizer, steps=[1])
    assert calls == ["before wrapping", "after wrapping"]
    assert optimizer.state_dict().keys() == {"state", "param_groups"}
    Custom(layers().parameters(), "").load_state_dict(optimizer.state_dict())
    for duplicate in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        assert type(duplicate) is Custom and len(duplicate.state) == 8
        duplicate.step()
    with pytest.raises(TypeError, match="distributed already"):
        ascwfbp.Optimizer(optimizer)


def scheduled(make, before):
    def run(job):
        model = layers()
        original = sgd(model.parameters())
        scheduler = make(original) if before else None
        optimizer = job.wrap(original, model)
        scheduler = scheduler or make(optimizer)
        for step in range(9):
            train(job, model, optimizer, steps=[step])
            scheduler.step()
            if step in (2, 5):
                (optimizer if step == 2 else original).load_state_dict(optimizer.state_dict())
        return model

    return like_one_process(run)


scheduler_built_before = scheduled(lambda optimizer: StepLR(optimizer, 2, 0.5), True)
scheduler_built_after = scheduled(lambda optimizer: OneCycleLR(optimizer, 0.3, 20), False)


@case
def sync_step_leaves_the_gradient_local(job):
    model, optimizer = fresh(job, sync="step")
    train(job, model, optimizer, steps=range(4))
    twin = copy.deepcopy(model)
    for each in (model, twin):
        each.zero_grad()
        loss(each, job.rank, 4).backward()
    time.sleep(0.1)
    for mine, local in zip(model.parameters(), twin.parameters(), strict=True):
        assert torch.equal(mine.grad, local.grad)
    optimizer.step()


@like_one_process
def backward_with_create_graph(job):
    model = layers()
    optimizer = job.wrap(sgd(model.parameters()), model)
    for step in range(4):
        optimizer.zero_grad()
        total = sum(loss(model, rank, step) for rank in job.ranks) * job.share
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch's own, about reference cycles.
            total.backward(create_graph=True)
        optimizer.step()
    return model


def count_transfers():
    return mock.patch.object(Lanes, "all_reduce", autospec=True, side_effect=Lanes.all_reduce)


@case
def groups_leave_during_backward_and_only_once(job):
    model, optimizer = fresh(job)
    for step in range(6):  # Two passes that were never declared: the job learns them.
        optimizer.zero_grad()
        with count_transfers() as sent:
            loss(model, job.rank, step).backward()
            after_first = sent.call_count
            loss(model, job.rank, step + 9).backward()
            after_second = sent.call_count
            optimizer.synchronize()
            with pytest.warns(UserWarning, match="skip_synchronize"):
                optimizer.step()
        if step > 1:
            assert (after_first, after_second, sent.call_count) == (0, 8, 8)


@like_one_process
def layers_that_take_turns_still_get_a_plan(job):
    model, optimizer = fresh(job, schedule="optimal")
    for step in range(14):
        model[:2].requires_grad_(step % 2 == 0)
        model[2:].requires_grad_(step % 2 == 1)
        train(job, model, optimizer, steps=[step])
    assert isinstance(job, OneProcess) or optimizer.schedule.step_seconds
    return model


@case
def nccl_is_refused_on_the_cpu(job):
    with pytest.raises(ValueError, match="needs CUDA gradients"):
        train(job, *fresh(job, transport="nccl"))


@like_one_process
def skipping_without_synchronize_still_reduces(job):
    model, optimizer = fresh(job)
    with optimizer.skip_synchronize():
        return train(job, model, optimizer)


@case
def changing_a_local_gradient_is_an_error_in_any_step(job):
    def scale(model, optimizer):
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(torch.ones(()))
        scaler.step(optimizer)

    def clip(model, optimizer):
        if job.rank == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        optimizer.step()

    def clamp_data(model, optimizer):
        model[0][0].weight.grad.data.clamp_(-1e-4, 1e-4)
        optimizer.step()

    def negate_data(model, optimizer):
        model[3][0].weight.grad.data.neg_()
        optimizer.step()

    for misuse, steps, fused in (
        (clip, 4, None),
        (scale, 0, None),
        (scale, 4, True),
        (scale, 5, None),
        (clamp_data, 6, None),
        (negate_data, 7, None),
    ):
        model, optimizer = fresh(job, lambda parameters: sgd(parameters, fused=fused), sync="step")
        train(job, model, optimizer, steps=range(steps))
        before = copy.deepcopy(model.state_dict())
        optimizer.zero_grad()
        loss(model, job.rank, 0).backward()
        with pytest.raises(RuntimeError, match=r"Leave sync='step' out.*optimizer.synchronize\(\)"):
            misuse(model, optimizer)
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
        train(job, model, optimizer, steps=[5])  # The job can go on.


@case
def ranks_that_differ_get_the_same_error(job):
    odd = job.rank == job.size - 1
    renamed = nn.ModuleDict({"odd" if odd else "even": nn.Linear(2, 2)})
    lanes = Schedule((Transfer((Slice("weight", 0, 32), Slice("bias", 0, 16)), int(odd)),))
    for model, options, message in (
        (nn.Linear(2, 2 + odd), {}, r"'bias' is torch.float64 \[2\] on cpu on rank 0 but .*\[3\]"),
        (nn.Linear(2, 2, dtype=torch.float32 if odd else None), {}, "but torch.float32"),
        (layers(2 + odd), {}, rf"'2.0.bias' is missing on rank 0 but .* on rank {job.size - 1}"),
        (renamed, {}, "'even.bias' is .* but missing"),
        (nn.Linear(2, 2), {"op": "sum" if odd else None}, "option op is average on rank 0 but sum"),
        (nn.Linear(2, 2), {"schedule": lanes}, "option schedule"),
    ):
        with pytest.raises(ascwfbp.MismatchError, match=message):
            job.wrap(sgd(model.parameters()), model, **{"schedule": "optimal", **options})


@case
def a_layer_added_on_one_rank_is_an_error(job):
    model, optimizer = fresh(job)
    train(job, model, optimizer, steps=range(3))
    if job.rank == 1:
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(2))]})
    with pytest.raises(ascwfbp.MismatchError, match="missing on rank 0"):
        train(job, model, optimizer, steps=[3])


@case
def a_schedule_for_another_model_is_refused(job):
    model, other = nn.Linear(2, 2), nn.Linear(2, 3)
    with pytest.raises(ValueError, match=r"does not have, such as '3\.0\.bias'"):
        job.wrap(sgd(model.parameters()), model, schedule=one_by_one(*fresh(OneProcess())[::-1]))
    schedule = one_by_one(sgd(other.parameters()), other)
    with pytest.raises(ValueError, match="24 bytes for 'bias', but its gradient has 16"):
        job.wrap(sgd(model.parameters()), model, schedule=schedule).step()
    model, smaller = layers(3), layers(2)
    schedule = one_by_one(sgd(smaller.parameters()), smaller)
    with pytest.raises(ValueError, match=r"omits 2 of the model's gradients, such as '2\.0\.bias'"):
        job.wrap(sgd(model.parameters()), model, schedule=schedule).step()


@case
def a_saved_schedule_skips_all_profiling(job):
    model, optimizer = fresh(job)
    assert not optimizer.tuning
    with count_transfers() as sent:
        train(job, model, optimizer)
    assert sent.call_count == 12 * 8
    with pytest.raises(RuntimeError, match="needs the profile"):
        optimizer.report()


@case
def the_job_settles_and_plans_again_after_a_drift(job):
    model, optimizer = fresh(job, schedule="optimal")
    with mock.patch.multiple("ascwfbp.engine.planning.drift", WINDOW_STEPS=3, COST_SHARE=1e9):
        train(job, model, optimizer, steps=range(8))
        while optimizer.tuning:
            train(job, model, optimizer, steps=[0])
        before = optimizer.schedule
        assert optimizer.report().settled and optimizer._ascwfbp.engine.sender.step < 30
        seen, pause = [], 2 * before.step_seconds + 0.02
        for step in range(40):
            time.sleep(pause)
            train(job, model, optimizer, steps=[step])
            seen.append(optimizer.tuning)
            if True in seen and not seen[-1]:
                break
    assert seen[0] is False and True in seen and not optimizer.tuning
    assert optimizer.schedule.step_seconds > pause


@like_one_process
def parameters_listed_in_another_order(job):
    model = layers()
    order = -1 if job.rank else 1
    return train(job, model, job.wrap(sgd(list(model.parameters())[::order]), model))


@case
def different_weights_are_refused_before_any_update(job):
    model, optimizer = fresh(job)
    with torch.no_grad():
        model[2][0].bias += job.rank == 1
    with pytest.raises(ascwfbp.MismatchError, match=r"step 1 .* on rank 1 differ .* '2\.0\.bias'"):
        train(job, model, optimizer, steps=range(3))
    ascwfbp.broadcast_parameters(model)
    assert_same(train(job, model, optimizer), train(OneProcess(), *fresh(OneProcess())))


@case
def unnamed_parameters_in_another_order_are_refused(job):
    torch.manual_seed(0)
    model = layers()
    order = reversed(model) if job.rank else model
    optimizer = ascwfbp.Optimizer(sgd([p for layer in order for p in layer.parameters()]))
    with pytest.raises(ascwfbp.MismatchError, match="Pass named_parameters"):
        train(job, model, optimizer, steps=range(3))


@case
def a_step_skipped_on_one_rank_is_an_error(job):
    model, optimizer = fresh(job)
    train(job, model, optimizer, steps=range(2))
    optimizer.synchronize()
    with pytest.raises(ascwfbp.MismatchError, match="Rank 0 takes step 3, but rank 1 dropped"):
        if job.rank != 1:
            with optimizer.skip_synchronize():
                optimizer.step()
        train(job, model, optimizer, steps=[3])


@case
def ranks_in_different_calls_are_told(job):
    model, optimizer = fresh(job)
    train(job, model, optimizer, steps=range(2))
    closure = [lambda: loss(model, 1, 2).backward()] if job.rank == 1 else []
    with pytest.raises(ascwfbp.MismatchError, match=r"rank 1 is in step\(closure\)"):
        optimizer.step(*closure)


@case
def a_gradient_that_is_sparse_in_other_dimensions_is_refused(job):
    model, optimizer = fresh(job, schedule="optimal")
    weight = model[0][0].weight
    weight.grad = torch.full_like(weight, job.rank + 1).to_sparse(1 + (job.rank == 1))
    with pytest.raises(ascwfbp.MismatchError, match="sparsity differs between ranks"):
        optimizer.step()


@case
def a_trained_tensor_is_saved_as_a_plain_one(job):
    tensor = torch.ones(3, requires_grad=True)
    with contextlib.closing(ascwfbp.Optimizer(sgd([tensor]))):
        torch.save(tensor, saved := io.BytesIO())
    assert b"ascwfbp" not in saved.getvalue()
    assert torch.equal(torch.load(io.BytesIO(saved.getvalue()), weights_only=True), tensor)


@case
def waiting_gives_a_warning_that_names_the_rank(job):
    model, optimizer = fresh(job, timeout=4)
    train(job, model, optimizer, steps=range(3))
    if job.rank == 0:
        time.sleep(3)
        train(job, model, optimizer, steps=[3])
    else:
        with pytest.warns(UserWarning, match="Step 4, group 1 of 8.* No word from rank 0:"):
            train(job, model, optimizer, steps=[3])


def falls_back(target, effect, message):
    @case
    def check(job):
        model, optimizer = fresh(job, schedule="optimal")
        with (
            mock.patch("ascwfbp.engine.planning.profiling.SOLVE_SECONDS", 0.5),
            mock.patch(target, side_effect=effect),
            pytest.warns(UserWarning, match=f"could not plan .*{message}"),
        ):
            train(job, model, optimizer)
        assert optimizer.schedule.strategy == "fallback"
        assert_same(model, train(OneProcess(), *fresh(OneProcess())))

    return check


failed_solve = falls_back(
    "ascwfbp.engine.planning.profiling.shortlist", MemoryError("full"), "full"
)
slow_solve = falls_back(
    "ascwfbp.engine.planning.profiling.shortlist", lambda *_, **__: time.sleep(1), "TimeoutError"
)
failed_profile = falls_back("ascwfbp.profiler.recorder.Recorder.times", KeyError, "time its steps")


class Halve:
    @staticmethod
    def compress(tensor):
        return tensor.flatten() / 2, tensor.shape

    @staticmethod
    def decompress(tensor, shape):
        return tensor.view(shape) * 2


@like_one_process
def any_compressor(job):
    model, optimizer = fresh(job, compression=Halve)
    return train(job, model, optimizer, lambda m, rank, step: loss(m[rank:], rank, step))


@case
def broadcasts_weights_buffers_and_odd_tensors(job):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
        for _ in range(seed + 1):
            model(batch(seed, 0, 2, 3, 5, 5))
        return model.bfloat16().to(memory_format=torch.channels_last)

    model = build(job.rank)
    ascwfbp.broadcast_parameters(model.state_dict(), root_rank=1)
    torch.testing.assert_close(model.state_dict(), build(1).state_dict(), rtol=0, atol=0)
    for view in (nn.Module.parameters, nn.Module.named_parameters):
        model = build(job.rank)
        ascwfbp.broadcast_parameters(view(model), 0)
        assert_same(model, build(0), 0)
    with pytest.raises(ascwfbp.MismatchError):
        ascwfbp.broadcast_parameters([torch.zeros(1 + job.rank)], 0)
    assert ascwfbp.local_rank() == job.rank


def resumed(make, send_weights, send_state, order):
    """Rank 0 alone has a checkpoint, in which one layer has no state."""

    def run(job):
        saved_model = layers()
        saved = make(saved_model.parameters(), lr=0.03)
        train(OneProcess(), saved_model, saved, lambda m, r, s: loss(m[1:], r, s), range(3))
        model = layers()
        optimizer = make(model.parameters(), lr=0.5)
        for action in order.split():
            if action == "wrap":
                optimizer = job.wrap(optimizer, model)
            elif action == "load" and job.rank == 0:
                model.load_state_dict(saved_model.state_dict())
                optimizer.load_state_dict(saved.state_dict())
            elif action == "weights" and not isinstance(job, OneProcess):
                send_weights(model.state_dict(), root_rank=0)
            elif action == "state" and not isinstance(job, OneProcess):
                send_state(optimizer, root_rank=0)
        assert all(parameter.grad is None for parameter in model.parameters())
        return train(job, model, optimizer, steps=range(3))

    return like_one_process(run)


OURS = ascwfbp.broadcast_parameters, ascwfbp.broadcast_optimizer_state
resume_after_wrapping = resumed(torch.optim.AdamW, *OURS, "wrap load weights state")
resume_before_wrapping = resumed(torch.optim.SGD, *OURS, "load state wrap weights")


def uneven(job, join, after_step=lambda: None):
    """Rank r has 2 + 5r batches, so one of them sits out the profile and the switch."""
    torch.manual_seed(0)
    model = layers()
    optimizers = [
        job.wrap(sgd(part.parameters()), model, schedule="wfbp") for part in (model[:2], model[2:])
    ]
    for epoch in range(2):
        steps = range(2 + 5 * (job.ranks[-1] if epoch == 0 else 0) + 4 * (job.ranks[-1] > 0))
        for step in steps:
            model.zero_grad()
            has_batch = lambda r: step < 2 + 5 * (r if epoch == 0 else 0) + 4 * (r > 0)  # noqa: E731
            job.backward(lambda r: loss(model, r, step) if has_batch(r) else None)
            for optimizer in reversed(optimizers):
                optimizer.step()
            if not isinstance(job, OneProcess):
                after_step()
        if not isinstance(job, OneProcess):
            last = join()
            assert last == job.size - 1 or (epoch == 1 and last > 0)
    return train(job, model, torch.optim.SGD(model.parameters(), 0), steps=[0])


uneven_data_with_join = like_one_process(lambda job: uneven(job, ascwfbp.join))


def resources():
    gc.collect()
    time.sleep(0.3)
    me = psutil.Process()
    return me.num_threads(), me.num_fds()


@case
def closing_or_dropping_frees_everything(job):
    def use(end):
        model, optimizer = fresh(job)
        train(job, model, optimizer, steps=range(3))
        loss(model, job.rank, 0).backward()  # Leaves transfers in flight.
        job.optimizers.clear()
        end(optimizer)
        del optimizer
        assert not any(parameter._post_accumulate_grad_hooks for parameter in model.parameters())

    def close(optimizer):
        optimizer.close()
        with pytest.raises(RuntimeError, match="closed"):
            optimizer.step()

    use(close)
    before = resources()
    for _ in range(3):
        use(close)
        use(lambda optimizer: None)
    after = resources()
    assert after[0] <= before[0] and after[1] <= before[1], (before, after)


@case
def listens_on_the_interface_alone(job):
    me = psutil.Process()
    listening = lambda: {c.laddr for c in me.net_connections() if c.status == "LISTEN"}  # noqa: E731
    before = listening()
    model, optimizer = fresh(job, interface="lo")
    train(job, model, optimizer, steps=range(2))
    assert {address.ip for address in listening() - before} == {"127.0.0.1"}
    with pytest.raises(ValueError, match=r"no interface 'nowhere0'.*lo \(127.0.0.1\)"):
        fresh(job, interface="nowhere0")
    train(job, model, optimizer, steps=range(2))


@case
def the_engine_needs_no_optimizer(job):
    """As a module wrapper drives it, with an extension that notes what it is told."""

    class Noting(Extension):
        def step_ended(self, planner, buffers, parameters):
            told.append(planner.schedule.strategy)

    model, _ = fresh(OneProcess())
    reference, _ = fresh(OneProcess())
    parameters, told = dict(model.named_parameters()), []
    config = Config(schedule="wfbp", transport=job.transport, timeout=30)
    with contextlib.closing(Engine(lambda: parameters, config, extensions=[Noting()])) as engine:
        for step in range(10):
            for each, part in ((model, job), (reference, OneProcess())):
                each.zero_grad()
                with engine.hold():
                    part.backward(functools.partial(loss, each, step=step))
                part.backward(functools.partial(loss, each, step=step + 50))
            engine.reduce()
            grads = [[p.grad for p in each.parameters()] for each in (model, reference)]
            torch.testing.assert_close(*grads)
            engine.end_step()
    assert told == ["warm-up"] * 7 + ["wfbp"] * 3
