import pytest
import torch

from ascwfbp.compat import torch_private, withheld


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.complex64])
def test_where_reads_cannot_be_refused_they_give_nan(monkeypatch, dtype):
    monkeypatch.setattr(torch_private, "CAN_REFUSE_READS", False)
    values = [torch.ones(shape, dtype=dtype) for shape in [(), (0, 2), (2, 3), (5, 4)]]
    values.append(values[-1].t())
    parameters = [torch.nn.Parameter(value.clone()) for value in values]
    withheld.withhold(parameters, "Not yet")
    for parameter, value in zip(parameters, values, strict=True):
        assert parameter.isnan().all()
        assert (parameter.shape, parameter.stride()) == (value.shape, value.stride())
        withheld.give_back(parameter)
        assert torch.equal(parameter, value)
