"""The optimizer's contract with torch and with Horovod, on real ranks."""

import pytest
from conftest import AVAILABLE
from launching import again, launches, under
from ranks import contract
from ranks.jobs import cases_of

if AVAILABLE["horovod"]:
    from ranks import with_horovod


launched = launches("contract", under("torchrun", 3), again("mpirun", 2, "transport=mpi"))


@pytest.mark.parametrize("case", cases_of(contract))
def test_contract(launched, case):
    launched.check(case)


beside_horovod = launches(
    "with_horovod",
    under("horovod-gloo", 3),
    again("horovod-mpi", 2),
    again("horovod-mpi", 3, "transport=mpi"),
)


@pytest.mark.parametrize("case", cases_of(with_horovod) if AVAILABLE["horovod"] else ["all"])
def test_beside_horovod(beside_horovod, case):
    beside_horovod.check(case)
