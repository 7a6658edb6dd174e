"""Tables that travel as rows. Whatever touches them, `.grad` is dense and that of one process."""

# ruff: noqa: B023

import copy
import math
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ascwfbp
from ascwfbp.engine import frozen
from ascwfbp.lanes import Lanes
from ascwfbp.profiler import network
from ascwfbp.solver import Network, Schedule
from ranks.contract import Halve
from ranks.jobs import (
    OneProcess,
    batch,
    case,
    layers,
    like_one_process,
    loss,
    one_by_one,
    sgd,
    train,
)

ROWS, ROW_BYTES = 2000, 8 + 64
SLOW = Network.linear(1e-4, 1e-6, 2)


def tokens(rank, step, count=6):
    return (torch.arange(count) * (7 + rank) + 13 * step) % ROWS


def looked_up(model, rank, step, count=6):
    return model[1](model[0](tokens(rank, step, count))).square().mean()


def with_table(job, table=None, **options):
    model = nn.ModuleList([table or nn.Embedding(ROWS, 8, padding_idx=13), layers(2)])
    optimizer = sgd(model.parameters())
    *rest, last = one_by_one(optimizer, model).transfers
    schedule = Schedule([*rest, replace(last, collective="rows", sent_bytes=8 * ROW_BYTES)])
    return model, job.wrap(optimizer, model, schedule=schedule, **options)


def using(loss_of, table=lambda: None, **options):
    def run(job):
        return train(job, *with_table(job, table(), **options), loss_of)

    return like_one_process(run)


def transposed():
    table = nn.Embedding(ROWS, 8)
    table.weight = nn.Parameter(batch(0, 0, 8, ROWS).t())
    return table


lookups = using(looked_up)
summed = using(looked_up, op="sum")
predivided = using(looked_up, gradient_predivide_factor=4.0)
stored_by_columns = using(looked_up, transposed)
unused_on_some_ranks = using(
    lambda m, rank, step: looked_up(m, rank, step) if rank == step % 4 else loss(m[1], rank, step)
)
batches_far_larger_than_the_room = using(
    lambda m, rank, step: looked_up(m, rank, step, [6, 300, 2, 5000][(step + rank) // 2 % 4])
)
a_penalty_on_the_whole_table = using(
    lambda m, rank, step: looked_up(m, rank, step) + (step % 5 == 3) * m[0].weight.square().mean()
)
tied_to_a_head_on_one_rank = using(
    lambda m, rank, step: (
        looked_up(m, rank, step) + (rank == 1) * (batch(rank, step) @ m[0].weight.T).tanh().mean()
    )
)
checkpointed = using(
    lambda m, rank, step: (
        looked_up(m, rank, step)
        + checkpoint(
            lambda x: looked_up(m, rank, step + 9) * x.sum(), m[1](batch(0, 0)), use_reentrant=True
        )
    )
)


@like_one_process(refused={"shard": "Leave compression out"})
def compressed(job):
    return train(job, *with_table(job, compression=Halve), looked_up)


@like_one_process
def accumulated_clipped_and_kept(job):
    model, optimizer = with_table(job)
    for step in range(12):
        optimizer.zero_grad(set_to_none=step < 6)
        for part in range(1 + step % 3):
            job.backward(lambda rank: looked_up(model, rank, 5 * step + part))
        if step % 2:
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
    return model


@case
def a_nan_reaches_every_rank_and_the_next_step_is_clean(job):
    model, optimizer = with_table(job)
    for step in range(6):
        optimizer.zero_grad()
        (looked_up(model, job.rank, step) * (math.nan if job.rank == step - 2 else 1)).backward()
        spoiled = model[0].weight.grad.isnan().any(1).nonzero().flatten().tolist()
        expected = {*tokens(step - 2, step).tolist()} - {13} if 0 <= step - 2 < job.size else ()
        assert spoiled == sorted(expected)


@case
def the_room_follows_the_batches(job):
    """A large batch goes twice, and then whole. Once batches are small again, so are the rows."""

    def counting(real):
        def count(lanes, lane, buffer, *rest):
            sizes[-1].append(buffer.nbytes)
            return real(lanes, lane, buffer, *rest)

        return count

    model, optimizer = with_table(job)
    whole, sizes = model[0].weight.nbytes, []
    with (
        mock.patch.object(Lanes, "all_gather", counting(Lanes.all_gather)),
        mock.patch.object(Lanes, "all_reduce", counting(Lanes.all_reduce)),
        mock.patch("ascwfbp.reducer.transfers.rows.DECAY", 0.3),
    ):
        for step in range(12):
            sizes.append([])
            count = 5000 if step in (3, 4) else 6
            train(job, model, optimizer, lambda *at: looked_up(*at, count), [step])
    if "shard" not in job.mode:
        assert [n for n, some in enumerate(sizes) if whole in some] == [3, 4, 5]
        assert max(sum(sizes[2]), sum(sizes[-1])) < whole / 20


def planned(job, loss_of):
    model = nn.ModuleList([nn.Embedding(ROWS, 8), layers(2)])
    optimizer = job.wrap(sgd(model.parameters()), model, schedule="optimal")
    with mock.patch.object(network, "fit", lambda _, ranks, *hosts: replace(SLOW, ranks=ranks)):
        train(job, model, optimizer, loss_of, range(9))
    if isinstance(job, OneProcess):
        return train(job, model, optimizer, loss_of, range(9, 32)), None
    favourite = optimizer.schedule
    train(job, model, optimizer, loss_of, range(9, 32))
    return model, {
        t.tensors[0]: t.sent_bytes for t in favourite.transfers if t.collective == "rows"
    }


@like_one_process
def the_planner_finds_a_table(job):
    model, rows = planned(job, lambda m, rank, step: looked_up(m, rank, step, 20 * (rank == 1) + 4))
    assert rows in (None, {} if "shard" in job.mode else {"0.weight": 30 * ROW_BYTES})
    return model


@like_one_process
def the_planner_leaves_a_crowded_table_whole(job):
    model, rows = planned(job, lambda *at: looked_up(*at, 5000))
    assert not rows
    return model


@like_one_process
@mock.patch.object(frozen, "PATIENCE_ROUNDS", 3)
def frozen_layers_stop_travelling_until_they_thaw(job):
    model, sent = layers(), []
    optimizer = job.wrap(sgd(model.parameters()), model)
    for step in range(20):
        model[0].requires_grad_(not (2 <= step < 8 or step >= 10))
        train(job, model, optimizer, steps=[step])
        sent.append(isinstance(job, OneProcess) or "0.0.weight" in optimizer.schedule.tensor_bytes)
    without = (
        [] if isinstance(job, OneProcess) or "shard" in job.mode else [5, 6, 7, 16, 17, 18, 19]
    )
    assert [step for step, travels in enumerate(sent) if not travels] == without
    return model


def with_max_norm(build, steps_of_rank_1=20, refused=None):
    def lookup(model, rank, step):
        if rank == 1 and step >= steps_of_rank_1:
            return None
        rows = torch.randint(40, (2, 3), generator=torch.Generator().manual_seed(9 * step + rank))
        return (model(rows) - 1).square().mean()

    @like_one_process(refused=refused)
    def check(job):
        model = build()
        optimizer = job.wrap(sgd(model.parameters(), lr=0.5), model)
        train(job, model, optimizer, lookup, range(steps_of_rank_1 if job.ranks == [1] else 20))
        if steps_of_rank_1 < 20 and not isinstance(job, OneProcess):
            ascwfbp.join()
        optimizer.zero_grad()
        return model

    return check


@case
def a_head_that_is_tied_to_a_table_with_max_norm_is_refused(job):
    def lookup(model, rank, step):
        return (model(torch.tensor([4 * step + rank])) @ model.weight.T).square().mean()

    torch.manual_seed(0)
    model = nn.Embedding(40, 8, max_norm=0.3)
    optimizer = job.wrap(sgd(model.parameters(), lr=1e-3), model)
    with pytest.raises(RuntimeError, match=r"'weight' has a max_norm .*renorm_\(2, 0, 0.3\)"):
        train(job, model, optimizer, lookup, range(2))


def table_within_its_limit():
    model = nn.Sequential(nn.Embedding(40, 8, padding_idx=3, max_norm=0.3))
    nn.init.normal_(model[0].weight, std=0.01)
    return model


max_norm_that_bites_late = with_max_norm(table_within_its_limit)
max_norm_while_a_rank_has_joined = with_max_norm(table_within_its_limit, 5, {"shard": "join"})
max_norm_in_a_copied_bag = with_max_norm(
    lambda: copy.deepcopy(nn.EmbeddingBag(40, 8, max_norm=2.0, norm_type=1.0))
)
