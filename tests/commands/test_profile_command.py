"""`ascwfbp profile`, on models and on real ranks."""

import sys

import pytest
from launching import again, command, run, under

from ascwfbp.commands.cli import main
from ascwfbp.solver import Network, Schedule, Workload

MODELS = """
import argparse, time, torch
from torch import nn

argparse.ArgumentParser().parse_args()
print("noise")

class Pause(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        time.sleep(0.01)
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        time.sleep(0.02)
        return gradient

class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.first = nn.Linear(4, 2, bias=False), nn.LazyLinear(4, bias=False)
        self.spare, self.table = nn.Linear(1, 1, bias=False), nn.Embedding(9, 3, sparse=True)
        self.frozen = nn.Parameter(torch.ones(1), requires_grad=False)

    def forward(self, x):
        hidden = self.first(self.table(x).to(self.last.weight.dtype)) * self.frozen
        return {"loss": (Pause.apply(hidden) @ self.last.weight.T).sum()}

class Slow(torch.optim.SGD):
    def step(self):
        time.sleep(0.005)

def odd():
    model = Odd()
    return model, {"x": torch.tensor([1, 2])}, Slow(model.parameters())

x, y = torch.ones(5, 3), torch.zeros(5, dtype=torch.long)
def inputs(): return nn.Linear(3, 2), x
def loss(): return nn.Linear(3, 2), x, y, nn.CrossEntropyLoss()
def any_order(): return [nn.functional.cross_entropy, x, y, nn.Linear(3, 2)]
def several(): return nn.Bilinear(3, 1, 2), (x, x[:, :1])
def closure():
    model = nn.Linear(3, 2)
    return model, lambda: model(x).sum()

def table(): return nn.Embedding(5000, 16), torch.tensor([1, 2, 2, 7, 9])
def tied():
    model = nn.ModuleList([nn.Embedding(5000, 16), nn.Linear(16, 16)])
    hidden = lambda: Pause.apply(model[1](model[0](torch.tensor([1, 2, 2, 7, 9]))))
    return model, lambda: (hidden() @ model[0].weight.T).square().mean()
def wide(): return nn.Linear(5000, 16), torch.ones(2, 5000)

def bare(): return nn.Linear(3, 2)
def frozen(): return nn.Linear(3, 2).requires_grad_(False), x
def detached(): return nn.Linear(3, 2), lambda: 1.0
def misfit(): return nn.Linear(4, 2), x
def raises(): return {}["key"]
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "my_models.py").write_text(MODELS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("my_models", None)


def test_a_table_s_touched_rows_reach_the_plan(capsys):
    assert main(["profile", "my_models:table", "-o", "layers.json"]) == 0
    assert [g.touched_bytes for g in Workload.load("layers.json").gradients] == [5 * (8 + 64)]
    assert main(["plan", "layers.json", "--latency", "1ms", "--bandwidth", "10Mbit"]) == 0
    assert "weight, as 360 B of rows" in capsys.readouterr().out


def test_a_tied_table_s_early_share_reaches_the_plan(capsys):
    assert main(["profile", "my_models:tied", "-o", "layers.json"]) == 0
    workload = Workload.load("layers.json")
    table = workload.gradients[-1]
    assert (table.name, table.touched_bytes) == ("0.weight", 5 * (8 + 64))
    assert workload.forward_seconds <= table.early_seconds < table.ready_seconds
    plan = ["plan", "layers.json", "--latency", "0.01ms", "--bandwidth", "100Mbit"]
    assert main([*plan, "--output", "plan.json"]) == 0
    assert Schedule.load("plan.json").tied == ["0.weight"]


def test_a_layer_near_the_loss_is_no_tied_table():
    assert main(["profile", "my_models:wide", "-o", "layers.json"]) == 0
    assert {g.touched_bytes for g in Workload.load("layers.json").gradients} == {None}


def test_a_model_s_times_are_where_they_happen(capsys):
    Workload((), 0, 0).save("layers.json")
    assert main(["profile", "my_models:odd", "--steps", "3", "-o", "layers.json"]) == 0
    workload = Workload.load("layers.json")
    sizes = [(gradient.name, gradient.bytes) for gradient in workload.gradients]
    assert sizes == [("spare.weight", 4), ("last.weight", 32), ("first.weight", 48)]
    _, last, first = workload.gradients
    # Only floors, which the sleeps guarantee on any machine.
    assert workload.forward_seconds >= 0.01 and workload.update_seconds >= 0.005
    assert first.ready_seconds - last.ready_seconds >= 0.02
    assert workload.forward_seconds <= last.ready_seconds
    assert first.ready_seconds <= workload.compute_seconds + 1e-9
    assert 0 < first.needed_seconds < last.needed_seconds <= workload.forward_seconds
    said = capsys.readouterr().err
    assert "Unused: 1 parameter, such as spare.weight" in said and "table.weight" in said


@pytest.mark.parametrize("function", ["inputs", "loss", "any_order", "several", "closure"])
def test_each_form_that_a_function_may_return(function, capsys):
    assert main(["profile", f"my_models.py:{function}", "--device", "cpu"]) == 0
    workload = Workload.from_json(capsys.readouterr().out)
    assert {g.name: g.bytes for g in workload.gradients} == {"weight": 24, "bias": 8}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("my_models", "module:function"),
        ("my_models:nothing", "has no function 'nothing'"),
        ("no_such_models:f", "No module named 'no_such_models'"),
        ("absent.py:f", "no file 'absent.py'"),
        ("my_models:bare", "returned (Linear). Return (model, inputs)"),
        ("my_models:frozen", "no trainable parameters"),
        ("my_models:detached", "gave a float"),
        ("my_models:misfit", "shapes cannot be multiplied"),
        ("my_models:raises", f"my_models.py, line {len(MODELS.splitlines())}: KeyError"),
        ("my_models:inputs --steps 0", "--steps must be"),
        ("my_models:inputs --device tpu", "no device 'tpu'"),
        ("my_models:inputs -o absent/layers.json", "a folder that exists"),
        ("my_models.py:raises -o my_models.py", "would overwrite the input"),
        ("my_models:raises -o my_models.py", "not a workload file that ascwfbp wrote"),
        ("", "two ranks or more"),
    ],
)
def test_mistakes_get_a_message(arguments, message, capsys):
    assert main(["profile", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("setting", [under("torchrun", "gloo"), again("horovod-mpi", "mpi")])
def test_the_network_under_a_launcher(setting, tmp_path):
    launcher, transport = setting
    options = ["--transport", transport, "--interface", "lo", "-o", "network.json"]
    outcome = run(command(launcher, 2, "-m", "ascwfbp", "profile", *options), tmp_path)
    assert outcome.status == 0, outcome.output
    assert outcome.output.count(f"2 ranks on lo over {transport}") == 1
    network = Network.load(tmp_path / "network.json")
    assert network.ranks == 2 and 0 < network.alone(4096) < network.alone(2**30)


def test_a_launch_keeps_a_file_that_is_not_a_network(tmp_path):
    outcome = run(
        command("torchrun", 2, "-m", "ascwfbp", "profile", "-o", "my_models.py"), tmp_path
    )
    assert outcome.status and "not a network file that ascwfbp wrote" in outcome.output
    assert "2 ranks on" not in outcome.output
    assert (tmp_path / "my_models.py").read_text() == MODELS
