"""Training loops as people write them. Each must end with the weights of one process."""

# Each lambda is called before its loop moves on.
# ruff: noqa: B023

import functools
import itertools
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ascwfbp.solver import Schedule, Slice, Transfer
from ranks.jobs import (
    STEPS,
    OneProcess,
    assert_same,
    batch,
    case,
    layers,
    like_one_process,
    loss,
    sgd,
    train,
)


def through(choose):
    """A loss that runs the layers `choose(rank, step)`, in that order."""
    return lambda model, rank, step: loss(
        nn.Sequential(*(model[i] for i in choose(rank, step))), rank, step
    )


def plain(job, loss_of, model=None, **options):
    model = layers() if model is None else model
    return train(job, model, job.wrap(sgd(model.parameters()), model, **options), loss_of)


@like_one_process
def unused_on_some_ranks(job):
    return plain(job, through(lambda rank, step: [0, 1 + (rank + step) % 3]))


@like_one_process
def unused_on_some_ranks_with_groups(job):
    model = layers()
    groups = [list(model[1].parameters()) + list(model[2].parameters())]
    return plain(job, through(lambda rank, step: [0, 1 + rank % 2, 3]), model, groups=groups)


@like_one_process
def unused_on_all_ranks(job):
    return plain(job, through(lambda rank, step: [0, 1, 3] if step % 5 == 2 else [0, 3]))


@like_one_process
def another_order_on_each_rank(job):
    return plain(job, through(lambda rank, step: random.Random(rank + step).sample(range(4), 4)))


@like_one_process
def no_backward_on_some_ranks(job):
    return plain(job, lambda m, rank, step: loss(m, rank, step) if (rank + step) % 3 else None)


@like_one_process
def different_numbers_of_passes(job):
    model = layers()
    optimizer = job.wrap(sgd(model.parameters()), model, groups=3)
    for step in range(STEPS):
        optimizer.zero_grad()
        for n in range(3):
            job.backward(lambda r: loss(model, r, 3 * step + n) if n < (r + step) % 4 else None)
        optimizer.step()
    return model


def accumulate(leftovers, **options):
    def run(job):
        model = layers()
        optimizer = job.wrap(sgd(model.parameters()), model, None, 3, **options)
        done = 0
        for epoch in range(5):
            if epoch == 3:
                optimizer.set_backward_passes_per_step(3)
            for n in range(8):
                job.backward(lambda rank: loss(model, rank, 8 * epoch + n))
                done += 1
                if done % 3 == 0:
                    optimizer.step()
                    optimizer.zero_grad()
            if leftovers == "stepped":
                optimizer.step()
            if leftovers == "synchronized":
                optimizer.synchronize()
            if leftovers != "carried":
                optimizer.zero_grad()
                done = 0
        optimizer.step()
        return model

    return like_one_process(run)


leftovers_stepped = accumulate("stepped")
leftovers_dropped = accumulate("dropped")
leftovers_dropped_after_synchronize = accumulate("synchronized")
leftovers_carried = accumulate("carried")
leftovers_stepped_with_sync_backward = accumulate("stepped", sync="backward")
leftovers_dropped_with_sync_backward = accumulate("dropped", sync="backward")


def zeroing(zero):
    def run(job):
        model = layers()
        optimizer = job.wrap(sgd(model.parameters()), model)
        for step in range(STEPS):
            zero(model, optimizer, step)
            job.backward(lambda rank: loss(model, rank, step))
            if step % 4 == 3:  # One rank's batch is bad, and it throws the gradients away.
                zero(model, optimizer, step)
                job.backward(lambda rank: loss(model, rank, step) if rank else None)
            optimizer.step()
        return model

    return like_one_process(run)


optimizer_zero_grad_in_place = zeroing(lambda m, o, step: o.zero_grad(set_to_none=False))
model_zero_grad = zeroing(lambda m, o, step: m.zero_grad())
model_zero_grad_in_place = zeroing(lambda m, o, step: m.zero_grad(set_to_none=False))
zero_grad_changes_its_habit = zeroing(lambda m, o, step: o.zero_grad(set_to_none=step < 5))


def after_the_step(readers, end):
    """The script sums squared gradients, as for a Fisher matrix. Rank 1 never runs layer 0."""

    def run(job, **options):
        model, fisher = layers(), nn.Linear(8, 8, bias=False)
        optimizer = job.wrap(sgd(model.parameters()), model, **options)
        for step in range(8):
            job.backward(lambda rank: loss(model[rank == 1 :], rank, step))
            optimizer.step()
            if job.rank in readers and step % 3:
                fisher.weight.detach().add_(
                    model[2][0].weight.grad.detach() ** 2 + model[0][0].weight.grad ** 2
                )
            end(model)
        return model.append(fisher) if job.rank in readers or isinstance(job, OneProcess) else model

    @case
    def compare(job):
        torch.manual_seed(0)
        if "shard" in job.mode and len(readers) > 1:
            with pytest.raises(RuntimeError, match=r"after step\(\), but with shard=True"):
                run(job)
            job.close()
        for sync in ["backward"] if "shard" in job.mode else ["use", "backward"]:
            torch.manual_seed(0)
            ours = run(job, sync=sync)
            job.close()
            torch.manual_seed(0)
            assert_same(ours, run(OneProcess())[: len(ours)], gradients=False)

    return compare


def halve(model):
    for parameter in model[1:].parameters():
        parameter.grad.mul_(0.5)


gradients_used_after_the_step = after_the_step(range(4), nn.Module.zero_grad)


@like_one_process
def gradients_replaced_by_zeros_after_the_step(job):
    model = layers()
    optimizer = job.wrap(sgd(model.parameters()), model)
    for step in range(5):
        job.backward(lambda rank: loss(model, rank, step))
        optimizer.step()
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter.grad)
    return model


gradients_used_after_the_step_by_one_rank_and_kept = after_the_step([0], lambda model: None)
gradients_used_after_the_step_by_one_rank_and_halved = after_the_step([0], halve)


@like_one_process(refused={"shard": "no rank has kept"}, error=RuntimeError)
def kept_gradients_stay_as_they_were(job):
    model, kept = layers(), []
    optimizer = job.wrap(sgd(model.parameters()), model)
    for step in range(STEPS):
        train(job, model, optimizer, steps=[step])
        if step > 3:
            kept.append((model[0][0].weight.grad[1:], model[0][0].weight.grad[1:].clone()))
    assert all(torch.equal(view, copy) for view, copy in kept)
    return model


@like_one_process
def gradients_in_the_scripts_own_buffer(job):
    model = layers()
    flat = torch.zeros(sum(p.numel() for p in model.parameters()))
    parts = flat.split([p.numel() for p in model.parameters()])
    for parameter, part in zip(model.parameters(), parts, strict=True):
        parameter.grad = part.view_as(parameter)
    optimizer = job.wrap(sgd(model.parameters()), model)
    for step in range(STEPS):
        flat.zero_()
        job.backward(lambda rank: loss(model, rank, step))
        optimizer.step()
    return model


@like_one_process
def gradients_cut_from_one_tensor(job):
    model = nn.ParameterList(torch.randn(4, 8) for _ in range(2))
    optimizer = job.wrap(sgd(model.parameters()), model, None, 2)
    for step in range(2 * STEPS):
        job.backward(lambda rank: (torch.cat(list(model)) * batch(rank, step, 8, 8)).sin().sum())
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
    return model


def assign_gradients(job, model, step):
    total = sum(loss(model, rank, step) for rank in job.ranks) * job.share
    grads = torch.autograd.grad(total, list(model.parameters()))
    for parameter, grad in zip(model.parameters(), grads, strict=True):
        parameter.grad = grad


@like_one_process
def gradients_assigned_by_hand(job):
    model = layers()
    optimizer = job.wrap(sgd(model.parameters()), model)
    for step in range(STEPS):
        assign_gradients(job, model, step)
        optimizer.step()
    return model


@like_one_process
def gradients_assigned_and_synchronized_twice(job):
    model = layers()
    optimizer = job.wrap(sgd(model.parameters()), model)
    for step in range(2 * STEPS):
        assign_gradients(job, model, step)
        optimizer.synchronize()
        if step % 2:
            with optimizer.skip_synchronize():
                optimizer.step()
    return model


class OldWrapper(torch.optim.Optimizer):
    """In the style of Lookahead: it never calls torch's constructor."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.state = inner, inner.param_groups, inner.state

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self, closure=None):
        self.inner.step()


@like_one_process(refused=dict.fromkeys(("overlap", "shard"), "cannot tell .* OldWrapper"))
def an_optimizer_that_wraps_another(job):
    model = layers()
    return train(job, model, job.wrap(OldWrapper(sgd(model.parameters())), model))


def gan(**options):
    def run(job):
        maker, judge = layers(2), layers(2)  # Their parameters have the same names.
        make = job.wrap(torch.optim.Adam(maker.parameters(), 0.01), maker, **options)
        learn = job.wrap(torch.optim.Adam(judge.parameters(), 0.01), judge, **options)
        for step in range(STEPS):
            judge.zero_grad()
            job.backward(lambda r: (judge(batch(r, step)) - 1).square().mean())
            job.backward(lambda r: judge(maker(batch(r, step + 50)).detach()).square().mean())
            learn.step()
            maker.zero_grad()
            job.backward(lambda r: (judge(maker(batch(r, step + 50))) - 1).square().mean())
            make.step()
        return nn.ModuleList([maker, judge])

    return like_one_process(run)


gan_as_written = gan()
gan_with_sync_backward = gan(sync="backward")


def checkpointed(reentrant, order, **options):
    def loss_of(model, rank, step):
        values = batch(rank, step).requires_grad_()
        for index in order:
            values = checkpoint(model[index], values, use_reentrant=reentrant)
        return values.square().mean()

    def run(job):
        model = layers()
        optimizer = job.wrap(sgd(model.parameters()), model, **options)
        for step in range(STEPS):
            optimizer.zero_grad()
            job.backward(lambda rank: loss_of(model, rank, step))
            if options:  # Only right if the reduction came at the end of the outermost pass.
                nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
        return model

    return like_one_process(run)


checkpointing = checkpointed(False, [0, 1, 2, 1, 3])
reentrant_checkpointing = checkpointed(True, [0, 1, 2, 3])
reentrant_block_used_twice = checkpointed(True, [0, 1, 2, 1, 3])
reentrant_with_sync_backward = checkpointed(True, [0, 1, 2, 1, 3], sync="backward")


@like_one_process
def frozen_and_unfrozen(job):
    model = layers()
    model[1].requires_grad_(False)
    optimizer = job.wrap(sgd(model.parameters()), model)
    train(job, model, optimizer, steps=range(4))
    model[1].requires_grad_(True)
    train(job, model, optimizer, steps=range(4, 14))
    model[2].requires_grad_(False)
    return train(job, model, optimizer, steps=range(14, 20))


@like_one_process
def layer_added(job):
    model = layers(2)
    optimizer = job.wrap(sgd(model.parameters()), model)
    train(job, model, optimizer, steps=range(4))
    model.append(nn.Linear(8, 8))
    optimizer.add_param_group({"params": model[2].parameters()})
    return train(job, model, optimizer, steps=range(4, 14))


@like_one_process
def wrapped_again(job):
    model = layers()
    train(job, model, job.wrap(sgd(model[2:].parameters()), model), steps=range(3))
    return train(job, model, job.wrap(sgd(model.parameters()), model))


@like_one_process
def tied_weights(job):
    model = layers()
    model[3][0].weight = model[0][0].weight
    return plain(job, loss, model)


class Mixed(nn.ModuleList):
    def forward(self, values):
        for layer in self:
            values = layer(values.to(layer[0].weight.dtype))
        return values.double()


def typed(tolerance, *types):
    def run(job):
        model = Mixed(layer.to(dtype) for layer, dtype in zip(layers(), types, strict=True))
        return plain(job, loss, model)

    return like_one_process(run, tolerance=tolerance)


bfloat16 = typed(1.5e-2, *[torch.bfloat16] * 4)
float16 = typed(2e-3, *[torch.float16] * 4)
mixed_types = typed(2e-3, torch.float32, torch.float16, torch.float64, torch.float32)


@like_one_process(tolerance=1e-5)
def type_changed_mid_training(job):
    model = Mixed(layers().float())
    optimizer = job.wrap(sgd(model.parameters(), momentum=0), model, schedule="wfbp")
    train(job, model, optimizer)
    return train(job, model.double(), optimizer)


@like_one_process(tolerance=2e-3)
def autocast(job):
    def loss_of(model, rank, step):
        with torch.autocast("cpu", torch.bfloat16):
            return loss(model, rank, step)

    return plain(job, loss_of, Mixed(layers().float()))


@like_one_process(refused={"shard": "needs real parameters"})
def complex_and_odd_shapes(job):
    shapes = [torch.randn(3, dtype=torch.complex128), torch.randn(()), torch.zeros(0, 4)]
    model = nn.ParameterList(shapes)
    return plain(job, lambda m, r, s: sum((p - r - s).abs().square().sum() for p in m), model)


@like_one_process
def channels_last(job):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 4, 1), nn.Conv2d(4, 2, 3))
    model.to(memory_format=torch.channels_last)
    plain(job, lambda m, rank, step: m(batch(rank, step, 2, 3, 7, 7)).square().mean(), model)
    assert model[0].weight.grad.is_contiguous(memory_format=torch.channels_last)
    return model


def sparse(uses, **options):
    def loss_of(model, rank, step):
        rows = torch.tensor([rank, step, step, 19])
        values = model[0](rows) if uses(rank, step) else batch(rank, step, 4, 8)
        return model[1](values).square().mean()

    def run(job):
        model = nn.ModuleList([nn.Embedding(20, 8, sparse=True), layers(2)])
        optimizer = job.wrap(sgd(model.parameters(), weight_decay=0), model, **options)
        return train(job, model, optimizer, loss_of)

    return like_one_process(run)


sparse_gradients = sparse(lambda rank, step: True, groups=2)
sparse_unused_on_some_ranks = sparse(lambda rank, step: rank == step % 4)
sparse_first_used_late = sparse(lambda rank, step: step > 4 and rank == 1)
sparse_as_dense = sparse(lambda rank, step: rank > 0, sparse_as_dense=True)


@like_one_process
def sparse_rows_grow_and_shrink_over_two_passes(job):
    def loss_of(rank, step, turn):
        rows = (torch.arange([1, 30, 3, 0][(step + rank) % 4]) * (rank + 1) + turn) % 40
        return model[1](model[0](rows)).square().sum() / 30

    model = nn.ModuleList([nn.Embedding(40, 8, sparse=True), layers(1)])
    optimizer = job.wrap(sgd(model.parameters(), weight_decay=0), model)
    for step in range(STEPS):
        optimizer.zero_grad()
        for turn in range(1 + (step % 5 == 4)):
            job.backward(functools.partial(loss_of, step=step, turn=turn))
        optimizer.step()
        if job.rank == 0 and step == 2:  # So that this rank alone takes new buffers.
            model.kept = [model[1][0][0].weight.grad]
    return model


@like_one_process(refused={"shard": "SparseAdam needs whole tensors"})
def only_sparse_gradients(job):
    model = nn.Embedding(20, 8, sparse=True)
    optimizer = job.wrap(torch.optim.SparseAdam(model.parameters(), 0.1), model)
    return train(job, model, optimizer, lambda m, r, s: m(torch.tensor([r, s])).square().sum())


def with_closure(make, steps, by_hand=False):
    def run(job):
        model = layers(2)
        optimizer = job.wrap(make(model.parameters()), model)
        for step in range(steps):

            def closure():
                optimizer.zero_grad()
                total = sum(loss(model, rank, step) for rank in job.ranks) * job.share
                total.backward()
                if by_hand:
                    optimizer.synchronize()
                return total

            if by_hand:
                with optimizer.skip_synchronize():
                    optimizer.step(closure)
            else:
                optimizer.step(closure)
        return model

    refused = {} if make is sgd else dict.fromkeys(("overlap", "shard"), "all the parameters")
    return like_one_process(run, tolerance=1e-7, refused=refused)


sgd_with_a_closure = with_closure(sgd, STEPS)
lbfgs = with_closure(lambda p: torch.optim.LBFGS(p, lr=0.1, max_iter=4), 3)
lbfgs_as_in_horovod = with_closure(lambda p: torch.optim.LBFGS(p, lr=0.1, max_iter=4), 3, True)
lbfgs_line_search = with_closure(
    lambda p: torch.optim.LBFGS(p, max_iter=4, line_search_fn="strong_wolfe"), 3
)


def clipping(synchronize, **options):
    def run(job):
        model = layers()
        optimizer = job.wrap(sgd(model.parameters()), model, **options)
        for step in range(STEPS):
            optimizer.zero_grad()
            job.backward(lambda rank: loss(model, rank, step))
            if synchronize:
                optimizer.synchronize()
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
            if synchronize:
                with optimizer.skip_synchronize():
                    optimizer.step()
            else:
                optimizer.step()
        return model

    return like_one_process(run)


clipping_as_in_horovod = clipping(True)
clipping_with_sync_backward = clipping(False, sync="backward")


def scaled(synchronize, fused=None, **options):
    def run(job):
        model = Mixed(layers().float())
        optimizer = job.wrap(sgd(model.parameters(), fused=fused), model, **options)
        scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
        for step in range(STEPS):
            optimizer.zero_grad()
            blown = lambda rank: float("inf") if rank == 1 and step in (3, 9) else 1  # noqa: E731
            job.backward(lambda rank: scaler.scale(loss(model, rank, step) * blown(rank)))
            if synchronize:
                optimizer.synchronize()
                scaler.unscale_(optimizer)
                with optimizer.skip_synchronize():
                    scaler.step(optimizer)
            else:
                scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 256
        return model

    return like_one_process(run, tolerance=1e-5)


grad_scaler_as_in_horovod = scaled(True)
grad_scaler_fused_as_in_horovod = scaled(True, fused=True)
grad_scaler_with_sync_backward = scaled(False, sync="backward")
grad_scaler_fused_with_sync_backward = scaled(False, fused=True, sync="backward")


@like_one_process
def summed_with_more_passes_after_synchronize(job):
    model = layers()
    optimizer = job.wrap(sgd(model.parameters(), lr=0.01), model, op="sum")
    for step in range(STEPS):
        optimizer.zero_grad(set_to_none=step < 6)
        job.backward(lambda rank: loss(model, rank, step))
        optimizer.synchronize()
        job.backward(lambda rank: loss(model[rank:], rank, step + 50))
        optimizer.step()
    return model


@like_one_process
def predivided(job):
    return plain(job, loss, gradient_predivide_factor=8.0)


@like_one_process
def compiled(job):
    model = layers()
    fast = torch.compile(model, backend="aot_eager")
    return plain(job, lambda model, rank, step: loss(fast, rank, step), model)


@like_one_process
def data_loader_workers(job):
    model = layers()
    optimizer = job.wrap(sgd(model.parameters()), model)
    for epoch in range(3):
        optimizer.zero_grad()
        job.backward(lambda rank: loss(model, rank, epoch))  # Forks with transfers in flight.
        for step in torch.utils.data.DataLoader(range(3), batch_size=None, num_workers=1):
            job.backward(lambda rank: loss(model, rank, step))
            optimizer.step()
            optimizer.zero_grad()
    return model


def random_schedule(model, rng):
    """Any order, any cuts, any lanes."""
    slices = []
    for name, parameter in model.named_parameters():
        cuts = sorted(rng.sample(range(1, parameter.numel()), min(rng.randrange(3), 1)))
        edges = [edge * parameter.element_size() for edge in (0, *cuts, parameter.numel())]
        slices += [Slice(name, a, b) for a, b in itertools.pairwise(edges)]
    if rng.random() < 0.5:
        rng.shuffle(slices)
    transfers = []
    while slices:
        taken = [slices.pop() for _ in range(min(rng.randint(1, 4), len(slices)))]
        transfers.append(Transfer(tuple(taken), rng.randrange(3)))
    return Schedule(tuple(transfers))


@like_one_process(tolerance=1e-5)
def random_models_and_schedules(job):
    models = nn.ModuleList()
    for seed in range(20):
        rng = random.Random(seed)
        count = rng.randint(1, 6)
        model = Mixed(
            layer.to(rng.choice([torch.float32, torch.float64])) for layer in layers(count)
        )
        optimizer = job.wrap(sgd(model.parameters()), model, schedule=random_schedule(model, rng))
        for step in range(6):
            optimizer.zero_grad(set_to_none=seed % 3 > 0)
            for n in range(rng.randint(1, 3)):
                used = [rng.choices(range(count), k=rng.randrange(5)) for _ in range(job.size)]
                job.backward(
                    lambda r: (
                        loss(Mixed(model[i] for i in used[r]), r, step + n) if used[r] else None
                    )
                )
            optimizer.step()
        models.append(model)
        job.close()
    return models
