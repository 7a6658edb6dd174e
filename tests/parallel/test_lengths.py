"""What a new length gets without a trace must be what a trace of that length gives."""

import contextlib
import math
from unittest import mock

import numpy as np
import pytest
import torch
from parallel.zoo import ZOO
from torch import nn

from ascwfbp.parallel import lengths
from ascwfbp.profiler import graph
from ascwfbp.profiler.graph import Inputs, capture


class Layer(nn.Linear):
    def __init__(self, after):
        super().__init__(4, 4)
        self.after, self.scale = after, 2.0

    def forward(self, x):
        return self.after(super().forward(x) * self.scale, x.shape[1])


def rows(length):
    return torch.ones(2, length, 4)


def untraced(model, inputs_of, sizes, between=lambda size: None):
    """The sizes that needed no trace."""
    kept, found = lengths.Lengths(model, 1), []
    for size in sizes:
        between(size)
        inputs = Inputs.read(inputs_of(size))
        if captured := kept.without_tracing([], inputs):
            fixed = capture(model, inputs)
            assert captured.code.digest() == fixed.code.digest()
            assert [c.key for c in captured.code.calls] == [c.key for c in fixed.code.calls]
            found.append(size)
        else:
            kept.traced([], inputs).effects.perform()
    return found


def catching(y, n):
    with contextlib.suppress(Exception):
        return y * {12: 3.0}[n]
    return y


CASES = {
    "scales": (lambda y, n: y / n + y * n**0.5, [7, 12, 16, 13, 9]),
    "branches": (lambda y, n: y.tanh() if n > 10 else y.sin(), [7, 16, 13, 9]),
    "pads": (
        lambda y, n: nn.functional.pad(y, (0, 0, 0, 4 - n % 4)) if n % 4 else y,
        [7, 16, 13, 9],
    ),
    "fixes": (lambda y, n: y * math.log(int(n)), []),
    "looks up": (lambda y, n: y * {6: 2.0}.get(n, 3.0), []),
    "tests its type": (lambda y, n: y * (1 + (isinstance(n, int) and n > 10)), [7, 16, 13, 9]),
    "asks numpy": (lambda y, n: y * (1 + (np.isscalar(n) and n > 10)), [7, 16, 13, 9]),
    "wants a bool": (lambda y, n: y * (1 + ((n > 10) is True)), [7, 16, 13, 9]),
    "asks its type": (lambda y, n: y * (1 + (type(n) is int and n > 10)), []),
    "spells it": (lambda y, n: y * {"12": 2.0}.get(f"{n}", 1.0), []),
    "spells a shape": (lambda y, n: y * (1 + ("12" in str(y.shape))), []),
    "uses a method": (lambda y, n: y * (1 + (getattr(n, "real", 0) > 10)), []),
    "catches": (catching, []),
    "returns it": (lambda y, n: (y, n), []),
}


@pytest.mark.parametrize("name", CASES)
def test_a_trace_serves_the_lengths_that_take_its_branches(name):
    after, served = CASES[name]
    assert untraced(Layer(after), rows, [5, 6, 7, 12, 16, 1, 13, 9]) == served


def test_a_changed_attribute_outdates_a_free_trace():
    model = Layer(lambda y, n: y)
    found = untraced(model, rows, range(5, 10), lambda size: setattr(model, "scale", size // 8))
    assert found == [7, 9]


def test_a_model_that_fixes_its_length_is_soon_left_alone():
    with mock.patch.object(graph, "export", wraps=graph.export) as export:
        assert not untraced(Layer(CASES["fixes"][0]), rows, range(5, 11))
    assert export.call_count == 6 + lengths.TRIES


def test_two_lengths_vary_apart():
    def batch(size):
        source, target = (torch.ones(2, n, dtype=torch.long) for n in size)
        return {"input_ids": source, "attention_mask": source.clone(), "labels": target}

    assert untraced(ZOO["t5"].model(), batch, [(5, 5), (6, 6), (9, 4)]) == [(9, 4)]
