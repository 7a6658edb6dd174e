import pytest
from launching import again, launches, under
from ranks import by_hosts
from ranks.jobs import cases_of

from ascwfbp.lanes.hosts import teams_of

launched = launches(
    "by_hosts", under("torchrun", 4), again("torchrun", 6), again("mpirun", 4, "transport=mpi")
)


@pytest.mark.parametrize("case", cases_of(by_hosts))
def test_by_hosts(launched, case):
    launched.check(case)


@pytest.mark.parametrize(
    ("hosts", "teams"),
    [
        ("aabb", [[0, 1], [2, 3]]),
        ("abab", [[0, 2], [1, 3]]),
        ("aaaabb", [[0, 1], [2, 3], [4, 5]]),
        ("aaaa", []),
        ("abc", []),
        ("aaabb", []),
    ],
)
def test_teams_are_equal_and_share_a_host(hosts, teams):
    assert teams_of(hosts) == teams
