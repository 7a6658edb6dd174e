"""Ranks that share the first GPU, and so talk over Gloo."""

import pytest

from ranks.jobs import batch, case, layers, like_one_process, sgd, train

DEVICE = "cuda"


def on(devices, **options):
    def loss(model, rank, step):
        values = batch(rank, step)
        for layer in model[rank % 2 :]:
            values = layer(values.to(layer[0].weight.device))
        return values.square().mean()

    def run(job):
        model = layers()
        for layer, device in zip(model, devices, strict=True):
            layer.to(device)
        return train(job, model, job.wrap(sgd(model.parameters()), model, **options), loss)

    return like_one_process(run)


pinned = on([DEVICE] * 4)
profiled = on([DEVICE] * 4, schedule="optimal")
mixed_devices = on(["cpu", DEVICE, "cpu", DEVICE], schedule="wfbp", lanes=2)
with_sync_backward = on([DEVICE] * 4, sync="backward")


@case
def the_profile_is_used(job):
    model = layers().to(DEVICE)
    optimizer = job.wrap(sgd(model.parameters()), model, schedule="optimal")
    train(job, model, optimizer, lambda m, rank, step: m(batch(rank, step).to(DEVICE)).sum())
    assert optimizer.schedule.step_seconds > 0


@case
def nccl_refuses_a_shared_gpu(job):
    model = layers().to(DEVICE)
    optimizer = job.wrap(sgd(model.parameters()), model, transport="nccl")
    with pytest.raises(ValueError, match="share a GPU"):
        optimizer.step()
