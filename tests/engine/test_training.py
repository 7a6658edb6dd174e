"""Real ranks end with the weights of one process that trains on all their batches."""

import pytest
from launching import again, launches, under
from ranks import situations, strategies
from ranks.jobs import cases_of

launched = launches(
    "strategies",
    again("horovod-gloo", 2),
    under("horovod-gloo", 3),
    again("horovod-mpi", 2, "transport=mpi"),
    again("horovod-mpi", 3),
    again("torchrun", 2),
    again("torchrun", 3),
    again("mpirun", 2),
    under("mpirun", 3, "transport=mpi"),
)


@pytest.mark.parametrize("case", cases_of(strategies))
def test_strategy(launched, case):
    launched.check(case)


trained = launches(
    "situations",
    under("torchrun", 3),
    again("horovod-gloo", 2, "schedule=wfbp"),
    again("horovod-mpi", 3, "transport=mpi"),
)


@pytest.mark.parametrize("case", cases_of(situations))
def test_situation(trained, case):
    trained.check(case)
