"""What the cases on real ranks share: plans, and training beside one process."""

import contextlib
import functools
import random
from pathlib import Path

import torch
import torch.distributed as dist
from parallel.parallel_models import call

import ascwfbp
from ascwfbp.solver import layout
from ascwfbp.solver.layout.placement import divides
from ascwfbp.solver.layout.plan import DEFERRED, REPLICATED, Choice

PLANS = {
    "data": layout.data_plan,
    "operator": layout.expert_plan,
    "2d": layout.plan_2d,
    "pipelined": functools.partial(layout.pipelined_plan, stages=2, micro_batches=2),
}


def case(function):
    function.is_case = True
    return function


def random_plan(seed, mesh=(2, 2), stages=1):
    """Any legal choice on each axis, for each operator and each parameter."""

    def make(graph, devices):
        rng = random.Random(seed)

        def choose(name, sizes, stage=0):
            options = [*range(len(sizes))] * 2 + [REPLICATED, DEFERRED]
            while not divides(mesh, axes := tuple(rng.choices(options, k=len(mesh))), sizes):
                pass
            return Choice(name, axes, stage)

        cuts = rng.sample(range(1, len(graph.operators)), stages - 1)
        operators = [
            choose(op.name, tuple(loop.size for loop in op.loops), sum(at >= cut for cut in cuts))
            for at, op in enumerate(graph.micro_batch(stages).operators)
        ]
        parameters = [choose(value.name, value.shape) for value in graph.parameters]
        plan = layout.Plan(graph.fingerprint, mesh, operators, parameters, stages)
        return layout.predict(graph, plan, layout.Machine(), devices)

    return make


@contextlib.contextmanager
def parallel(task, plan, rows=8, model=None, **options):
    """The ranks build different weights, and rank 0's are the reference's."""
    model = model or task.model(ascwfbp.rank())
    options = {"timeout": 60, **options}
    with contextlib.closing(
        ascwfbp.parallelize(model, task.data(0, rows)[0], plan=plan, **options)
    ) as result:
        yield result


def backward(model, task, seed, rows=8):
    inputs, target = task.data(seed, rows)
    if hasattr(model, "plan") and model.plan.stages > 1:
        return model.step(inputs, task.loss, target)
    loss = task.loss(call(model, inputs), target)
    loss.backward()
    return loss.detach()


def train(model, task, batches=(8, 8), optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    losses = []
    for seed, rows in enumerate(batches):
        optimizer.zero_grad()
        losses.append(float(backward(model, task, seed, rows)))
        optimizer.step()
    return losses


def assert_close(found, expected, tolerance=1e-9):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def assert_same_weights(model, plain, tolerance=1e-9):
    assert_close(model.full_state_dict(), plain.state_dict(), tolerance)


def assert_trains_alike(task, plan, batches=(8, 8), tolerance=1e-9, **options):
    plain = task.model()
    with parallel(task, plan, **options) as model:
        assert_close(train(model, task, batches), train(plain, task, batches), tolerance)
        assert_same_weights(model, plain, tolerance)
        return model.plan


def assert_script_agrees(script, task, *plans, tolerance=1e-9, rows=8):
    plain = task.model()
    expected = script(plain)
    for plan in plans:
        with parallel(task, plan, rows) as model:
            assert_close(script(model), expected, tolerance)
            assert_same_weights(model, plain, tolerance)


def bytes_written():
    """The mean over the ranks of all that they have written, to sockets and elsewhere."""
    dist.barrier()
    counters = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    dist.all_reduce(total := torch.tensor([int(counters["wchar"])]))
    return total.item() / dist.get_world_size()
