"""A vote's messages, summed as an all-reduce would."""

import numpy as np
import pytest

from ascwfbp.engine.voting.ballots import Ballot, Change, Intent
from ascwfbp.engine.voting.message import pack, unpack

WIDE = {"step": 2**62, **dict.fromkeys(["drops", "passes", "assigned"], 2**32)}
WIDE |= dict.fromkeys(["settings", "writes", "frozen"], 2**32)
LIMITS = {"intent": max(Intent) + 1, "change": max(Change) + 1, **WIDE}


@pytest.mark.parametrize("gradients", [0, 1, 24, 25, 300])
@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 7, 8, 64])
def test_the_sum_holds_every_ballot_and_every_use(ranks, gradients):
    rng = np.random.default_rng([ranks, gradients])
    limits = [LIMITS.get(name, 2) for name in Ballot._fields]
    ballots = [Ballot(*rng.integers(limits).tolist()) for _ in range(ranks - 1)]
    ballots.append(Ballot(*(limit - 1 for limit in limits)))
    used = rng.random((ranks, gradients)) < rng.choice([0, 1 / ranks, 1], gradients)
    samples = rng.normal(size=(ranks, 6))
    total = sum(pack(ballots[r], used[r], samples[r], r, ranks) for r in range(ranks))
    found = unpack(total, gradients, ranks)
    assert found[:2] == (ballots, used.any(axis=0).tolist())
    assert found[2] == pytest.approx(samples.sum(axis=0))


def test_a_vote_of_two_ranks_on_200_gradients_is_200_bytes():
    assert pack(Ballot(Intent.STEP), [True] * 200, np.zeros(0), 0, 2).nbytes == 200
