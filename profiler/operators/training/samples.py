"""Timed regions, and the folder that keeps them: one file for each model in each round."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from ascwfbp.base import checks
from ascwfbp.profiler.operators.records import (
    LIBRARY_KINDS,
    Machine,
    Operator,
    OperatorGraph,
    Region,
)
from ascwfbp.solver.document import Document


@dataclass(frozen=True)
class TimedRegion:
    members: tuple[str, ...]
    outputs: tuple[str, ...]
    seconds: tuple[float, ...]  # One for each pass over the regions.

    def __post_init__(self) -> None:
        seconds = tuple(
            checks.amount(s, "seconds") for s in checks.sequence(self.seconds, "seconds")
        )
        if len(seconds) < 2 or min(seconds) == 0:
            raise ValueError(
                f"seconds must be two or more times above 0, not {checks.show(seconds)}"
            )
        members = checks.instances(self.members, str, "members")
        outputs = checks.instances(self.outputs, str, "outputs")
        checks.store(self, members=members, outputs=outputs, seconds=seconds)


@dataclass(frozen=True)
class TimedGraph:
    PARTS: ClassVar = {"operators": Operator, "machine": Machine, "regions": TimedRegion}

    operators: tuple[Operator, ...]
    machine: Machine
    regions: tuple[TimedRegion, ...]

    def __post_init__(self) -> None:
        checks.instance(self.machine, Machine, "machine")
        checks.store(
            self,
            operators=checks.instances(self.operators, Operator, "operators"),
            regions=checks.instances(self.regions, TimedRegion, "regions"),
        )


@dataclass(frozen=True)
class Sample:
    model: str
    region: Region
    passes: tuple[float, ...]

    @property
    def seconds(self) -> float:
        return min(self.passes)  # Other work on the machine can only add time.

    @property
    def loops_only(self) -> bool:
        """A library call's time is known beforehand, so regions without any are the harder test."""
        return all(self.region.graph[n].kind not in LIBRARY_KINDS for n in self.region.members)


@dataclass(frozen=True)
class Gathered(Document):
    KIND: ClassVar[str] = "region-times"
    PARTS: ClassVar = {"graphs": TimedGraph}

    model: str
    setting: str  # The device, the threads and torch's version.
    graphs: tuple[TimedGraph, ...]

    def __post_init__(self) -> None:
        checks.text(self.model, "model")
        checks.text(self.setting, "setting")
        checks.store(self, graphs=checks.instances(self.graphs, TimedGraph, "graphs"))
        checks.store(self, samples=self.samples)  # Refuses a region that its graph lacks.

    @cached_property
    def samples(self) -> list[Sample]:
        found = []
        for timed in self.graphs:
            graph = OperatorGraph(timed.operators, frozenset(), timed.machine)
            for one in timed.regions:
                found.append(
                    Sample(self.model, graph.region(one.members, one.outputs), one.seconds)
                )
        return found
