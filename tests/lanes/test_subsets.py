import pytest
from launching import again, launches, under
from ranks import subsets
from ranks.jobs import cases_of

launched = launches("subsets", again("mpirun", 3, "transport=mpi"), under("torchrun", 3))


@pytest.mark.parametrize("case", cases_of(subsets))
def test_subset(launched, case):
    launched.check(case)
