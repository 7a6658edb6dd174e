import pytest
from launching import launches, under
from ranks import programs
from ranks.jobs import cases_of

launched = launches("programs", under("torchrun", 2), under("horovod-gloo", 3))


@pytest.mark.parametrize("case", cases_of(programs))
def test_programs(launched, case):
    launched.check(case)
