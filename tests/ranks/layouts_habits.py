"""What scripts do around a model's forward and backward. These run with the other layouts."""

import functools
import random

import numpy as np
import pytest
import torch
from parallel.parallel_checks import (
    PLANS,
    assert_close,
    assert_same_weights,
    assert_script_agrees,
    backward,
    case,
    parallel,
    train,
)
from parallel.parallel_models import TASKS, Task, labelled
from torch import nn
from torch.nn import functional
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

import ascwfbp
from ascwfbp.solver import layout

MLP = TASKS["mlp"]
SPLIT, PIPED, WHOLE = PLANS["operator"], PLANS["pipelined"], layout.replicated_plan


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(16, 16), nn.Linear(16, 4)
        self.temperature, self.noisy, self.calls, self.unread = 1.0, False, 0, 0

    def forward(self, x):
        x = self.first(x) / self.temperature
        if self.noisy:
            self.calls += 1
            x = x * (random.random() + np.random.rand()) / self.calls
        return self.last(x.tanh())


TEMPERED = Task(Tempered, labelled(16))


class Soft(nn.Module):
    """Its losses are inside it: one on soft targets, and two that are not reduced."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(16, 16), nn.Linear(16, 4)
        self.offsets = torch.arange(32.0).view(8, 4) / 32
        self.prior = nn.Parameter(torch.randn(8, 4))

    def forward(self, x):
        y = self.last(self.first(x).tanh()) + self.prior * 2 + self.offsets
        soft = functional.cross_entropy(y, x[:, :4].softmax(1), label_smoothing=0.1)
        each = functional.cross_entropy(y, x[:, :4].argmax(1), reduction="none")
        errors = functional.smooth_l1_loss(y, x[:, 4:8], reduction="none")
        return soft + (each * x[:, 0]).mean() + errors.square().mean()


@case
def losses_on_soft_targets_and_for_each_row(job):
    task = Task(Soft, labelled(16), lambda loss, _=None: loss)
    assert_script_agrees(lambda model: train(model, task), task, *PLANS.values())


@case
def a_stage_that_raises_ends_the_step_on_every_rank(job):
    def fail(_):
        raise KeyError("in a hook")

    with parallel(MLP, PIPED, timeout=5) as model:
        train(model, MLP)
        if job.rank == 0:
            model.get_submodule("0").weight.register_hook(fail)
        with pytest.raises(KeyError if job.rank == 0 else ascwfbp.CommunicationError):
            train(model, MLP)


@case
def what_holds_the_old_parameters_trains_the_new(job):
    def script(model, wrap):
        held = list(model.parameters())
        optimizer = torch.optim.Adagrad(held, lr=0.1, initial_accumulator_value=0.5)
        model = wrap(model)
        for step in range(2):
            optimizer.zero_grad()
            backward(model, MLP, step)
            clip_grad_norm_(held, 0.1)
            optimizer.step()
        return model

    plain = script(MLP.model(), lambda model: model)
    for plan in (SPLIT, PIPED):
        options = {"example_inputs": MLP.data(0)[0], "plan": plan, "timeout": 60}
        model = script(MLP.model(job.rank), functools.partial(ascwfbp.parallelize, **options))
        assert_same_weights(model, plain)
        model.close()


@case
def attributes_hooks_and_pythons_draws_take_effect(job):
    def script(model):
        random.seed(0), np.random.seed(0)
        losses = train(model, TEMPERED, (8,))
        model.temperature = 2.0
        losses += train(model, TEMPERED, (8,))
        handle = model.first.register_forward_hook(lambda module, inputs, output: output * 3)
        losses += train(model, TEMPERED, (8,))
        handle.remove()
        model.noisy = True
        return losses + train(model, TEMPERED), model.calls, random.random()

    with pytest.warns(UserWarning, match="captured again in every call"):
        assert_script_agrees(script, TEMPERED, SPLIT, WHOLE)


@case
def many_shapes_under_a_program_get_advice(job):
    from ascwfbp.parallel import captures

    with parallel(MLP, SPLIT) as model, pytest.MonkeyPatch.context() as patch:
        patch.setattr(captures, "WARN_OF_SHAPES", 2)
        model(torch.ones(4, 16))
        with pytest.warns(UserWarning, match="each new shape.*data_plan"):
            model(torch.ones(12, 16))


@case
def only_what_the_forward_reads_is_captured_again(job):
    for plan in (SPLIT, PIPED):
        with parallel(TEMPERED, plan) as model, pytest.MonkeyPatch.context() as patch:
            for step in range(3):
                model.unread, (inputs, target) = step, TEMPERED.data(step)
                model.step(inputs, lambda y, t: functional.cross_entropy(y, t), target)
                patch.setattr("ascwfbp.profiler.graph.export", None)
            model.last = nn.Linear(16, 4)
            with pytest.raises(ValueError, match="replaced since parallelize"):
                backward(model, TEMPERED, 0)


@case
def a_parameters_hooks_see_its_whole_gradient_once(job):
    mask = (torch.arange(256).view(16, 16) % 3).double()

    def hooked():
        model = MLP.build()
        model[0].weight.register_hook(lambda grad: (grad * mask).clamp(-0.01, 0.01))
        return model

    def halve(parameter):
        parameter.grad.mul_(0.5)

    def script(model):
        weight, bias = model.get_parameter("0.weight"), model.get_parameter("2.bias")
        bias.register_post_accumulate_grad_hook(halve)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        for step in range(2):
            backward(model, MLP, step)
        (model(MLP.data(2)[0]).mean() + weight.square().sum() / 20).backward()
        optimizer.step()

    assert_script_agrees(script, Task(hooked, MLP.batch), layout.data_plan)
    plain = Task(hooked, MLP.batch).model()
    train(plain, MLP)
    for plan in (SPLIT, PIPED):
        with parallel(Task(hooked, MLP.batch), plan) as model:
            train(model, MLP)
            assert_same_weights(model, plain)


@case
def batches_and_losses_that_differ_are_refused_in_any_step(job):
    (inputs, target), odd = MLP.data(0), job.rank == 2
    for plan in (SPLIT, WHOLE, PIPED):
        plain = MLP.model()
        with parallel(MLP, plan) as model:
            assert_close(train(model, MLP, (8,) * 3), train(plain, MLP, (8,) * 3))
            with pytest.raises(ascwfbp.MismatchError, match=r"input 0 .* rank 2 .*split_batch"):
                model.step(inputs.flip(0) if odd else inputs, MLP.loss, target)
            with pytest.raises(ascwfbp.MismatchError, match=r"(output 0|input 1) .* rank 2"):
                model.step(inputs, MLP.loss, (target + odd) % 4)
            with pytest.raises(ascwfbp.MismatchError, match="Every rank must"):
                model.step(inputs, lambda y: y.mean() * (1 + odd))
            model.step(inputs * (1 + 1e-12 * job.rank), MLP.loss, target)
            assert_close(train(model, MLP), train(plain, MLP))


@case
def gathering_on_one_rank_is_refused_unless_it_holds_every_weight(job):
    for plan in (SPLIT, PIPED):
        with parallel(MLP, plan) as model:
            with pytest.raises(
                ascwfbp.MismatchError, match=r"call is full_state_dict\(\) on rank 0"
            ):
                train(model, MLP) if job.rank else model.full_state_dict()
            assert_same_weights(model, MLP.model())
    with parallel(MLP, layout.data_plan) as model:
        if job.rank == 0:
            assert_close(model.full_state_dict(), MLP.model().state_dict())
        assert_close(train(model, MLP), train(MLP.model(), MLP))


@case
def gradients_that_a_layout_cannot_give_are_refused(job):
    plain, inputs = MLP.model(), MLP.data(0)[0].requires_grad_()
    with parallel(MLP, layout.data_plan) as model:
        with pytest.raises(RuntimeError, match=r"backward\(\) without inputs="):
            model(inputs).sum().backward(inputs=list(model.parameters()))
        with pytest.raises(RuntimeError, match="no double backward"):
            torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
        assert_close(*(torch.autograd.grad(each(inputs).sum(), inputs) for each in (model, plain)))
        assert_close(train(model, MLP), train(plain, MLP))


@case
def dropout_follows_the_scripts_generator(job):
    task = Task(lambda: nn.Sequential(nn.Dropout(0.5), nn.Linear(16, 4)), labelled(16))
    for plan in (layout.data_plan, WHOLE):
        with parallel(task, plan) as model:
            found = []
            for call in (model, functools.partial(checkpoint, model, use_reentrant=False)):
                torch.manual_seed(job.rank)
                model.zero_grad()
                call(task.data(0)[0]).square().sum().backward()
                found.append(model.get_parameter("1.weight").grad)
            assert_close(*found)


@case
def a_forward_changes_the_callers_input(job):
    task = Task(lambda: nn.Sequential(nn.ReLU(inplace=True), *MLP.build()), MLP.batch)

    def script(model):
        inputs = task.data(0)[0]
        return float(model.step(inputs, lambda y: (y - inputs[:, :4]).square().mean())), inputs

    plain, inputs = task.model(), task.data(0)[0]
    loss = (plain(inputs) - inputs[:, :4]).square().mean().item()
    with parallel(task, SPLIT) as model:
        assert_close(script(model), (loss, inputs))
    with parallel(task, PIPED) as model, pytest.warns(UserWarning, match="changes an input"):
        assert_close(script(model), (loss, inputs))


@case
def a_pipeline_has_the_whole_batchs_loss(job):
    inputs, target = MLP.data(0)
    target[:4], target[5] = -100, -100
    logged = []

    def masked(y, t):
        each = y.square().sum(1) * (t >= 0)
        return (
            each.sum() / (t >= 0).sum() + 0.1 * y.abs().sum() - 3 + functional.cross_entropy(y, t)
        )

    def contrastive(y, t):
        return functional.cross_entropy(y @ y.T, torch.arange(len(y)))

    def logging(y, t):
        logged.append(y.mean().item())
        return y[t >= 0].square().mean()

    plain = MLP.model()
    with parallel(MLP, PIPED) as model:

        def assert_same_step(loss_fn):
            model.zero_grad(), plain.zero_grad()
            (expected := loss_fn(plain(inputs), target)).backward()
            assert_close(model.step(inputs, loss_fn, target), expected.detach())
            assert_close(*(clip_grad_norm_(each.parameters(), 0.1) for each in (model, plain)))
            for each in (model, plain):
                torch.optim.SGD(each.parameters(), lr=1).step()
            assert_same_weights(model, plain)

        for loss_fn in (nn.CrossEntropyLoss(), masked):
            assert_same_step(loss_fn)
        for loss_fn in (contrastive, logging):
            with pytest.warns(UserWarning, match="one micro-batch"):
                assert_same_step(loss_fn)
        scale = torch.ones((), requires_grad=True)
        with pytest.warns(UserWarning), pytest.raises(ValueError, match="Move that part into"):
            model.step(inputs, lambda y: y.mean() * scale)
