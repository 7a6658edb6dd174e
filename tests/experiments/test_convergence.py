import pytest

from experiments.tables.convergence import steps_until, tables


@pytest.mark.parametrize(("goal", "steps"), [(5, 0), (3, 5), (2, 10), (1.25, 17.5), (0.5, None)])
def test_the_goal_is_reached_between_two_checks(goal, steps):
    assert steps_until([4, 2, 1, 1.5], goal, 30) == steps


def test_time_to_the_goal_is_steps_times_the_median_step():
    losses = {"exact": [[4, 3, 2, 1], [4, 3, 2, 1.5]], "powersgd:4": [[4, 4, 3, 2.5]] * 2}
    result = {"task": "images", "steps": 30, "bits_per_second": 1e8, "losses": losses}
    text = tables([result | {"step_seconds": dict.fromkeys(losses, (0.1, 0.5, 0.6))}])
    assert "| exact | 1.2500 (1.0000-1.5000) | +0.0000 | 500 (100-600) | 20 | 10.0 |" in text
    assert "| PowerSGD, rank 4 | 2.5000 (2.5000-2.5000) | +1.2500 | 500 (100-600) | never |" in text
