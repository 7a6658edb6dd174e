"""Measures the estimators' errors on models that their training never saw."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
from tqdm import tqdm

from ascwfbp.profiler.operators.estimators import NAMES, Estimator
from ascwfbp.profiler.operators.trained import Trained
from ascwfbp.profiler.operators.training.fitting import fit
from ascwfbp.profiler.operators.training.samples import Sample

FOLDS = 5
CLOSE = 0.14  # The error within which DisCo counts its predictions.


@dataclass(frozen=True)
class Score:
    """Of the error |predicted - measured| / measured."""

    regions: int
    median: float
    percentile_90: float
    share_within_14_percent: float

    @classmethod
    def of(cls, errors: Any) -> Score:
        median, high = np.percentile(errors, [50, 90])
        return cls(len(errors), float(median), float(high), float(np.mean(errors <= CLOSE)))


def errors_of(predicted: Sequence[float], samples: Sequence[Sample]) -> Any:
    return np.abs(np.array(predicted) / [sample.seconds for sample in samples] - 1)


def train(samples: Sequence[Sample], setting: str, steps: int) -> tuple[Trained, dict[str, Any]]:
    """Estimators fitted to all the samples, and each sample's errors while its model was left out.

    The default is the one whose median error was least.
    """
    models = list(dict.fromkeys(sample.model for sample in samples))
    folds = min(FOLDS, len(models))
    fold_of = np.array([models.index(sample.model) % folds for sample in samples])
    errors = {name: np.zeros(len(samples)) for name in NAMES}
    with tqdm(total=(folds + 1) * steps, desc="Training", unit="step") as bar:
        for fold in range(folds):
            seen = list(compress(samples, fold_of != fold))
            unseen = list(compress(samples, fold_of == fold))
            trial = Trained.of(setting, NAMES[0], fit(seen, steps, bar.update))
            for name in NAMES:
                predicted = trial.estimator(name).predict([sample.region for sample in unseen])
                errors[name][fold_of == fold] = errors_of(predicted, unseen)
        best = min(NAMES, key=lambda name: float(np.median(errors[name])))
        source = f"{len(samples)} regions of {len(models)} models; {setting}"
        return Trained.of(source, best, fit(samples, steps, bar.update)), errors


def score_on_known_models(samples: Sequence[Sample], steps: int) -> Score:
    """DisCo's easier test of the network: new regions of the models that it was trained on."""
    new = samples[::FOLDS]
    seen = [sample for number, sample in enumerate(samples) if number % FOLDS]
    with tqdm(total=steps, desc="Training without some regions", unit="step") as bar:
        network = Estimator("gnn", fit(seen, steps, bar.update))
    return Score.of(errors_of(network.predict([sample.region for sample in new]), new))
