"""Compiled models on real ranks, against one eager process."""

import contextlib
import dataclasses
import importlib
import time
import warnings
from unittest import mock

import pytest
import torch
from compiler import fusion_models as models
from compiler.fusion_models import without_inductor
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import ascwfbp
from ascwfbp.compat.versions import torch_is_at_least
from ascwfbp.compiler import choosing, fusing
from ascwfbp.engine.planning import profiling
from ascwfbp.solver import Network
from ascwfbp.updates import tripwire
from ascwfbp.updates.pending import Pending
from ranks.jobs import OneProcess, assert_same, batch, case, one_by_one, sgd, train
from ranks.split_updates import Stack

STEPS = 18  # The regions are chosen after step 8, and their schedule after step 15.
search = importlib.import_module("ascwfbp.solver.fusion.search")


@contextlib.contextmanager
def slow_plans(seconds_per_byte=1e-5, try_out=lambda *_: iter([None])):
    """Plan for a network so slow that even a tiny model is worth cutting, into three at most."""
    network = dataclasses.replace(Network.linear(0.0, seconds_per_byte, 2.0), ranks=ascwfbp.size())
    with (
        mock.patch.object(profiling, "measure_network", lambda *_: []),
        mock.patch.object(profiling.network, "fit", lambda *_: network),
        mock.patch.object(profiling, "CANDIDATE_SECONDS", 0.1),
        mock.patch.object(fusing.Fusing, "_try_out", try_out),
        mock.patch.multiple(search, REGION_PRICE=1.0, MOST_REGIONS=3, PATIENCE=100),
    ):
        yield


def loss(model, rank, step, rows=8):
    return (model(batch(rank, step, rows, 8)) - batch(rank, step + 500, rows, 8)).square().mean()


def compare(job, make, loss_of=loss, steps=STEPS, compile_at=0, **options):
    """Train a compiled model and an eager reference. Returns the first, and its optimizer."""
    torch.compiler.reset()  # Dynamo would remember which sizes changed in other cases.
    torch.manual_seed(0)
    model = make()
    options = {"schedule": "optimal", "timeout": 300, **options}
    options = {k: v(model) if callable(v) else v for k, v in options.items()}
    optimizer = job.wrap(sgd(model.parameters(), lr=0.02), model, **options)
    train(job, model, optimizer, loss_of, range(compile_at))
    train(job, ascwfbp.compile(model), optimizer, loss_of, range(compile_at, steps))
    torch.manual_seed(0)
    reference = make()
    train(OneProcess(), reference, sgd(reference.parameters(), lr=0.02), loss_of, range(steps))
    assert_same(model, reference, 1e-8, gradients=not options.keys() & {"overlap", "shard"})
    return model, optimizer


def with_inductor(job, make):
    with slow_plans():
        model, optimizer = compare(job, make)
    regions = optimizer.fusion.regions
    assert len(regions) > 1
    events = models.inductor_calls_and_gradients(model, loss(model, job.rank, 0).backward)
    bursts = [sorted(burst.split()) for burst in " ".join(events).split("call")]
    assert bursts == [[], *map(sorted, regions)], (bursts, regions)
    lanes = optimizer._ascwfbp.engine.lanes
    assert len(set(lanes.gather(repr(optimizer.fusion).encode(), "Comparing"))) == 1


@case
def transformer(job):
    # Inductor 2.11 takes the backward of float64 flash attention for float32.
    with contextlib.nullcontext() if torch_is_at_least("2.13") else sdpa_kernel(SDPBackend.MATH):
        with_inductor(job, models.Transformer)


@case
def cnn(job):
    with_inductor(job, models.Cnn)


@case
def pointwise(job):
    with_inductor(job, models.Pointwise)


@case
def a_second_job_takes_the_choice_from_the_cache(job):
    def choice(seconds_per_byte):
        with slow_plans(seconds_per_byte), without_inductor() as calls:
            fusion = compare(job, models.mlp, steps=9)[1].fusion
        assert calls.count("region") == len(fusion.regions) > 1
        return fusion

    first = choice(1e-3)
    with mock.patch.object(choosing, "search", side_effect=AssertionError):
        second = choice(1.1e-3)
    assert (first.cached, second.cached, choice(1e-2).cached) == (False, True, False)
    assert second.cuts == first.cuts


@case
def graph_breaks_and_a_tied_weight(job):
    class Broken(nn.Module):
        def __init__(self):
            super().__init__()
            self.before, self.after = models.mlp(), models.mlp()
            self.after[2][0].weight = self.before[0][0].weight

        def forward(self, x):
            x = self.before(x)
            torch._dynamo.graph_break()
            return self.after(x)

    warnings.filterwarnings("ignore", "The .grad attribute")  # Dynamo hides it, unless it raises.
    with slow_plans(), without_inductor() as calls:
        fusion = compare(job, Broken)[1].fusion
    assert len(fusion.cuts) == 2 and "region" in calls


@case
def one_rank_alone_evaluates_and_meets_new_shapes(job):
    def loss_of(model, rank, step):
        if rank == 1 and step in (4, 12):
            with torch.no_grad():
                loss(model.eval(), rank, step)
        return loss(model.train(), rank, step, 8 + (step if step > 10 else 1) * rank)

    with slow_plans(), without_inductor() as calls:
        model, optimizer = compare(job, models.mlp, loss_of)
        calls.clear()
        loss_of(model, job.rank, 30).backward()
    assert calls == ["forward"] + ["region"] * len(optimizer.fusion.regions) and calls[2:]


@case
def overlap_and_shard(job):
    for shard in (False, True):
        with slow_plans(), without_inductor() as calls, warnings.catch_warnings():
            warnings.simplefilter("error")
            model, _ = compare(job, models.mlp, steps=24, overlap=lambda model: model, shard=shard)
        assert "region" in calls and len(model.forward.backend.graphs) == 1


@case
def with_overlap_each_block_waits_for_its_own_weights(job):
    def loss_of(model, rank, step):
        waiting.clear()
        return loss(model, rank, step)

    def count(*_):
        waiting.append(sum(map(tripwire.is_armed, made[-1].parameters())))

    def make():
        made.append(model := Stack(3))
        model.head.register_forward_pre_hook(torch.compiler.disable(count))
        model.blocks[1].register_forward_pre_hook(torch.compiler.disable(count))
        return model

    job.mode, waiting, made = "overlap", [], []
    warnings.filterwarnings("ignore", "The .grad attribute")
    for compile_at in (0, 4):
        in_turn = mock.patch.object(Pending, "_has_arrived", return_value=False)
        with slow_plans(), without_inductor() as calls, in_turn:
            model, optimizer = compare(
                job,
                make,
                loss_of,
                steps=14,
                compile_at=compile_at,
                schedule=lambda model: one_by_one(sgd(model.parameters()), model),
                shard=False,
            )
            made.append(model)
            train(job, model, optimizer, loss_of, range(2))
        assert waiting == [4, 0] and "forward" in calls, (compile_at, waiting)


@case
def a_block_that_reads_a_later_ones_weight_waits_for_it(job):
    class Peeking(Stack):
        def __init__(self):
            super().__init__(3)
            self.blocks[0].forward = lambda x: self.blocks[0].linear(x @ self.head.weight)

        def forward(self, x):
            return super().forward(x + self.blocks[2].linear.bias)

    job.mode = "overlap"
    warnings.filterwarnings("ignore", "The .grad attribute")
    in_turn = mock.patch.object(Pending, "_has_arrived", return_value=False)
    with slow_plans(), without_inductor(), in_turn:
        schedule = lambda model: one_by_one(sgd(model.parameters()), model)  # noqa: E731
        compare(job, Peeking, steps=12, schedule=schedule, shard=False)


@case
def compiling_late_under_a_saved_schedule_that_overlaps(job):
    job.mode = "overlap"
    with slow_plans(), without_inductor() as calls:
        model, optimizer = compare(
            job,
            models.mlp,
            compile_at=5,
            schedule=lambda model: one_by_one(sgd(model.parameters()), model),
            shard=False,
        )
    assert "region" in calls and len(model.forward.backend.graphs) == 1
    assert len(optimizer.schedule.transfers) == 6 and not optimizer.tuning


@case
def a_failure_on_one_rank_makes_all_eager(job):
    def loss_of(model, rank, step):
        state["step"] = step
        return loss(model, rank, step, 12 if rank == 1 and step == 11 else 8)

    state = {}
    for fails in (
        lambda options: not options.get("is_backward"),
        lambda options: options.get("is_backward"),
        lambda options: "graph_id" not in options,  # A region.
        lambda options: state["step"] == 11,  # A new shape.
    ):
        state.clear()
        with (
            slow_plans(),
            without_inductor(lambda options, f=fails: job.rank == 1 and f(options)) as calls,
            pytest.warns(UserWarning, match=r"failed.*OSError: no C\+\+ compiler.*eager") as said,
        ):
            model, optimizer = compare(job, models.mlp, loss_of, steps=13)
            calls.clear()
            loss(model, job.rank, 0).backward()
        assert (calls, optimizer.fusion, len(said)) == ([], None, 1)
        assert job.rank == 1 or "on rank 1" in str(said[0].message)


@case
def real_steps_overrule_the_search(job):
    def loss_of(model, rank, step):
        backend = getattr(model.forward, "backend", None)
        time.sleep(0.3 if backend and backend.cuts and backend.mode != fastest else 0)
        return loss(model, rank, step)

    for fastest, expected in (("whole", {"forward", "backward"}), ("eager", set())):
        short = mock.patch.multiple("ascwfbp.base.race", HEAT_STEPS=1, FINAL_STEPS=1)
        with slow_plans(try_out=fusing.Fusing._try_out), short, without_inductor() as calls:
            model, optimizer = compare(job, models.mlp, loss_of, steps=19)
            calls.clear()
            loss(model, job.rank, 0).backward()
        assert (optimizer.fusion.kept, set(calls)) == (fastest, expected)


@case
def a_failed_search_leaves_the_graph_whole(job):
    with (
        slow_plans(1.0),
        without_inductor() as calls,
        mock.patch.object(choosing, "search", side_effect=MemoryError("no room")),
        pytest.warns(UserWarning, match="could not search.*MemoryError: no room"),
    ):
        assert compare(job, models.mlp, steps=10)[1].fusion is None
    assert calls == ["forward", "backward"] * 10
