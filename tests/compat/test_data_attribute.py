import copy
import gc

import pytest
import torch
from torch import nn

from ascwfbp.compat.data_attribute import DataUses
from ascwfbp.compat.grad_attribute import unwatched


def test_uses_and_writes_to_kept_results_are_counted():
    first, second, other = (nn.Parameter(torch.ones(3)) for _ in range(3))
    uses = DataUses([first, second])
    kept = second.data
    other.data.add_(1)
    with unwatched():
        first.data.add_(1)
    assert uses.counts().tolist() == [0, 1]
    kept.mul_(3)
    with torch.inference_mode():
        also_kept = first.data
    assert uses.counts().tolist() == [1, 2]
    assert (also_kept.tolist(), second.tolist()) == ([2] * 3, [3] * 3)


def test_data_is_as_it_was():
    model = nn.Linear(2, 2)
    uses = DataUses([model.weight])
    loss = model(torch.ones(2, requires_grad=True)).sum()
    model.weight.data.zero_()
    loss.backward()  # It would refuse a write that the version counter had seen.
    model.bias.data = torch.zeros(2)
    assert not copy.deepcopy(model).double()(torch.ones(2).double()).any()
    del uses
    gc.collect()
    assert "data" not in vars(nn.Parameter)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forward_that_uses_data_is_still_one_graph():
    class Scaled(nn.Linear):
        def forward(self, values):
            return super().forward(values) / self.weight.data.abs().max()

    model = Scaled(2, 2)
    expected, uses = model(torch.ones(2)), DataUses([model.weight])
    assert torch.equal(
        torch.compile(model, backend="eager", fullgraph=True)(torch.ones(2)), expected
    )
    assert uses.counts().sum() <= 2
