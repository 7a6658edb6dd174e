"""Ranks that part are told so within a few steps, and those that merely round unlike are not."""

# ruff: noqa: B023

import contextlib
import copy
import itertools
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LambdaLR, StepLR
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import ascwfbp
from ascwfbp.compat.grad_attribute import outside
from ascwfbp.safeguards.replicas import Replicas
from ranks.contract import count_transfers, fresh
from ranks.habits import clip, scripts_all_reduce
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


def parting(change, message, within=1):
    @case
    def check(job):
        for first in (0, 2, 12):
            torch.manual_seed(0)
            model = nn.Sequential(layers(), nn.Linear(8, 400), nn.Linear(400, 8))
            model[0][1].requires_grad_(False)
            trained = [p for p in model.parameters() if p.requires_grad]
            optimizer = job.wrap(sgd(trained, lr=0.01), model)
            train(job, model, optimizer, steps=range(first))
            if job.rank == 1:
                with torch.no_grad():
                    change(model, optimizer)
            with pytest.raises(ascwfbp.MismatchError, match=message):
                train(job, model, optimizer, steps=range(within))
            job.close()

    return check


a_frozen_layer = parting(
    lambda m, o: m[0][1][0].bias.data.add_(0.01), r"on rank 1 differ .* '0\.1\.0\.bias'"
)
one_element = parting(
    lambda m, o: m[1].weight[399, 7].add_(0.1), r"on rank 1 differ .* '1\.weight'"
)
one_element_through_data = parting(
    lambda m, o: m[1].weight.data[399, 7].add_(0.1), r"on rank 1 differ .* '1\.weight'"
)
one_element_through_numpy = parting(
    lambda m, o: m[1].weight.data.numpy()[399, 7:].fill(0.5), r"on rank 1 differ .* '1\.weight'"
)
a_write_that_nothing_counts = parting(
    lambda m, o: m[1].weight.detach().numpy().fill(0.5), r"on rank 1 differ .* '1\.weight'", 6
)
a_learning_rate = parting(
    lambda m, o: o.param_groups[0].update(lr=0.001),
    "'lr' of group 0 is 0.01 on rank 0 but 0.001 on rank 1",
)


@case
def a_script_that_updates_by_hand_at_another_rate(job):
    model, optimizer = fresh(job)
    with pytest.raises(ascwfbp.MismatchError, match="on rank 1 differ"):
        for step in range(16):
            optimizer.zero_grad()
            loss(model, job.rank, step).backward()
            for parameter in model.parameters():
                parameter.data.sub_(parameter.grad * (0.2 if job.rank == 1 else 0.1))


@case
def a_layer_that_is_added_with_other_weights(job):
    model, optimizer = fresh(job)
    train(job, model, optimizer, steps=range(4))
    torch.manual_seed(job.rank)
    optimizer.add_param_group({"params": model.append(nn.Linear(8, 8))[-1].parameters()})
    with pytest.raises(ascwfbp.MismatchError, match=r"In step 5 .* 'group1\.parameter0'"):
        train(job, model, optimizer, steps=[4])


@case
def ranks_that_round_unlike_train_on_with_no_further_message(job):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 64), nn.Linear(64, 8), layers()).float()
    optimizer = job.wrap(sgd(model.parameters()), model)
    torch.manual_seed(job.rank)
    compare = Replicas._compare_weights
    with mock.patch.object(
        Replicas, "_compare_weights", autospec=True, side_effect=compare
    ) as whole:
        for step in range(120):  # Past the first sums over whole tensors.
            rows = torch.tensor([job.rank, 3 + step % 6])
            train(job, model, optimizer, lambda m, r, s: (m(rows) - 1).square().mean(), [step])
            for parameter in model.parameters():
                parameter.data.mul_(1 + 1.2e-7 * torch.randint_like(parameter, -1, 2))
    assert whole.call_count <= 3


@case
def one_element_of_a_large_tensor_is_found(job):
    torch.manual_seed(0)
    model = nn.Embedding(5000, 64)
    optimizer = job.wrap(sgd(model.parameters(), weight_decay=0), model)
    look_up = lambda model, rank, step: model(torch.tensor([rank])).square().mean()  # noqa: E731
    train(job, model, optimizer, look_up)
    model.weight.detach().numpy()[777, 7] += job.rank == 1
    with pytest.raises(ascwfbp.MismatchError, match=r"rank 1 differ .* 'weight'"):
        train(job, model, optimizer, look_up, range(128))


@case
def a_write_through_data_that_was_kept_stops_the_next_step(job):
    model, optimizer = fresh(job)
    train(job, model, optimizer, steps=range(3))
    kept = [parameter.data for parameter in model.parameters()]
    train(job, model, optimizer, steps=range(10))
    if job.rank == 1:
        kept[0][0, 0] += 0.1
    with pytest.raises(ascwfbp.MismatchError, match="In step 14 the weights on rank 1"):
        train(job, model, optimizer, steps=[0])


@case
def unlike_values_that_all_ranks_write_stop_the_next_step(job):
    model, optimizer = fresh(job)
    train(job, model, optimizer, steps=range(13))
    model[0][0].weight.data[0, 0] += 0.1 * (job.rank == 1)
    with pytest.raises(ascwfbp.MismatchError, match="In step 14 the weights on rank 1"):
        train(job, model, optimizer, steps=[0])


@case
def habits_of_using_data_soon_cost_no_comparisons(job):
    """One rank reads in every step, and all write in every other."""
    model, optimizer = fresh(job)
    original = Replicas._compare_weights
    with mock.patch.object(Replicas, "_compare_weights", autospec=True, side_effect=original) as m:
        for step in range(40):
            train(job, model, optimizer, steps=[step])
            if job.rank == 0:
                model[0][0].weight.data.norm()
            if step % 2:
                model[1][0].weight.data.clamp_(-1, 1)
    assert 2 <= m.call_count <= 6


@case
def a_freed_parameter_whose_id_is_reused_is_no_source_of_a_master(job):
    model, optimizer = fresh(job)
    parameters = list(model.parameters())
    grads = torch.autograd.grad(loss(model, job.rank, 0), parameters)
    outside.last_read = id(model[job.rank % 2][0].weight)
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = grad
    optimizer.step()
    assert not optimizer._ascwfbp.engine.settler._witness.masters.copies()


@like_one_process
def join_keeps_what_was_accumulated_and_the_schedulers(job):
    """Windows of two span the epochs, in the first of which rank 1 runs out inside a window."""
    model, optimizer = fresh(job)
    schedulers = [LambdaLR(optimizer, lambda step: 1 / (1 + step)), StepLR(optimizer, 2, 0.9)]
    for epoch, (most, fewest) in enumerate([(7, 3), (3, 3), (4, 4)]):
        done = sum((7, 3)[:epoch])
        for number in range(done, done + (fewest if job.ranks == [1] else most)):
            has_batch = lambda rank: rank != 1 or number < done + fewest  # noqa: E731
            job.backward(lambda rank: loss(model, rank, number) if has_batch(rank) else None)
            if number % 2:
                clip(model)
                optimizer.step()
                optimizer.zero_grad()
                for scheduler in schedulers:
                    scheduler.step()
        if not isinstance(job, OneProcess):
            ascwfbp.join()
    return model


def freezing_around_join(each_rank_its_own):
    @like_one_process
    def check(job):
        model, optimizer = fresh(job)
        model[0].requires_grad_(False)

        def freeze_for(rank):
            if each_rank_its_own:
                model[3].requires_grad_(rank != 1)

        def loss_of(model, rank, step):
            if isinstance(job, OneProcess):
                freeze_for(rank)
            return loss(model, rank, step) if rank != 1 or not 3 <= step < 6 else None

        freeze_for(job.rank)
        for step in range(3 if job.ranks == [1] else 6):
            if step == 4 and not each_rank_its_own:
                model[0].requires_grad_(True)
                model[2].requires_grad_(False)
            train(job, model, optimizer, loss_of, [step])
        if not isinstance(job, OneProcess):
            ascwfbp.join()
        return train(job, model, optimizer, loss_of, range(6, 9))

    return check


join_brings_a_freeze_that_a_rank_missed = freezing_around_join(False)
join_leaves_what_a_rank_froze_alone = freezing_around_join(True)


@case
def ranks_that_read_the_same_data_are_warned(job):
    model, optimizer = fresh(job)
    with pytest.warns(UserWarning, match=r"same data.*ascwfbp\.rank\(\)"):
        train(job, model, optimizer, lambda model, rank, step: loss(model, 0, step))
    job.close()
    for factor in (0.0, torch.inf):  # These hide the data.
        model, optimizer = fresh(job)
        train(job, model, optimizer, lambda m, r, s: loss(m, r, s) * factor, [0])
        job.close()


def step_masters(job, model, masters, optimizer, loss_of):
    model.zero_grad()
    job.backward(loss_of)
    for master, parameter in zip(masters, model.parameters(), strict=True):
        master.grad = parameter.grad.clone()
    optimizer.step()
    for master, parameter in zip(masters, model.parameters(), strict=True):
        parameter.data.copy_(master)


def clip_by_hand(grad):
    return grad.data.mul_(min(1.0, 0.01 / torch.cat([grad.flatten()]).norm().item()))


NOT_LINEAR = [
    clip_by_hand,
    lambda grad: grad.data.clamp_(-0.01, 0.01),
    lambda grad: grad.float().clamp(-0.01, 0.01).double(),
    lambda grad: (grad / 8).nan_to_num_(),
    lambda grad: grad if grad.isfinite().all() else None,
]


def copy_to_masters(job, convert, listed=False, **options):
    model = layers()
    masters, optimizer = masters_of(job, model, **options)
    for step in range(3):
        job.backward(lambda rank: loss(model, rank, step))
        grads = (convert(parameter.grad).clone() for parameter in model.parameters())
        for master, grad in zip(masters, list(grads) if listed else grads, strict=True):
            master.grad = grad
        optimizer.step()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            parameter.data.copy_(master)
            assert parameter.grad.norm() > 0  # After the step, logging harms nothing.
            parameter.grad.zero_() if step else setattr(parameter, "grad", None)
    return model


@case
def using_values_before_the_copy_to_masters_is_refused(job):
    for convert, listed in itertools.product(NOT_LINEAR, (False, True)):
        torch.manual_seed(0)
        with pytest.raises(RuntimeError, match="copy first and clip"):
            copy_to_masters(job, convert, listed)
        job.close()
    copy_to_masters(job, clip_by_hand, sync="step")


@case
def measuring_any_one_gradient_before_the_copy_is_refused(job):
    for measured, is_flat in itertools.product((0, 4), (False, True)):
        torch.manual_seed(0)
        sources = list(layers().parameters())
        whole = [nn.utils.parameters_to_vector(sources)] if is_flat else sources
        masters = nn.ParameterList(values.detach().clone() for values in whole)
        optimizer = job.wrap(sgd(masters, lr=0.0), masters)
        with pytest.raises(RuntimeError, match="copy first and clip"):
            for _ in range(2):
                for source in sources:
                    source.grad = None
                sum((source + job.rank).square().sum() for source in sources).backward()
                norm = sources[measured].grad.norm().item()
                grads = [source.grad / norm for source in sources]
                grads = [nn.utils.parameters_to_vector(grads)] if is_flat else grads
                for master, grad in zip(masters, grads, strict=True):
                    master.grad = grad
                optimizer.step()
        job.close()


@case
def so_it_is_with_one_flat_master(job):
    def run(convert):
        torch.manual_seed(0)
        model = layers()
        master = nn.Parameter(nn.utils.parameters_to_vector(model.parameters()).detach())
        optimizer = job.wrap(sgd([master]), nn.ParameterList([master]))
        for step in range(3):
            model.zero_grad()
            job.backward(lambda rank: loss(model, rank, step))
            master.grad = torch.cat([convert(p.grad).flatten() for p in model.parameters()])
            optimizer.step()
            nn.utils.vector_to_parameters(master.detach().clone(), model.parameters())

    run(lambda grad: grad / 4)
    job.close()
    with pytest.raises(RuntimeError, match="copy first and clip"):
        run(clip_by_hand)


unscaling_before_the_copy_to_masters = like_one_process(
    lambda job: copy_to_masters(job, lambda grad: grad.data.div_(4.0).to(torch.float64) * 2)
)


def averaging(job, averages_of, updates=lambda step: True):
    """Rank 1's data ends first."""
    model, optimizer = fresh(job)
    averages = nn.ModuleList(averages_of(model))
    for step in range(2 if job.ranks == [1] else 5):
        train(job, model, optimizer, lambda m, r, s: None if r == 1 < s else loss(m, r, s), [step])
        for average in averages if updates(step) else ():
            average.update_parameters(model)
    if not isinstance(job, OneProcess):
        ascwfbp.join()
    return averages


@like_one_process
def join_sends_weight_averages(job):
    def four(model):
        rules = [None, None, get_ema_multi_avg_fn(0.5), get_ema_multi_avg_fn(0.9)]
        averages = [AveragedModel(model, multi_avg_fn=rule) for rule in rules]
        averages[0].name = "first"
        return averages

    return averaging(job, four)


@case
def an_average_that_join_cannot_send_is_refused(job):
    def on_rank(rank):
        return lambda model: [AveragedModel(model)] if job.rank == rank else []

    for averages_of in (on_rank(1), lambda model: [AveragedModel(model), AveragedModel(model)]):
        with pytest.raises(ascwfbp.MismatchError, match="On rank 1 an AveragedModel has missed"):
            averaging(job, averages_of)
        job.close()
    with pytest.raises(ascwfbp.MismatchError, match="On rank 1 an AveragedModel has missed"):
        averaging(job, lambda model: [AveragedModel(model)], lambda step: job.rank == step == 1)
    job.close()
    averaging(job, on_rank(0))
    job.close()
    averaging(job, on_rank(1), lambda step: False)


@case
def join_spares_an_average_of_epochs_and_a_snapshot(job):
    model, optimizer = fresh(job)
    of_epochs, of_steps, best = AveragedModel(model), AveragedModel(model), []
    of_epochs.name = "epochs"
    for epoch in range(3):
        for step in range(2 if job.rank == 1 else 4):
            train(job, model, optimizer, steps=[step])
            of_steps.update_parameters(model)
        ascwfbp.join()
        best.append(copy.deepcopy(of_steps))
        if job.rank == 1:
            of_epochs.update_parameters(model)
        assert of_epochs.n_averaged == (epoch + 1 if job.rank == 1 else 0)
    assert [average.n_averaged for average in best] == [4, 8, 12]


def masters_of(job, model, **options):
    masters = [nn.Parameter(p.detach().clone()) for p in model.parameters()]
    return masters, job.wrap(sgd(masters), nn.ParameterList(masters), **options)


@like_one_process
def join_renews_the_copies_of_master_weights(job):
    model = layers()
    masters, optimizer = masters_of(job, model)
    for epoch in range(2):
        for step in range(2 if job.ranks == [1] else 4):
            mine = lambda r: loss(model, r, 4 * epoch + step) if r != 1 or step < 2 else None  # noqa: E731
            step_masters(job, model, masters, optimizer, mine)
        if not isinstance(job, OneProcess):
            ascwfbp.join()
    return model


@case
def models_may_differ_behind_their_masters_only_on_all_ranks(job):
    for adapted in ([1], range(ascwfbp.size())):  # The second is an inner loop.
        torch.manual_seed(0)
        model = layers()
        masters, optimizer = masters_of(job, model)
        model[2][0].bias.data.add_((1 + job.rank) * (job.rank in adapted))
        refusal = pytest.raises(ascwfbp.MismatchError, match=r"master weight '5' .* on rank 1\.")
        with refusal if len(adapted) == 1 else contextlib.nullcontext():
            step_masters(job, model, masters, optimizer, lambda rank: loss(model, rank, 0))
        job.close()


@case
def state_on_one_rank_alone_shows_in_the_second_step(job):
    model, optimizer = fresh(job)
    for parameter in model.parameters() if job.rank == 0 else ():
        optimizer.state[parameter]["momentum_buffer"] = torch.ones_like(parameter)
    with pytest.raises(ascwfbp.MismatchError, match=r"In step 2 .* broadcast_optimizer_state"):
        train(job, model, optimizer)


@case
def join_leaves_the_profile_whole(job):
    model, optimizer = fresh(job, schedule="wfbp")
    for steps in (4, 6):
        train(job, model, optimizer, steps=range(steps))
        ascwfbp.join()
    assert optimizer.schedule.strategy == "wfbp"


@case
def sync_batch_norm_needs_a_process_group(job):
    model = nn.Sequential(nn.Linear(8, 8), nn.SyncBatchNorm(8))
    ascwfbp.broadcast_parameters(model)
    with pytest.raises(RuntimeError, match=r"SyncBatchNorm.*init_process_group\(\)"):
        train(job, model, job.wrap(sgd(model.parameters()), model))


@case
def a_torch_group_is_no_process_set(job):
    scripts_all_reduce(job)
    with pytest.raises(ValueError, match=r"process_set is a ProcessGroup.*hvd\.add_process_set"):
        fresh(job, process_set=torch.distributed.group.WORLD)


@case
def a_model_in_ddp_is_reduced_once(job):
    scripts_all_reduce(job)
    for ddp_first in (True, False):
        torch.manual_seed(0)
        model = layers()
        wrap = lambda: DistributedDataParallel(model, gradient_as_bucket_view=True)  # noqa: E731
        ddp = wrap() if ddp_first else None
        optimizer = job.wrap(sgd(model.parameters()), model, sync="backward")
        with count_transfers() as sent, pytest.warns(UserWarning, match="DistributedDataParallel"):
            train(job, ddp or wrap(), optimizer)
        assert sent.call_count == 0
        assert_same(model, train(OneProcess(), *fresh(OneProcess())))


@case
def a_ddp_that_cannot_take_over_is_refused(job):
    scripts_all_reduce(job)
    model, _ = fresh(job)
    with pytest.raises(ValueError, match=r"\(DDP\).* does not hold \['0\.0\.weight'\]"):
        DistributedDataParallel(model[1:])(batch(0, 0))


def in_ddp(job, frozen=slice(0)):
    scripts_all_reduce(job)
    torch.manual_seed(0)
    model = layers()
    model[frozen].requires_grad_(False)
    ddp, optimizer = DistributedDataParallel(model), job.wrap(sgd(model.parameters()), model)
    with pytest.warns(UserWarning, match="DistributedDataParallel"):
        train(job, ddp, optimizer, steps=range(3))
    return ddp, optimizer


@case
def a_step_on_gradients_that_ddp_missed_is_refused(job):
    def backward(model, held=contextlib.nullcontext):
        with held():
            loss(model, job.rank, 9).backward()

    through, inner = backward, lambda ddp: backward(ddp.module)
    unsynced = lambda ddp: backward(ddp, ddp.no_sync)  # noqa: E731
    ddp, optimizer = in_ddp(job)
    for passes in ([inner], [unsynced], [through, inner], [through, unsynced]):
        optimizer.zero_grad()
        for run in passes:
            run(ddp)
        with pytest.raises(RuntimeError, match=r"\(DDP\), which has not averaged .*'0\.0\.weight'"):
            optimizer.step()
    for passes in ([unsynced, through], [inner, through], [through, through], []):
        optimizer.zero_grad(set_to_none=False)
        for run in passes:
            run(ddp)
        optimizer.step()
    weights = nn.utils.parameters_to_vector(ddp.parameters()).detach()
    first = weights.clone()
    torch.distributed.broadcast(first, 0)
    assert torch.equal(weights, first)


@case
def ranks_that_part_beside_ddp_are_told(job):
    changes = {
        r"on rank 1 differ .* '0\.0\.weight'": lambda m, o: m.module[0][0].weight.data.add_(0.1),
        "'lr' of group 0 is .* but 0.001 on rank 1": lambda m, o: o.param_groups[0].update(lr=1e-3),
    }

    def own_hook(state, bucket):
        return default_hooks.allreduce_hook(state, bucket)

    hooks = default_hooks.allreduce_hook, own_hook
    for (message, change), hook in itertools.product(changes.items(), hooks):
        ddp, optimizer = in_ddp(job)
        ddp.register_comm_hook(None, hook)
        with ddp.join():
            train(job, ddp, optimizer, steps=range(job.rank))
        if job.rank == 1:
            change(ddp, optimizer)
        with pytest.raises(ascwfbp.MismatchError, match=rf"{message}.*\(DDP\)"), ddp.join():
            train(job, ddp, optimizer, steps=range(6))
        job.close()


@case
def ranks_that_part_while_another_has_no_data_are_told(job):
    changes = {
        "on rank 2 differ from rank 1's": lambda m, o: next(m.parameters()).data.add_(0.1),
        "is 0.1 on rank 1 but 0.001 on rank 2": lambda m, o: o.param_groups[0].update(lr=1e-3),
    }
    for message, change in changes.items():
        torch.manual_seed(0)
        model, optimizer = fresh(job)
        with pytest.raises(ascwfbp.MismatchError, match=message):
            for step in range(8) if job.rank else ():
                if (job.rank, step) == (2, 2):
                    change(model, optimizer)
                train(job, model, optimizer, steps=[step])
            ascwfbp.join()
        job.close()


@case
def a_rank_that_waits_in_ddps_join_is_told_that_others_parted(job):
    """They catch the error and stay, so nothing else ends its wait."""
    scripts_all_reduce(job)
    for waits_in_a_hook in (False, True):
        torch.manual_seed(0)
        group = torch.distributed.new_group()  # Rank 0 leaves a collective in it.
        ddps = [DistributedDataParallel(layers(), process_group=group) for _ in range(2)]
        ddps = ddps[: 1 + waits_in_a_hook]
        optimizers = [job.wrap(sgd(ddp.parameters()), ddp.module) for ddp in ddps]
        told = pytest.raises(ascwfbp.MismatchError, match=r"rank 2 differ from rank 1's.*\(DDP\)")
        with warnings.catch_warnings(), told, Join(ddps):
            warnings.filterwarnings("ignore", ".*DistributedDataParallel")
            for step in range(8) if job.rank else ():
                if (job.rank, step) == (2, 2):
                    next(ddps[0].parameters()).data.add_(0.1)
                for ddp, optimizer in zip(ddps, optimizers, strict=True):
                    train(job, ddp, optimizer, steps=[step])
        torch.distributed.barrier()
        job.close()


@case
def a_hook_of_ddps_may_let_ranks_part(job):
    ddp, optimizer = in_ddp(job)
    state = post_localSGD_hook.PostLocalSGDState(None, None, 0, post_local_gradient_allreduce=False)
    ddp.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    train(job, ddp, optimizer, steps=range(8))
    mine = nn.utils.parameters_to_vector(ddp.parameters()).detach()
    first = mine.clone()
    torch.distributed.broadcast(first, 0)
    assert torch.allclose(mine, first, atol=1e-3) == (job.rank == 0)
    optimizer.param_groups[0]["lr"] *= 1 + job.rank
    with pytest.raises(ascwfbp.MismatchError, match="'lr' of group 0"):
        train(job, ddp, optimizer)


@case
def a_layer_that_thaws_behind_ddp_is_refused(job):
    ddp, optimizer = in_ddp(job, frozen=slice(1))
    ddp.requires_grad_(True)
    with pytest.raises(ValueError, match=r"\(DDP\).* does not hold \['0\.0\.weight'\]"):
        train(job, ddp, optimizer)


@case
def uneven_data_beside_ddp_takes_ddps_join(job):
    in_ddp(job)
    with pytest.raises(RuntimeError, match=r"with model\.join\(\):"):
        ascwfbp.join()


@like_one_process
def ddps_join_brings_momentum_a_scheduler_and_an_average(job):
    """In the first epoch rank 1 has no batch, and the optimizer is built inside the join."""
    model, optimizer, is_alone = layers(), None, isinstance(job, OneProcess)
    if not is_alone:
        scripts_all_reduce(job)
    ddp = model if is_alone else DistributedDataParallel(model)
    for first, fewest in [(0, 0), (4, 2), (8, 4), (12, 1)]:
        with warnings.catch_warnings(), contextlib.nullcontext() if is_alone else ddp.join():
            warnings.filterwarnings("ignore", ".*DistributedDataParallel")
            if optimizer is None:
                optimizer = job.wrap(sgd(model.parameters()), model)
                scheduler = StepLR(optimizer, 1, 0.9)
                average = AveragedModel(model)
            mine = lambda m, r, s: loss(m, r, s) if r != 1 or s < first + fewest else None  # noqa: E731
            for step in range(first, first + (fewest if job.ranks == [1] else 4)):
                train(job, ddp, optimizer, mine, [step])
                scheduler.step()
                average.update_parameters(model)
        snapshot = copy.deepcopy(average)
    return nn.ModuleList([model, average, snapshot])


@case
def ddps_join_may_end_an_epoch_for_all(job):
    ddp, optimizer = in_ddp(job)
    with pytest.raises(RuntimeError, match="exhausted"), ddp.join(throw_on_early_termination=True):
        train(job, ddp, optimizer, steps=range(2 + job.rank))
    optimizer.param_groups[0]["lr"] *= 1 + job.rank
    with pytest.raises(ascwfbp.MismatchError, match="'lr' of group 0"), ddp.join(enable=False):
        train(job, ddp, optimizer)


class ToHalf:
    compress = staticmethod(lambda tensor: (tensor.half(), tensor.dtype))
    decompress = staticmethod(lambda tensor, dtype: tensor.to(dtype))


@case
def the_largest_half_survives_compression(job):
    model = nn.ParameterList([torch.zeros(3)])
    job.wrap(sgd(model.parameters()), model, compression=ToHalf)
    (65504 * model[0].sum()).backward()
    torch.testing.assert_close(model[0].grad, torch.full((3,), 65504.0), rtol=1e-3, atol=0)
