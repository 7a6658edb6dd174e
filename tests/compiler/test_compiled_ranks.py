import pytest
from launching import again, launches, only
from ranks import compiled, compiled_zoo
from ranks.jobs import cases_of

SLOW = ["transformer", "pointwise"]  # "cnn" runs Inductor too.
QUICK = [name for name in cases_of(compiled) if name not in SLOW]

results = launches("compiled", pytest.param(("torchrun", 2, only(*QUICK)), id="quick"))
with_inductor = launches("compiled", pytest.param(("torchrun", 2, only(*SLOW)), id="rest"))
architectures = launches("compiled_zoo", again("torchrun", 2))


@pytest.mark.parametrize("case", QUICK)
def test_compiled(results, case):
    results.check(case)


@pytest.mark.slow
@pytest.mark.parametrize("case", SLOW)
def test_more_models(with_inductor, case):
    with_inductor.check(case)


@pytest.mark.parametrize("case", cases_of(compiled_zoo))
def test_the_zoo(architectures, case):
    architectures.check(case)
