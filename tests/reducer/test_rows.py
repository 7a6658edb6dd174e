"""Touched rows on real ranks."""

import pytest
from launching import again, launches, under
from ranks import tables
from ranks.jobs import cases_of

launched = launches(
    "tables",
    under("torchrun", 3),
    under("torchrun", 2, "mode=overlap+halves"),
    again("torchrun", 2, "mode=shard"),
    again("mpirun", 3, "transport=mpi"),
)


@pytest.mark.parametrize("case", cases_of(tables))
def test_table(launched, case):
    launched.check(case)
