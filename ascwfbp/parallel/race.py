"""Times a small model's plan against the well-known ones, on copies of the model.

The performance model leaves out the runtime's own costs, which matter where a step is short.
"""

from __future__ import annotations

import copy
import functools
import time
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ascwfbp.base.race import race_now
from ascwfbp.compat import devices
from ascwfbp.lanes import Lanes
from ascwfbp.parallel.mesh import Mesh
from ascwfbp.parallel.planning import Planned
from ascwfbp.parallel.runtime import Runtime
from ascwfbp.parallel.starting import on_first_rank
from ascwfbp.profiler.graph import Captured, Inputs, torch_private
from ascwfbp.profiler.graph.inputs import default_keywords
from ascwfbp.profiler.graph.slots import find_slots
from ascwfbp.solver import layout
from ascwfbp.solver.layout import Plan

MOST_BYTES = 1 << 30  # For one process to train the model. Every rival is in memory at once.
MOST_BEHIND = 4.0  # A rival that is predicted to be so much slower is not timed.
# Of a data-parallel step. The race times it untuned and under the profiler, and it is worth a
# little more besides, as it runs the model's own modules.
ALLOWANCE = 0.08
# With the race's own, keep a plan's steps under 8. The engine then pauses, which spoils a timing.
UNTIMED_STEPS = 2
BUDGET_SECONDS = 10.0
WHAT = "Timing layouts"


def fastest(
    planned: Planned,
    model: nn.Module,
    example: tuple[Inputs, Captured],
    lanes: Lanes,
    device: torch.device,
) -> Planned:
    """A collective. The model, the example and the script's random numbers are left alone."""
    texts = on_first_rank(lanes, lambda: [p.to_json() for p in _entrants(planned, example[1])])
    if len(plans := list(map(Plan.from_json, texts))) < 2:
        return planned
    with devices.forked_randomness(device), torch.enable_grad():
        inputs = _made_up(example[0], device, lanes.rank if planned.plan.split_batch else 0)
        twin = _working_copy(model, inputs)
        if b"no" in lanes.gather(b"no" if twin is None else b"yes", WHAT) or twin is None:
            return planned
        for slot in find_slots(twin):
            lanes.broadcast_into(slot.get().detach(), 0, WHAT)
        racers = [_Racer(twin, inputs, example[1], Mesh(p, lanes, device), p) for p in plans]
        for racer in racers * UNTIMED_STEPS:
            racer.step()
        trials = [functools.partial(r.step, _share_left(r.runtime, planned)) for r in racers]
        best, seconds = race_now(trials, BUDGET_SECONDS)
    for racer in racers:
        racer.runtime.gradients.close()
    if best == 0:
        return planned
    beaten = f"scored {seconds[best] * 1e3:.1f} ms against {seconds[0] * 1e3:.1f} ms"
    return replace(planned, plan=replace(plans[best], search=f"{plans[best].search}, {beaten}"))


def _share_left(runtime: Runtime, planned: Planned) -> float:
    """Of a step's time, once the engine has tuned itself and sends tables as their rows."""
    graph, machine = planned.graph, planned.machine or layout.Machine()
    whole, rows = (
        layout.predict(each, runtime.plan, machine, planned.per_node).seconds or 1.0
        for each in (graph.with_whole_tables(), graph)
    )
    return rows / whole * (1 - ALLOWANCE * runtime.runs_own_modules)


def _entrants(planned: Planned, captured: Captured) -> list[Plan]:
    """The search's plan first."""
    graph, chosen, machine = planned.graph, planned.plan, planned.machine
    count, split = chosen.devices, chosen.split_batch
    if machine is None or chosen.stages > 1 or chosen.blocks is not None:
        return []
    if graph.needs_own_modules(count, split):  # Its rivals could not serve every call.
        return []
    if captured.effects or captured.effects.outdated_by():  # Copies share hooks and generators.
        return []
    alone = layout.replicated_plan(graph, count, split_batch=split)
    if alone.memory_bytes > min(MOST_BYTES, (planned.memory or 2.0**80) / 5):
        return []
    rivals = [
        alone,
        layout.data_plan(graph, count, split_batch=split),
        layout.expert_plan(graph, count, split_batch=split),
        layout.plan_layout(graph, count, per_node=planned.per_node, split_batch=split),
    ]
    plans = {(chosen.mesh, chosen.operators, chosen.parameters): chosen}
    for rival in rivals:
        plan = layout.predict(graph, rival, machine, planned.per_node)
        if (plan.seconds or 0) <= MOST_BEHIND * (chosen.seconds or 0):
            plans.setdefault((plan.mesh, plan.operators, plan.parameters), plan)
    return list(plans.values())


def _made_up(example: Inputs, device: torch.device, seed: int) -> Inputs:
    """The ranks' examples may differ, or have no values. Zero is a valid index and label."""
    generator = torch.Generator().manual_seed(seed)

    def like(x: torch.Tensor) -> torch.Tensor:
        if not x.is_floating_point():
            return torch.full_like(x, x.dtype == torch.bool, device=device)
        values = torch.rand(x.shape, generator=generator, device="cpu")
        return values.to(device, x.dtype).requires_grad_(x.requires_grad)

    return example.holding(list(map(like, example.tensors)))


def _working_copy(model: nn.Module, inputs: Inputs) -> nn.Module | None:
    """None unless the model can be copied, and trains on these inputs."""
    if any(slot.get().is_meta for slot in find_slots(model)):
        return None
    try:
        twin = copy.deepcopy(model)
        _loss(inputs.call(twin, default_keywords(twin))).backward()
        grads = [p.grad for p in twin.parameters() if p.grad is not None]
        sound = bool(grads) and all(grad.to_dense().isfinite().all() for grad in grads)
    except Exception:
        return None
    twin.zero_grad()
    return twin if sound else None


def _loss(output: Any) -> torch.Tensor:
    leaves = torch_private.flatten(output)[0]
    terms = [x.float().mean() for x in leaves if torch.is_tensor(x) and x.requires_grad]
    return torch.stack(terms).sum()


class _Racer:
    def __init__(
        self, twin: nn.Module, inputs: Inputs, captured: Captured, mesh: Mesh, plan: Plan
    ) -> None:
        model, self._inputs = copy.deepcopy(twin), inputs
        values = [(slot, slot.get().detach()) for slot in find_slots(model)]
        self.runtime = Runtime(model, (inputs, captured), values, plan, mesh, "optimal")
        self._optimizer = torch.optim.AdamW(model.parameters(), lr=0.0)

    def step(self, share: float = 1.0) -> float:
        """That share of its seconds on the slowest rank, which is the same number on all."""
        mesh, began = self.runtime.mesh, time.perf_counter()
        self._optimizer.zero_grad()
        _loss(self.runtime.forward(self._inputs)).backward()
        self._optimizer.step()
        devices.synchronize(mesh.device)
        return mesh.lanes.slowest(share * (time.perf_counter() - began), WHAT)
