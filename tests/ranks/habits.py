"""What scripts do to `.grad` and around it, with no option. Each must act as in one process."""

# ruff: noqa: B023

import copy
import io
import math
import random
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ascwfbp
from ascwfbp.compat.torch_private import grad_of
from ascwfbp.engine.voting import deputy
from ascwfbp.engine.voting.standing import Standing
from ranks.contract import count_transfers, fresh
from ranks.jobs import (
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
from ranks.situations import Mixed, assign_gradients


def scripts_all_reduce(job):
    if not isinstance(job, OneProcess):
        if not dist.is_initialized():
            dist.init_process_group("gloo")
        dist.all_reduce(torch.ones(1))


def grads(model):
    return [p.grad for p in model.parameters() if p.grad is not None]


def norm(model):
    return math.sqrt(sum(float(grad.square().sum()) for grad in grads(model)))


def clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), 0.05)


def clamp_data(model):
    for p in model.parameters():
        if p.grad is not None:
            p.grad.data.clamp_(-0.01, 0.01)


def zero_head(model):
    for p in model[-1].parameters():
        if p.grad is not None:
            p.grad.data.zero_()


def replace(model):
    for p in model.parameters():
        p.grad = p.grad if p.grad is None else p.grad.sign() / 100


def cancel_head(model):
    clip(model)
    model[-1].zero_grad()


def mask_rows(model):
    for grad in grads(model):
        grad[:2].zero_()
        grad[2:4].mul_(grad[[4, 5]].sign())


def through_numpy(model):
    for grad in grads(model):
        grad.numpy().clip(-0.01, 0.01, out=grad.numpy())


EDITS = (clip, clamp_data, zero_head, replace, cancel_head, mask_rows, through_numpy, norm)


def editing(edit, loss_of=loss, **options):
    def run(job):
        model, optimizer = fresh(job, **options)
        for step in range(6):
            optimizer.zero_grad()
            job.backward(lambda rank: loss_of(model, rank, step))
            edit(model)
            optimizer.step()
        return model

    return like_one_process(run)


def with_gaps(model, rank, step):
    """One rank leaves out a layer, or has a constant for its loss."""
    if rank == 1 and step % 3 == 0:
        return torch.zeros((), requires_grad=True)
    return loss(model[rank % 2 :], rank, step)


globals().update({f"edit_{edit.__name__}": editing(edit, with_gaps) for edit in EDITS})
clipping_with_gaps_and_sync_backward = editing(clip, with_gaps, sync="backward")
clipping_a_sum = editing(clip, op="sum")
replacing_a_sum = editing(replace, op="sum")


@like_one_process
def one_rank_clips_for_all(job):
    model, optimizer = fresh(job)
    for step in range(4):
        optimizer.zero_grad()
        job.backward(lambda rank: loss(model, rank, step))
        if job.rank == 0:
            clip(model)
        optimizer.step()
    return model


@like_one_process(tolerance=1e-5)
def grad_scaler(job):
    model = Mixed(layers().float())
    optimizer = job.wrap(sgd(model.parameters()), model)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    for step in range(8):
        optimizer.zero_grad()
        blown = lambda rank: math.inf if rank == step % 5 else 1  # noqa: E731
        job.backward(lambda rank: scaler.scale(loss(model, rank, step) * blown(rank)))
        scaler.unscale_(optimizer)
        clip(model)
        scaler.step(optimizer)
        scaler.update()
    return model


@case
def a_lone_reader_sees_the_mean_while_the_others_wait_for_it(job):
    def run(job):
        (model, optimizer), norms = fresh(job), []
        for step in range(3):
            optimizer.zero_grad()
            for part in range(2):
                job.backward(lambda rank: loss(model, rank, 2 * step + part))
                norms += [norm(model)] if job.rank == 0 else []
                scripts_all_reduce(job)
            if step:
                clip(model)
            optimizer.step()
        return model, norms

    (model, norms), (reference, expected) = run(job), run(OneProcess())
    assert_same(model, reference, gradients=False)
    assert job.rank or norms == pytest.approx(expected)


@case
def empty_gradients_are_read_without_the_other_ranks(job):
    model, optimizer = fresh(job, timeout=5)
    train(job, model, optimizer, steps=range(2))
    votes = optimizer._ascwfbp.engine.settler.votes
    if "shard" in job.mode:
        with pytest.raises(RuntimeError, match="no rank has kept the whole mean"):
            norm(model)
    else:
        assert norm(model) > 0
    optimizer.zero_grad()
    assert norm(model) == 0
    loss(model, job.rank, 0).backward()
    for p in model.parameters():
        p.grad.data.zero_()
    model.zero_grad()
    assert optimizer._ascwfbp.engine.settler.votes == votes


@case
def a_change_that_more_passes_overtake_is_refused(job):
    model, optimizer = fresh(job)
    with pytest.raises(ascwfbp.MismatchError, match=r"rank 0 the script changed .*synchronize\(\)"):
        loss(model, job.rank, 0).backward()
        if job.rank == 0:
            clip(model)
            loss(model, job.rank, 1).backward()
        optimizer.step()


@case
def so_is_one_that_follows_a_look_by_all(job):
    model, optimizer = fresh(job)
    with pytest.raises(ascwfbp.MismatchError, match=r"script changed .*synchronize\(\)"):
        loss(model, job.rank, 0).backward()
        if job.rank == 0:
            norm(model)
            loss(model, job.rank, 1).backward()
        clamp_data(model)
        optimizer.step()


def clipped_steps(job, model, optimizer):
    """From the third on, torch clips the mean where it lies in the buffers."""
    for step in range(4):
        optimizer.zero_grad()
        job.backward(lambda rank: loss(model, rank, step))
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    optimizer.zero_grad()


@case
def so_is_one_that_is_made_in_the_buffers(job):
    def kept_and_halved(model, kept):
        kept.mul_(0.5)

    changes = [
        (0.1, lambda *_: None),
        (math.inf, lambda model, _: clamp_data(model)),
        (math.inf, kept_and_halved),
    ]
    for limit, change in changes:
        torch.manual_seed(0)
        model = layers()  # In no mode, since parts are clipped with no delivery.
        optimizer = ascwfbp.Optimizer(
            sgd(model.parameters()), model.named_parameters(), schedule="single", timeout=60
        )
        clipped_steps(job, model, optimizer)
        loss(model, job.rank, 4).backward()
        first = next(model.parameters())
        kept = first.grad if change is kept_and_halved else None
        nn.utils.clip_grad_norm_(model.parameters(), limit)
        buffers = optimizer._ascwfbp.engine.sender.reducer.buffers
        blocks = [block.untyped_storage() for block in buffers._blocks.values()]
        assert (grad_of(first).untyped_storage() in blocks) == (kept is None)
        with pytest.raises(ascwfbp.MismatchError, match=r"script changed .*synchronize\(\)"):
            if job.rank == 0:
                loss(model, job.rank, 5).backward()
            else:
                change(model, kept)
            optimizer.step()
        optimizer.close()


@like_one_process
def clipping_that_only_measures_may_precede_one_ranks_extra_pass(job):
    model, optimizer = fresh(job, schedule="single")
    clipped_steps(job, model, optimizer)
    job.backward(lambda rank: loss(model, rank, 4))
    nn.utils.clip_grad_norm_(model.parameters(), math.inf)
    job.backward(lambda rank: loss(model, rank, 5) if rank == 0 else None)
    optimizer.step()
    clipped_steps(job, model, optimizer)
    return model


@like_one_process
def every_rank_logs_each_of_its_passes(job):
    model, optimizer = fresh(job)
    for step in range(4):
        optimizer.zero_grad()
        for part in range(1 + max(job.ranks)):
            job.backward(lambda rank: loss(model, rank, step + part) if part <= rank else None)
            norm(model)
        optimizer.step()
    return model


def by_hand(write):
    """Master weights: plain tensors, whose gradients no backward reaches."""

    def run(job):
        model = layers(2)
        masters = [p.detach().clone().requires_grad_() for p in model.parameters()]
        optimizer = sgd(masters)
        if not isinstance(job, OneProcess):
            optimizer = ascwfbp.Optimizer(optimizer, timeout=30)
            job.optimizers.append(optimizer)
        for step in range(5):
            model.zero_grad()
            job.backward(lambda rank: loss(model, rank, step))
            for master, p in zip(masters, model.parameters(), strict=True):
                write(master, p.grad)
            nn.utils.clip_grad_norm_(masters, 0.05)
            if step != 2:
                optimizer.step()
            else:
                optimizer.zero_grad()
            nn.utils.vector_to_parameters(
                nn.utils.parameters_to_vector(masters), model.parameters()
            )
        assert type(copy.deepcopy(masters[0])) is torch.Tensor
        return model

    return like_one_process(run)


def assign_and_scale(master, grad):
    master.grad = grad * 8
    master.grad.div_(8)


def copy_data(master, grad):
    if master.grad is None:
        master.grad = torch.empty_like(master)
    master.grad.data.copy_(grad)


def copy_slices(master, grad):
    master.grad = torch.empty_like(master) if master.grad is None else master.grad
    for part in (slice(3), slice(3, None)):
        master.grad.data.view(-1)[part].copy_(grad.view(-1)[part])


def assign_by_the_old_name(master, grad):
    master._grad = grad.clone()


masters_copied_in_slices = by_hand(copy_slices)
masters_assigned_by_the_old_name = by_hand(assign_by_the_old_name)
masters_assigned = by_hand(assign_and_scale)
masters_copied = by_hand(copy_data)


@case
def clipping_before_the_copy_to_masters_is_refused(job):
    model = layers(2)
    for write in (assign_and_scale, copy_data):
        masters = [p.detach().clone().requires_grad_() for p in model.parameters()]
        for master in masters:
            master.grad = torch.zeros_like(master)
        job.optimizers.append(ascwfbp.Optimizer(sgd(masters), timeout=30))
        job.backward(lambda rank: loss(model, rank, 0))
        clip(model)
        with pytest.raises(RuntimeError, match="copy first and clip the masters"):
            write(masters[0], model[0][0].weight.grad)


@like_one_process
def a_compiled_step(job):
    model, optimizer = fresh(job)
    step = torch.compile(lambda: optimizer.step(), backend="eager")
    for number in range(3):
        optimizer.zero_grad()
        job.backward(lambda rank: loss(model, rank, number))
        step()
    return model


@like_one_process
def a_skipped_update_then_gradients_by_hand(job):
    model, optimizer = fresh(job)
    for step in range(6):
        assign_gradients(job, model, step)
        if step % 3 == 1:
            optimizer.clip_grad_norm_(0.05)
            continue
        optimizer.step()
    return model


@like_one_process
def kept_gradients_and_their_flat_buffer(job):
    model, optimizer = fresh(job)
    for step in range(8):
        if step == 4:
            flat = torch.zeros(sum(p.numel() for p in model.parameters()))
            parts = flat.split([p.numel() for p in model.parameters()])
            for parameter, part in zip(model.parameters(), parts, strict=True):
                parameter.grad = part.view_as(parameter)
        optimizer.zero_grad(set_to_none=False)
        job.backward(lambda rank: loss(model, rank, step))
        kept = [flat.data] if step >= 4 else grads(model) if step == 0 else kept  # noqa: F821
        for grad in kept:
            grad.data.clamp_(-0.01, 0.01)
        optimizer.step()
    return model


@like_one_process
def a_hook_that_comes_late_masks_through_data(job):
    def mask(parameter):
        parameter.grad.data[::2] = 0

    model, optimizer = fresh(job)
    train(job, model, optimizer, steps=range(5))
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(mask)
    return train(job, model, optimizer, steps=range(5, 8))


@case
def a_hook_replaces_a_gradient_that_has_left(job):
    def replace(_):
        last.grad = batch(job.rank, 0, 8)

    model, optimizer = fresh(job)
    last = model[-1][0].bias
    train(job, model, optimizer, steps=range(5))
    model[0][0].weight.register_hook(replace)
    optimizer.zero_grad()
    loss(model, job.rank, 5).backward()
    torch.testing.assert_close(last.grad, sum(batch(r, 0, 8) for r in range(job.size)) / job.size)


@like_one_process
def steps_from_hooks_with_sync_backward(job):
    model = layers(1)
    optimizers = {p: job.wrap(sgd([p]), model, sync="backward") for p in model.parameters()}

    def update(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(update)
    for step in range(6):
        (sum(loss(model, rank, step) for rank in job.ranks) * job.share).backward()
    return model


@like_one_process
def hooks_outlast_swapped_tensors(job):
    model, optimizer = fresh(job)
    for step in range(6):
        optimizer.zero_grad()
        for parameter in model.parameters() if step == 3 else ():
            torch.utils.swap_tensors(parameter, nn.Parameter(parameter.detach().clone()))
        job.backward(lambda rank: loss(model, rank, step))
        clamp_data(model)
        optimizer.step()
    return model


@like_one_process
def sharpness_aware_steps_bypass_ours(job):
    model = layers()
    plain = sgd(model.parameters())
    optimizer = job.wrap(plain, model, **({"shard": False} if job.mode else {}))
    for step in range(5):
        job.backward(lambda rank: loss(model, rank, step))
        moves = [0.05 * grad / norm(model) for grad in grads(model)]
        for sign in (1, -1):
            for parameter, move in zip(model.parameters(), moves, strict=True):
                parameter.data.add_(move, alpha=sign)
            if sign == 1:
                optimizer.zero_grad()
                job.backward(lambda rank: loss(model, rank, step))
        plain.step()
        plain.zero_grad()
    return model


@like_one_process
def the_plain_optimizer_steps_under_sync_step(job):
    model = layers()
    plain = sgd(model.parameters())
    job.wrap(plain, model, sync="step", **({"shard": False} if job.mode else {}))
    return train(job, model, plain, steps=range(4))


@like_one_process
def two_optimizers_share_a_layer(job):
    model = layers()
    parts = model[:3], model[2:]
    optimizers = [job.wrap(sgd(part.parameters()), part) for part in parts]
    for step in range(6):
        model.zero_grad()
        job.backward(lambda rank: loss(model, rank, step))
        if step % 3 == 1 or (step % 3 == 2 and job.rank == 0):
            (clip if step % 3 == 1 else norm)(model)
        for optimizer in optimizers:
            optimizer.step()
    return model


@like_one_process
def a_rank_that_is_late_with_one_optimizers_mean_is_not_answered_for_in_the_other(job):
    def deliver_late(*arguments, deliver=Standing.deliver, **options):
        time.sleep(0.3 * (job.rank == 1))
        deliver(*arguments, **options)

    model = layers()
    optimizers = [job.wrap(sgd(part.parameters()), part) for part in (model[:3], model[2:])]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deputy, "OUR_WAITS", (*deputy.OUR_WAITS, __name__))
        for step in range(2):
            model.zero_grad()
            job.backward(lambda rank: loss(model, rank, step))
            if step:
                patch.setattr(Standing, "deliver", deliver_late)
            clip(model)
            for optimizer in optimizers:
                optimizer.step()
    return model


@like_one_process(refused={"shard": "needs real parameters"})
def conjugate_gradients(job):
    model = nn.ParameterList([torch.randn(3, 3, dtype=torch.complex128)])
    optimizer = job.wrap(sgd(model.parameters()), model)
    values = lambda rank: torch.full((3, 3), 1 + 1j * rank)  # noqa: E731
    return train(job, model, optimizer, lambda m, r, s: (values(r) @ m[0].mH).abs().sum(), range(4))


@case
def gradients_travel_once(job):
    """Whatever the window, a look or an idle closure."""
    model, optimizer = fresh(job)
    train(job, model, optimizer, steps=range(2))
    for step, held in enumerate((2, 0, 3, 1)):
        optimizer.zero_grad()
        with count_transfers() as sent:
            for part in range(held):
                with optimizer.no_sync():
                    loss(model, job.rank, part).backward()
            assert sent.call_count == 0
            loss(model, job.rank, step).backward()
            assert job.mode or sent.call_count == 8
            (clip, replace)[step % 2](model)
            optimizer.step(lambda: None)
        assert sent.call_count == (0 if "shard" in job.mode else 2 if "halves" in job.mode else 8)


@case
def a_saved_gradient_is_no_larger_than_itself(job):
    model = nn.Sequential(nn.Linear(8, 2000), nn.Linear(2000, 8))
    ascwfbp.broadcast_parameters(model)
    options = {"sync": "backward"} if "shard" in job.mode else {}
    train(job, model, job.wrap(sgd(model.parameters(), lr=1e-3), model, **options), steps=range(4))
    torch.save(model[1].bias.grad, file := io.BytesIO())
    assert len(file.getvalue()) < 4000


@case
def closing_gives_torch_its_attribute_back(job):
    model, optimizer = fresh(job)
    train(job, model, optimizer, steps=range(2))
    assert "grad" in vars(nn.Parameter)
    optimizer.close()
    assert "grad" not in vars(nn.Parameter)


def skipping(model, rank, step, part):
    return loss(model[(rank + step) % 2 :], rank, 3 * step + part)


def planned(job, dtype):
    model = Mixed(layers(3).to(dtype))
    plain = sgd(model.parameters(), lr=0.02, momentum=0.5)
    return model, plain, job.wrap(plain, model, schedule="optimal")


def random_loop(job, seed, steps, dtype, build=planned, loss_of=skipping):
    """Every rank draws the same habits. A rank's passes may differ, and one rank may log."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model, plain, optimizer = build(job, dtype)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 20, 0.8)
    for step in range(steps):
        rng.choice([optimizer, model, plain]).zero_grad(set_to_none=rng.random() < 0.7)
        counts = [rng.randint(1, 3)] * job.size
        if rng.random() < 0.2:
            counts = [rng.randint(1, 3) for _ in counts]
        bad = rng.randrange(job.size) if step and rng.random() < 0.1 else None
        reader, read_after = rng.randrange(3 * job.size), rng.randrange(min(counts))
        if len(set(counts)) > 1:  # An earlier look could not be told from another rank's last.
            read_after = counts[reader % job.size] - 1
        for part in range(max(counts)):
            factor = lambda r: math.nan if r == bad else 1  # noqa: E731
            job.backward(
                lambda r: loss_of(model, r, step, part) * factor(r) if part < counts[r] else None
            )
            if reader == job.rank and part == read_after and bad is None:
                norm(model)
        if bad is not None and not all(grad.isfinite().all() for grad in grads(model)):
            continue
        if rng.random() < 0.4:
            clip(model)
        if rng.random() < 0.5:
            rng.choice([edit for edit in EDITS if edit not in (replace, mask_rows)])(model)
        optimizer.step()
        scheduler.step()
    return model


@like_one_process
def random_habits(job):
    return nn.ModuleList(random_loop(job, seed, 35, torch.float64) for seed in range(2))


@like_one_process(tolerance=1e-4)
def random_habits_for_long_in_float32(job):
    return random_loop(job, 2, 300, torch.float32)


@case
def a_full_log_does_not_end_training(job):
    with open("/dev/full", "wb", buffering=0) as device, mock.patch("sys.stderr") as log:
        log.write = lambda text: device.write(text.encode())
        model = train(job, *fresh(job, schedule="wfbp"))
    assert_same(model, train(OneProcess(), *fresh(OneProcess())), gradients=False)
