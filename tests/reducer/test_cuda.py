"""The tests that need a real GPU. One is enough."""

import contextlib

import pytest
import torch
from launching import launches, only, under
from ranks import ddp, frameworks, on_gpu
from ranks.jobs import cases_of, layers, one_by_one, sgd

from ascwfbp.commands.cli import main
from ascwfbp.lanes import Lanes
from ascwfbp.lanes.world import World
from ascwfbp.reducer import Reducer, Summing, agree_on_layout
from ascwfbp.reducer.snapshot import Snapshot

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


launched = launches(
    "on_gpu",
    under("torchrun", 2),
    under("mpirun", 2, "transport=mpi"),
    under("torchrun", 2, "mode=overlap"),
    under("torchrun", 2, "mode=overlap+shard"),
)


@needs_gpu
@pytest.mark.parametrize("case", cases_of(on_gpu))
def test_two_ranks_on_one_gpu(launched, case):
    launched.check(case)


wrapper = launches("ddp", under("torchrun", 2, "device=cuda", "hosts=apart"))
OFFLINE = [name for name in cases_of(frameworks) if "pretrained" not in name]
integrations = launches(
    "frameworks",
    pytest.param(*under("torchrun", 2, "hosts=apart", only(*OFFLINE)).values, id="nccl"),
)


@needs_gpu
@pytest.mark.parametrize("case", cases_of(ddp))
def test_the_wrapper_over_nccl(wrapper, case):
    wrapper.check(case)


@needs_gpu
@pytest.mark.parametrize("case", OFFLINE)
def test_the_frameworks_over_nccl(integrations, case):
    integrations.check(case)


@pytest.mark.parametrize(
    ("device", "transport"), [("cpu", "gloo"), pytest.param("cuda:0", "nccl", marks=needs_gpu)]
)
def test_the_lower_layers_with_one_rank(device, transport):
    model, summing = layers().to(device), Summing(before=0.5)
    parameters = dict(model.named_parameters())
    with contextlib.closing(Lanes(World(rank=0, size=1), 60, "lo")) as lanes:
        lanes.open([torch.device(device)], 2, transport)
        assert list(lanes.transports.values()) == [transport]
        layout = agree_on_layout(lanes, parameters, summing, {})
        reducer = Reducer(lanes, layout, one_by_one(sgd(model.parameters()), model), summing)
        for _ in range(3):
            model.zero_grad()
            model(torch.ones(8, device=device)).sum().backward()
            halves = [parameter.grad / 2 for parameter in model.parameters()]
            reducer.ready(list(parameters), issue=True, pass_ended=True)
            used, stale, fits = reducer.seal(
                "A step", Snapshot.of([e.parameter.grad for e in reducer.entries])
            )
            assert all(used) and fits and not stale
            reducer.complete(used, stale).deliver(may_lend=True)
            torch.testing.assert_close([p.grad for p in model.parameters()], halves)


@needs_gpu
def test_the_gpu_doctor_passes(tmp_path):
    assert main(["doctor", "--gpu", "--output", str(tmp_path / "result.json")]) == 0
