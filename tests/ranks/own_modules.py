"""What scripts do with a model whose own modules run: data parallel, or fully sharded."""

import contextlib
import copy
import functools
import itertools
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from parallel.parallel_checks import (
    PLANS,
    assert_close,
    assert_same_weights,
    assert_script_agrees,
    assert_trains_alike,
    backward,
    bytes_written,
    case,
    parallel,
    train,
)
from parallel.parallel_models import NORMED, TASKS, Task, labelled, mlp, sentences
from parallel.zoo import ZOO
from torch import nn
from torch.nn import functional

import ascwfbp
from ascwfbp.parallel import own_forward
from ascwfbp.solver import layout
from ascwfbp.spread.lockstep import Lockstep
from ranks.jobs import in_float32
from ranks.zoo import leanest

MLP, LLAMA = TASKS["mlp"], ZOO["llama"]
WIDE = Task(functools.partial(mlp, 256), labelled(256))
SHARDED = (layout.sharded_plan, leanest)
OWN = (layout.data_plan, *SHARDED)
CLOSE = 1e-6  # Hugging Face's norms and losses are in 32 bits.


def ragged(rank, step):
    """In step 1, rank 0 has no label at all."""
    generator = torch.Generator().manual_seed(10 * step + rank)
    batch, _ = sentences(2, generator, length=5 + 3 * rank + 2 * step)
    return batch | {
        "labels": batch["labels"].masked_fill(torch.tensor((rank, step) == (0, 1)), -100)
    }


def padded(batches):
    length = max(batch["labels"].shape[1] for batch in batches)
    return {
        name: torch.cat(
            [functional.pad(b[name], (0, length - b[name].shape[1]), value=fill) for b in batches]
        )
        for name, fill in (("input_ids", 0), ("attention_mask", 0), ("labels", -100))
    }


@case
def lengths_vary_by_step_and_rank_without_a_new_capture(job):
    for plan, memory in ((None, None), (layout.sharded_plan, None), (leanest, 1e9)):
        plain = LLAMA.model()
        options = {"split_batch": True, "memory": memory, "profile": False}
        with parallel(LLAMA, plan, 2, **options) as model, pytest.MonkeyPatch.context() as patch:
            optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, plain)]
            for step in range(3):
                mine = model(**ragged(job.rank, step))
                whole = plain(**padded([ragged(rank, step) for rank in range(job.size)]))
                patch.setattr(own_forward, "capture", None)
                assert_close(mine.loss, whole.loss, CLOSE)
                assert mine.logits.shape[:2] == (2, 5 + 3 * job.rank + 2 * step)
                for each, output, optimizer in zip(
                    (model, plain), (mine, whole), optimizers, strict=True
                ):
                    each.zero_grad()  # Between forward and backward, as scripts do.
                    output.loss.backward()
                    nn.utils.clip_grad_norm_(each.parameters(), 0.5)
                    optimizer.step()
            assert_same_weights(model, plain, CLOSE)


@case
def a_forward_that_stores_a_value_still_takes_each_ranks_length(job):
    plain = LLAMA.model()
    plain.lm_head.register_forward_hook(lambda head, _, y: setattr(head, "length", y.shape[1]))
    with parallel(LLAMA, layout.data_plan, 2, plain, split_batch=True) as model:
        model(**ragged(job.rank, 0)).loss.backward()
        assert model.lm_head.length == 5 + 3 * job.rank


@case
def a_program_takes_new_lengths_without_a_new_trace(job):
    def script(model):
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
        with pytest.MonkeyPatch.context() as patch:
            for step, length in enumerate((8, 10, 7, 16)):
                task = Task(None, functools.partial(sentences, length=length), LLAMA.loss)
                optimizer.zero_grad()
                losses.append(float(backward(model, task, step)))
                optimizer.step()
                if step:
                    patch.setattr("ascwfbp.profiler.graph.export", None)
        return losses

    assert_script_agrees(script, LLAMA, layout.expert_plan, PLANS["pipelined"], tolerance=CLOSE)


@case
def accumulates_evaluates_freezes_and_hooks(job):
    rows = 2 * job.size

    def script(model):
        weight = model.get_parameter("2.weight")
        optimizer, seen = torch.optim.AdamW(model.parameters(), lr=0.01), []
        for step in range(4):
            model.get_submodule("0").requires_grad_(step != 1)
            optimizer.zero_grad(set_to_none=step != 2)
            with getattr(model, "no_sync", contextlib.nullcontext)():
                backward(model, MLP, step, rows)
            if step == 0:  # A window that is dropped.
                optimizer.zero_grad()
            first, second = (model(MLP.data(step + n, rows + n % 2)[0]) for n in (10, 21))
            with torch.no_grad():
                seen.append(model.eval()(MLP.data(30, rows)[0]))
            decay = getattr(weight, "full_tensor", weight.clone)().square().sum() / 50
            (first.square().mean() + second.mean() + decay).backward()
            seen.append(float(nn.utils.clip_grad_norm_(model.parameters(), 0.1)))
            model.train()(MLP.data(40, rows)[0])  # With no backward, before the weights change.
            optimizer.step()
            if step == 2:
                weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
        inputs = MLP.data(0, rows)[0].requires_grad_()
        model(inputs).square().sum().backward()
        return seen, inputs.grad

    assert_script_agrees(script, MLP, *OWN, rows=rows)


@case
def no_sync_sends_once_and_no_step_follows_it(job):
    rows, plain = 2 * job.size, WIDE.model()
    for plan in (layout.data_plan, layout.expert_plan):
        with parallel(WIDE, plan, rows, schedule="buckets:1MiB") as model:
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            backward(model, WIDE, 0, rows)
            before = bytes_written()
            with model.no_sync():
                backward(model, WIDE, 1, rows)
            assert bytes_written() - before < sum(p.nbytes for p in plain.parameters()) / 4
            if plan is layout.data_plan:
                with pytest.raises(RuntimeError, match=r"under no_sync\(\)"):
                    optimizer.step()
            backward(model, WIDE, 2, rows)
            optimizer.step()
            expected = copy.deepcopy(plain)
            for seed in range(3):
                backward(expected, WIDE, seed, rows)
            torch.optim.SGD(expected.parameters(), lr=0.1).step()
            assert_same_weights(model, expected)


@case
def predicted_bytes_are_sent(job):
    sent = []
    for plan in SHARDED:
        with parallel(WIDE, plan, rows=job.size) as model:
            backward(model, WIDE, 0, job.size)
            before = bytes_written()
            backward(model, WIDE, 0, job.size)
            sent.append(bytes_written() - before)
            predicted = layout.predict(model.graph, model.plan, layout.Machine()).sent_bytes
            assert sent[-1] == pytest.approx(predicted, rel=0.05)
    assert sent[1] == pytest.approx(1.5 * sent[0], rel=0.05)


def kept_bytes(model, batch):
    kept = {}

    def pack(x):
        kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        loss = model(**batch).loss
    loss.backward()
    return sum(kept.values())


@case
def the_models_own_checkpointing_is_kept_or_it_is_told(job):
    def build():
        model = LLAMA.build()
        model.gradient_checkpointing_enable()
        return model

    task, rows = Task(build, sentences, LLAMA.loss), 4 * job.size
    batch = task.data(0, rows)[0]
    for plan in (None, layout.sharded_plan):
        assert_trains_alike(task, plan, (rows, rows), CLOSE, rows=rows, profile=False)
        with parallel(task, plan, rows, profile=False) as model:
            assert kept_bytes(model, batch) < kept_bytes(task.model(), batch) / 1.5
    with parallel(task, layout.expert_plan) as model:
        told = pytest.warns(UserWarning, match="ignores the model's activation checkpointing")
        with told if job.rank == 0 else contextlib.nullcontext():
            backward(model, task, 0)


@case
def a_memory_limit_shards_and_then_recomputes(job):
    rows = 16 * job.size
    with parallel(LLAMA, layout.sharded_plan, rows, split_batch=True) as model:
        roomy, graph = model.plan, model.graph
    least = layout.sharded_plan(graph, job.size, True, memory=1).memory_bytes
    assert least < 0.8 * roomy.memory_bytes
    options = {"split_batch": True, "memory": least, "profile": False}
    with parallel(LLAMA, None, rows, **options) as model:
        assert any(block.recomputes for block in model.plan.blocks)
        assert "fully sharded" in model.report() and "recomputed" in model.report()
        model.plan.save(path := f"sharded-{job.rank}.json")
    with parallel(LLAMA, path, rows, split_batch=True) as loaded:
        assert loaded.plan == model.plan
    with pytest.raises(ValueError, match="another model"), parallel(MLP, path, split_batch=True):
        pass


class Coupled(nn.Module):
    def __init__(self, tie):
        super().__init__()
        self.layers, self.tie = mlp(), tie

    def forward(self, x):
        return self.tie(self.layers(x))


@case
def samples_that_depend_on_each_other_get_the_whole_batchs_result(job):
    ties = [lambda y: y - y.mean(0), lambda y: y / len(y), lambda y: y.flip(0)]
    for task in (NORMED, *(Task(functools.partial(Coupled, tie), MLP.batch) for tie in ties)):
        for plan in (layout.data_plan, leanest):
            assert_trains_alike(task, plan, (2 * job.size,) * 2, rows=2 * job.size)
    refused = pytest.raises(ValueError, match="moments in 1 may need the other ranks' samples")
    with refused, parallel(NORMED, layout.sharded_plan, split_batch=True):
        pass
    task = Task(functools.partial(Coupled, lambda y: y), MLP.batch)
    with parallel(task, layout.sharded_plan, split_batch=True) as model:
        train(model, task)
        model.tie = ties[0]
        with pytest.raises(ValueError, match="In this call, mean in the model may need"):
            train(model, task)


class WithLoss(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.layers, self.finish = mlp(), finish

    def forward(self, x, labels):
        return self.finish(functional.cross_entropy(self.layers(x), labels))


def with_loss(finish):
    def batch(rows, generator):
        x, labels = MLP.batch(rows, generator)
        return {"x": x, "labels": labels.index_fill(0, torch.tensor(0), -100)}, None

    return Task(functools.partial(WithLoss, finish), batch, lambda losses, _: 3 * sum(losses))


@case
def a_loss_is_the_whole_batchs_whatever_the_model_makes_of_it(job):
    endings = [lambda y: [y], lambda y: [y, y.square(), y], lambda y: [y.mul_(2)]]
    for task, plan in itertools.product(map(with_loss, endings), OWN[:2]):
        assert_trains_alike(task, plan, (2 * job.size,) * 2, rows=2 * job.size)


@case
def a_step_compares_its_call_its_loss_and_its_gradient_in_three_messages(job):
    task, rows = with_loss(lambda y: [y]), 2 * job.size
    with parallel(task, layout.data_plan, rows) as model:
        with mock.patch.object(Lockstep, "begin", autospec=True, side_effect=Lockstep.begin) as spy:
            backward(model, task, 0, rows)
        assert spy.call_count == 3
        with pytest.raises(ascwfbp.MismatchError, match="the gradient of output 0"):
            (model(**task.data(0, rows)[0])[0] * (1 + job.rank)).backward()
        wider = task.data(0, rows)[0] | {"labels": torch.full((rows,), 9 * job.rank)}
        with pytest.raises(ascwfbp.MismatchError, match="input 1"):  # Not one rank's IndexError.
            model(**wider)


@case
def an_attribute_that_differs_between_ranks_is_refused(job):
    task = Task(functools.partial(Coupled, lambda y: y), MLP.batch)
    for plan in OWN[:2]:
        with parallel(task, plan, 2 * job.size) as model:
            model.tie = lambda y: y / (1 + job.rank)
            with pytest.raises(ascwfbp.MismatchError, match="the same attributes"):
                train(model, task, (2 * job.size,))
            model.tie = functools.partial(torch.add, torch.full((4,), float(job.rank)))
            with pytest.raises(ascwfbp.MismatchError, match="unregistered tensor 0"):
                train(model, task, (2 * job.size,))


@torch.library.custom_op("tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


doubled.register_fake(torch.empty_like)
doubled.register_autograd(lambda ctx, grad: 3 * grad)


@case
def a_custom_operator_keeps_its_own_backward(job):
    task = Task(functools.partial(Coupled, doubled), MLP.batch)
    for plan in (layout.expert_plan, *OWN):
        assert_trains_alike(task, plan, (2 * job.size,) * 2, rows=2 * job.size)


@case
def adafactor_steps_on_split_parameters(job):
    theirs = functools.partial(transformers.Adafactor, lr=0.01, beta1=0.9, relative_step=False)
    for kind in (torch.optim.Adafactor, theirs):

        def script(model, kind=kind):
            return train(model, MLP, (2 * job.size,) * 3, kind(model.parameters()))

        assert_script_agrees(
            script, MLP, layout.expert_plan, layout.sharded_plan, tolerance=1e-6, rows=2 * job.size
        )


@case
@in_float32()
def generates_and_saves_as_a_pretrained_model(job):
    rows, cases = 2 * job.size, [(layout.expert_plan, None), (layout.expert_plan, 1e9)]
    for name, plans in (("qwen2", [*cases, (leanest, 1e9)]), ("t5", [(layout.sharded_plan, None)])):
        task, plain = ZOO[name], ZOO[name].model()
        train(plain, task, (rows,))
        prompts = task.data(1, 3)[0]["input_ids"]
        expected = plain.generate(prompts, max_new_tokens=4)
        for number, (plan, memory) in enumerate(plans):
            with parallel(task, plan, rows, memory=memory) as model:
                model.generate(prompts, max_new_tokens=1)
                train(model, task, (rows,))
                assert torch.equal(model.generate(prompts, max_new_tokens=4), expected)
                model.save_pretrained(folder := f"saved-{name}-{number}")
                loaded = type(plain).from_pretrained(folder)
                assert loaded.config.architectures == [type(plain).__name__]
                assert_close(loaded.state_dict(), plain.state_dict(), 1e-4)


@case
@in_float32()
def each_rank_generates_from_its_own_prompts(job):
    plain, prompt = LLAMA.model(), ragged(job.rank, 0)["input_ids"][:1]
    with parallel(LLAMA, leanest, 2, split_batch=True) as model:
        found = model.generate(prompt, max_new_tokens=2 + job.rank)
    assert torch.equal(found, plain.generate(prompt, max_new_tokens=2 + job.rank))


@case
def checkpoints_load_into_the_plain_model_and_other_layouts(job):
    """The test starts these ranks again in another number, and they go on from the last one."""
    import torch.distributed.checkpoint as checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    plain, folder = MLP.model(), os.environ.get("EARLIER_CHECKPOINT")
    reference, plans = torch.optim.AdamW(plain.parameters(), lr=0.01), (leanest, *OWN)
    for _ in plans if folder else ():
        train(plain, MLP, (12,), reference)
    for number, plan in enumerate(plans):
        with parallel(MLP, plan, 12, model=MLP.model(number + bool(folder))) as model:
            optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
            if folder:
                checkpoint.load(state := state_of(model, optimizer), checkpoint_id=folder)
                states = {
                    "model_state_dict": state["model"],
                    "optim_state_dict": state["optimizer"],
                }
                set_state_dict(model, optimizer, **states)
            train(model, MLP, (12,), optimizer)
            train(plain, MLP, (12,), reference)
            assert_same_weights(model, plain)
            checkpoint.save(state_of(model, optimizer), checkpoint_id=(folder := f"at-{number}"))
            dist.barrier()
            model.load_state_dict(MLP.model(9).state_dict())
            assert_close(train(model, MLP, (12,)), train(MLP.model(9), MLP, (12,)))
    fresh = MLP.model(8)
    checkpoint.load({"model": fresh.state_dict()}, checkpoint_id=folder)
    assert_close(fresh.state_dict(), plain.state_dict())


@case
def a_model_on_meta_and_an_earlier_optimizer(job):
    with torch.device("meta"):
        built = ZOO["bert"].model()
    optimizer, rows = torch.optim.SGD(built.parameters(), lr=0.1, momentum=0.9), 2 * job.size
    with parallel(ZOO["bert"], leanest, rows, model=built) as model:
        plain = ZOO["bert"].model()
        plain.load_state_dict(model.full_state_dict())
        assert 0.015 < plain.bert.embeddings.word_embeddings.weight.std() < 0.025
        train(model, ZOO["bert"], (rows, rows), optimizer)
        train(plain, ZOO["bert"], (rows, rows))
        assert_same_weights(model, plain)


@case
def dropout_differs_between_ranks_and_is_recomputed_alike(job):
    def build():
        blocks = [nn.Sequential(nn.Dropout(0.5), nn.Linear(64, 64), nn.ReLU(True)) for _ in "abc"]
        return nn.Sequential(*blocks)

    task, found = Task(build, lambda rows, _: (torch.ones(rows, 2, 64), None)), []
    for plan in SHARDED:
        with parallel(task, plan, rows=job.size) as model:
            torch.manual_seed(job.rank)
            first, second = (model(task.data(0, job.size)[0]) for _ in range(2))
            assert not torch.equal(first[0], first[1]) and not torch.equal(first, second)
            first.square().sum().backward()
            found.append([p.grad.full_tensor() for p in model.parameters()])
    assert_close(*found)


@case
def a_call_on_one_rank_and_a_call_that_raises_lose_nothing(job):
    rows, plain = 2 * job.size, LLAMA.model()
    with parallel(LLAMA, leanest, rows) as model:
        batch = LLAMA.data(0, rows)[0]
        with pytest.raises(ascwfbp.MismatchError, match=r"call is generate\(\) on rank 0"):
            model(**batch) if job.rank else model.generate(batch["input_ids"])
        with pytest.raises(IndexError):
            model(**batch | {"input_ids": batch["input_ids"] + 1000})
        assert_close(train(model, LLAMA, (rows,)), train(plain, LLAMA, (rows,)), CLOSE)
        assert_same_weights(model, plain, CLOSE)


@case
@in_float32()
def lora_under_autocast_after_inference(job):
    import peft

    def build():
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
        return peft.get_peft_model(LLAMA.build(), config)

    def script(model):
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
        batch = LLAMA.data(0, 2 * job.size)[0] | {"use_cache": False}
        with torch.inference_mode():
            losses = [model(**batch).loss.item()]
        for _ in range(2):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16):
                loss = model.to("cpu")(**batch).loss
            loss.backward(retain_graph=True)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    def batch(rows, generator):
        return sentences(rows, generator)[0] | {"use_cache": False}, None

    assert_script_agrees(script, Task(build, batch), *OWN, tolerance=2e-3, rows=2 * job.size)


@case
def weights_with_new_memory_are_refused(job):
    refused = pytest.raises(ValueError, match="given new memory since")
    with parallel(MLP, layout.sharded_plan) as model, refused:
        model.float()(MLP.data(0)[0].float())


@case
def a_rank_that_leaves_is_an_error(job):
    with parallel(MLP, leanest, 2 * job.size) as model:
        output = model(MLP.data(0, 2 * job.size)[0])
        if job.rank == 1:
            return
        with pytest.raises(ascwfbp.CommunicationError, match="rank 1"):
            output.sum().backward()
