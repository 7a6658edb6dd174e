import pytest
from launching import launches, under
from ranks import compiled
from ranks.jobs import cases_of

results = launches("compiled", under("torchrun", 2))


@pytest.mark.parametrize("case", cases_of(compiled))
def test_compiled(results, case):
    results.check(case)
