"""A layout: what each mesh axis does to each operator and parameter."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from itertools import pairwise
from typing import ClassVar

from ascwfbp.base import checks
from ascwfbp.solver.document import OPTIONAL, Document

REPLICATED, DEFERRED = -1, -2
MAX_DEVICES = 2**16

Axes = tuple[int, ...]


@dataclass(frozen=True)
class Choice:
    """For each mesh axis: the loop of an operator, or dimension of a parameter, that it splits.

    REPLICATED and DEFERRED split nothing. The first takes a whole gradient. The second takes a
    partial one: an operator passes it on, and a parameter's is all-reduced during backward.
    A parameter's `stage` is the first that reads it.
    """

    name: str
    axes: Axes
    stage: int = 0

    def __post_init__(self) -> None:
        axes = checks.sequence(self.axes, "axes")
        checks.store(
            self,
            name=checks.text(self.name, "name"),
            axes=tuple(checks.whole(axis, "each of axes", DEFERRED, 64) for axis in axes),
            stage=checks.whole(self.stage, "stage", high=MAX_DEVICES),
        )


@dataclass(frozen=True)
class Block:
    """A module of a fully sharded plan, whose weights are gathered whenever it runs.

    If it `keeps` them for backward they travel once in a step, and otherwise twice. If it
    `recomputes`, backward runs its forward again, and so needs only its inputs.
    """

    name: str
    keeps: bool = False
    recomputes: bool = False

    def __post_init__(self) -> None:
        checks.instance(self.name, str, "name")
        checks.instance(self.keeps, bool, "keeps")
        checks.instance(self.recomputes, bool, "recomputes")


@dataclass(frozen=True)
class Plan(Document):
    """`mesh` is one stage's devices, outermost axis first. Stage s has the s-th run of ranks.

    Inputs and outputs are whole on every device, or with `split_batch` cut along the batch by all
    axes. `graph` is a fingerprint, and `search` says how the plan was found. `sent_bytes`,
    `memory_bytes` and `seconds` are predictions for a step: the devices' mean, and their most.

    A fully sharded plan has `blocks` in place of operators and parameters.
    """

    KIND: ClassVar[str] = "layout"
    NEWEST_VERSION: ClassVar[int] = 2
    PARTS: ClassVar[dict[str, type]] = {"operators": Choice, "parameters": Choice, "blocks": Block}

    graph: str
    mesh: tuple[int, ...]
    operators: tuple[Choice, ...]
    parameters: tuple[Choice, ...]
    micro_batches: int = 1
    split_batch: bool = False
    search: str = "given"
    sent_bytes: int = 0
    memory_bytes: int = 0
    seconds: float | None = None
    blocks: tuple[Block, ...] | None = field(default=None, metadata=OPTIONAL)

    def __post_init__(self) -> None:
        sizes = checks.sequence(self.mesh, "mesh")
        checks.store(
            self,
            graph=checks.text(self.graph, "graph"),
            mesh=tuple(checks.whole(size, "each of mesh", 1, MAX_DEVICES) for size in sizes),
            operators=checks.instances(self.operators, Choice, "operators"),
            parameters=checks.instances(self.parameters, Choice, "parameters"),
            micro_batches=checks.whole(self.micro_batches, "micro_batches", 1, MAX_DEVICES),
            split_batch=checks.instance(self.split_batch, bool, "split_batch"),
            search=checks.text(self.search, "search"),
            sent_bytes=checks.whole(self.sent_bytes, "sent_bytes", high=2**80),
            memory_bytes=checks.whole(self.memory_bytes, "memory_bytes", high=2**80),
            seconds=None if self.seconds is None else checks.amount(self.seconds, "seconds"),
        )
        if not 1 <= len(self.mesh) <= 16 or self.devices > MAX_DEVICES:
            raise ValueError(f"a mesh has 1 to 16 axes and at most {MAX_DEVICES} devices")
        for choice in self.operators + self.parameters:
            if len(choice.axes) != len(self.mesh):
                raise ValueError(
                    f"{checks.show(choice.name)} has {len(choice.axes)} axes, and the mesh "
                    f"{len(self.mesh)}"
                )
        if self.blocks is not None:
            checks.store(self, blocks=checks.instances(self.blocks, Block, "blocks"))
            if self.operators or self.parameters or len(self.mesh) > 1:
                raise ValueError("a plan with blocks has one axis, and no operators or parameters")
        if self.split_batch and self.stages > 1:
            raise ValueError("a pipeline's stages all read the whole batch, so it cannot be split")
        stages = [choice.stage for choice in self.operators]
        if any(stages[:1]) or any(b - a not in (0, 1) for a, b in pairwise(stages)):
            raise ValueError("the operators' stages must start at 0 and rise by 1 at a time")
        if self.micro_batches < self.stages or self.stages == 1 < self.micro_batches:
            raise ValueError(
                f"{self.micro_batches} micro-batches do not suit {self.stages} stages: a pipeline "
                "needs at least one for each stage, and one stage takes just one"
            )

    @property
    def format_version(self) -> int:
        return 1 if self.blocks is None else 2

    @property
    def stages(self) -> int:
        return self.operators[-1].stage + 1 if self.operators else 1

    @property
    def devices(self) -> int:
        return self.stages * math.prod(self.mesh)
