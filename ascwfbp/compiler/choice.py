"""What the user asks of the search, and what it chooses."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ascwfbp.profiler import operators

if TYPE_CHECKING:
    from ascwfbp.solver.fusion import Candidate, Graph


@dataclass(frozen=True)
class Settings:
    search_seconds: float
    estimator: str | None
    dynamic: bool | None

    def __post_init__(self) -> None:
        seconds = self.search_seconds
        if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
            raise ValueError(f"search_seconds is {seconds!r}. Give a number of seconds above 0.")
        if not isinstance(self.dynamic, bool | None):
            raise TypeError(f"dynamic is {self.dynamic!r}. Give True, False or None.")
        operators.estimator(self.estimator)


@dataclass(frozen=True)
class Cut:
    """One backward graph's regions, in the order that they run."""

    graph: str  # A digest. The operators' names mean nothing in another graph.
    operators: list[list[str]]
    recomputed: list[str]
    gradients: list[list[str]]

    @classmethod
    def of(cls, digest: str, graph: Graph, candidate: Candidate) -> Cut:
        return cls(
            digest,
            operators=[graph.names(region) for region in candidate.regions],
            recomputed=graph.names(candidate.recomputed),
            gradients=[graph.gradients_of(region) for region in candidate.regions],
        )


@dataclass(frozen=True)
class Fusion:
    """The search's choice. The step times are simulated, before any region was compiled."""

    cuts: tuple[Cut, ...]
    step_seconds: float
    whole_step_seconds: float  # With each graph as one region.
    search_seconds: float  # Timing the operators included.
    cached: bool  # Whether an earlier job made the choice, and the simulation.
    kept: str = "regions"  # Or "whole" or "eager", if real steps were faster so.

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Fusion:
        """The inverse of `dataclasses.asdict`."""
        return cls(**{**fields, "cuts": tuple(Cut(**cut) for cut in fields["cuts"])})

    @property
    def regions(self) -> list[list[str]]:
        """The gradients that each region hands over, graph by graph."""
        return [names for cut in self.cuts for names in cut.gradients]

    def reorder(self, names: list[str]) -> list[str]:
        """From the order in which gradients came before the cuts, their order now."""
        for cut in self.cuts:
            order = [name for region in cut.gradients for name in region]
            moved, now = set(order), iter(order)
            names = [next(now) if name in moved else name for name in names]
        return names

    @property
    def recomputed(self) -> int:
        """How many operators run in more than one region."""
        return sum(len(cut.recomputed) for cut in self.cuts)
