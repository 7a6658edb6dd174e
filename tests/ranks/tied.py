"""A table tied to a head, whose two shares travel apart."""

# ruff: noqa: B023

import math
import time
from dataclasses import replace
from unittest import mock

import torch
from torch import nn

from ascwfbp.lanes import Lanes
from ascwfbp.profiler import network
from ascwfbp.solver import Schedule, Slice, Transfer
from ranks.habits import norm, random_loop
from ranks.jobs import OneProcess, batch, case, layers, like_one_process, one_by_one, sgd, train
from ranks.tables import ROW_BYTES, ROWS, SLOW, looked_up, tokens, with_table

BYTES = ROWS * 64


def headed(model, rank, step, count=6):
    return (model[1](model[0](tokens(rank, step, count))) @ model[0].weight.T).logsumexp(1).mean()


def tied(job, **options):
    model = nn.ModuleList([nn.Embedding(ROWS, 8, padding_idx=13), layers(2)])
    optimizer = sgd(model.parameters())
    *rest, last = one_by_one(optimizer, model).transfers
    first = [
        Transfer([Slice("0.weight", *ends)], n) for n, ends in enumerate([(0, 800), (800, BYTES)])
    ]
    rows = replace(last, collective="tied_rows", sent_bytes=8 * ROW_BYTES)
    schedule = Schedule.from_json(Schedule([*first, *rest, rows]).to_json())
    return model, job.wrap(optimizer, model, schedule=schedule, **options)


def using(loss_of, **options):
    return like_one_process(lambda job: train(job, *tied(job, **options), loss_of))


both_shares = using(headed)
summed = using(headed, op="sum")
a_rank_without_the_head = using(lambda m, r, s: (headed if r != s % 3 else looked_up)(m, r, s))
a_rank_without_lookups = using(
    lambda m, r, s: headed(m, r, s) if r != s % 3 else (batch(r, s) @ m[0].weight.T).tanh().mean()
)
a_rank_without_the_table = using(lambda m, r, s: headed(m, r, s) if r else m[1](batch(r, s)).sum())
two_heads = using(lambda m, r, s: headed(m, r, s) + (s % 3 == 0) * headed(m, r, s + 1))
batches_far_larger_than_the_room = using(
    lambda m, r, s: headed(m, r, s, [6, 300, 2, 3000][(s + r) // 2 % 4])
)
a_head_far_from_the_loss = using(
    lambda m, r, s: sum([headed(m, r, s), *[torch.zeros(())] * (100 * (s % 2))])
)


@like_one_process
def accumulated_read_clipped_and_kept(job):
    model, optimizer = tied(job)
    for step in range(20):
        optimizer.zero_grad(set_to_none=step < 14)
        for part in range(1 + (step > 3) + (step == 9)):
            job.backward(lambda rank: headed(model, rank, 5 * step + part))
            if job.rank == 0 and step in (7, 8):
                norm(model)
        if step % 2:
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
    return model


@like_one_process
def a_pass_that_is_dropped_or_cleaned_leaves_no_trace(job):
    """Its share has left by then, and no difference can take a NaN back."""

    def blown(rank, step):
        return headed(model, rank, step) + (model[0].weight[5] * math.inf).sum()

    model, optimizer = tied(job)
    for step in range(12):
        optimizer.zero_grad()
        if step in (4, 8):
            job.backward(lambda rank: headed(model, rank, step) * [1e30, math.nan][step // 8])
            optimizer.zero_grad()
        if step == 6:
            with model[0].weight.register_hook(lambda grad: grad.nan_to_num(0, 0, 0)):
                job.backward(lambda rank: blown(rank, step))
        else:
            job.backward(lambda rank: headed(model, rank, step))
        optimizer.step()
    return model


def with_random_habits(make, loss_of):
    def build(job, dtype):
        model, optimizer = make(job)
        plain = optimizer if isinstance(job, OneProcess) else optimizer._ascwfbp.original
        return model, plain, optimizer

    def varying(model, rank, step, part):
        return loss_of(
            model, rank, 3 * step + part, [6, 6, 9, 40, 6, 6, 1500][(step * (rank + 1)) % 7]
        )

    return like_one_process(
        lambda job: nn.ModuleList(
            random_loop(job, seed, 50, None, build, varying) for seed in (3, 4)
        )
    )


random_habits_with_a_tied_table = with_random_habits(tied, headed)
random_habits_with_an_untied_table = with_random_habits(with_table, looked_up)


@case
def the_head_leaves_first_and_only_once(job):
    def counting(lanes, lane, buffer, *rest):
        events.append(buffer.nbytes)
        return real(lanes, lane, buffer, *rest)

    (model, optimizer), events, real = tied(job), [], Lanes.all_reduce
    train(job, model, optimizer, headed, range(5))
    optimizer.flush()
    model[1][1][0].bias.register_hook(lambda _: events.append("the last layer"))
    with mock.patch.object(Lanes, "all_reduce", counting):
        train(job, model, optimizer, headed, [5])
    if "shard" not in job.mode:
        assert events[:3] == [800, BYTES - 800, "the last layer"] and sum(events[3:]) < 2000


@like_one_process
def the_planner_finds_the_tie(job):
    model = nn.ModuleList([nn.Embedding(ROWS, 8), layers(2)])
    model[1][0][0].bias.register_hook(lambda _: time.sleep(0.02))
    optimizer = job.wrap(sgd(model.parameters()), model, schedule="optimal")
    with mock.patch.object(network, "fit", lambda _, ranks, *hosts: replace(SLOW, ranks=ranks)):
        train(job, model, optimizer, headed, range(9))
    if not isinstance(job, OneProcess) and "shard" not in job.mode:
        assert optimizer.schedule.tied == ["0.weight"]
        assert optimizer.schedule.sent_bytes - optimizer.report().workload.bytes == 8 * ROW_BYTES
        assert "early from its head" in " ".join(str(optimizer.report()).split())
    return train(job, model, optimizer, headed, range(9, 32))
