"""The wrapper, against torch's DDP in the same ranks, or one process where that is wrong."""

import contextlib
import copy
import functools
import gc
import io
import pickle
import warnings
import weakref
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel as Stock
from torch.utils.checkpoint import checkpoint

import ascwfbp
from ascwfbp.lanes import nccl_settings
from ranks.jobs import STEPS, assert_same, batch, case, layers, loss, one_by_one, sgd

RANK, SIZE = ascwfbp.rank, ascwfbp.size
TUNED = 34


def on_gpu():
    return torch.get_default_device().type == "cuda"


def start():
    if not dist.is_initialized():
        nccl_settings.prepare(None)
        dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu() else "gloo")


def ours(model, **options):
    """Each gradient travels alone, unless `schedule` says otherwise."""
    start()
    pinned = one_by_one(sgd(model.parameters()), model)
    return ascwfbp.DistributedDataParallel(model, **{"timeout": 30, "schedule": pinned, **options})


def stock(model, schedule=None, **options):
    start()
    return Stock(model, **{"find_unused_parameters": True, **options})


def like_ddp(script=None, *, tolerance=1e-9):
    """`script(wrap)` returns tensors, which must be the same on each rank under both classes."""
    if script is None:
        return functools.partial(like_ddp, tolerance=tolerance)

    @case
    def compare(job):
        found = []
        for wrap in (ours, stock):
            torch.manual_seed(RANK())
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
                found.append(script(wrap))
        torch.testing.assert_close(*found, rtol=tolerance, atol=tolerance)

    return compare


def train(model, optimizer=None, loss_of=loss, steps=range(STEPS)):
    optimizer = optimizer or sgd(model.parameters())
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, RANK(), step).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
    return model.state_dict()


def alone(model, loss_of=loss, steps=range(STEPS)):
    def of_all(model, _, step):
        return sum(loss_of(model, rank, step) for rank in range(SIZE())) / SIZE()

    train(model, loss_of=of_all, steps=steps)
    return model


def twins(make=layers):
    torch.manual_seed(0)
    model = make()
    return model, copy.deepcopy(model)


def with_norms():
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 8))


class Chain(nn.Module):
    """The caller says what to do with the layers."""

    def __init__(self):
        super().__init__()
        self.layers = layers()

    def forward(self, values, through=range(4), call=lambda layer, values: layer(values)):
        for number in through:
            values = call(self.layers[number], values)
        return values


@contextlib.contextmanager
def one_warning(text):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert sum(text in str(each.message) for each in caught) == (RANK() == 0), caught


@like_ddp
def tuned_from_unlike_weights(wrap):
    model = wrap(layers(), schedule="optimal", bucket_cap_mb=1, gradient_as_bucket_view=True)
    state = train(model, steps=range(TUNED))
    assert isinstance(model, Stock) and all(name.startswith("module.") for name in state)
    if wrap is ours:
        assert not model.tuning and model.schedule.step_seconds > 0
        assert "all-reduce" in str(model.report())
    return state


@like_ddp
def grads_are_final_and_each_is_saved_alone(wrap):
    model, seen = wrap(layers()), []
    for step in range(5):
        model.zero_grad()
        loss(model, RANK(), step).backward()
        seen += [torch.Tensor.grad.__get__(p).clone() for p in model.parameters()]
        assert all(p.grad.untyped_storage().nbytes() == p.nbytes for p in model.parameters())
    return seen


@like_ddp
def kept_gradients_stay_as_they_were(wrap):
    model, kept = wrap(layers()), []
    for step in range(9):
        model.zero_grad()
        loss(model, RANK(), step).backward()
        kept += [p.grad for p in model.parameters()] * (step > 4)
    return kept


def accumulating(uses_no_sync, set_to_none=True):
    def script(wrap):
        model, local = wrap(with_norms()), []
        optimizer = sgd(model.parameters())
        for step in range(STEPS):
            optimizer.zero_grad(set_to_none)
            for part in range(count := 1 + step % 3):
                holds = uses_no_sync and part < count - 1
                with model.no_sync() if holds else contextlib.nullcontext():
                    loss(model, RANK(), 10 * step + part).backward()
                local.append(model.module[0].weight.grad.clone())
            optimizer.step()
        return model.state_dict(), local

    return like_ddp(script)


with_no_sync = accumulating(True)
without_no_sync = accumulating(False)
zeroed_in_place = accumulating(True, set_to_none=False)


@case
def no_sync_sends_nothing_and_a_step_on_its_leftovers_is_refused(job):
    model = ours(layers())
    optimizer = sgd(model.parameters())
    train(model, optimizer, steps=range(3))
    with model.no_sync():
        for step in range(1 + RANK()):
            loss(model, RANK(), step).backward()
    with pytest.raises(RuntimeError, match=r"inside no_sync\(\), so each rank would step"):
        optimizer.step()
    optimizer.zero_grad()
    optimizer.step()
    train(model, optimizer, steps=range(3))


def buffered(**options):
    def script(wrap):
        inner, seen = with_norms(), []
        inner.register_buffer("marks", torch.full((3,), RANK(), dtype=torch.int32))
        inner.register_buffer("mask", torch.rand(3, 2).T > 0.5)
        inner.register_forward_pre_hook(lambda m, _: seen.extend(b.clone() for b in m.buffers()))
        model = wrap(inner, **options)
        optimizer = sgd(model.parameters())
        for epoch in range(3):
            inner.marks += RANK() + epoch
            train(model.train(), optimizer, steps=range(3))
            inner.marks -= RANK() + 1
            with torch.no_grad():
                seen.append(model.eval()(batch(0, 0)))
        return model.state_dict(), seen

    return like_ddp(script)


buffers_are_broadcast = buffered()
or_stay_apart = buffered(broadcast_buffers=False)


@case
def buffers_that_have_not_changed_do_not_travel(job):
    inner = layers()
    inner.register_buffer("table", torch.arange(1000.0))
    model, sent = ours(inner), []
    train(model, steps=range(1))
    lanes = model._ascwfbp.lanes
    lanes.broadcast_into = lambda *arguments: sent.append(arguments)
    inner.table += RANK()
    train(model, steps=range(3))
    assert not sent and torch.equal(inner.table, torch.arange(1000.0))


@case
def buffers_of_unlike_sizes_are_refused(job):
    model = ours(with_norms())
    model.module[1].running_mean = torch.zeros(8 + RANK())
    with pytest.raises(ascwfbp.MismatchError, match="broadcast_buffers=False"):
        model(batch(0, 0))


@case
def rank_0_may_evaluate_copy_and_diagnose_alone(job):
    def script(model, interrupts):
        optimizer = sgd(model.parameters())
        for step in range(6):
            train(model, optimizer, steps=[step])
            if interrupts and RANK() == 0:
                with torch.no_grad():
                    model.eval()(batch(0, 0))
                    copy.deepcopy(model)(batch(0, 0))
                loss(model.module, 0, 0).backward()
                model.train()
        return model.state_dict()

    first, second = twins(with_norms)
    torch.testing.assert_close(script(ours(first), True), script(stock(second), False))


@like_ddp
def two_forwards_before_one_backward(wrap):
    def both(model, rank, step):
        return loss(model, rank, step) + loss(model, rank, step + 50)

    return train(wrap(layers()), loss_of=both)


@case
def a_second_backward_is_averaged_too(job):
    """torch's DDP leaves it each rank's own."""

    def in_two(model, rank, step):
        output = model(batch(rank, step))
        (output.sin().mean() / (1 if model is wrapper else SIZE())).backward(retain_graph=True)
        return output.square().mean()

    model, reference = twins()
    train(wrapper := ours(model), loss_of=in_two)
    assert_same(model, alone(reference, in_two))


@like_ddp
def a_gradient_penalty_and_a_separate_regulariser(wrap):
    model = wrap(layers(), find_unused_parameters=False)
    optimizer = sgd(model.parameters())
    for step in range(STEPS):
        optimizer.zero_grad()
        inputs = batch(RANK(), step).requires_grad_()
        output = model(inputs)
        (slope,) = torch.autograd.grad(output.sum(), inputs, create_graph=True)
        (output.mean() + slope.square().mean()).backward()
        sum(p.square().sum() for p in model.parameters()).mul(0.01).backward()
        optimizer.step()
    return model.state_dict()


@like_ddp
def unused_parameters_need_no_flag(wrap):
    def some(model, rank, step):
        return model(batch(rank, step), [0, (step + rank) % 3]).square().mean()

    model = wrap(Chain())
    state = train(model, loss_of=some)
    assert model.module.layers[3][0].weight.grad is None
    return state


@case
def a_rank_may_use_no_parameter_at_all(job):
    def backward(model, rank, step):
        values = batch(rank, step).requires_grad_() * 2
        return model(values, [] if rank == 1 and step % 3 == 2 else range(4)).square().mean()

    model, reference = twins(Chain)
    for module, ranks in ((ours(model), [RANK()]), (reference, range(SIZE()))):
        optimizer = sgd(module.parameters())
        for step in range(STEPS):
            optimizer.zero_grad()
            (sum(backward(module, rank, step) for rank in ranks) / len(ranks)).backward()
            optimizer.step()
    assert_same(model, reference)


def checkpointed(reentrant):
    @case
    def compare(job):
        """One block runs twice, for which torch's reentrant kind needs a static graph."""

        def twice(model, rank, step):
            call = functools.partial(checkpoint, use_reentrant=reentrant)
            return model(batch(rank, step).requires_grad_(), [0, 1, 2, 1, 3], call).square().mean()

        model, reference = twins(Chain)
        train(ours(model), loss_of=twice)
        assert_same(model, alone(reference, twice))

    return compare


checkpointing, reentrant_checkpointing = checkpointed(False), checkpointed(True)


@like_ddp(tolerance=2e-3)
def grad_scaler_with_an_overflow_on_one_rank(wrap):
    model, kind = wrap(layers().float()), torch.get_default_device().type
    optimizer, scaler = sgd(model.parameters()), torch.amp.GradScaler(kind, init_scale=64.0)
    for step in range(STEPS):
        optimizer.zero_grad()
        with torch.autocast(kind, torch.float16):
            value = model(batch(RANK(), step).float()).float().square().mean()
        scaler.scale(value * (1e30 if (step, RANK()) == (4, 1) else 1)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 32
    return model.state_dict()


@like_ddp
def a_closure_after_passes_in_no_sync(wrap):
    model = wrap(layers())
    optimizer = sgd(model.parameters())
    for step in range(5):
        optimizer.zero_grad()
        with model.no_sync():
            loss(model, RANK(), step + 50).backward()
        optimizer.step(lambda: loss(model, RANK(), step).backward())  # noqa: B023
    return model.state_dict()


@like_ddp
def a_gan_of_two_wrappers(wrap):
    maker, judge = (wrap(layers(2), find_unused_parameters=False) for _ in range(2))
    optimizers = sgd(maker.parameters()), sgd(judge.parameters())
    for step in range(STEPS):
        fake = maker(batch(RANK(), step))
        optimizers[1].zero_grad()
        judge(batch(RANK(), step + 50)).mean().backward()
        judge(fake.detach()).square().mean().backward()
        optimizers[1].step()
        optimizers[0].zero_grad()
        judge(fake).neg().mean().backward()
        optimizers[0].step()
    return maker.state_dict(), judge.state_dict()


@dataclass
class Output:
    values: torch.Tensor


class Opaque:
    def __init__(self, values):
        self.values = values


def returning(kind):
    class Returning(Chain):
        def forward(self, values):
            return kind(super().forward(values))

    def script(wrap):
        model = wrap(Returning(), find_unused_parameters=False)
        return train(model, loss_of=lambda m, *at: m(batch(*at)).values.square().mean())

    return like_ddp(script)


a_dataclass_as_output, an_opaque_output = returning(Output), returning(Opaque)


@like_ddp
def ignored_tensors_stay_each_ranks_own(wrap):
    inner = with_norms()
    ignored = ["0.weight", "1.running_mean"]
    Stock._set_params_and_buffers_to_ignore_for_model(inner, ignored)
    model = wrap(inner, schedule="optimal")
    optimizer = sgd(model.parameters())
    for step in range(STEPS):
        optimizer.zero_grad()
        loss(model, RANK(), step).backward()
        optimizer.step()
    return model.state_dict()


@case
def layers_that_are_thawed_or_replaced_later(job):
    """torch's DDP does not average them."""

    def script(module, inner, fit):
        for number in (0, 1, 2):
            inner.requires_grad_(False)[number].requires_grad_(True)
            fit(module, steps=range(4))
        torch.manual_seed(5)
        inner[2] = nn.Linear(8, 8)
        fit(module, steps=range(4))

    model, reference = twins()
    model.requires_grad_(False)[0].requires_grad_(True)
    script(ours(model, schedule="optimal"), model, train)
    script(reference, reference, alone)
    assert_same(model, reference, gradients=False)


@like_ddp
def tables_and_a_tied_head(wrap):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.body = nn.Embedding(3000, 8), layers(2)

        def forward(self, tokens):
            return self.body(self.table(tokens)) @ self.table.weight.T

    def of_tokens(model, rank, step):
        tokens = (batch(rank, step, 6).abs() * 500).long()
        return nn.functional.cross_entropy(model(tokens), tokens.roll(1))

    return train(wrap(Tied(), schedule="optimal"), loss_of=of_tokens, steps=range(TUNED))


@like_ddp
def among_some_ranks(wrap):
    start()
    states = []
    for ranks in ([0], [0, 1], [0, SIZE() - 1]):
        group = dist.new_group(ranks)
        if RANK() in ranks:
            states.append(train(wrap(with_norms(), process_group=group)))
    return states


@like_ddp
def pickled_and_copied(wrap):
    model = wrap(with_norms(), find_unused_parameters=False)
    train(model, steps=range(3))
    saved = io.BytesIO()
    torch.save(model, saved)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    copies.append(torch.load(io.BytesIO(saved.getvalue()), weights_only=False))
    assert all(type(each) is type(model) for each in copies)
    return [train(each, steps=range(3)) for each in (*copies, model)]


@like_ddp
def with_a_static_graph(wrap):
    model = wrap(layers(), static_graph=True, find_unused_parameters=False)
    assert model.static_graph and (wrap is stock or copy.deepcopy(model).static_graph)
    return train(model)


@case
def a_dropped_wrapper_leaves_nothing_behind(job):
    inner = layers()
    model = ours(inner)
    train(model, steps=range(3))
    lanes, alive = model._ascwfbp.lanes, weakref.ref(model)
    dist.barrier()
    gc.disable()
    del model
    gc.enable()
    assert alive() is None and not inner[0][0].weight._post_accumulate_grad_hooks
    with pytest.raises(ascwfbp.CommunicationError, match="closed"):
        lanes.check()


@case
def ranks_that_part_are_told(job):
    model = ours(layers())
    optimizer = sgd(model.parameters(), lr=0.1 + 0.1 * RANK())
    with pytest.raises(ascwfbp.MismatchError, match="would train different models"):
        train(model, optimizer)


def joining(accumulates=False, **options):
    def script(wrap):
        """Without momentum, which torch's DDP leaves behind on a rank that joined."""
        model = wrap(with_norms(), find_unused_parameters=False)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            with model.join(**options):
                for step in range(3 * RANK() + 1):
                    optimizer.zero_grad()
                    with model.no_sync():
                        for part in range(accumulates):
                            loss(model, RANK(), 50 + step + part).backward()
                    loss(model, RANK(), step).backward()
                    optimizer.step()
        return model.state_dict()

    return like_ddp(script)


joined = joining()
joined_while_accumulating = joining(accumulates=True)
joined_and_divided_by_the_rest = joining(divide_by_initial_world_size=False)


def join_with_momentum(wrap_optimizer):
    @case
    def compare(job):
        model, reference = twins()
        for module, ranks in ((ours(model), [RANK()]), (reference, range(SIZE()))):
            optimizer, is_alone = sgd(module.parameters()), module is reference
            optimizer = optimizer if is_alone else wrap_optimizer(job, optimizer, model)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            for epoch in range(3):
                counts = {rank: 3 * ((rank + epoch) % 2) + epoch for rank in ranks}
                with contextlib.nullcontext() if is_alone else Join([module]):
                    for step in range(max(counts.values())):
                        optimizer.zero_grad()
                        for rank in (rank for rank in ranks if step < counts[rank]):
                            both = loss(module, rank, step) + loss(module, rank, step + 50)
                            (both / len(ranks)).backward()
                        optimizer.step()
                        scheduler.step()
        assert_same(model, reference, gradients=False)

    return compare


join_sends_momentum_and_schedulers = join_with_momentum(lambda job, optimizer, model: optimizer)


def overlapping(job, optimizer, model):
    job.mode = "overlap"
    return job.wrap(optimizer, model)


@like_ddp
def a_copy_may_join_with_no_batch_at_all(wrap):
    model = copy.deepcopy(wrap(layers()))
    with model.join():
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        train(model, optimizer, steps=range(2 * RANK()))
    return model.state_dict()


@case
def the_optimizers_join_is_refused(job):
    inner = layers()
    model, optimizer = unpinned(inner), sgd(inner.parameters())
    for wrap in (lambda: optimizer, lambda: overlapping(job, optimizer, inner)):
        train(model, wrap(), steps=range(2))
        with pytest.raises(RuntimeError, match=r"inside `with model\.join"):
            ascwfbp.join()


@case
def join_may_throw_instead(job):
    model = ours(with_norms())
    with (
        pytest.raises(RuntimeError, match="exhausted"),
        model.join(throw_on_early_termination=True),
    ):
        train(model, steps=range(2 + RANK()))


@like_ddp
def a_communication_hook_goes_to_torch_with_one_warning(wrap):
    model = wrap(with_norms())
    with one_warning("a communication hook") if wrap is ours else contextlib.nullcontext():
        model.register_comm_hook(None, allreduce_hook)
        state = train(model)
    assert isinstance(model.reducer, dist.Reducer) and not getattr(model, "tuning", False)
    return state


@like_ddp
def so_does_a_delayed_all_reduce(wrap):
    inner = layers()
    delayed = [("3.0.bias", inner[3][0].bias)]
    with one_warning("delay_all_reduce") if wrap is ours else contextlib.nullcontext():
        model = wrap(
            inner,
            device_ids=[0] if on_gpu() else None,
            delay_all_reduce_named_params=delayed,
            param_to_hook_all_reduce=inner[0][0].weight,
        )
    model(batch(RANK(), 0)).sum().backward()
    return inner[1][0].weight.grad


@case
def bad_options_are_refused_before_any_collective(job):
    start()
    with pytest.raises(ValueError, match="wire is 'int3'"):
        ours(layers(), wire="int3")
    with pytest.raises(TypeError, match=r"give it to that: ascwfbp\.Optimizer"):
        ours(layers(), overlap=True)


@case
def a_narrow_wire_keeps_the_ranks_alike(job):
    model, reference = twins(lambda: nn.Sequential(nn.Linear(8, 300), nn.Linear(300, 8)).float())

    def in_float(model, rank, step):
        return model(batch(rank, step).float()).square().mean()

    train(ours(model, wire="int8"), loss_of=in_float)
    assert_same(model, alone(reference, in_float), 5e-3)
    assert not torch.equal(model[0].weight, reference[0].weight)
    copies = [torch.empty_like(model[0].weight) for _ in range(SIZE())]
    dist.all_gather(copies, model[0].weight.detach())
    assert all(torch.equal(each, copies[0]) for each in copies)


def unpinned(model):
    start()
    return ascwfbp.DistributedDataParallel(model)


@case
def an_optimizer_of_ours_takes_over_and_gives_back(job):
    def script(model, optimizer, steps):
        for step in steps:
            optimizer.zero_grad()
            with model.no_sync():
                loss(model, RANK(), step + 50).backward()
            loss(model, RANK(), step).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()

    first, second = twins(with_norms)
    model, plain, reference = unpinned(first), sgd(first.parameters()), stock(second)
    optimizer = overlapping(job, plain, first)
    script(model, optimizer, range(6))
    assert model.schedule.overlaps and type(first[0].weight) is not nn.Parameter
    optimizer.close()
    script(model, plain, range(6, 9))
    script(reference, sgd(second.parameters()), range(9))
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


@case
def join_takes_the_gradients_back(job):
    inner, reference = twins()
    model = unpinned(inner)
    optimizer = overlapping(job, sgd(inner.parameters()), inner)
    train(model, optimizer, steps=range(4))
    with model.join():
        train(model, optimizer, steps=range(4, 6 if RANK() == 0 else 4))
    train(model, optimizer, steps=range(6, 8))

    def missing(model, rank, step):
        return loss(model, rank, step) * (rank == 0 or step not in (4, 5))

    assert_same(inner, alone(reference, missing, range(8)), gradients=False)


@case
def an_optimizer_of_ours_that_cannot_take_over_is_refused(job):
    inner = layers()
    model = unpinned(inner)
    job.wrap(sgd(inner[0].parameters()), inner)
    with pytest.raises(ValueError, match=r"does not hold '1\.0\.weight'"):
        model(batch(0, 0))
    inner = layers()
    model = ours(inner, wire="int8", schedule=None, timeout=None)
    job.wrap(sgd(inner.parameters()), inner)
    with pytest.raises(ValueError, match="only the wrapper was given this wire="):
        model(batch(0, 0))


def compiled(inside):
    def script(wrap):
        graphs = []

        def backend(graph, inputs):
            graphs.append(graph)
            return graph

        torch.compiler.reset()
        compile_ = functools.partial(torch.compile, backend=backend)
        options = {"schedule": "optimal", "bucket_cap_mb": 1, "find_unused_parameters": False}
        inner = Chain()
        for number in range(4):
            inner.layers[number] = nn.Sequential(nn.Linear(8, 9000), nn.Tanh(), nn.Linear(9000, 8))
        model = wrap(compile_(inner), **options) if inside else compile_(wrap(inner, **options))
        state = train(model, steps=range(5))
        assert len(graphs) > 1  # Else every gradient would come at the end.
        return state

    return like_ddp(script)


compiled_inside, compiled_outside = compiled(True), compiled(False)


@case
def sync_batch_norm(job):
    """torch's needs a GPU, and its DDP refuses one on the CPU."""
    first, second = twins(lambda: nn.SyncBatchNorm.convert_sync_batchnorm(with_norms()))
    if on_gpu():
        torch.testing.assert_close(train(ours(first)), train(stock(second)))
    else:
        with pytest.raises(ValueError, match="GPU"):
            train(ours(first))
