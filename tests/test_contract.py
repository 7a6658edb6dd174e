"""The optimizer's contract with torch and with Horovod, on real ranks."""

import pytest
from conftest import AVAILABLE
from launching import Results, under
from ranks import contract
from ranks.jobs import cases_of

if AVAILABLE["horovod"]:
    from ranks import with_horovod


@pytest.fixture(scope="module", params=[under("torchrun", 3), under("mpirun", 2, "transport=mpi")])
def launched(request, tmp_path_factory):
    launcher, ranks, *options = request.param
    return Results(tmp_path_factory.mktemp("ranks"), launcher, ranks, "contract", *options)


@pytest.mark.parametrize("case", cases_of(contract))
def test_contract(launched, case):
    launched.check(case)


@pytest.fixture(
    scope="module",
    params=[
        under("horovod-gloo", 3),
        under("horovod-mpi", 2),
        under("horovod-mpi", 3, "transport=mpi"),
    ],
)
def beside_horovod(request, tmp_path_factory):
    launcher, ranks, *options = request.param
    return Results(tmp_path_factory.mktemp("ranks"), launcher, ranks, "with_horovod", *options)


@pytest.mark.parametrize("case", cases_of(with_horovod) if AVAILABLE["horovod"] else ["all"])
def test_beside_horovod(beside_horovod, case):
    beside_horovod.check(case)
