"""Real ranks end with the weights of one process that trains on all their batches."""

import pytest
from launching import Results, under
from ranks import situations, strategies
from ranks.jobs import cases_of


@pytest.fixture(
    scope="module",
    params=[
        under("horovod-gloo", 2),
        under("horovod-gloo", 3),
        under("horovod-mpi", 2, "transport=mpi"),
        under("horovod-mpi", 3),
        under("torchrun", 2),
        under("torchrun", 3),
        under("mpirun", 2),
        under("mpirun", 3, "transport=mpi"),
    ],
)
def launched(request, tmp_path_factory):
    launcher, ranks, *options = request.param
    return Results(tmp_path_factory.mktemp("ranks"), launcher, ranks, "strategies", *options)


@pytest.mark.parametrize("case", cases_of(strategies))
def test_strategy(launched, case):
    launched.check(case)


@pytest.fixture(
    scope="module",
    params=[
        under("torchrun", 3),
        under("horovod-gloo", 2, "schedule=wfbp"),
        under("horovod-mpi", 3, "transport=mpi"),
    ],
)
def trained(request, tmp_path_factory):
    launcher, ranks, *options = request.param
    return Results(tmp_path_factory.mktemp("ranks"), launcher, ranks, "situations", *options)


@pytest.mark.parametrize("case", cases_of(situations))
def test_situation(trained, case):
    trained.check(case)
