"""Hugging Face's architectures, and the plans that run a model's own modules, on real ranks."""

import pytest
from launching import Results, again, launches, only, under
from ranks import own_modules, zoo
from ranks.jobs import cases_of

RESUMING = "checkpoints_load_into_the_plain_model_and_other_layouts"

habits = launches("own_modules", under("torchrun", 2), again("torchrun", 3))
architectures = launches("zoo", again("torchrun", 2))


@pytest.mark.parametrize("case", cases_of(own_modules))
def test_own_modules(habits, case):
    habits.check(case)


@pytest.mark.parametrize("case", cases_of(zoo))
def test_the_zoo(architectures, case):
    architectures.check(case)


def test_a_checkpoint_loads_on_another_number_of_ranks(habits, tmp_path):
    habits.check(RESUMING)
    earlier = {"EARLIER_CHECKPOINT": str(habits.folder / "at-3")}
    Results(tmp_path, "torchrun", 5 - habits.ranks, "own_modules", only(RESUMING), **earlier).check(
        RESUMING
    )
