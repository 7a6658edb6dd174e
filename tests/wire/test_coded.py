import pytest
from launching import again, launches, under
from ranks import coded
from ranks.jobs import cases_of

launched = launches(
    "coded", under("torchrun", 4), again("torchrun", 3), again("mpirun", 4, "transport=mpi")
)


@pytest.mark.parametrize("case", cases_of(coded))
def test_coded(launched, case):
    launched.check(case)
