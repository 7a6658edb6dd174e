"""What `overlap=` and `shard=True` promise, beyond the weights in situations.py."""

# ruff: noqa: B023

import copy
import io
import os
import pickle
import socket
import struct
import time
import warnings
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR

import ascwfbp
from ascwfbp.compat import pages, torch_private, withheld
from ascwfbp.lanes import Lanes
from ascwfbp.lanes.world import find_world
from ascwfbp.reducer import buffers, scratch
from ascwfbp.solver import Schedule, Slice, Transfer
from ascwfbp.updates import shards
from ascwfbp.updates.checks import SCOPES
from ascwfbp.updates.pending import Pending
from ranks.contract import Halve, fresh, uneven
from ranks.jobs import (
    OneProcess,
    assert_same,
    batch,
    case,
    layers,
    like_one_process,
    loss,
    one_by_one,
    sgd,
    train,
)


def adam(parameters):
    return torch.optim.AdamW(parameters, 0.01)


def reference(make=sgd, steps=5):
    model, optimizer = fresh(OneProcess(), make)
    return train(OneProcess(), model, optimizer, steps=range(steps)), optimizer


def pending(model):
    return [name for name, p in model.named_parameters() if type(p) is not nn.Parameter]


def meet(name):
    """A barrier that the optimizer knows nothing of."""
    Path(f"{name}-{ascwfbp.rank()}").touch()
    deadline = time.monotonic() + 30
    while len(list(Path().glob(f"{name}-*"))) < ascwfbp.size():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@case
def a_module_waits_only_for_its_own_parameters(job):
    model, optimizer = fresh(job)
    train(job, model, optimizer, steps=range(5))
    if "overlap" not in job.mode:
        assert not pending(model)
        return
    optimizer.zero_grad()
    model.zero_grad(set_to_none=False)
    assert len(pending(model)) == 8
    time.sleep(0.3)  # Everything arrives, so that no group is finished to fill a wait.
    model[1](batch(0, 0))
    assert not {"1.0.weight", "1.0.bias"} & set(pending(model)) and "3.0.bias" in pending(model)
    optimizer.flush()
    assert not pending(model) and not any(m._forward_pre_hooks for m in model.modules())


@case
def every_way_of_reading_sees_finished_weights(job):
    def saved(value):
        file = io.BytesIO()
        torch.save(value, file)
        return torch.load(io.BytesIO(file.getvalue()), weights_only=False)

    def evaluate(model, mode):
        with mode():
            return model.eval()(batch(0, 0))

    readers = [
        lambda model: dict(model.state_dict()),
        lambda model: dict(copy.deepcopy(model).state_dict()),
        lambda model: saved(model)(batch(0, 0)),
        lambda model: [p.data for p in model.parameters()],
        lambda model: torch.cat(tensors=[layer[0].bias for layer in model]),
        lambda model: evaluate(model, torch.inference_mode),
        lambda model: evaluate(model, lambda: torch.autocast("cpu")),
        lambda model: torch.compile(model, backend="eager")(batch(0, 0)),
    ]
    (model, optimizer), (plain, alone) = fresh(job, adam), fresh(OneProcess(), adam)
    pickle.loads(pickle.dumps(model))(batch(0, 0))  # While the hooks that learn are on it.
    for step, read in enumerate([lambda model: 0] * 3 + readers):
        train(job, model, optimizer, steps=[step])
        train(OneProcess(), plain, alone, steps=[step])
        torch.testing.assert_close(read(model), read(plain))
    assert_same(model, plain, gradients=False)


class Block(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.linear, self.number = nn.Linear(8, 8), number  # So each needs a graph of its own.

    def forward(self, x):
        return x + self.linear(x).tanh() * self.number


class Stack(nn.Module):
    def __init__(self, count=10):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(map(Block, range(count))), nn.Linear(8, 8)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x).sin()


@case
def a_model_compiled_as_a_whole_runs_block_by_block(job):
    def run(job, when):
        torch.compiler.reset()
        torch.manual_seed(0)
        model, waiting = Stack(), []

        def backend(graph, inputs):
            def note(*arguments):
                waiting.append(len(pending(model)))
                return graph(*arguments)

            return note

        fast = model
        if when == "in place":
            model.compile(backend=backend)
        elif when in ("before", "one graph"):
            fast = torch.compile(model, backend=backend, fullgraph=when == "one graph")
        optimizer = job.wrap(adam(model.parameters()), model)
        fast = torch.compile(model, backend=backend) if when == "after" else fast
        train(job, fast, optimizer, steps=range(5))
        waiting.clear()
        train(job, fast, optimizer, steps=[5])
        job.close()
        assert not any(module._forward_pre_hooks for module in model.modules())
        return model, waiting

    alone = run(OneProcess(), "never")[0]
    for when in ("before", "after", "in place", "one graph"):
        # Each block then takes only its own weights, however soon the others' sums come.
        in_turn = mock.patch.object(Pending, "_has_arrived", return_value=False)
        with in_turn, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The .grad attribute")  # Dynamo only hides it.
            model, waiting = run(job, when)
        assert_same(model, alone, gradients=False)
        is_cut = "overlap" in job.mode and when != "one graph"
        assert waiting[:10] == (list(range(20, 0, -2)) if is_cut else [0]), when


class Borrower(nn.Module):
    """Uses parameters outside their modules' forward, before that runs or without it."""

    def __init__(self):
        super().__init__()
        self.first, self.late = nn.Linear(8, 8), nn.Linear(8, 8)
        self.attention = nn.MultiheadAttention(8, 2)
        self.memory = nn.LSTM(8, 8)
        self.scripted = torch.jit.trace(nn.Linear(8, 8), batch(0, 0))
        self.scales = nn.ParameterList([torch.randn(8)])
        self.kept = [self.late.bias]

    def forward(self, values):
        values = self.first(values @ self.late.weight + self.kept[0]) * self.scales[0]
        values = self.memory(self.attention(values, values, values)[0])[0]
        return self.late(self.scripted(values)) @ self.first.weight


@like_one_process
def parameters_used_outside_their_modules(job):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("warnings.warn", lambda *_, **__: None)  # Tracing is deprecated.
        model = Borrower()
    return train(job, model, job.wrap(sgd(model.parameters()), model))


@like_one_process
def each_update_has_the_settings_of_its_own_step(job):
    model = layers()
    groups = [
        {"params": model[::2].parameters(), "lr": torch.tensor(0.01)},
        {"params": model[1::2].parameters(), "weight_decay": 0.5},
    ]
    optimizer = job.wrap(torch.optim.AdamW(groups), model)
    scheduler = OneCycleLR(optimizer, [0.1, 0.3], 12)
    for step in range(10):
        train(job, model, optimizer, steps=[step])
        scheduler.step()
    return model


@like_one_process(tolerance=1e-7)
def every_optimizer_that_is_allowed(job):
    whole = ["Adafactor"] if hasattr(torch.optim, "Adafactor") else []  # From torch 2.5.
    names = SCOPES["element"].split() + ([] if "shard" in job.mode else whole)
    models = nn.ModuleList()
    for name in [*SCOPES["element"].split(), *whole]:
        model = layers(2)
        model.register_parameter("scale", nn.Parameter(torch.ones(())))
        part = job if name in names else OneProcess()
        optimizer = part.wrap(getattr(torch.optim, name)(model.parameters(), lr=0.01), model)
        for step in range(5):
            train(part, model, optimizer, lambda m, r, s: loss(m, r, s) * m.scale, [step])
            optimizer.consolidate_state_dict()
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        models.append(model)
        job.close()
    return models


class Lamb(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    p.sub_(group["lr"] * p.norm() / p.grad.norm() * p.grad)


@like_one_process(refused={"shard": "Lamb needs whole tensors"})
def an_unknown_optimizer_must_say_what_it_needs(job):
    model = layers()
    optimizer = Lamb(model.parameters())
    if job.mode:
        with pytest.raises(ValueError, match=r"right for Lamb.*update_scope"):
            job.wrap(optimizer, model)
    optimizer.update_scope = "tensor"
    return train(job, model, job.wrap(optimizer, model))


@like_one_process
def step_hooks_run_once_and_see_the_sum(job):
    model, optimizer = fresh(job)
    calls = []
    optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_value_(model.parameters(), 0.01))
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    train(job, model, optimizer, steps=range(5))
    assert len(calls) == 5
    return model


@case
def clipping_through_the_optimizer(job):
    def run(job):
        (model, optimizer), norms = fresh(job), []
        for step in range(9):
            optimizer.zero_grad()
            job.backward(lambda rank: loss(model[rank % 2 :], rank, step))
            norms.append(optimizer.clip_grad_norm_([0.05, 9][step % 2], [2, 1, "inf"][step % 3]))
            if step == 2:
                job.backward(lambda rank: loss(model, rank, 100))
            if step == 4:
                optimizer.synchronize()
            if step != 6:
                with optimizer.skip_synchronize():
                    optimizer.step()
        return norms, model.state_dict()

    torch.testing.assert_close(run(job), run(OneProcess()))


@case
def clipping_a_local_gradient_is_an_error(job):
    model, optimizer = fresh(job, sync="step")
    train(job, model, optimizer, steps=range(5))
    optimizer.zero_grad()
    loss(model, job.rank, 0).backward()
    if job.rank == 0:
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
    with pytest.raises(RuntimeError, match="changed after backward"):
        optimizer.step()
    assert_same(model, reference()[0], gradients=False)


@like_one_process
def only_one_rank_asks_for_the_sums(job):
    model, optimizer = fresh(job)
    for step in range(6):
        optimizer.zero_grad()
        job.backward(lambda rank: loss(model, rank, step))
        if job.rank == 0:
            optimizer.synchronize()
        with optimizer.skip_synchronize():
            optimizer.step()
    return model


@case
def rank_0_saves_alone(job):
    model, optimizer = fresh(job, adam)
    train(job, model, optimizer, steps=range(5))
    plain, alone = reference(adam)
    if job.rank == 0:
        torch.testing.assert_close(model.state_dict(), plain.state_dict())
    if "shard" in job.mode:
        for save in (optimizer.state_dict, lambda: pickle.dumps(optimizer)):
            with pytest.raises(RuntimeError, match=r"consolidate_state_dict\(\) on every rank"):
                save()
    meet("saved")
    optimizer.consolidate_state_dict()
    if job.rank == 0:
        torch.testing.assert_close(optimizer.state_dict()["state"], alone.state_dict()["state"])
        assert optimizer.state_dict()["param_groups"] == alone.state_dict()["param_groups"]
    meet("saved again")


@like_one_process
def a_checkpoint_moves_between_plain_and_split(job):
    """The plain form names no rank, so it serves any number of them."""
    model, saved = layers(), None
    for turn, part in enumerate([OneProcess(), job, OneProcess(), job]):
        optimizer = part.wrap(adam(model.parameters()), model)
        if saved is not None and part.rank == 0:
            optimizer.load_state_dict(saved)
        if not isinstance(part, OneProcess):
            ascwfbp.broadcast_optimizer_state(optimizer, 0)
        train(part, model, optimizer, steps=range(4 * turn, 4 * turn + 4))
        optimizer.consolidate_state_dict()
        saved = copy.deepcopy(optimizer.state_dict())
        job.close()
    return model


@like_one_process
def the_state_follows_the_tuner(job):
    model = nn.Sequential(nn.Linear(8, 600), nn.Linear(600, 600), nn.Linear(600, 8))
    optimizer = job.wrap(sgd(model.parameters(), lr=0.003), model, schedule="optimal")
    train(job, model, optimizer, steps=range(30))
    if job.mode:
        assert not optimizer.tuning and optimizer.schedule.sharded == ("shard" in job.mode)
        held = sum(t.nbytes for state in optimizer.state.values() for t in state.values())
        share = held / sum(p.nbytes for p in model.parameters())
        assert share == pytest.approx(1 / job.size if "shard" in job.mode else 1, rel=0.01)
    return model


@like_one_process
def one_schedule_mixes_kinds(job):
    """Even within a tensor. It is clipped, corrected, saved, and laid out anew on the way."""

    def loss_of(rank):
        return model[1](model[0](torch.tensor([rank, step % 9]))).square().mean()

    model = nn.ModuleList([nn.Embedding(9, 8, sparse=True), layers()])
    model[1][0].requires_grad_(False)
    kinds = ["reduce_scatter", "all_reduce"]
    pairs = [(f"1.{name}", p.nbytes) for name, p in model[1].named_parameters()][::-1]
    slices = [Slice(name, *ends) for name, size in pairs for ends in ((0, 32), (32, size))]
    transfers = [
        Transfer(slices[at : at + 3], at % 2, kinds[at % 2]) for at in range(0, len(slices), 3)
    ]
    transfers.insert(2, Transfer([Slice("0.weight", 0, 576)], 1, "rows", sent_bytes=72))
    schedule = Schedule.from_json(Schedule(transfers).to_json())
    optimizer = job.wrap(
        sgd(model.parameters(), weight_decay=0), model, schedule=schedule, shard=True
    )
    for step in range(10):
        model[1][0].requires_grad_(step > 6)
        optimizer.zero_grad()
        for _ in range(1 + (step == 3)):
            job.backward(loss_of)
        if step % 2 and isinstance(job, OneProcess):  # torch cannot clip a sparse gradient.
            grads = [p.grad for p in model.parameters() if p.grad is not None]
            norm = torch.cat([grad.to_dense().flatten() for grad in grads]).norm()
            for grad in grads:
                grad.mul_(min(0.01 / (norm + 1e-6), 1))
        elif step % 2:
            optimizer.clip_grad_norm_(0.01)
        optimizer.step()
        if step == 4:
            optimizer.consolidate_state_dict()
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    if job.mode:
        assert {t.collective for t in optimizer.schedule.transfers} == {*kinds, "rows"}
    return model


@like_one_process
def long_messages_are_cut_inside_parameters(job):
    model = layers()
    with mock.patch.object(buffers, "SHARDED_BYTES", 100):
        optimizer = job.wrap(adam(model.parameters()), model, schedule="single")
        train(job, model, optimizer, steps=range(10))
        optimizer.consolidate_state_dict()
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        train(job, model, optimizer, steps=range(10, 12))
    if "shard" in getattr(job, "mode", ""):
        assert max(piece.nbytes for piece in dict.keys(optimizer.state)) <= 100
    return model


@like_one_process
@mock.patch.object(scratch, "LEAST_BYTES", 0)
@mock.patch.object(shards, "CPU_PIECE_BYTES", 48)
@mock.patch.object(pages, "SMALLEST_BYTES", 16)
def groups_take_turns_in_a_small_scratch_while_the_state_moves(job):
    model = layers()
    model[1].requires_grad_(False)
    optimizer = adam(model.parameters())
    optimizer = job.wrap(optimizer, model, schedule="wfbp")
    train(job, model, optimizer, steps=range(10))
    model[1].requires_grad_(True)
    train(job, model, optimizer, steps=range(10, 22))
    if "shard" in getattr(job, "mode", ""):
        assert max(piece.nbytes for piece in dict.keys(optimizer.state)) <= 48
        waits = any(optimizer._ascwfbp.engine.sender.reducer._scratch.after)
        assert waits == (job.transport != "mpi")  # MPI's lanes have their own.
    return model


@like_one_process
def dropping_the_optimizer_finishes_its_updates(job):
    model, optimizer = fresh(job)
    train(job, model, optimizer, steps=range(5))
    job.optimizers.clear()
    del optimizer
    assert not pending(model)
    return model


@like_one_process(refused={"shard": r"join\(\) cannot stand in"})
def uneven_data_with_join(job):
    if "shard" in job.mode:
        train(job, *fresh(job), steps=range(3 + job.rank))
        ascwfbp.join()
    return uneven(job, ascwfbp.join)


@like_one_process(refused={"shard": "Leave compression out"})
def compression(job):

    model = layers()
    optimizer = sgd(model.parameters())
    schedule = one_by_one(optimizer, model)
    return train(job, model, job.wrap(optimizer, model, compression=Halve, schedule=schedule))


@like_one_process
def a_broadcast_or_a_look_at_the_state_loses_none_of_it(job):
    model, optimizer = fresh(job, adam)
    for steps in (range(4), range(4, 6), range(6, 8)):
        train(job, model, optimizer, steps=steps)
        assert model[0][0].weight in optimizer.state
        for _ in range(0 if isinstance(job, OneProcess) else 2):
            ascwfbp.broadcast_optimizer_state(optimizer, 0)
        if steps[0]:  # Other groups, and so other owners.
            model.append(nn.Linear(8, 8))
            optimizer.add_param_group({"params": model[-1].parameters()})
    return model


@like_one_process
def the_state_is_reset_edited_and_kept(job):
    model, optimizer = fresh(job, adam)
    first, second, kept, seen = model[0][0].weight, model[1][0].weight, None, []
    for step in range(14):
        train(job, model, optimizer, steps=[step])
        if step == 4:
            del optimizer.state[first]
        if step == 6:
            if "shard" in job.mode:
                with pytest.raises(RuntimeError, match=r"consolidate_state_dict\(\) on every"):
                    optimizer.state[second]["exp_avg"].zero_()
            optimizer.consolidate_state_dict()
            optimizer.state[second]["exp_avg"].mul_(0.5)
            kept = None if "shard" in job.mode else optimizer.state[first]["exp_avg"]
        if step == 8:
            for values in optimizer.state.values():
                values["exp_avg_sq"].mul_(2)
        if kept is not None and step > 8:
            seen.append(kept.clone())
            optimizer.flush()
            assert torch.equal(kept, seen[-1])
    return model


@like_one_process
def a_loop_over_the_state_has_parameters_for_keys(job):
    model, optimizer = fresh(job, adam)
    train(job, model, optimizer, steps=range(4))
    assert set(optimizer.state) == set(model.parameters())

    def reset_matrices():
        for parameter, values in optimizer.state.items():
            if parameter.ndim == 2:
                values["exp_avg"].zero_()

    if "shard" in job.mode:
        for use in (reset_matrices, lambda: copy.deepcopy(optimizer.state)):
            with pytest.raises(RuntimeError, match=r"consolidate_state_dict\(\) on every"):
                use()
        optimizer.consolidate_state_dict()
    reset_matrices()
    train(job, model, optimizer, steps=range(4, 6))
    for parameter in [p for p in optimizer.state if p.ndim == 1]:
        del optimizer.state[parameter]
    return train(job, model, optimizer, steps=range(6, 8))


@like_one_process
def an_edit_of_kept_state_counts_or_is_refused(job):
    model, optimizer = fresh(job, adam)
    for edit in (lambda s: s["exp_avg"].zero_(), lambda s: s.update(exp_avg=s["exp_avg"] * 2)):
        train(job, model, optimizer, steps=range(2))
        optimizer.consolidate_state_dict()
        kept = optimizer.state[model[0][0].weight]
        train(job, model, optimizer, steps=range(2, 5))
        edit(kept)
        if "shard" in job.mode:
            with pytest.raises(RuntimeError, match="state that it kept from before"):
                train(job, model, optimizer, steps=[5])
            optimizer.consolidate_state_dict()
            edit(optimizer.state[model[0][0].weight])
        train(job, model, optimizer, steps=range(5, 7))
    return model


@case
def an_average_of_kept_weights_needs_no_flush(job):
    def run(job):
        model, optimizer = fresh(job)
        kept, average = model.state_dict()["2.0.weight"], torch.zeros(8, 8)
        for step in range(8):
            train(job, model, optimizer, steps=[step])
            average.lerp_(kept, 0.5)
        return average

    torch.testing.assert_close(run(job), run(OneProcess()))


@like_one_process
def a_table_grows(job):
    model = nn.Sequential(nn.Embedding(9, 8), layers(1))
    optimizer, table = job.wrap(adam(model.parameters()), model, schedule="wfbp"), model[0].weight
    for step in range(9):
        if step in (3, 6):
            table.data = torch.cat([table.data, batch(0, step, 2, 8)])
        if step == 3:
            optimizer.state.pop(table)
        if step == 6:
            optimizer.consolidate_state_dict()
            for key in ("exp_avg", "exp_avg_sq"):
                old = optimizer.state[table][key]
                optimizer.state[table][key] = torch.cat([old, torch.zeros(2, 8)])
        rows = lambda rank: torch.tensor([rank, step, len(table) - 1])  # noqa: E731
        train(job, model, optimizer, lambda m, rank, _: m(rows(rank)).square().sum(), [step])
    return model


@like_one_process
def torchs_checkpoint_recipe(job):
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    model, optimizer = fresh(job, adam)
    train(job, model, optimizer, steps=range(4))
    weights, state = copy.deepcopy(get_state_dict(model, optimizer))
    job.close()
    model, optimizer = fresh(job, adam)
    assert get_state_dict(model, optimizer)[1]["state"].keys() == state["state"].keys()
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    return train(job, model, optimizer, steps=range(4, 8))


@case
def overlap_says_when_a_habit_cancels_it(job):
    model, optimizer = fresh(job)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for step in range(10):
            optimizer.zero_grad()
            loss(model, job.rank, step).backward()
            nn.utils.clip_grad_value_(model.parameters(), 1.0)
            optimizer.step()
    assert sum("has no effect" in str(w.message) for w in seen) == (job.mode == "overlap")


@like_one_process
def clipping_when_a_rank_has_no_batch(job):
    model, optimizer = fresh(job)
    for step in range(6):
        optimizer.zero_grad()
        job.backward(lambda rank: loss(model, rank, step) if rank != step % 2 else None)
        optimizer.clip_grad_norm_(0.05)
        optimizer.step()
    return model


class Counting(Lamb):
    update_scope = "element"

    def step(self, closure=None):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1


@like_one_process
def the_whole_state_is_cleared_and_put_back(job):
    model, optimizer = fresh(job, adam)
    train(job, model, optimizer, steps=range(3))
    optimizer.consolidate_state_dict()
    saved = {key: copy.deepcopy(values) for key, values in optimizer.state.copy().items()}
    train(job, model, optimizer, steps=[3])
    optimizer.state.clear()
    train(job, model, optimizer, steps=[4])
    optimizer.state.clear()
    for key, values in saved.items():
        optimizer.state.setdefault(key, values)
    return train(job, model, optimizer, steps=range(5, 8))


@like_one_process
def a_copy_of_a_model_that_is_still_learnt_or_awaited(job):
    model, optimizer = fresh(job)
    for step in range(6):
        train(job, model, optimizer, steps=[step])
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert torch.equal(twin(batch(0, 0)), model(batch(0, 0)))
    return twin


@case
def transforms_and_traces_leave_the_update_out(job):
    def traced(model):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.jit.trace(model, batch(0, 0))(batch(0, 1))

    readers = [
        lambda model: torch.func.vmap(torch.func.jacrev(model))(batch(0, 0)),
        lambda model: torch.func.jvp(model, (batch(0, 0),), (batch(0, 1),)),
        traced,
    ]
    for read in readers:
        model, optimizer = fresh(job)
        train(job, model, optimizer, steps=range(5))
        assert bool(pending(model)) == ("overlap" in job.mode)
        torch.testing.assert_close(read(model), read(reference()[0]))
        assert_same(train(job, model, optimizer, steps=[5]), reference(steps=6)[0], gradients=False)
        job.close()


@case
def torchs_encoder_pads_as_ever_in_evaluation(job):
    warnings.filterwarnings("ignore", "The PyTorch API of nested tensors")
    torch.manual_seed(0)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True), 2)
    optimizer = job.wrap(sgd(model.parameters()), model)
    train(job, model, optimizer, steps=range(5))
    inputs, padding = torch.ones(1, 3, 8), torch.tensor([[False, False, True]])
    with torch.no_grad():
        first = model.eval()(inputs, src_key_padding_mask=padding)
        optimizer.flush()
        torch.testing.assert_close(first, model(inputs, src_key_padding_mask=padding))
    assert not first[0, 2].any() and not model._forward_pre_hooks


@case
def a_read_that_cannot_wait_is_never_stale(job):
    model, optimizer = fresh(job)
    warnings.filterwarnings("ignore", "To copy construct from a tensor")
    weight = model[0][0].weight
    reads = [
        torch.tensor,
        torch.zeros(1, dtype=weight.dtype).new_tensor,
        lambda p: torch.asarray(p, copy=True, requires_grad=False),
    ]
    train(job, model, optimizer, steps=range(5))
    for read in reads if "overlap" in job.mode else ():
        if torch_private.CAN_REFUSE_READS:
            with pytest.raises(RuntimeError, match=r"Call optimizer\.flush\(\) first"):
                read(weight)
        else:
            assert read(weight).isnan().all()
    optimizer.flush()
    expected = train(OneProcess(), *fresh(OneProcess()), steps=range(5))[0][0].weight
    for read in reads:
        torch.testing.assert_close(read(weight), expected)


@like_one_process
def two_optimizers_that_freeze_each_others_layers(job):
    model = layers()
    parts = model[:2], model[2:]
    optimizers = [job.wrap(sgd(part.parameters()), model) for part in parts]
    for step in range(12):
        model.zero_grad()
        job.backward(lambda rank: loss(model, rank, step))
        for optimizer, other in zip(optimizers, parts[::-1], strict=True):
            other.requires_grad_(False)
            optimizer.step()
            other.requires_grad_(True)
    model.zero_grad()
    return model


@case
def a_table_that_outgrows_its_state_is_an_error(job):
    torch.manual_seed(0)
    model = nn.Embedding(9, 8)
    optimizer = job.wrap(adam(model.parameters()), model, schedule="wfbp")
    train(job, model, optimizer, lambda m, rank, _: m(torch.arange(rank, 9)).sum(), range(3))
    model.weight.data = torch.cat([model.weight.data, torch.zeros(2, 8)])
    with pytest.raises(RuntimeError, match="state.pop" if "shard" in job.mode else "size"):
        train(job, model, optimizer, lambda m, rank, _: m(torch.arange(rank, 9)).sum(), [3])
        optimizer.flush()


@case
def what_cannot_be_split_is_refused(job):
    with pytest.raises(RuntimeError, match=r"Counting.step\(\) changed a parameter group"):
        train(job, *fresh(job, Counting))
    model = layers()
    model[2][0].weight = nn.Parameter(model[0][0].weight.detach().t())
    with pytest.raises(ValueError, match="two parameters in the same memory"):
        train(job, model, job.wrap(sgd(model.parameters()), model))


@case
def the_plain_optimizer_goes_on_only_with_its_whole_state(job):
    for consolidated in (True, False):
        torch.manual_seed(0)
        model = layers()
        plain = adam(model.parameters())
        optimizer = job.wrap(plain, model)
        train(job, model, optimizer, steps=range(4))
        if consolidated:
            optimizer.consolidate_state_dict()
        optimizer.close()
        if consolidated or "shard" not in job.mode:
            assert_same(train(OneProcess(), model, plain, steps=[4]), reference(adam)[0])
        else:
            for use in (plain.step, plain.state_dict, lambda: job.wrap(plain, model)):
                with pytest.raises(RuntimeError, match="closed or dropped"):
                    use()


@case
def a_forked_process_is_told_to_flush(job):
    model, optimizer = fresh(job)
    assert not any(module._forward_pre_hooks for module in copy.deepcopy(model).modules())
    train(job, model, optimizer, steps=range(5))
    if (child := os.fork()) == 0:
        try:
            model.state_dict()
        except RuntimeError as error:
            os._exit(3 if "optimizer.flush()" in str(error) else 1)
        finally:
            os._exit(0)
    assert psutil.Process(child).wait(20) == (3 if "overlap" in job.mode else 0)


@case
def a_failed_update_leaves_whole_groups_and_cannot_be_saved(job):
    model, optimizer = fresh(job)
    train(job, model, optimizer, steps=range(4))
    optimizer.consolidate_state_dict()
    checkpoint = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    real, late = Lanes.wait, "weights" if "shard" in job.mode else "group"

    def interrupted(lanes, work, what):
        real(lanes, work, what)
        if "group 3 " in what and late in what:
            raise KeyboardInterrupt

    with mock.patch.object(Lanes, "wait", interrupted), pytest.raises(KeyboardInterrupt):
        train(job, model, optimizer, steps=[4])
        optimizer.flush()
    missed = pending(model)
    assert 0 < len(missed) < 8
    with torch._C.DisableTorchFunction():
        for steps, has_missed in ((4, True), (5, False)):
            for name, theirs in reference(steps=steps)[0].named_parameters():
                if (name in missed) == has_missed:
                    (ours,) = withheld.contents_of([model.get_parameter(name)])
                    torch.testing.assert_close(ours.data, theirs.data)
    for use in (model.state_dict, optimizer.state_dict, lambda: model(batch(0, 0))):
        with pytest.raises(RuntimeError, match=r"Step 5 was cut short.* Load the last checkpoint"):
            use()
    meet("interrupted")
    model.load_state_dict(checkpoint[0])
    with pytest.raises(RuntimeError, match="cut short"):
        optimizer.state_dict()
    optimizer.load_state_dict(checkpoint[1])
    torch.testing.assert_close(model.state_dict(), checkpoint[0])
    torch.testing.assert_close(optimizer.state_dict()["state"], checkpoint[1]["state"])


@case
def each_half_of_an_all_reduce_sends_half_its_bytes(job):
    """Counted by the kernel, on this process's sockets."""

    def connections():
        return {(c.fd, c.raddr) for c in psutil.Process().net_connections("tcp") if c.raddr}

    def sent():
        total = 0
        for descriptor, _ in ours:
            with socket.socket(fileno=os.dup(descriptor)) as duplicate:
                info = duplicate.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 232)
            total += struct.unpack_from("Q", info, 120)[0]  # tcpi_bytes_acked
        return total

    lanes = Lanes(find_world(), 30)
    others = connections()
    lanes.open([torch.device("cpu")], 1, "gloo")
    ours = connections() - others
    buffer, counts = torch.zeros(1_000_003), []
    for collective in (lanes.all_reduce, lanes.reduce_scatter, lanes.all_gather):
        buffer.fill_(job.rank + 1)
        before = sent()
        lanes.wait(collective(0, buffer), "Counting")
        lanes.gather(b"", "Counting")
        time.sleep(0.1)
        counts.append((sent() - before) / buffer.nbytes * job.size / (job.size - 1))
    lanes.close()
    assert counts == pytest.approx([2, 1, 1], rel=0.02)
    assert buffer.unique_consecutive().tolist() == list(range(1, job.size + 1))
