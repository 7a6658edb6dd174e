"""Fits the three estimators to the same samples, with the same loss on the logarithm of time."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from scipy.optimize import least_squares

from ascwfbp.profiler.operators import attention, estimators, features
from ascwfbp.profiler.operators.features import Batch
from ascwfbp.profiler.operators.records import Machine
from ascwfbp.profiler.operators.training.samples import Sample

STEPS = 800
REGIONS_PER_STEP = 48
LEARNING_RATE = 6e-3
WEIGHT_DECAY = 4.0
QUADRATIC_ERROR = 0.1  # The loss is linear beyond it, so that a few outliers do not rule.
UNNAMED_SHARE = 0.1  # Users' models have operators that these lack.
YARDSTICK_NOISE = 0.25
NOISY_COPIES = 4
_FIXED = ("low", "high", "mean", "deviation")
_USUAL_FACTORS = (0.1, 0.5, 1.0, 100.0, 10.0, 1.0, 0.2, 1.0)


def fit(
    samples: Sequence[Sample], steps: int = STEPS, tick: Callable[[], object] = lambda: None
) -> dict[str, Any]:
    batch = features.batch_of([sample.region for sample in samples])
    target = np.log([sample.seconds for sample in samples])
    plain = {name: _fit_plain(estimators.terms(name, batch), target) for name in estimators.PLAIN}
    return plain | _fit_attention(samples, batch, target, steps, tick)


def _fit_plain(terms: Any, target: Any) -> Any:
    found = least_squares(
        lambda logarithms: np.log(terms @ np.exp(logarithms)) - target,
        np.zeros(terms.shape[1]),
        bounds=(-9, 9),
        loss="huber",
        f_scale=QUADRATIC_ERROR,
    )
    return np.exp(found.x)


def _fit_attention(
    samples: Sequence[Sample], whole: Batch, target: Any, steps: int, tick: Callable[[], object]
) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    weights = {n: torch.tensor(a, dtype=torch.float32) for n, a in _initial(whole, rng).items()}
    learnt = {name: w.requires_grad_() for name, w in weights.items() if name not in _FIXED}
    decayed = [w for name, w in learnt.items() if w.ndim == 2 and not name.startswith("gate")]
    free = [w for w in learnt.values() if all(w is not other for other in decayed)]
    optimizer = torch.optim.AdamW(
        [{"params": decayed, "weight_decay": WEIGHT_DECAY}, {"params": free, "weight_decay": 0}],
        fused=True,
    )
    copies = [_with_noisy_yardsticks(samples, rng) for _ in range(NOISY_COPIES)]
    for step in range(steps):
        chosen = rng.permutation(len(samples))[:REGIONS_PER_STEP]
        batch = features.joined([copies[rng.integers(NOISY_COPIES)][i] for i in chosen])
        batch = batch._replace(names=batch.names * (rng.random(len(batch.names)) > UNNAMED_SHARE))
        tensors = Batch(*map(torch.from_numpy, batch))
        predicted = attention.region_seconds(weights, tensors, _TORCH).log()
        loss = torch.nn.functional.huber_loss(
            predicted, torch.from_numpy(target[chosen]), delta=QUADRATIC_ERROR
        )
        for group in optimizer.param_groups:
            group["lr"] = LEARNING_RATE * min(10 * (step + 1), steps - step) / steps
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        tick()
    return {name: w.detach().numpy() for name, w in weights.items()}


def _initial(batch: Batch, rng: np.random.Generator) -> dict[str, Any]:
    weights = {}
    for name, shape in attention.SHAPES.items():
        if name.startswith("gate"):
            weights[name] = 1 + rng.normal(0, 0.5, shape)
        elif name in ("names", "output", "direct", "direct_names"):
            weights[name] = np.zeros(shape)
        else:
            weights[name] = rng.normal(0, 0.5 / math.sqrt(shape[0]), shape)
    return weights | {
        "low": batch.features.min(0),
        "high": batch.features.max(0),
        "mean": batch.features.mean(0),
        "deviation": np.maximum(batch.features.std(0), 0.5),
        "usual": np.log(_USUAL_FACTORS),
        "overhead": np.ones(1),
    }


def _with_noisy_yardsticks(samples: Sequence[Sample], rng: np.random.Generator) -> list[Batch]:
    """All samples are from one machine, and another has other ratios between its speeds."""
    graphs = {}
    for graph in dict.fromkeys(sample.region.graph for sample in samples):
        noisy = np.array(dataclasses.astuple(graph.machine)) * rng.lognormal(0, YARDSTICK_NOISE, 2)
        graphs[graph] = dataclasses.replace(graph, machine=Machine(*noisy.tolist()))
    regions = (dataclasses.replace(s.region, graph=graphs[s.region.graph]) for s in samples)
    return [features.batch_of([region]) for region in regions]


def _add_up(values: torch.Tensor, groups: torch.Tensor, count: int) -> torch.Tensor:
    return values.new_zeros(count, *values.shape[1:]).index_add(0, groups, values)


_TORCH = attention.Arrays(torch, lambda values, rows: values.index_select(0, rows), _add_up)
