"""Bad arguments, and a process that is truly alone."""

import copy
from unittest.mock import Mock

import pytest
import torch
from ranks.jobs import layers, loss, sgd
from torch import nn

import ascwfbp
from ascwfbp.solver import buckets
from ascwfbp.solver.wire import in_format

MODEL = nn.Linear(2, 2)
NAMED = list(MODEL.named_parameters())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"named_parameters": dict(NAMED)}, "sequence of tuples"),
        ({"named_parameters": [NAMED[0], ("weight", MODEL.bias)]}, "Repeated: weight"),
        ({"named_parameters": NAMED[:1]}, r"1 of the optimizer's .* shape \[2\]"),
        ({"backward_passes_per_step": 0}, "must be > 0"),
        ({"op": "sum", "gradient_predivide_factor": 2}, "op != Average"),
        ({"gradient_predivide_factor": 0}, "above 0"),
        ({"op": "max"}, "not supported"),
        ({"groups": 0}, "positive integer"),
        ({"groups": -1}, "positive integer"),
        ({"groups": [["weight"]]}, "must consist of torch.Tensor"),
        ({"groups": [[MODEL.bias], [MODEL.bias]]}, "only appear once"),
        ({"compression": "fp16"}, "compress and decompress"),
        ({"wire": "fp16"}, "wire is 'fp16'. Use one of 'exact', 'bf16'"),
        ({"wire": "int8", "compression": Mock()}, "Leave compression out"),
        ({"schedule": in_format(buckets([("weight", 4)], 1, 1), "int4")}, "Pass wire='auto'"),
        ({"schedule": "fastest"}, "mg-wfbp"),
        ({"schedule": "buckets:lots"}, "lots"),
        ({"schedule": 3}, "a strategy, a path or a Schedule"),
        ({"lanes": 0}, "1 to 16"),
        ({"transport": "tcp"}, "gloo"),
        ({"timeout": float("inf")}, "Give seconds"),
        ({"timeout": "10"}, "Give seconds"),
        ({"sync": "never"}, "'use', 'step' or 'backward'"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ascwfbp.Optimizer(sgd(MODEL.parameters()), **options)


def test_a_missing_schedule_file_is_named(tmp_path):
    with pytest.raises(OSError, match=r"plan\.json"):
        ascwfbp.Optimizer(sgd(MODEL.parameters()), schedule=str(tmp_path / "plan.json"))


def test_num_groups_warns_and_surplus_names_are_accepted():
    with pytest.warns(DeprecationWarning, match="groups"):
        ascwfbp.Optimizer(sgd([MODEL.bias]), NAMED, num_groups=2)


def test_alone_it_is_the_plain_optimizer():
    model = layers()
    twin = copy.deepcopy(model)
    wrapped = ascwfbp.Optimizer(sgd(model.parameters()), model.named_parameters())
    for each, optimizer in ((model, wrapped), (twin, sgd(twin.parameters()))):
        for step in range(12):
            optimizer.zero_grad()
            loss(each, 0, step).backward()
            nn.utils.clip_grad_norm_(each.parameters(), 0.1)
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert (ascwfbp.rank(), ascwfbp.local_rank(), ascwfbp.size(), ascwfbp.join()) == (0, 0, 1, 0)
    assert wrapped.schedule is None
    assert not any(parameter._post_accumulate_grad_hooks for parameter in model.parameters())
