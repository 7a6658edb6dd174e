"""A feature refuses an older torch at once. `make test-versions` runs this on a real one."""

import pytest
import torch

import ascwfbp
from ascwfbp.commands.cli import main
from ascwfbp.compat.versions import OldTorchError, require_torch, torch_is_at_least


@pytest.fixture
def refusal(monkeypatch):
    if torch_is_at_least("2.11"):
        monkeypatch.setattr(torch, "__version__", "2.10.0+cu128")
    return (
        f"needs torch 2.11 or later, and this is {torch.__version__}. "
        "Run `pip install 'torch>=2.11'`"
    )


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("compile", lambda model: ascwfbp.compile(model)),
        ("parallelize", lambda model: ascwfbp.parallelize(model, torch.ones(2, 2))),
        ("parallelize", lambda model: ascwfbp.parallelize(model, torch.ones(2, 2), pipeline=True)),
    ],
)
def test_a_function_names_both_versions_and_the_fix(refusal, name, use):
    with pytest.raises(OldTorchError) as caught:
        use(torch.nn.Linear(2, 2))
    assert f"ascwfbp.{name} {refusal}" in str(caught.value)


@pytest.mark.parametrize("command", ["layout absent:model --devices 2", "estimator"])
def test_a_command_does_so_before_any_work(refusal, command, capsys):
    assert main(command.split()) == 2
    assert refusal in capsys.readouterr().err


@pytest.mark.parametrize("version", ["2.11.0", "2.11.0a0+gitabc", "2.11.0.dev20260101", "3.0.0"])
def test_any_build_of_the_release_will_do(version, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    require_torch("This", "2.11")
    assert torch_is_at_least("2.9") and not torch_is_at_least("3.1")
