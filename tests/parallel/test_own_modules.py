"""Hugging Face's architectures, and the plans that run a model's own modules, on real ranks."""

import pytest
from launching import Results, again, launches, only, under
from ranks import own_modules, zoo
from ranks.jobs import cases_of

RESUMING = "checkpoints_load_into_the_plain_model_and_other_layouts"
UNEVEN = [
    RESUMING,
    "accumulates_evaluates_freezes_and_hooks",
    "adafactor_steps_on_split_parameters",
]

habits = launches("own_modules", under("torchrun", 2))
architectures = launches("zoo", again("torchrun", 2))


@pytest.mark.parametrize("case", cases_of(own_modules))
def test_own_modules(habits, case):
    habits.check(case)


@pytest.mark.parametrize("case", cases_of(zoo))
def test_the_zoo(architectures, case):
    architectures.check(case)


@pytest.mark.slow
def test_three_ranks_cut_unevenly_and_load_the_checkpoint_of_two(tmp_path, tmp_path_factory):
    two = Results(tmp_path_factory.mktemp("two"), "torchrun", 2, "own_modules", only(RESUMING))
    two.check(RESUMING)
    earlier = {"EARLIER_CHECKPOINT": str(two.folder / "at-3")}
    results = Results(tmp_path, "torchrun", 3, "own_modules", only(*UNEVEN), **earlier)
    for case in UNEVEN:
        results.check(case)
