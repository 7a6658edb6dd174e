"""Reducing inside each host first. The ranks are told which host they are on."""

import contextlib
import os
import time
import warnings
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import nn

from ascwfbp import CommunicationError
from ascwfbp.lanes import Lanes, Route, hosts
from ascwfbp.lanes import lanes as lanes_module
from ascwfbp.lanes.world import find_world
from ascwfbp.profiler import network
from ascwfbp.solver import Network, Schedule
from ranks.jobs import OneProcess, case, layers, like_one_process, loss, one_by_one, sgd, train
from ranks.tables import ROWS, looked_up

CPU = [torch.device("cpu")]
PLACINGS = {4: ["aabb", "abab"], 6: ["aaabbb", "abcabc", "aabbaa"]}


@contextlib.contextmanager
def placed(job, placing=None):
    host = (placing or PLACINGS[job.size][-1])[job.rank]
    with mock.patch.object(lanes_module, "host_identity", lambda: host):
        yield


def opened(job, placing=None, timeout=30):
    lanes = Lanes(find_world(), timeout)
    lanes.open(CPU, 2, job.transport)
    with placed(job, placing):
        return lanes, lanes.open_twins("cpu", 2)


def numbers(rank, length, dtype):
    """Whole and small, so that every type sums them exactly."""
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(9, (length,), generator=generator).to(dtype)


@case
def every_collective_at_any_length_and_placing(job):
    sizes = [(n, torch.float32) for n in (0, 1, job.size - 1, job.size + 3, 700_001)]
    for placing in PLACINGS[job.size]:
        with mock.patch.object(hosts, "PIECE_BYTES", 1 << 20):
            lanes, has_twins = opened(job, placing)
            assert has_twins
            for length, dtype in [*sizes, (1001, torch.bfloat16), (1001, torch.float64)]:
                total = sum(numbers(rank, length, dtype) for rank in range(job.size))
                whole, halved = (numbers(job.rank, length, dtype) for _ in range(2))
                works = (
                    lanes.all_reduce(Route(0, by_hosts=True), whole),
                    lanes.reduce_scatter(Route(1, by_hosts=True), halved),
                )
                for work in works:
                    lanes.wait(work, "Summing")
                assert torch.equal(whole, total)
                assert torch.equal(lanes.own_part(halved), lanes.own_part(total))
                lanes.wait(lanes.all_gather(Route(1, by_hosts=True), halved), "Gathering")
                assert torch.equal(halved, total)
        lanes.gather(b"", "Ending")
        lanes.close()


@case
def all_ranks_round_alike(job):
    lanes, _ = opened(job)
    for length in (33, 400_000):
        torch.manual_seed(job.rank)
        values = torch.randn(length, dtype=torch.float32)
        lanes.wait(lanes.all_reduce(Route(0, by_hosts=True), values), "Summing")
        assert len(set(lanes.gather(values.numpy().tobytes(), "Comparing"))) == 1
    lanes.close()


@case
def without_hosts_the_plain_lane_serves(job):
    for placing in ("aaaaaa", "abcdef", "aaabcd"):
        lanes, has_twins = opened(job, placing)
        values = torch.ones(5)
        lanes.wait(lanes.all_reduce(Route(1, by_hosts=True), values), "Summing")
        assert not has_twins
        assert values.tolist() == [job.size] * 5
        lanes.gather(b"", "Ending")
        lanes.close()


def mixed(schedule):
    transfers = (
        replace(t, algorithm="auto" if number % 3 == 1 else "hosts")
        for number, t in enumerate(schedule.transfers)
    )
    return Schedule.from_json(Schedule(tuple(transfers)).to_json())


def in_mode(mode):
    @like_one_process
    def run(job):
        job.mode = mode
        model = nn.ModuleList([nn.Embedding(ROWS, 8), layers(3)])
        optimizer = sgd(model.parameters())
        *rest, last = one_by_one(optimizer, model).transfers
        rows = replace(last, collective="rows", sent_bytes=400)
        with placed(job):
            optimizer = job.wrap(optimizer, model, schedule=mixed(Schedule([*rest, rows])))
            for step in range(8):
                optimizer.zero_grad()
                for part in range(1 + (step == 5)):
                    job.backward(lambda rank: looked_up(model, rank, 3 * step + part))  # noqa: B023
                if step % 2:
                    nn.utils.clip_grad_norm_(model.parameters(), 0.05)
                optimizer.step()
        optimizer.flush()
        assert isinstance(job, OneProcess) or optimizer.schedule.by_hosts == 5
        return model

    return run


whole, overlapped, in_halves = in_mode(""), in_mode("overlap"), in_mode("overlap+halves")
sharded, sharded_and_overlapped = in_mode("shard"), in_mode("shard+overlap")


@like_one_process
def the_planner_times_both_ways_and_takes_the_cheaper(job):
    fit, counts = network.fit, []

    def slow_ring(*arguments):
        found = fit(*arguments)
        counts.append(found.by_hosts.hosts)
        ring = replace(Network.linear(1e-3, 1e-5, 2), ranks=job.size)
        return ring.with_hosts(2, Network.linear(1e-3, 5e-6, 2))

    model = layers()
    with placed(job), mock.patch.object(network, "fit", slow_ring):
        optimizer = job.wrap(sgd(model.parameters()), model, schedule="optimal")
        train(job, model, optimizer, loss, range(9))
    if not isinstance(job, OneProcess):
        assert counts == [job.size // 2] * (job.rank == 0)
        assert optimizer.schedule.by_hosts == len(optimizer.schedule.transfers)
        assert "By hosts" in str(optimizer.report())
    return train(job, model, optimizer, loss, range(9, 14))


def with_lanes(lanes, asked):
    @like_one_process
    def run(job):
        model, counts = layers(), []

        def idle(samples, count, *_):
            counts.append(count)
            return True

        with placed(job), mock.patch.object(network, "needs_more_lanes", idle):
            optimizer = job.wrap(sgd(model.parameters()), model, schedule="optimal", lanes=lanes)
            train(job, model, optimizer)
        assert isinstance(job, OneProcess) or counts == asked
        return model

    return run


idle_lanes_double_up_to_twelve, given_lanes_stay = with_lanes(None, [3, 6]), with_lanes(2, [])


@case
def a_rank_that_stays_away_is_named_on_every_host(job):
    if job.transport == "mpi":  # It cannot end with a request unanswered.
        return
    lanes, _ = opened(job)
    lanes.timeout = 3
    if job.rank == 1:
        deadline = time.monotonic() + 30
        while not os.path.exists("gave-up") and time.monotonic() < deadline:
            time.sleep(0.1)
        lanes.close()
        return
    warnings.filterwarnings("ignore", "Summing has waited")
    with pytest.raises(CommunicationError, match=r"(?i)rank 1\b"):
        lanes.wait(lanes.all_reduce(Route(0, by_hosts=True), torch.ones(100)), "Summing")
    open("gave-up", "w").close()
