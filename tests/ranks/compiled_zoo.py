"""Hugging Face's architectures under `ascwfbp.compile`, through each door, beside one process."""

import warnings

import torch
import torch.distributed as dist
from compiler.fusion_models import without_inductor
from parallel.zoo import DECODER, ZOO, task_of

import ascwfbp
from ranks.compiled import slow_plans
from ranks.jobs import OneProcess, assert_same, case, in_float32, sgd, train

STEPS = 11  # The regions are chosen after step 8.


def compare(job, task, door, steps=STEPS, tolerance=2e-4, **options):
    """Returns what has the `fusion` and the `schedule`."""

    def loss(model, rank, step):
        return model(**task.data(10 * step + rank, 2)[0], **keywords).loss

    torch.compiler.reset()
    model, reference = task.model(), task.model()
    keywords = {"use_cache": False} if model.can_generate() else {}
    optimizer = sgd(model.parameters(), lr=0.01)
    with slow_plans(), without_inductor() as calls, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The .grad attribute|.*BatchNorm")
        ascwfbp.compile(model, search_seconds=1)
        if door == "wrapper":
            if not dist.is_initialized():
                dist.init_process_group("gloo")
            # With such buckets, Dynamo would cut the graph before we could.
            owner = called = ascwfbp.DistributedDataParallel(model, bucket_cap_mb=1, **options)
        else:
            options |= {"overlap": model} if door == "overlap" else {}
            owner = optimizer = job.wrap(optimizer, model, schedule="optimal", **options)
            called = model
        train(job, called, optimizer, loss, range(steps))
    train(OneProcess(), reference, sgd(reference.parameters(), lr=0.01), loss, range(steps))
    assert_same(model, reference, tolerance, gradients=False)
    assert owner.fusion.regions and "forward" in calls
    return owner


def trains(name, door):
    return case(in_float32()(lambda job: compare(job, ZOO[name], door)))


DOORS = ("wrapper", "optimizer", "overlap")
globals().update({name: trains(name, DOORS[at % 3]) for at, name in enumerate(ZOO)})


@case
@in_float32()
def tables_travel_as_rows_and_gradients_rounded(job):
    owner = compare(
        job,
        task_of("LlamaForCausalLM", **DECODER | {"vocab_size": 20000}),
        "wrapper",
        18,
        0.01,
        wire="bf16",
    )
    assert len(owner.fusion.regions) > 1 and "bf16" in owner.schedule.formats
    assert any(transfer.is_rows for transfer in owner.schedule.transfers)


@case
@in_float32()
def a_tied_heads_share_is_ready_first(job):
    sizes = DECODER | {"vocab_size": 2000, "tie_word_embeddings": True}
    owner = compare(job, task_of("Qwen2ForCausalLM", **sizes), "wrapper", 18)
    gradients = owner._ascwfbp.in_charge.engine.planner.observe().workload.gradients
    (table,) = (gradient for gradient in gradients if gradient.early_seconds is not None)
    assert table.early_seconds < min(gradient.ready_seconds for gradient in gradients)
