"""Counting the rows that a table's gradients touch."""

import math

import pytest
import torch

from ascwfbp.profiler.rows import Touches


@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
def test_an_overflowed_step_says_nothing_of_the_rows(bad):
    usual = torch.zeros(4096, 8)
    usual[:4] = 1
    touches = Touches({"table": usual, "dense": usual})
    for name in touches.names:
        touches.count(name, torch.full_like(usual, bad))
    touches.count("table", usual)
    assert touches.sent_bytes() == {"table": 5 * (8 + 32)}
