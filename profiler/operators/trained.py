"""The file that holds all three estimators, and says which of them is the default."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ascwfbp.base import cache, checks
from ascwfbp.profiler.operators import attention
from ascwfbp.profiler.operators.estimators import NAMES, PLAIN, Estimator
from ascwfbp.solver.document import Document

SHIPPED = Path(__file__).with_name("shipped.json")
SHAPES = {**{name: (len(terms) + 1,) for name, terms in PLAIN.items()}, **attention.SHAPES}
_LARGEST = 1e4
_LOGARITHMS = ("usual", "overhead")


@dataclass(frozen=True)
class Weights:
    name: str
    values: tuple[float, ...]  # Row by row.

    def __post_init__(self) -> None:
        if checks.text(self.name, "name") not in SHAPES:
            raise ValueError(f"no estimator has weights named {checks.show(self.name)}")
        values, needed = checks.sequence(self.values, "values"), math.prod(SHAPES[self.name])
        if len(values) != needed:
            raise ValueError(f"{self.name} must have {needed} values, not {len(values)}")
        high = 20 if self.name in _LOGARITHMS else _LARGEST
        low = 1 / _LARGEST if self.name in (*PLAIN, "deviation") else -high
        for value in values:
            if type(value) not in (int, float) or not low <= value <= high:  # type: ignore[operator]
                raise ValueError(
                    f"{self.name} must hold numbers from {low:g} to {high:g}, not "
                    f"{checks.show(value)}"
                )
        checks.store(self, values=values)


@dataclass(frozen=True)
class Trained(Document):
    KIND: ClassVar[str] = "fusion-estimator"
    PARTS: ClassVar = {"weights": Weights}

    trained_on: str
    default: str
    weights: tuple[Weights, ...]

    def __post_init__(self) -> None:
        checks.text(self.trained_on, "trained_on")
        if self.default not in NAMES:
            known = ", ".join(NAMES)
            raise ValueError(f"default must be one of {known}, not {checks.show(self.default)}")
        checks.store(self, weights=checks.instances(self.weights, Weights, "weights"))
        names = [weights.name for weights in self.weights]
        for name in SHAPES:
            if names.count(name) != 1:
                raise ValueError(f"weights must list {name!r} once, not {names.count(name)} times")

    @classmethod
    def of(cls, trained_on: str, default: str, arrays: Mapping[str, Any]) -> Trained:
        rounded = {n: tuple(float(f"{v:.4g}") for v in a.ravel()) for n, a in arrays.items()}
        return cls(trained_on, default, tuple(Weights(*item) for item in rounded.items()))

    def estimator(self, name: str | None = None) -> Estimator:
        name = name or self.default
        values = {weights.name: weights.values for weights in self.weights}
        needed = [name] if name in PLAIN else attention.SHAPES
        arrays = {n: np.array(values[n], np.float32).reshape(SHAPES[n]) for n in needed}
        return Estimator(name, arrays)


def estimator(name: str | os.PathLike[str] | None = None) -> Estimator:
    """By its name or its file's path. Otherwise what ASCWFBP_ESTIMATOR names, or the default."""
    chosen = os.fspath(name or os.environ.get("ASCWFBP_ESTIMATOR", ""))
    if not chosen or chosen in NAMES:
        return _installed().estimator(chosen)
    path = os.path.expanduser(chosen)
    if not os.path.exists(path):
        raise ValueError(
            f"there is no estimator {checks.show(chosen)}: use {', '.join(NAMES)}, or the path of "
            "a file from `ascwfbp estimator`"
        )
    return Trained.load(path).estimator()


def own_path() -> Path:
    """Where jobs look for estimators trained on this machine."""
    return cache.folder() / "estimator.json"


def _installed() -> Trained:
    if os.path.exists(own_path()):
        try:
            return Trained.load(own_path())
        except (OSError, ValueError) as error:
            advice = "Delete that file, and run `ascwfbp estimator` again"
            warnings.warn(f"using the shipped estimator: {error}. {advice}.", stacklevel=3)
    return Trained.load(SHIPPED)
