import pytest
from launching import again, launches, under
from ranks.programs import cases_on

on_two = launches("programs", under("torchrun", 2))
on_three = launches("programs", again("horovod-gloo", 3))


@pytest.mark.parametrize("case", cases_on(2))
def test_two_ranks(on_two, case):
    on_two.check(case)


@pytest.mark.parametrize("case", cases_on(3))
def test_three_ranks(on_three, case):
    on_three.check(case)
