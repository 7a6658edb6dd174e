"""Runs the steps of moves on arrays, one for each device, and counts what they send."""

import itertools
import math
import random

import numpy as np
import pytest

from ascwfbp.solver.layout import moves
from ascwfbp.solver.layout.moves import BROADCAST as B
from ascwfbp.solver.layout.moves import PARTIAL as P


def spread(whole, mesh, labels):
    """Whole-sized arrays with NaN outside each device's box. Terms differ, and sum to `whole`."""
    held = {}
    for device in np.ndindex(*mesh):
        weight = math.prod(
            (i + 1) / (n * (n + 1) / 2)
            for i, n, label in zip(device, mesh, labels, strict=True)
            if label == P
        )
        held[device] = np.full(whole.shape, np.nan)
        part = moves.box(whole.shape, mesh, labels, device)
        held[device][part] = whole[part] * weight
    return held


def peers(device, mesh, axes):
    ranges = [range(n) if a in axes else [device[a]] for a, n in enumerate(mesh)]
    return list(itertools.product(*ranges))


def run(step, held, shape):
    after, sent, received = {}, dict.fromkeys(held, 0), dict.fromkeys(held, 0)
    for device in held:
        group = peers(device, step.mesh, step.axes)
        if step.kind == moves.MASK:
            after[device] = held[device] * (device == group[0])
            continue
        part = moves.box(shape, step.mesh, step.after, device)
        pieces = np.array([held[peer][part] for peer in group])
        assert not np.isnan(pieces).all(axis=0).any()
        after[device] = np.full(shape, np.nan)
        after[device][part] = np.nansum(pieces, axis=0)
        for peer, piece in zip(group, pieces, strict=True):
            count = np.count_nonzero(~np.isnan(piece)) * (peer != device)
            count *= 2 / len(group) if step.kind == moves.ALL_REDUCE else 1
            sent[peer] += count
            received[device] += count
    size = math.prod(shape)
    assert step.sent * size == pytest.approx(np.mean(list(sent.values())))
    busiest = max(*sent.values(), *received.values())
    assert step.busiest * size >= busiest - 1e-9
    assert not step.even or step.busiest * size == pytest.approx(busiest)
    return after


@pytest.mark.parametrize("mesh", [(3,), (2, 2), (2, 3), (2, 2, 2), (3, 2, 2)])
def test_moves_deliver_the_tensor_with_the_bytes_they_state(mesh):
    layouts = list(itertools.product((0, 1, B, P), repeat=len(mesh)))
    pairs = list(itertools.product(layouts, layouts))
    for source, target in random.Random(0).sample(pairs, min(len(pairs), 256)):
        # The shortest dimensions that both ends can cut, so that no step may cut finer.
        shape = [
            math.lcm(*(round(1 / moves.share(mesh, only)) for only in cuts))
            for cuts in (
                [tuple(x if x == d else B for x in labels) for labels in (source, target)]
                for d in (0, 1)
            )
        ]
        whole = np.arange(1.0, math.prod(shape) + 1).reshape(shape)
        held, now = spread(whole, mesh, source), source
        for step in moves.move(mesh, source, target):
            assert step.before == now
            held, now = run(step, held, shape), step.after
        assert now == target
        terms = [axis for axis, label in enumerate(target) if label == P]
        for device in held:
            part = moves.box(shape, mesh, target, device)
            total = sum(held[peer][part] for peer in peers(device, mesh, terms))
            assert np.allclose(total, whole[part]), (source, target)


@pytest.mark.parametrize(
    ("source", "target", "kinds", "sent"),
    [
        ((P, P), (B, B), ["all-reduce"], 1.5),
        ((P, P), (0, 0), ["reduce-scatter"], 0.75),
        ((0, 0), (B, B), ["all-gather"], 0.75),
        ((0, 0), (1, 1), ["all-to-all"], 3 / 16),
        ((B, B), (0, 1), ["slice"], 0),
        ((P, B), (B, 0), ["slice", "all-reduce"], 0.5),
    ],
)
def test_textbook_moves_take_one_collective(source, target, kinds, sent):
    steps = moves.move((2, 2), source, target)
    assert [step.kind for step in steps] == kinds
    assert sum(step.sent for step in steps) == sent
