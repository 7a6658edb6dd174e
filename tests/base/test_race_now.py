from unittest import mock

from ascwfbp.base.race import race_now


def test_the_fastest_rival_meets_the_favourite():
    trials = [mock.Mock(return_value=seconds) for seconds in (1.0, 0.9, 0.91)]
    assert race_now(trials) == (1, [1.0, 0.9, 0.91])
    assert [trial.call_count for trial in trials] == [5, 5, 2]


def test_past_the_budget_a_heat_is_one_step():
    trials = [mock.Mock(return_value=seconds) for seconds in (6.0, 7.0, 5.0)]
    assert race_now(trials, budget_seconds=10)[0] == 2
    assert [trial.call_count for trial in trials] == [3, 1, 2]
