"""Capture, and `parallelize` on a lone rank."""

import pytest
import torch
from parallel.parallel_models import MENAGERIE, TASKS, call
from torch import nn
from torch.fx.node import map_aggregate

import ascwfbp
from ascwfbp.parallel import torch_private
from ascwfbp.profiler.graph import CaptureError, capture
from ascwfbp.profiler.graph.calls import LocalShape, PartOf, Ref
from ascwfbp.solver.layout.graph import MATMUL


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.layer = function, nn.Linear(4, 4)
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        return self.function(self, self.layer(x))


def run_whole(model, inputs):
    """The captured calls, one by one, with nothing split."""
    code = capture(model, inputs).code
    state = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    values = {**{ref: state[ref.name] for ref in code.state}, **code.constants}
    values[code.inputs[0]] = inputs
    for each in code.calls:

        def value_of(leaf, each=each):
            if isinstance(leaf, LocalShape):
                return each.outputs[0].shape
            return (
                (0, 1) if isinstance(leaf, PartOf) else values[leaf] if type(leaf) is Ref else leaf
            )

        args, kwargs = map_aggregate((each.args, each.kwargs), value_of)
        with torch.set_grad_enabled(not each.no_grad):
            result = each.function(*args, **kwargs)
        values.update(zip(each.outputs, result if each.returns_list else [result], strict=False))
    return values[code.outputs[0]]


def test_a_model_on_meta_has_its_true_work_and_one_tied_weight():
    task = TASKS["gpt2"]
    with torch.device("meta"):
        model = task.model()
    graph = capture(model, task.data(0)[0]).graph
    assert [value.name for value in graph.parameters] == [n for n, _ in model.named_parameters()]
    assert all(operator.known for operator in graph.operators) and graph.batch_size == 8
    weights = 2 * 12 * 16 * 16 + 16 * 64
    assert sum(op.flops for op in graph.operators if op.kind == MATMUL) == 2 * 64 * weights
    assert graph.fingerprint == capture(task.model(), task.data(0, 4)[0]).graph.fingerprint


def test_an_unknown_operator_is_whole_and_the_batch_is_found_after_it():
    graph = capture(MENAGERIE.model(), MENAGERIE.data(0)[0]).graph
    unknown = [operator for operator in graph.operators if not operator.known]
    assert [(op.target, op.module, op.loops) for op in unknown] == [("gru", "recurrent", ())]
    assert all(op.batch is not None for op in graph.operators if op.target == "linear")


def test_capture_leaves_the_model_as_it_was():
    model = Calls(lambda self, y: self.total.add_(y.detach().sum(0)) + y)
    before = dict(model.state_dict(keep_vars=True))
    capture(model, torch.ones(2, 4))
    assert all(tensor is before[name] for name, tensor in model.state_dict(keep_vars=True).items())
    assert not model.total.any()


def through_a_view(self, y):
    y[:, :2] *= 3
    self.total[:2] += 1
    with torch.no_grad():
        scale = y.abs().sum()
    return y * y.detach() / scale + self.total


def seen_by_an_older_view(self, y):
    view = y.t()
    y.relu_()
    return view * 2


def behind_autograd(self, y):
    z = y + 1
    z.data.clamp_(-0.1, 0.1)
    with torch.no_grad():
        y[0].mul_(2).add_(torch.ones(4, dtype=torch.float64))
    return y * z


def through_many_views(self, y):
    z, row = torch.zeros(2, 2, 2), y[1]
    z.permute(2, 0, 1)[1] = y.view(4, 2)[1:3]
    z.view(-1)[0].zero_()
    y.t().reshape(-1).zero_()  # A copy.
    y.transpose(0, 1)[1].fill_(3)
    return z.flatten(1) * row + (y * 2).unsqueeze_(0)


def by_assignment(self, y):
    result = y * self.total + y.data
    self.total = self.total / 2 + y.detach().mean(0)
    return result


def by_data(self, y):
    self.total.data = y.data.mean(0)
    return y.add_(1).relu_().squeeze()


@pytest.mark.parametrize(
    "function",
    [
        through_a_view,
        seen_by_an_older_view,
        behind_autograd,
        through_many_views,
        by_assignment,
        by_data,
    ],
)
def test_changes_in_place_keep_their_meaning(function):
    first, second, x = Calls(function), Calls(function), torch.randn(2, 4)
    second.load_state_dict(first.state_dict())
    found, expected = run_whole(first, x), second(x)
    (found.sum() + expected.sum()).backward()
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(first.layer.weight.grad, second.layer.weight.grad)
    torch.testing.assert_close(first.total, second.total)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda self, y: y if y.sum() > 0 else -y, "control flow"),
        (lambda self, y: y[y > 0], "depends on a tensor's values"),
        (lambda self, y: Reversed.apply(y), "Reversed, an autograd.Function"),
        (lambda self, y: y.diagonal().zero_().sum() + y, "result of diagonal in place"),
        (lambda self, y: object(), "returns a object"),
        (lambda self, y: y @ y, "runs on these inputs"),
        (lambda self, y: torch.no_grad()(self.layer.bias.zero_)() + y, "changes the parameter"),
        (lambda self, y: self.layer.bias.data.zero_() + y, "changes the parameter"),
    ],
)
def test_what_cannot_be_captured_is_refused(function, message, capsys):
    with pytest.raises(CaptureError, match=message):
        capture(Calls(function), torch.ones(2, 4))
    assert "def forward" not in capsys.readouterr().err


def test_a_refusal_names_the_module_that_uses_an_autograd_function():
    inner = Calls(lambda self, y: self.layer(Reversed.apply(y)))
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Sequential(inner, torch.nn.Tanh()))
    with pytest.raises(CaptureError, match=r"^1\.0 uses Reversed"):
        capture(model, torch.ones(2, 4))
    assert not any(module._forward_hooks for module in model.modules())


def test_a_lone_rank_runs_the_model_itself():
    task = TASKS["mlp"]
    inputs, target = task.data(0)
    model = ascwfbp.parallelize(task.model(), inputs)
    assert model.plan.devices == 1
    assert model.step(inputs, task.loss, target) == task.loss(call(task.model(), inputs), target)
    torch.testing.assert_close(model.full_state_dict(), task.model().state_dict())


def test_a_tensor_on_meta_that_nothing_fills_is_refused():
    with torch.device("meta"):
        model, x = Calls(lambda self, y: y + self.total), torch.ones(2, 4)
    with pytest.raises(ValueError, match=r"'total' is on the meta device.*init="):
        ascwfbp.parallelize(model, x)

    def ones(module):
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            tensor.fill_(1)

    assert ascwfbp.parallelize(model, x, init=ones)(torch.ones(2, 4)).eq(6).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory": "40GB"}, "memory"),
        ({"memory": 0}, "memory is 0"),
        ({"memory": 10}, "fit"),
        ({"plan": 4}, "plan is 4"),
        ({"pipeline": "yes"}, "True or False"),
        ({"pipeline": True, "split_batch": True}, "whole batch"),
        ({"schedule": "quickest"}, "quickest"),
        ({"timeout": -1}, "timeout"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ascwfbp.parallelize(nn.Linear(4, 4), torch.ones(2, 4), **options)


def test_private_names_are_where_they_were():
    """Capture's own are all used by the tests above."""
    from torch.distributed import distributed_c10d
    from torch.distributed.tensor import DTensor

    assert {"_local_tensor", "_spec"} <= set(DTensor.__slots__)
    assert callable(distributed_c10d._set_pg_timeout)
    torch_private.share_contents(wrapper := nn.Module(), model := nn.BatchNorm1d(2))
    assert list(wrapper.state_dict()) == list(model.state_dict())
