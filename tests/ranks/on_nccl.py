"""Ranks with a simulated GPU each. After every case, the test compares their NCCL launches."""

import contextlib
import math
import os
import sys
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ascwfbp
from ascwfbp.base.deadlines import poll
from ascwfbp.compat import devices
from ascwfbp.engine.launch_order import LaunchOrder
from ascwfbp.engine.planning import drift
from ascwfbp.integrations.door import Door
from ascwfbp.lanes import Lanes, nccl, nccl_settings
from ascwfbp.lanes.world import find_world
from ascwfbp.reducer.packer import Packer
from ascwfbp.solver import Schedule, buckets
from ranks.jobs import (
    OneProcess,
    assert_same,
    batch,
    case,
    deferred,
    layers,
    like_one_process,
    loss,
    one_by_one,
    sgd,
    train,
)
from ranks.tables import looked_up, tokens, with_table
from ranks.tied import headed, tied

STEPS = range(5)


def scripts_all_reduce(job, tensor):
    if not isinstance(job, OneProcess):
        if not dist.is_initialized():
            dist.init_process_group("nccl")
        dist.all_reduce(tensor.detach().clone())


def skipping(model, rank, step, between=lambda values: values):
    """Rank 1 leaves out another layer in each step, so its groups are complete at other times."""
    values = batch(rank, step)
    for number, layer in enumerate(model):
        values = between(values if rank == 1 and number == 3 - step % 3 else layer(values))
    return values.square().mean()


def logs_its_loss(job):
    model = layers()
    optimizer = job.wrap(sgd(model.parameters()), model)
    for step in STEPS:
        optimizer.zero_grad()
        job.backward(lambda rank: skipping(model, rank, step))  # noqa: B023
        scripts_all_reduce(job, torch.ones(1))
        optimizer.step()
    return model


skipped_layers_beside_a_loss_all_reduce = like_one_process(logs_its_loss)


@like_one_process
def skipped_layers_beside_collectives_in_backward(job):
    def like_sync_batch_norm(values):
        values = values.view_as(values)
        values.register_hook(lambda grad: scripts_all_reduce(job, grad))
        return values

    model = layers()
    optimizer = job.wrap(sgd(model.parameters()), model)
    return train(job, model, optimizer, lambda *at: skipping(*at, like_sync_batch_norm), STEPS)


@like_one_process
def two_optimizers_reached_in_different_orders_then_join(job):
    def crossing(rank, step):
        first, second = (model[:2], model[2:])[:: 1 - 2 * rank]
        return second(first(batch(rank, step))).square().mean() if step < 5 - 2 * rank else None

    model = layers()
    optimizers = [job.wrap(sgd(part.parameters()), part) for part in (model[:2], model[2:])]
    for step in range(5 - 2 * job.rank):
        model.zero_grad()
        job.backward(lambda rank: crossing(rank, step))  # noqa: B023
        for optimizer in optimizers:
            optimizer.step()
    if not isinstance(job, OneProcess):
        ascwfbp.join()
    model.zero_grad()
    return model


def wrapped(model, **options):
    if not dist.is_initialized():
        dist.init_process_group("nccl")
    return ascwfbp.DistributedDataParallel(model, [torch.cuda.current_device()], **options)


class Skipping(nn.Module):
    """It has a buffer that each rank changes in its own way."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = layers()
        self.register_buffer("seen", torch.zeros(2))

    def forward(self, rank, step):
        self.seen += rank + 1
        return skipping(self.layers, rank, step)


def under_the_wrapper(has_door):
    @case
    def compare(job):
        """Rank 0 runs out of data first."""
        inner, reference = Skipping(), Skipping()
        options = {} if has_door else {"schedule": one_by_one(sgd(inner.parameters()), inner)}
        model, optimizer = wrapped(inner, **options), sgd(inner.parameters())
        if has_door:
            plan = deferred(one_by_one(optimizer, inner), halves=True)
            (optimizer,) = Door(schedule=plan).take(model, [optimizer])
        plain = sgd(reference.parameters())

        def take(step, module, optimizer, shares):
            optimizer.zero_grad()
            for rank, share in shares.items():
                (module(rank, step) * share).backward()
            nn.utils.clip_grad_norm_(module.parameters(), 0.1)
            optimizer.step()

        for step in range(7):
            take(step, reference, plain, dict.fromkeys([0, 1] if step < 5 else [1], 0.5))
        for step in STEPS:
            take(step, model, optimizer, {job.rank: 1})
            scripts_all_reduce(job, torch.ones(1))
        assert inner.seen.tolist() == [5 + job.rank] * 2 and model.schedule.overlaps == has_door
        with model.join():
            for step in range(5, 5 + 2 * job.rank):
                take(step, model, optimizer, {job.rank: 1})
        assert_same(inner.layers, reference.layers, gradients=False)

    return compare


the_wrapper_with_buffers_skipped_layers_and_join = under_the_wrapper(False)
and_as_a_framework_uses_it = under_the_wrapper(True)


@case
def groups_leave_during_backward_beside_a_wrapper_that_only_evaluates(job):
    inner, launches, during = layers(), sys.modules["sim_nccl"].launches, []
    model = wrapped(inner, schedule=one_by_one(sgd(inner.parameters()), inner))
    teacher = wrapped(layers())
    inner[0][0].weight.register_hook(lambda _: during.append(len(launches)))
    for step in STEPS:
        with torch.no_grad():
            teacher(batch(job.rank, step))
        before = len(launches)
        loss(model, job.rank, step).backward()
    assert during[-1] - before >= 6


@case
def the_wrapper_stops_the_host_once(job):
    model = wrapped(layers())
    counts = stops_in_each_step(job, model, sgd(model.parameters()), 40, clips=True)
    assert counts[-9:] == [["transfers"]] * 9, counts


@case
def groups_still_leave_during_backward(job):
    model, launches = layers(), sys.modules["sim_nccl"].launches
    optimizer = job.wrap(sgd(model.parameters()), model)
    train(job, model, optimizer, steps=range(3))
    before, during = len(launches), []
    model[0][0].weight.register_hook(lambda _: during.append(len(launches) - before))
    train(job, model, optimizer, steps=[3])
    assert during[0] >= 6 and len(launches) - before == 8


def polling(done, seconds):
    sys.modules["sim_streams"].note_stop("transfers")
    return poll(done, seconds)


def stops_in_each_step(job, model, optimizer, steps, inputs_of=batch, clips=False):
    streams, counts = sys.modules["sim_streams"], []
    with mock.patch.object(nccl, "poll", polling):
        for step in range(steps):
            inputs, before = inputs_of(job.rank, step), len(streams.stops)
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            if clips:
                nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
            counts.append(streams.stops[before:])
    return counts


@case
def nor_does_a_narrow_wire(job):
    torch.manual_seed(0)
    model = layers()
    optimizer = job.wrap(sgd(model.parameters()), model, wire="int4")
    counts = stops_in_each_step(job, model, optimizer, 12, clips=True)
    assert counts[-3:] == [["transfers"]] * 3, counts


@case
def a_steady_step_stops_the_host(job):
    """Once: before a weight changes, or under `overlap=` at the last that forward needs."""
    torch.manual_seed(0)
    model = layers()
    optimizer = job.wrap(
        sgd(model.parameters()), model, **({} if job.mode else {"schedule": "optimal"})
    )
    with mock.patch.object(drift, "WINDOW_STEPS", 4), mock.patch.object(drift, "DRIFT", 1e9):
        counts = stops_in_each_step(job, model, optimizer, 16 if job.mode else 40)
    assert counts[-9:] == [["transfers"]] * 9, counts


@case
def clipping_stops_the_host_no_more_often(job):
    torch.manual_seed(0)
    model = layers()
    counts = stops_in_each_step(
        job, model, job.wrap(sgd(model.parameters()), model), 12, clips=True
    )
    assert counts[-3:] == [["transfers"]] * 3, counts
    torch.manual_seed(0)
    alone, reference = OneProcess(), layers()
    optimizer = sgd(reference.parameters())
    for step in range(12):
        optimizer.zero_grad()
        alone.backward(lambda rank: reference(batch(rank, step)).square().mean())  # noqa: B023
        nn.utils.clip_grad_norm_(reference.parameters(), 0.01)
        optimizer.step()
    assert_same(model, reference, gradients=False)


@like_one_process(tolerance=1e-5)
def nor_does_a_scaler_with_a_fused_optimizer(job):
    model, streams, counts = layers().float(), sys.modules["sim_streams"], []
    optimizer = job.wrap(torch.optim.SGD(model.parameters(), 0.1, fused=True), model)
    scaler = torch.amp.GradScaler(init_scale=4.0, growth_interval=3)
    with mock.patch.object(nccl, "poll", polling):
        for step in range(12):
            factor = math.inf if step == 9 else 1.0
            batches = {rank: batch(rank, step).float() for rank in job.ranks}
            before = len(streams.stops)
            optimizer.zero_grad()
            job.backward(lambda rank: scaler.scale(model(batches[rank]).square().mean() * factor))  # noqa: B023
            scaler.step(optimizer)
            scaler.update()
            counts.append(streams.stops[before:])
    assert isinstance(job, OneProcess) or counts[-4:] == [["transfers"]] * 4, counts
    model.zero_grad()
    return model


@case
def a_schedule_that_defers_some_groups_stops_the_host_once(job):
    torch.manual_seed(0)
    model = layers()
    now = one_by_one(sgd(model.parameters()), model)
    schedule = Schedule([*now.transfers[:4], *deferred(now).transfers[4:]])
    optimizer = job.wrap(sgd(model.parameters()), model, schedule=schedule, overlap=model)
    counts = stops_in_each_step(job, model, optimizer, 8)
    assert counts[-3:] == [["transfers"]] * 3, counts


@case
def rows_stop_the_host_no_more_often(job):
    model, optimizer = with_table(job)
    counts = stops_in_each_step(job, lambda rows: model[1](model[0](rows)), optimizer, 12, tokens)
    assert counts[-3:] == [["transfers"]] * 3, counts


@like_one_process
def rows_that_outgrow_their_room(job):
    return train(job, *with_table(job), lambda *at: looked_up(*at, 2 * 3 ** at[2]), range(10))


@like_one_process
def a_tied_table(job):
    return train(job, *tied(job), lambda *at: headed(*at, 6 + 100 * (at[2] == 4)), range(7))


@like_one_process
def clipping_with_groups_in_halves(job):
    job.mode = "" if isinstance(job, OneProcess) else "overlap+halves"
    model, optimizer = with_table(job)
    for step in range(6):
        optimizer.zero_grad()
        job.backward(lambda rank: looked_up(model, rank, step))  # noqa: B023
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
    return model


@case
def weights_that_only_a_stream_waited_for_raise_after_a_fault(job):
    torch.manual_seed(0)
    model = layers()
    schedule = deferred(one_by_one(sgd(model.parameters()), model))
    optimizer = job.wrap(sgd(model.parameters()), model, schedule=schedule, overlap=model)
    for step in STEPS:
        optimizer.zero_grad()
        loss(model, job.rank, step).backward()
        optimizer.step()
    time.sleep(1)  # All has arrived, so each module takes only its own group.
    values = model[0](batch(job.rank, 0))
    assert type(model[0][0].weight) is nn.Parameter
    optimizer._ascwfbp.engine.lanes._watch.abort()
    with pytest.raises(ascwfbp.CommunicationError):
        model[1](values)
    with pytest.raises(RuntimeError, match="Step 5 was cut short, and 8 parameter"):
        model[0][0].weight.sum()


def on_two_streams(job):
    """One group takes gradients from two streams that have no order between them."""
    model, main = layers(), torch.cuda.current_stream()
    sizes = [(name, parameter.nbytes) for name, parameter in model.named_parameters()][::-1]
    schedule = buckets(sizes, 3 * 576, 1)
    optimizer = job.wrap(sgd(model.parameters()), model, schedule=schedule)
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    for step in STEPS:
        for stream in streams:
            stream.wait_stream(main)
        optimizer.zero_grad()
        for stream, part in zip(streams, (model[2:], model[:2]), strict=True):
            with torch.cuda.stream(stream):
                job.backward(lambda rank: loss(part, rank, step))  # noqa: B023
        for stream in streams:
            main.wait_stream(stream)
        optimizer.step()
    return model


gradients_from_two_streams = like_one_process(on_two_streams)


@like_one_process
def each_step_on_a_new_stream(job):
    model = layers()
    optimizer = job.wrap(sgd(model.parameters()), model)
    last = torch.cuda.current_stream()
    for step in STEPS:
        stream, before = torch.cuda.Stream(), last
        stream.wait_stream(before)
        with torch.cuda.stream(last := stream):
            train(job, model, optimizer, steps=[step])
        torch.cuda.synchronize()
    return model


@case
def the_scripts_nccl_settings_are_left_alone(job):
    with mock.patch.dict(os.environ, TORCH_NCCL_ASYNC_ERROR_HANDLING="1"):
        model = layers()
        train(job, model, job.wrap(sgd(model.parameters()), model), steps=range(2))
        assert not sys.modules["sim_nccl"].groups[-1].kills
        assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "1"
        assert "TORCH_NCCL_ENABLE_MONITORING" not in os.environ
    assert os.environ[nccl_settings.ORDER] == "1"


@case
def an_nccl_that_cannot_order_lanes_gets_one(job):
    device, counts = torch.get_default_device(), []
    for version in ("2.26.2", "2.26.2" if job.rank == 0 else "2.21.5"):
        lanes = Lanes(find_world(), 30)
        with contextlib.closing(lanes), mock.patch.dict(os.environ, SIMULATED_NCCL=version):
            counts.append(lanes.open_up_to(device, 3, None))
    assert counts == [3, 1]


@case
def ranks_that_share_a_gpu_use_gloo_and_say_so(job):
    model = layers()
    with mock.patch.object(devices, "identity", return_value="the same"):
        with pytest.raises(ValueError, match="ranks 0 and 1 share a GPU"):
            job.wrap(sgd(model.parameters()), model, transport="nccl").step()
        job.close()
        speaks = pytest.warns(RuntimeWarning, match="travel over Gloo")
        with speaks if job.rank == 0 else contextlib.nullcontext():
            train(job, model, job.wrap(sgd(model.parameters()), model), steps=range(2))


@case
def a_model_on_two_gpus_is_refused_by_nccl(job):
    model = nn.Sequential(nn.Linear(2, 2, device="cuda:0"), nn.Linear(2, 2, device="cuda:1"))
    optimizer = job.wrap(sgd(model.parameters()), model, transport="nccl")
    with pytest.raises(ValueError, match="its model is on 2 GPUs"):
        optimizer.step()
    sys.modules["sim_streams"].touched.discard(1 - job.rank)


# The tests expect these to fail.


@case
def broken_launch_order(job):
    with mock.patch.object(LaunchOrder, "matters", False):
        logs_its_loss(job)


@case
def broken_stream_order(job):
    with mock.patch.object(devices.Streams, "note"):
        on_two_streams(job)


@case
def broken_placement(job):
    model = layers()
    with mock.patch.object(Packer, "scale_sum", lambda _, sums: sums.mul_(sums.cpu())):
        train(job, model, job.wrap(sgd(model.parameters()), model), steps=STEPS)
