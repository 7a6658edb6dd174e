"""torch's clipping and GradScaler, where the ranks hold only parts of the mean."""

# ruff: noqa: B023

import math
import time
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

from ascwfbp.profiler import network
from ascwfbp.solver import Network
from ranks.contract import fresh
from ranks.habits import norm, with_gaps
from ranks.jobs import OneProcess, case, layers, loss, sgd
from ranks.situations import Mixed
from ranks.split_updates import pending


def alike(run, tolerance=1e-9):
    """Makes a case of `run(job)`, whose result must be that of one process."""

    def compare(job):
        torch.testing.assert_close(run(job), run(OneProcess()), rtol=tolerance, atol=tolerance)

    return case(compare)


def is_split(optimizer):
    """Whether this step's mean has stayed out of `.grad`."""
    return (
        not hasattr(optimizer, "_ascwfbp") or optimizer._ascwfbp.engine.standing.has_unseen_sums()
    )


def skipping(model, rank, step):
    return loss(model[rank % 2 :], rank, step)


def clipping(between, split=lambda step: False, loss_of=skipping):
    def run(job):
        (model, optimizer), seen = fresh(job), []
        for step in range(9):
            optimizer.zero_grad(set_to_none=step < 5)
            job.backward(lambda rank: loss_of(model, rank, step))
            seen.append(between(job, model, step))
            assert is_split(optimizer) or not (step and split(step))
            optimizer.step()
            if step > 3 and split(step) and "overlap" in job.mode:
                assert pending(model)
        return seen, model.state_dict()

    return alike(run)


def any_norm(job, model, step):
    return clip_grad_norm_(model.parameters(), [0.05, 9][step % 2], [2, 1, "inf"][step % 3])


def logged_by_one_rank_first(job, model, step):
    if job.rank == step % 2:
        clip_grad_norm_(model.parameters(), math.inf)
    return clip_grad_norm_(model.parameters(), 0.05)


def logged_by_one_rank_after(job, model, step):
    total = clip_grad_norm_(model.parameters(), 0.05)
    if job.rank == 0 and step % 2:
        assert float(clip_grad_norm_(model.parameters(), math.inf)) == pytest.approx(0.05, 1e-4)
    return total


def read_after(job, model, step):
    clip_grad_norm_(model.parameters(), 0.05)
    return norm(model)


def added_to_and_clipped_again(job, model, step):
    clip_grad_norm_(model.parameters(), 0.05)
    job.backward(lambda rank: loss(model, rank, step + 50))
    return clip_grad_norm_(model.parameters(), 0.1)


def with_a_layer_dropped(job, model, step):
    total = clip_grad_norm_(model.parameters(), 0.05)
    model[step % 4].zero_grad()
    return total


def only_some_parameters(job, model, step):
    listed = [model[1:].parameters(), [*model.parameters(), model[0][0].bias]][step % 2]
    return clip_grad_norm_(listed, 0.05)


overlap_survives_any_norm = clipping(any_norm, lambda step: True)
a_rank_without_a_pass = clipping(any_norm, lambda step: step % 3, with_gaps)
a_layer_dropped_beside_such_a_rank = clipping(with_a_layer_dropped, loss_of=with_gaps)
a_norm_logged_by_one_rank_first = clipping(logged_by_one_rank_first)
a_norm_logged_by_one_rank_after = clipping(logged_by_one_rank_after, lambda step: step % 2 == 0)
the_clipped_mean_is_read = clipping(read_after)
clipped_after_each_pass = clipping(added_to_and_clipped_again, lambda step: True)
a_layer_dropped_after_clipping = clipping(with_a_layer_dropped)
clipping_only_some_parameters = clipping(only_some_parameters)


def scaled(fused, clips):
    def run(job):
        torch.manual_seed(0)
        model, scales = Mixed(layers().float()), []
        optimizer = job.wrap(torch.optim.AdamW(model.parameters(), 0.01, fused=fused), model)
        scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, growth_interval=2)
        for step in range(12):
            optimizer.zero_grad()
            blown = {(4, 0): math.inf, (7, 1): math.nan, (8, 1): -math.inf}
            job.backward(lambda r: scaler.scale(loss(model, r, step) * blown.get((step, r), 1)))
            if clips:
                scaler.unscale_(optimizer)
                clip_grad_norm_(model.parameters(), 0.05)
                assert is_split(optimizer)
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
            if step > 8 and "overlap" in job.mode:
                assert pending(model)
        return scales, model.state_dict()

    return alike(run, 1e-5)


grad_scaler = scaled(fused=False, clips=False)
grad_scaler_and_clipping = scaled(fused=False, clips=True)
grad_scaler_fused = scaled(fused=True, clips=False)
grad_scaler_fused_and_clipping = scaled(fused=True, clips=True)


@alike
def the_method_leaves_the_mean_in_grad_under_sync_step(job):
    job.mode = job.mode.replace("shard", "")
    (model, optimizer), seen = fresh(job, sync="step"), []
    for step in range(4):
        optimizer.zero_grad()
        job.backward(lambda rank: loss(model, rank, step))
        seen += [optimizer.clip_grad_norm_(0.05), model[0][0].weight.grad.clone()]
        optimizer.step()
    return seen


@case
def a_norm_that_must_be_finite_raises_on_all_ranks(job):
    model, optimizer = fresh(job)
    (loss(model, job.rank, 0) * (math.inf if job.rank else 1)).backward()
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
    assert is_split(optimizer)


def profiled(job, between, overlap=False):
    """The first plan, for a job whose forward is long and whose link is as slow as its step."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(8, 64), *(nn.Linear(64, 64) for _ in range(6)), nn.Linear(64, 8)
    )
    for layer in model:
        layer.register_forward_hook(lambda *_: time.sleep(0.004))
    job.mode, link = "", Network.linear(1e-4, 3e-7, 2)
    options = {"schedule": "optimal", "overlap": model if overlap else None}
    optimizer = job.wrap(sgd(model.parameters(), lr=0.01), model, **options)
    with (
        mock.patch.object(network, "fit", lambda _, ranks, *hosts: replace(link, ranks=ranks)),
        mock.patch("ascwfbp.solver.shortlist.LEAST_CAP_BYTES", 1),
    ):
        for step in range(9):
            optimizer.zero_grad()
            loss(model, job.rank, step).backward()
            between(model, step)
            optimizer.step()
    return optimizer.schedule, optimizer.report()


def clip(model, step):
    clip_grad_norm_(model.parameters(), 0.05)
    if step == 5:
        norm(model)  # Logging now and then is no habit.


@case
def a_job_that_clips_plans_halves_and_is_advised_to_overlap(job):
    schedule, report = profiled(job, clip, overlap=True)
    assert schedule.halved and report.workload.reads == "norm" and "cannot help" not in str(report)
    schedule, report = profiled(job, clip)
    assert not schedule.overlaps and "overlap" in {advice.name for advice in report.advice}


@case
def the_report_tells_of_gradients_that_travel_after_each_pass(job):
    for clips_each in (False, True):
        torch.manual_seed(0)
        model = layers()
        optimizer = job.wrap(sgd(model.parameters()), model, schedule="wfbp")
        for step in range(10):
            optimizer.zero_grad()
            for part in range(3):
                loss(model, job.rank, 3 * step + part).backward()
                if clips_each or part == 2:
                    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        text = " ".join(str(optimizer.report()).split())
        assert ("gradients travel 3 times for each" in text) == clips_each
        job.close()


@case
def the_report_names_a_habit_that_rules_overlap_out(job):
    def by_value(model, step):
        if job.rank == 1:
            nn.utils.clip_grad_value_(model.parameters(), 9)

    for overlap in (False, True):
        schedule, report = profiled(job, by_value, overlap)
        assert not schedule.overlaps and "overlap" not in {advice.name for advice in report.advice}
        line = by_value.__code__.co_firstlineno + 2
        assert f"line {line} of clipping.py needs the whole mean" in " ".join(str(report).split())
