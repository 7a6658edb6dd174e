"""Finds the plan on rank 0, and gives it to the others."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ascwfbp.base import checks
from ascwfbp.lanes import Lanes
from ascwfbp.parallel.speeds import devices_per_node, measure_machine
from ascwfbp.parallel.starting import on_first_rank
from ascwfbp.profiler.graph import Captured
from ascwfbp.solver import layout
from ascwfbp.solver.layout import Machine, Plan
from ascwfbp.solver.layout.graph import Graph

Given = Plan | str | os.PathLike[str] | Callable[..., Plan] | None


@dataclass(frozen=True)
class Request:
    plan: Given
    memory: float | None
    pipeline: bool
    split_batch: bool
    profile: bool

    def __post_init__(self) -> None:
        if not (isinstance(self.plan, Plan | str | os.PathLike | None) or callable(self.plan)):
            raise TypeError(f"plan is {self.plan!r}. Give a Plan, its path, or a plan's maker.")
        if self.memory is not None and checks.amount(self.memory, "memory", high=2.0**80) <= 0:
            raise ValueError(f"memory is {self.memory!r}. Give each device's bytes, as in 40e9.")
        for name in ("pipeline", "split_batch", "profile"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} is {getattr(self, name)!r}. Give True or False.")
        if self.pipeline and self.split_batch:
            raise ValueError(
                "A pipeline's stages all read the whole batch. Leave out pipeline or split_batch."
            )

    def shared(self) -> dict[str, str]:
        """What every rank must give alike. Only rank 0's plan is read."""
        facts = {**vars(self), "plan": "left out" if self.plan is None else "given"}
        return {f"option {name}": str(value) for name, value in facts.items()}


@dataclass(frozen=True)
class Planned:
    graph: Graph
    plan: Plan
    per_node: int
    machine: Machine | None
    memory: float | None

    def report(self) -> str:
        return layout.layout_report(self.graph, self.plan, self.per_node, self.machine, self.memory)


def find_plan(
    request: Request,
    captured: Captured,
    lanes: Lanes | None,
    device: torch.device,
    dtype: torch.dtype,
) -> Planned:
    devices, per_node = (lanes.size, devices_per_node(lanes)) if lanes else (1, 1)
    graph, machine = captured.graph, None
    if lanes and request.plan is None and request.profile:
        machine = measure_machine(lanes, device, dtype, per_node, captured)

    def choose() -> str:
        plan = _choose(request, graph, devices, per_node, machine)
        _check(request, graph, devices, plan)
        return plan.to_json()

    plan = Plan.from_json(on_first_rank(lanes, choose))
    return Planned(graph, plan, per_node, machine, request.memory)


def _choose(
    request: Request, graph: Graph, devices: int, per_node: int, machine: Machine | None
) -> Plan:
    if isinstance(request.plan, Plan):
        return request.plan
    if callable(request.plan):
        options: dict[str, object] = {"split_batch": True} if request.split_batch else {}
        if request.plan is layout.sharded_plan:
            options["memory"] = request.memory
        return request.plan(graph, devices, **options)
    if request.plan is not None:
        return Plan.load(request.plan)
    return layout.plan_layout(
        graph,
        devices,
        per_node=per_node,
        memory=request.memory,
        machine=machine,
        pipeline=request.pipeline,
        split_batch=request.split_batch,
    )


def _check(request: Request, graph: Graph, devices: int, plan: Plan) -> None:
    if plan.devices != devices:
        raise ValueError(
            f"The plan is for {plan.devices} devices, but the job has {devices} rank(s). Plan "
            "again, or leave plan= out."
        )
    if plan.split_batch != request.split_batch:
        raise ValueError(
            f"The plan was made with split_batch={plan.split_batch}. Pass that, or plan again."
        )
    if request.memory is not None and plan.memory_bytes > request.memory:
        raise ValueError(
            f"The plan needs {plan.memory_bytes:,} bytes on a device, but memory is "
            f"{request.memory:,.0f}. Leave plan= out to find one that fits."
        )
    layout.predict(graph, plan, Machine())  # Raises unless it suits the graph.
