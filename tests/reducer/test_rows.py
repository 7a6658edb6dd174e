"""Touched rows on real ranks."""

import pytest
from launching import again, launches, under
from ranks import tables, tied
from ranks.jobs import cases_of

SETTINGS = (
    under("torchrun", 3),
    under("torchrun", 2, "mode=overlap+halves"),
    again("torchrun", 2, "mode=shard"),
    again("mpirun", 2, "transport=mpi"),
)
with_tables, with_ties = launches("tables", *SETTINGS), launches("tied", *SETTINGS)


@pytest.mark.parametrize("case", cases_of(tables))
def test_table(with_tables, case):
    with_tables.check(case)


@pytest.mark.parametrize("case", cases_of(tied))
def test_tied_table(with_ties, case):
    with_ties.check(case)
