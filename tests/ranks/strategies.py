"""Every strategy gives one process's weights, before and after the plan takes over."""

import torch

import ascwfbp
from ranks.jobs import OneProcess, assert_same, case, layers, like_one_process, sgd, train


def strategy(name, groups=None, **options):
    @case
    def compare(job):
        torch.manual_seed(0)
        model = layers()
        optimizer = job.wrap(sgd(model.parameters()), model, schedule=name, **options)
        train(job, model, optimizer, steps=range(3))
        assert optimizer.schedule.strategy == "warm-up"
        train(job, model, optimizer, steps=range(3, 9))
        plan = optimizer.schedule
        assert plan.strategy.startswith(name.split(":")[0])
        assert 0 < plan.lower_bound_seconds <= plan.step_seconds * (1 + 1e-9)
        assert groups in (None, len(plan.transfers))
        train(job, model, optimizer, steps=range(9, 14))
        torch.manual_seed(0)
        reference = layers()
        assert_same(
            model, train(OneProcess(), reference, sgd(reference.parameters()), steps=range(14))
        )

    return compare


optimal = strategy("optimal")
optimal_on_three_lanes = strategy("optimal", lanes=3)
wfbp = strategy("wfbp", groups=8)
wfbp_on_two_lanes = strategy("wfbp", groups=8, lanes=2)
single = strategy("single", groups=1)
buckets = strategy("buckets:1kB")
mg_wfbp = strategy("mg-wfbp")
asc_wfbp = strategy("asc-wfbp")


@like_one_process
def saved_schedule(job):
    model = layers()
    first = job.wrap(sgd(model.parameters()), model, schedule="wfbp", lanes=2)
    train(job, model, first)
    if isinstance(first, ascwfbp.Optimizer):
        first.schedule.save(f"plan{job.rank}.json")
        first.close()
    second = job.wrap(sgd(model.parameters()), model, schedule=f"plan{job.rank}.json")
    train(job, model, second)
    if isinstance(second, ascwfbp.Optimizer):
        assert second.schedule == ascwfbp.Schedule.load(f"plan{job.rank}.json")
    return model


@like_one_process
def large_gradients(job):
    """Past every scratch buffer, with a length that the ranks do not divide."""
    model = torch.nn.ParameterList([torch.randn(1_700_003), torch.randn(7)])
    optimizer = job.wrap(sgd(model.parameters()), model)
    loss = lambda model, rank, step: sum((p * (rank + step)).sin().sum() for p in model)  # noqa: E731
    return train(job, model, optimizer, loss, steps=range(3))
