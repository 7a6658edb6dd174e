"""`overlap=` and `shard=True` on real ranks. Their faults are in test_faults.py."""

import pytest
import torch
from launching import again, launches, under
from ranks import clipping, situations, split_updates
from ranks.jobs import cases_of, deferred, layers, one_by_one, sgd
from torch import nn

import ascwfbp
from ascwfbp.solver.shortlist import sharded

launched = launches(
    "split_updates",
    under("horovod-gloo", 3, "mode=overlap"),
    under("torchrun", 2, "mode=shard"),
    again("mpirun", 3, "mode=overlap+shard", "transport=mpi"),
)


@pytest.mark.parametrize("case", cases_of(split_updates))
def test_promise(launched, case):
    launched.check(case)


trained = launches(
    "situations",
    again("torchrun", 2, "mode=overlap"),
    again("torchrun", 2, "mode=overlap+halves"),
    again("torchrun", 3, "mode=overlap+shard"),
)


@pytest.mark.parametrize("case", cases_of(situations))
def test_situation(trained, case):
    trained.check(case)


clipped = launches(
    "clipping",
    under("torchrun", 3, "mode=overlap+halves"),
    again("torchrun", 2, "mode=overlap"),
    again("torchrun", 2, "mode=shard"),
    again("mpirun", 3, "mode=overlap+halves", "transport=mpi"),
)


@pytest.mark.parametrize("case", cases_of(clipping))
def test_clipping(clipped, case):
    clipped.check(case)


MODEL = layers()
PLAIN = one_by_one(sgd(MODEL.parameters()), MODEL)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"overlap": True}, "Give the model"),
        ({"overlap": nn.Linear(2, 2)}, "holds none of the optimizer's parameters"),
        ({"shard": "yes"}, "True or False"),
        ({"shard": True, "op": "adasum"}, "Adasum"),
        ({"schedule": deferred(PLAIN)}, "Pass overlap=model"),
        ({"schedule": sharded(PLAIN)}, "Pass shard=True"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ascwfbp.Optimizer(sgd(MODEL.parameters()), MODEL.named_parameters(), **options)


def test_alone_both_options_leave_the_plain_optimizer():
    models = []
    for options in (None, {"shard": True}):
        torch.manual_seed(0)
        model = layers()
        optimizer = torch.optim.Adam(model.parameters())
        if options:
            optimizer = ascwfbp.Optimizer(optimizer, overlap=model, **options)
        for _ in range(4):
            optimizer.zero_grad()
            model(torch.ones(8)).sum().backward()
            optimizer.step()
        models.append((model.state_dict(), optimizer.state_dict()["state"]))
        assert not any(module._forward_pre_hooks for module in model.modules())
    torch.testing.assert_close(*models, rtol=0, atol=0)
