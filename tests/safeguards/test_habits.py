"""Ordinary scripts, under default settings, get the weights of one process or an error."""

import pytest
from launching import again, launches, under
from ranks import habits, replicas
from ranks.jobs import cases_of

looking = launches(
    "habits",
    under("torchrun", 3),
    under("torchrun", 2, "mode=overlap+shard"),
    again("torchrun", 2, "mode=overlap+halves"),
)


@pytest.mark.parametrize("case", cases_of(habits))
def test_habit(looking, case):
    looking.check(case)


compared = launches("replicas", under("torchrun", 3))


@pytest.mark.parametrize("case", cases_of(replicas))
def test_replicas(compared, case):
    compared.check(case)
