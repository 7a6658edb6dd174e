"""Values that cross the link in a codec's format."""

import contextlib
import itertools
import os
import time
import warnings
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import nn

from ascwfbp import CommunicationError
from ascwfbp.lanes import Lanes, Route, twins
from ascwfbp.lanes import lanes as lanes_module
from ascwfbp.lanes.world import find_world
from ascwfbp.profiler import network
from ascwfbp.solver import Network, Schedule, buckets
from ascwfbp.solver.wire import in_format
from ascwfbp.wire import codecs
from ranks.jobs import (
    OneProcess,
    assert_same,
    batch,
    case,
    in_float32,
    layers,
    loss,
    one_by_one,
    sgd,
    train,
)
from ranks.tables import ROWS, looked_up

ERRORS = {"lossless": 1e-6, "bf16": 0.006, "int8": 0.016, "int4": 0.28}  # Of two roundings.
MODES = "", "overlap", "overlap+halves", "shard", "shard+overlap"


def placings(job):
    return ["abcd", "abab"] if job.size == 4 else ["abc"]


def placed(job, placing):
    return mock.patch.object(lanes_module, "host_identity", lambda: placing[job.rank])


@contextlib.contextmanager
def opened(job, placing):
    lanes, device = Lanes(find_world(), 30), torch.empty(0).device
    lanes.open([device], 2, job.transport, two_way=True, exchanges=True)
    with placed(job, placing):
        assert lanes.open_twins(device.type, 2, coded=True)
    yield lanes
    lanes.gather(b"", "Ending")
    lanes.close()


def values_of(rank, length, dtype=torch.float32):
    return batch(rank, 0, length).to(dtype)


def summed(lanes, wire, values):
    """Whole, and in two halves."""
    whole, halved = values.clone(), values.clone()
    first = lanes.all_reduce(Route(0, wire=wire), whole)
    lanes.wait(lanes.reduce_scatter(Route(1, wire=wire), halved), "Scattering")
    lanes.wait(lanes.all_gather(Route(1, wire=wire), halved), "Gathering")
    lanes.wait(first, "Summing")
    return whole, halved


def assert_same_bits(lanes, *tensors):
    data = b"".join(t.detach().cpu().view(-1).view(torch.uint8).numpy().tobytes() for t in tensors)
    assert len(set(lanes.gather(data, "Comparing"))) == 1


def distance(found, wanted):
    return float((found.double() - wanted.double()).norm() / wanted.double().norm())


@case
def all_ranks_get_the_same_bits_of_a_near_sum_at_any_length(job):
    sizes = [(n, torch.float32) for n in (1, job.size + 1, 1001, 70_001)]
    sizes += [(1001, torch.bfloat16), (1001, torch.float64)]
    for placing in placings(job):
        with opened(job, placing) as lanes, mock.patch.dict(twins.PIECE_BYTES, cpu=1, cuda=1):
            for (wire, error), (length, dtype) in itertools.product(ERRORS.items(), sizes):
                total = sum(values_of(rank, length, dtype).double() for rank in range(job.size))
                for found in summed(lanes, wire, values_of(job.rank, length, dtype)):
                    assert_same_bits(lanes, found)
                    allowed = (error + 2 * torch.finfo(dtype).eps) * (1 if length > 1000 else 5)
                    assert distance(found, total) < allowed, (placing, wire, length, dtype)
            assert not summed(lanes, "int8", torch.zeros(0))[0].numel()


@case
def large_runs_take_both_connections(job):
    total = sum(values_of(rank, 1_500_001) for rank in range(job.size))
    with opened(job, placings(job)[0]) as lanes:
        for wire in ("lossless", "bf16"):
            for found in summed(lanes, wire, values_of(job.rank, len(total))):
                assert distance(found, total) < ERRORS[wire]


@case
def many_at_once_keep_their_order_whichever_rank_is_late(job):
    lengths = [0, *(1000 + 3000 * (n % 7) for n in range(30))]
    with opened(job, placings(job)[0]) as lanes, mock.patch.dict(twins.PIECE_BYTES, cpu=1, cuda=1):
        buffers, works = [values_of(job.rank, n or 1)[:n] for n in lengths], []
        for number, buffer in enumerate(buffers):
            time.sleep(0.02 * (number % 9 == job.rank))
            start = lanes.all_reduce if number % 3 else lanes.reduce_scatter
            works.append(start(Route(0, wire="lossless"), buffer))
        for buffer, work in zip(buffers, works, strict=True):
            lanes.wait(work, "Summing")
            total = sum(
                values_of(rank, len(buffer) or 1)[: len(buffer)] for rank in range(job.size)
            )
            torch.testing.assert_close(lanes.own_part(buffer), lanes.own_part(total))


@case
def only_what_crosses_between_hosts_is_rounded(job):
    """Each host's values cancel, which they would not once rounded."""
    if job.size == 4:
        values = values_of(job.rank % 2, 5000) * (1 if job.rank < 2 else -1)
        with opened(job, "abab") as lanes:
            assert not any(found.any() for found in summed(lanes, "int4", values))
        with opened(job, "abcd") as lanes:
            assert all(found.any() for found in summed(lanes, "int4", values))


@case
def zeros_stay_and_one_ranks_infinity_or_nan_reaches_all(job):
    values = values_of(job.rank, 3000)
    values[::2] = 0
    if job.rank == 1:
        values[[1, 1501, 2999]] = torch.tensor([torch.inf, torch.nan, -torch.inf]).float()
    for placing in placings(job):
        with opened(job, placing) as lanes:
            for found in itertools.chain(*(summed(lanes, wire, values) for wire in ERRORS)):
                assert not found[::2].any()
                assert (~found.isfinite()).nonzero().flatten().tolist() == [1, 1501, 2999]
                assert str(found[[1, 1501, 2999]].tolist()) == "[inf, nan, -inf]"


@case
def a_rank_that_has_no_kernels_agrees_with_the_rest(job):
    total = sum(values_of(rank, 5000) for rank in range(job.size))
    with (
        mock.patch.object(codecs, "has_kernels", lambda: job.rank != 1),
        mock.patch.object(lanes_module, "has_kernels", lambda: job.rank != 1),
        opened(job, placings(job)[0]) as lanes,
    ):
        for wire, error in ERRORS.items():
            for found in summed(lanes, wire, values_of(job.rank, 5000)):
                assert_same_bits(lanes, found)
                assert distance(found, total) < error


def trained(job, wire):
    """With rows, an unused layer, a second pass in one step, and clipping in every other."""
    torch.manual_seed(0)
    model = nn.ModuleList([nn.Embedding(ROWS, 8), layers(3), nn.Linear(8, 8)])
    optimizer = sgd(model.parameters())
    *rest, last = one_by_one(optimizer, model).transfers
    schedule = Schedule([*rest, replace(last, collective="rows", sent_bytes=400)])
    options = {"schedule": schedule, "wire": wire}
    if wire == "lossless":
        options = {"schedule": in_format(schedule, wire)}
    optimizer = job.wrap(optimizer, model, **options)
    for step in range(8):
        optimizer.zero_grad()
        for part in range(1 + (step == 5)):
            job.backward(lambda rank: looked_up(model[:2], rank, 3 * step + part))  # noqa: B023
        if step % 2:
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
    optimizer.consolidate_state_dict() if "shard" in job.mode else optimizer.flush()
    assert model[2].weight.grad is None
    return model, optimizer


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def in_mode(mode):
    @case
    @in_float32()
    def run(job):
        job.mode, placing = mode, placings(job)[-1]
        reference, _ = trained(OneProcess(), "exact")
        torch.manual_seed(0)
        start = flat(nn.ModuleList([nn.Embedding(ROWS, 8), layers(3), nn.Linear(8, 8)]))
        with opened(job, placing) as lanes, placed(job, placing):
            assert_same(trained(job, "lossless")[0], reference, 1e-6, gradients=False)
            for wire in ("bf16", "int8", "int4"):
                state = torch.manual_seed(0).get_state()
                model, optimizer = trained(job, wire)
                assert optimizer.schedule.formats == {
                    wire: 8 + ("shard" in mode)
                }  # It has no rows.
                assert_same_bits(lanes, flat(model))
                moved = distance(flat(model) - start, flat(reference) - start)
                assert ERRORS[wire] / 200 < moved < ERRORS[wire], (wire, moved)
                assert torch.equal(model[2].weight, reference[2].weight)
                after = torch.get_rng_state()
                torch.set_rng_state(state)
                trained(OneProcess(), "exact")
                assert torch.equal(after, torch.get_rng_state())

    return run


whole, overlapped, in_halves, sharded, sharded_and_overlapped = map(in_mode, MODES)


@case
@in_float32()
def one_ranks_overflow_skips_the_step_on_all(job):
    for job.mode in MODES[:3]:
        model = layers()
        optimizer = job.wrap(sgd(model.parameters()), model, wire="int8")
        scaler = torch.amp.GradScaler(torch.empty(0).device.type, init_scale=1024.0)
        for step in range(6):
            optimizer.flush()
            before, factor = flat(model), torch.inf if (step, job.rank) == (4, 1) else 1
            optimizer.zero_grad()
            scaler.scale(loss(model, job.rank, step) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.flush()
            assert torch.equal(flat(model), before) == (step == 4)
        assert scaler.get_scale() == 512


@case
@in_float32()
def a_small_gradient_is_not_rounded_by_its_neighbours_scale_even_after_a_nan(job):
    for job.mode in MODES:
        model = nn.Module()
        for name, length in zip("abc", (10, 7, 300), strict=True):
            model.register_parameter(name, nn.Parameter(torch.zeros(length)))
        model.forward = lambda last, m=model: (m.a + m.c[:10] * last).sum() + m.b.sum() * 1e-6
        sizes = [(name, p.nbytes) for name, p in model.named_parameters()]
        plain = torch.optim.SGD(model.parameters(), lr=1)
        optimizer = job.wrap(plain, model, schedule=buckets(sizes, 1 << 20, 1), wire="int8")
        for step in range(4):
            optimizer.zero_grad()
            model(torch.nan if step == 2 else job.rank).backward()
            if nn.utils.clip_grad_norm_(model.parameters(), 1e9).isfinite():
                optimizer.step()
        optimizer.flush()
        torch.testing.assert_close(model.b.detach(), torch.full((7,), -3e-6), rtol=0.03, atol=0)


def planned(job, wire, seconds_per_byte):
    link = replace(Network.linear(1e-4, seconds_per_byte, 2), ranks=job.size)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 256), nn.Linear(256, 256), nn.Linear(256, 8))
    with mock.patch.object(network, "fit", lambda *_: link):
        optimizer = job.wrap(sgd(model.parameters(), lr=0.01), model, schedule="optimal", wire=wire)
        return train(job, model, optimizer, loss, range(9)), optimizer


@case
@in_float32()
def the_planner_codes_only_where_the_link_is_slow(job):
    for wire in ("exact", "auto"):
        assert not planned(job, wire, 1e-12)[1].schedule.formats
    _, optimizer = planned(job, "auto", 1e-5)
    assert "int8" in optimizer.schedule.formats and "int4" not in optimizer.schedule.formats
    assert "Coding saves" in str(optimizer.report())
    model, optimizer = planned(job, "exact", 1e-5)
    on_nccl = torch.empty(0).is_cuda
    assert list(optimizer.schedule.formats) == ["lossless"] * (not on_nccl)
    assert "wire" in [advice.name for advice in optimizer.report().advice]
    assert_same(model, planned(OneProcess(), "exact", 0)[0], 1e-6)


@case
def ranks_that_ask_for_unlike_formats_are_refused(job):
    model = layers()
    with pytest.raises(ValueError, match="option wire"):
        job.wrap(sgd(model.parameters()), model, wire="int8" if job.rank else "bf16")


@case
def a_rank_that_stays_away_is_named(job):
    if job.transport == "mpi" or torch.empty(0).is_cuda:  # Neither ends with a request unanswered.
        return
    lanes = Lanes(find_world(), 30)
    lanes.open([torch.device("cpu")], 1, job.transport)
    lanes.open_twins("cpu", 1, coded=True)
    lanes.timeout = 3
    if job.rank == 1:
        deadline = time.monotonic() + 30
        while not os.path.exists("gave-up") and time.monotonic() < deadline:
            time.sleep(0.1)
        return lanes.close()
    warnings.filterwarnings("ignore", "Summing has waited")
    with pytest.raises(CommunicationError, match=r"(?i)rank 1\b"):
        lanes.wait(lanes.all_reduce(Route(0, wire="int8"), torch.ones(100)), "Summing")
    open("gave-up", "w").close()
