"""Horovod's own arguments and functions, beside our optimizer."""

import horovod.torch as hvd
import pytest
import torch
from horovod.torch import broadcast_optimizer_state

import ascwfbp
from ranks import contract
from ranks.jobs import OneProcess, assert_same, case, layers, like_one_process, loss, sgd, train

THEIRS = hvd.broadcast_parameters, broadcast_optimizer_state
resume_adamw = contract.resumed(torch.optim.AdamW, *THEIRS, "wrap load weights state")
resume_state_first = contract.resumed(sgd, *THEIRS, "wrap load state weights")
resume_plain_sgd = contract.resumed(torch.optim.SGD, *THEIRS, "load wrap weights state")
fresh_start_takes_no_dummy_step = contract.resumed(torch.optim.AdamW, *THEIRS, "wrap weights state")


@like_one_process
def uneven_data_with_horovods_join(job):
    metric = lambda: hvd.allreduce(torch.ones(1), name="metric")  # noqa: E731
    return contract.uneven(job, lambda: hvd.join(), metric)


@like_one_process
def horovods_collectives_between_backward_and_step(job):
    model, optimizer = contract.fresh(job)
    for step in range(12):
        optimizer.zero_grad()
        job.backward(lambda rank, step=step: loss(model, rank, step) if rank else None)
        assert hvd.allreduce(torch.ones(1), name="count", op=hvd.Sum).item() == job.size
        optimizer.step()
    return model


@case
def same_weights_as_horovod_with_positional_arguments(job):
    models = []
    for wrap in (hvd.DistributedOptimizer, ascwfbp.Optimizer):
        torch.manual_seed(0)
        model = layers()
        arguments = (hvd.Compression.none, 1, hvd.Sum, 1.0, 0, 2, False, hvd.global_process_set)
        optimizer = wrap(sgd(model.parameters()), model.named_parameters(), *arguments)
        models.append(train(job, model, optimizer))
    assert_same(*models)


@case
def fp16_compression_divides_first(job):
    model = torch.nn.ParameterList([torch.zeros(3)])
    optimizer = job.wrap(sgd(model.parameters()), model, compression=hvd.Compression.fp16)
    for _ in range(3):
        optimizer.zero_grad()
        (model[0] * torch.tensor([4e4, 1.0, job.rank])).sum().backward()
        optimizer.step()
        expected = torch.tensor([4e4, 1.0, (job.size - 1) / 2])
        torch.testing.assert_close(model[0].grad, expected, rtol=2e-3, atol=0)
    assert optimizer.schedule.transfers[0].bytes == 6


@case
def unsupported_ops_are_refused(job):
    with pytest.raises(ValueError, match="not supported"):
        contract.fresh(job, op=hvd.Max)


@case
def adasum_goes_to_horovod(job):
    with pytest.warns(UserWarning, match="hvd.DistributedOptimizer runs this job"):
        model, optimizer = contract.fresh(job, op=hvd.Adasum)
    job.optimizers.clear()
    assert type(optimizer).__module__ == "horovod.torch.optimizer"
    if hvd.mpi_enabled() and job.size == 2:
        train(job, model, optimizer, steps=range(2))
        weights = hvd.allgather(model[0][0].weight.detach()[None], name="weights")
        torch.testing.assert_close(weights[0], weights[1])


@case
def process_set(job):
    members = list(range(1, job.size))
    subset = hvd.add_process_set(members)
    model, optimizer = contract.fresh(job, process_set=subset)
    train(job, model, optimizer)
    reference = OneProcess()
    reference.ranks = members if job.rank in members else [job.rank]
    reference.share = 1 / len(reference.ranks)
    assert_same(model, train(reference, *contract.fresh(reference)))


@case
def mpi_lanes_are_refused_under_gloo(job):
    if hvd.gloo_enabled():
        with pytest.raises(ValueError, match="started the job with Gloo"):
            contract.fresh(job, transport="mpi")
    else:
        train(job, *contract.fresh(job, transport="mpi"), steps=[0])


@like_one_process
def shutdown_and_init(job):
    """Last, as it restarts Horovod. Under MPI that works because mpi4py initialised MPI."""
    model, optimizer = contract.fresh(job)
    train(job, model, optimizer, steps=range(3))
    if not isinstance(job, OneProcess):
        hvd.barrier()
        hvd.shutdown()
        hvd.init()
    return train(job, model, optimizer, steps=range(3, 6))
