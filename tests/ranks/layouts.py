"""Layouts on 4 real ranks, each beside one process. The last case ends a rank."""

import copy
import functools
import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from parallel.parallel_checks import (
    PLANS,
    assert_close,
    assert_same_weights,
    assert_trains_alike,
    backward,
    bytes_written,
    case,
    parallel,
    random_plan,
    train,
)
from parallel.parallel_models import MENAGERIE, NORMED, TASKS, Task, call, labelled, mlp
from torch import nn

import ascwfbp
from ascwfbp.base.race import race_now
from ascwfbp.parallel import race
from ascwfbp.solver import layout
from ascwfbp.solver.layout.plan import REPLICATED, Choice
from ranks import layouts_habits
from ranks.jobs import cases_of

MLP = TASKS["mlp"]
WIDE = Task(functools.partial(mlp, 512), labelled(512))


def _trains(name, plan):
    tolerance = 1e-6 if name == "gpt2" else 1e-9  # It takes its loss in 32 bits.
    return case(lambda job: assert_trains_alike(TASKS[name], PLANS[plan], tolerance=tolerance))


globals().update({f"{name}_{plan}": _trains(name, plan) for name in TASKS for plan in PLANS})
globals().update(cases_of(layouts_habits))


@case
def random_plans(job):
    for seed, mesh in enumerate([(2, 2), (4,)]):
        assert_trains_alike(MENAGERIE, random_plan(seed, mesh))
    assert_trains_alike(TASKS["bert"], random_plan(3, (2,), stages=2))


@case
def chosen_plans(job):
    with parallel(MLP, None) as model:
        assert model.machine.flops_per_second > 1e6 and model.plan.seconds > 0
        assert "data parallel" in model.report().lower()
        assert_close(train(model, MLP), train(MLP.model(), MLP))
    whole = 4 * sum(p.nbytes for p in WIDE.model().parameters())
    plan = assert_trains_alike(WIDE, None, profile=False, memory=whole / 3, pipeline=True)
    assert plan.memory_bytes <= whole / 3 and plan.seconds is None


@case
def a_rival_that_is_timed_faster_takes_over(job):
    def last_wins(steps, budget_seconds):
        assert len(steps) >= 3 and all(seconds > 0 for seconds in race_now(steps, 0)[1])
        return race_now([lambda: 2.0] * (len(steps) - 1) + [lambda: 1.0], budget_seconds)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(race, "race_now", last_wins)
        patch.setattr(race, "MOST_BEHIND", 1e9)
        patch.setattr(race, "BUDGET_SECONDS", 0)
        fresh, example = NORMED.model(job.rank), NORMED.data(0, 8)[0]
        state = torch.get_rng_state()
        model = ascwfbp.parallelize(fresh, example, timeout=60)
    assert torch.equal(torch.get_rng_state(), state)
    assert "scored 1000.0 ms against 2000.0" in model.plan.search
    plain = NORMED.model()
    assert_close(train(model, NORMED), train(plain, NORMED))
    assert_same_weights(model, plain)
    model.close()


@case
def a_race_of_equal_steps_goes_to_data_parallelism_and_credits_its_rows(job):
    def table():
        return nn.Sequential(nn.Embedding(4096, 16), mlp())

    task = Task(table, lambda rows, _: (torch.zeros(rows, dtype=torch.long), None))
    shares = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(race._Racer, "step", lambda _, share=1.0: shares.append(share) or share)
        patch.setattr(race, "MOST_BEHIND", 1e9)
        with parallel(MLP, None) as model:
            assert model.plan.parameters == layout.data_plan(model.graph, job.size).parameters
        assert min(shares) == 1 - race.ALLOWANCE
        with parallel(task, None):
            assert min(shares) < 1 - race.ALLOWANCE


@case
def predicted_bytes_are_sent(job):
    for maker in (*PLANS.values(), random_plan(0)):
        with parallel(WIDE, maker, rows=128) as model:
            backward(model, WIDE, 0, 128)
            before = bytes_written()
            backward(model, WIDE, 0, 128)
            assert bytes_written() - before == pytest.approx(model.plan.sent_bytes, rel=0.05)


@case
def groups_of_ranks_plan_their_own_schedules(job):
    plan = functools.partial(layout.expert_plan, tensor=2)
    assert_trains_alike(WIDE, plan, batches=[8] * 11)


@case
def other_batch_sizes_and_modes(job):
    plain = NORMED.model()
    with parallel(NORMED, layout.plan_2d) as model:
        assert_close(train(model, NORMED, (8, 3, 6)), train(plain, NORMED, (8, 3, 6)))
        assert_same_weights(model, plain)
        inputs, _ = NORMED.data(5)
        with torch.no_grad():
            assert_close(model.eval()(inputs), plain.eval()(inputs))
        assert not model.training and model.train().training


@case
def a_pipeline_evaluates_clips_and_shares_its_buffers(job):
    plain = NORMED.model()
    plan = functools.partial(layout.pipelined_plan, stages=4, micro_batches=4)
    with parallel(NORMED, plan) as model:
        with pytest.warns(UserWarning, match="one micro-batch.* updates a buffer"):
            assert_close(backward(model, NORMED, 0), backward(plain, NORMED, 0))
        assert_close(backward(model.eval(), NORMED, 0, 6), backward(plain.eval(), NORMED, 0, 6))
        inputs, _ = NORMED.data(1)
        with torch.no_grad():
            assert_close(model.train()(inputs), plain.train()(inputs))
        expected = nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        assert_close(model.clip_grad_norm_(0.1), expected)
        for each in (model, plain):
            torch.optim.SGD(each.parameters(), lr=1).step()
        assert_same_weights(model, plain)
        with pytest.raises(RuntimeError, match=r"trains through model\.step"):
            model(inputs)
        with torch.no_grad():
            assert_close(model.eval()(inputs), plain.eval()(inputs))


@case
def accumulates_clips_and_freezes(job):
    def script(model):
        optimizer, norms = torch.optim.AdamW(model.parameters(), lr=0.01), []
        for step in range(3):
            model.get_submodule("2").requires_grad_(step != 1)
            optimizer.zero_grad(set_to_none=step != 2)
            backward(model, MLP, step)
            output = model(MLP.data(step + 10)[0])
            output *= 2
            (output.square().mean() + model(MLP.data(step + 20)[0]).mean()).backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            norms.append(float(norm))
            optimizer.step()
        return norms

    for plan in (layout.data_plan, layout.replicated_plan, random_plan(1)):
        plain = MLP.model()
        plain.get_submodule("0").weight.requires_grad_(False)
        built = MLP.model(job.rank)
        built.get_submodule("0").weight.requires_grad_(False)
        with parallel(MLP, plan, model=built) as model:
            assert_close(script(model), script(plain))
            assert_same_weights(model, plain)
            largest = nn.utils.clip_grad_norm_(plain.parameters(), 1, "inf")
            assert_close(model.clip_grad_norm_(1, "inf"), largest)
            for each in (model, plain):
                nn.utils.clip_grad_norm_(each.parameters(), largest / 2, "inf")
            assert_close(model.clip_grad_norm_(1), nn.utils.clip_grad_norm_(plain.parameters(), 1))


@case
def autocast_and_the_gradient_of_an_input(job):
    plain, (inputs, target), found = MLP.model().float(), MLP.data(0), []
    with parallel(
        replace(MLP, batch=lambda *_: (inputs.float(), None)),
        layout.plan_2d,
        model=MLP.model().float(),
    ) as model:
        for each in (model, plain):
            x = inputs.float().requires_grad_()
            with torch.autocast("cpu", torch.bfloat16):
                output = each(x)
            MLP.loss(output.float(), target).backward()
            found.append((output, x.grad * 100))
    assert_close(*found, tolerance=0.01)


@case
def split_batches(job):
    mine = slice(2 * job.rank, 2 * job.rank + 2)
    for task, plan in ((MENAGERIE, layout.data_plan), (NORMED, layout.expert_plan)):
        plain, (inputs, target) = task.model(), task.data(0)
        expected = call(plain, inputs)
        task.loss(expected, target).backward()
        with parallel(task, plan, rows=2, split_batch=True) as model:
            if task is MENAGERIE:
                output = model(**{name: tensor[mine] for name, tensor in inputs.items()})
                assert_close(output["logits"], expected["logits"][mine])
                task.loss(output).backward()
            else:
                task.loss(model(inputs[mine]), target[mine]).backward()
            for each in (model, plain):
                torch.optim.SGD(each.parameters(), lr=1).step()
            assert_same_weights(model, plain)


@case
def dropout_agrees_between_copies_and_differs_between_parts(job):
    def half_copied(graph, devices):
        return layout.Plan(graph.fingerprint, (2, 2), [Choice("dropout", (0, REPLICATED))], [])

    task = Task(lambda: nn.Dropout(0.5), lambda rows, _: (torch.ones(rows, 64), None))
    for plan in (half_copied, layout.replicated_plan):
        with parallel(task, plan) as model:
            first, second = model(torch.ones(8, 64)), model(torch.ones(8, 64))
            everyones = [torch.empty_like(first) for _ in range(job.size)]
            dist.all_gather(everyones, first)
            assert all(torch.equal(first, other) for other in everyones)
            assert not torch.equal(first[:4], first[4:]) and not torch.equal(first, second)
            assert 0.8 < first.mean() < 1.2
            assert torch.equal(model.eval()(first), first)


@case
def checkpoints_load_under_other_layouts(job):
    import torch.distributed.checkpoint as checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    plain, folder = MLP.model(), None
    reference = torch.optim.AdamW(plain.parameters(), lr=0.01)
    for number, name in enumerate(("2d", "pipelined", "operator", "data")):
        with parallel(MLP, PLANS[name], model=MLP.model(number)) as model:
            optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
            if folder:
                checkpoint.load(state := state_of(model, optimizer), checkpoint_id=folder)
                set_state_dict(
                    model,
                    optimizer,
                    model_state_dict=state["model"],
                    optim_state_dict=state["optimizer"],
                )
            train(model, MLP, (8,), optimizer)
            train(plain, MLP, (8,), reference)
            assert optimizer.param_groups[0]["foreach"] is None
            assert_same_weights(model, plain)
            checkpoint.save(state_of(model, optimizer), checkpoint_id=(folder := f"saved-{name}"))
            model.load_state_dict(MLP.model(9).state_dict())
            assert_same_weights(model, MLP.model(9))
        fresh = MLP.model(8)
        checkpoint.load({"model": fresh.state_dict()}, checkpoint_id=folder)
        assert_close(fresh.state_dict(), plain.state_dict())


@case
def a_model_on_meta_gets_values(job):
    task = TASKS["bert"]
    with torch.device("meta"):
        built = task.model()
    state = torch.get_rng_state()
    with parallel(task, layout.plan_2d, model=built) as model:
        assert torch.equal(state, torch.get_rng_state())
        plain = task.model()
        plain.load_state_dict(model.full_state_dict())
        assert 0.015 < plain.bert.embeddings.word_embeddings.weight.std() < 0.025
        assert sum(p.to_local().numel() for p in model.parameters()) < plain.num_parameters() / 2
        assert model.config is built.config
        inputs, _ = task.batch(4, torch.Generator().manual_seed(0), length=5)
        assert_close(model(**inputs).logits, plain(**inputs).logits)


@case
def refuses_plans_that_do_not_fit(job):
    def refused(message, plan, task=MLP, **options):
        with pytest.raises(ValueError, match=message), parallel(task, plan, **options):
            pass

    with parallel(MLP, layout.expert_plan) as model:
        model.plan.save(path := f"plan-{job.rank}.json")
        with pytest.raises(ValueError, match="parallel already"):
            ascwfbp.parallelize(model, torch.ones(8, 16))
        with pytest.raises(TypeError, match="full_state_dict"):
            copy.deepcopy(model)
    with parallel(MLP, path) as loaded:
        assert loaded.plan == model.plan
    refused("for another model", path, WIDE)
    refused("for 2 devices, but the job has 4", layout.data_plan(model.graph, 2))
    refused("memory is 1,000", path, memory=1000)
    refused(r"tensor '0.weight' is .*16.* on rank 0 but", path, WIDE if job.rank == 2 else MLP)


@case
def ranks_that_call_differently_are_told(job):
    with parallel(MLP, layout.expert_plan) as model:
        with pytest.raises(ascwfbp.MismatchError, match=r"other values.*split_batch=True"):
            model(MLP.data(job.rank)[0])
        train(model, MLP)
        with pytest.raises(ascwfbp.MismatchError, match=r"\[8, 16\].* but .*\[4, 16\].* rank 3"):
            model(MLP.data(0, 4 if job.rank == 3 else 8)[0])
        train(model, MLP)


@case
def a_dead_rank_is_an_error(job):
    with parallel(MLP, PLANS["operator"]) as model, parallel(MLP, PLANS["pipelined"]) as piped:
        for each in (model, piped):
            train(each, MLP)
        dist.barrier()
        if job.rank == 3:
            Path("a_dead_rank_is_an_error.3.json").write_text(json.dumps(None))
            os._exit(0)  # Any other status would make the launcher end the others.
        with pytest.raises(ascwfbp.CommunicationError, match="rank 3"):
            train(model, MLP)
        with pytest.raises(ascwfbp.CommunicationError):
            train(piped, MLP)
