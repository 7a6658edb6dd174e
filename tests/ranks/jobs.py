"""A training script is written once, and run both on the ranks and as one process."""

import contextlib
import functools
from dataclasses import replace

import pytest
import torch
from torch import nn

import ascwfbp
from ascwfbp.solver import Schedule, Slice, Transfer

STEPS = 12  # Past the switch from profiling to the plan.


class Job:
    """This rank's part. `schedule="pinned"` sends each gradient alone, as early as can be.

    `mode` holds "overlap", "shard", both or neither. With the first, every pinned transfer is left
    to the next forward, and with "halves" too, two in three travel so.
    """

    def __init__(self, schedule="pinned", transport=None, mode=""):
        self.mode = mode
        self.rank, self.size = ascwfbp.rank(), ascwfbp.size()
        self.ranks, self.share = [self.rank], 1.0
        self.schedule, self.transport = schedule, transport
        self.optimizers = []

    def wrap(self, optimizer, model, *arguments, **options):
        schedule = self.schedule
        if schedule == "pinned":
            schedule = "wfbp" if "compression" in options else one_by_one(optimizer, model)
        options = {"schedule": schedule, "transport": self.transport, "timeout": 30, **options}
        if "overlap" in self.mode:
            schedule = deferred(options["schedule"], "halves" in self.mode)
            options = {"overlap": model, **options, "schedule": schedule}
        if "shard" in self.mode:
            options = {"shard": True, **options}
        wrapped = ascwfbp.Optimizer(optimizer, model.named_parameters(), *arguments, **options)
        self.optimizers.append(wrapped)
        return wrapped

    def backward(self, loss_of):
        """`loss_of(rank)` gives that rank's loss, or None if it has no batch."""
        for rank in self.ranks:
            if (loss := loss_of(rank)) is not None:
                (loss * self.share).backward()

    def close(self):
        for optimizer in self.optimizers:
            optimizer.close()


class OneProcess(Job):
    """The reference: the plain optimizer, on the batches of all ranks."""

    def __init__(self):
        super().__init__()
        self.rank, self.ranks, self.share = 0, range(self.size), 1 / self.size

    def wrap(self, optimizer, model, *arguments, op=None, **options):
        self.share = 1.0 if op in ("sum", 1) else self.share
        optimizer.synchronize = optimizer.flush = optimizer.consolidate_state_dict = lambda: None
        optimizer.clip_grad_norm_ = functools.partial(
            nn.utils.clip_grad_norm_, list(model.parameters())
        )
        optimizer.skip_synchronize = contextlib.nullcontext
        optimizer.set_backward_passes_per_step = lambda passes: None
        return optimizer


def one_by_one(optimizer, model):
    held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    pairs = [(name, p) for name, p in model.named_parameters() if p in held][::-1]
    return Schedule(
        tuple(Transfer((Slice(name, 0, p.nbytes),), i % 2) for i, (name, p) in enumerate(pairs))
    )


def deferred(schedule, halves=False):
    def later(number, transfer):
        splits = halves and number % 3 < 2 and not {*transfer.tensors} & {*schedule.tied}
        kind = "halves" if splits else transfer.collective
        return replace(transfer, collective=kind, needed_at="forward")

    if not isinstance(schedule, Schedule):
        return schedule
    pairs = enumerate(schedule.transfers)
    return Schedule([t if t.is_rows else later(n, t) for n, t in pairs])


def case(function):
    function.is_case = True
    return function


@contextlib.contextmanager
def in_float32():
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float64)


def cases_of(module):
    return {name: value for name, value in vars(module).items() if hasattr(value, "is_case")}


def like_one_process(train=None, *, tolerance=1e-9, refused=None, error=ValueError):
    """Makes a case of `train(job) -> model`: weights, and which gradients exist, must agree.

    `refused` gives the `error`'s text for the modes that must refuse it instead.
    """
    if train is None:
        return functools.partial(
            like_one_process, tolerance=tolerance, refused=refused, error=error
        )

    @case
    def compare(job):
        torch.manual_seed(0)
        if reasons := [text for mode, text in (refused or {}).items() if mode in job.mode]:
            with pytest.raises(error, match="|".join(reasons)):
                train(job)
            return
        ours = train(job)
        torch.manual_seed(0)
        assert_same(ours, train(OneProcess()), tolerance, gradients=not job.mode)

    return compare


def assert_same(ours, reference, tolerance=1e-9, gradients=True):
    for (name, mine), theirs in zip(ours.named_parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(
            mine, theirs, rtol=tolerance, atol=tolerance, msg=lambda text, n=name: f"{n}: {text}"
        )
        if gradients:
            assert (mine.grad is None) == (theirs.grad is None), name
            assert mine.grad is None or mine.grad.layout == theirs.grad.layout, name


def batch(rank, step, *shape):
    generator = torch.Generator().manual_seed(1000 * step + rank)
    return torch.randn(shape or (5, 8), generator=generator, device="cpu").to(
        torch.get_default_device()
    )


def layers(count=4):
    return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(count)))


def loss(model, rank, step):
    return (model(batch(rank, step)) - batch(rank, step + 500)).square().mean()


def sgd(parameters, **options):
    """Momentum and decay move a weight whose gradient is zero, but not one whose is None."""
    return torch.optim.SGD(
        parameters, **{"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01, **options}
    )


def train(job, model, optimizer, loss_of=loss, steps=range(STEPS)):
    for step in steps:
        optimizer.zero_grad()
        job.backward(functools.partial(lambda step, rank: loss_of(model, rank, step), step))
        optimizer.step()
    return model
