"""Times a small model's plan against the well-known ones, on copies of the model.

The performance model leaves out the runtime's own costs, which matter where a step is short.
"""

from __future__ import annotations

import copy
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
TRUSTED_GAIN = 1.2  # The predictions' error.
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
        best, seconds = race_now([racer.step for racer in racers], BUDGET_SECONDS)
    for racer in racers:
        racer.runtime.gradients.close()
    if best == (searched := plans.index(planned.plan)):
        return planned
    beaten = f"timed at {seconds[best] * 1e3:.1f} ms against {seconds[searched] * 1e3:.1f} ms"
    return replace(planned, plan=replace(plans[best], search=f"{plans[best].search}, {beaten}"))


def _entrants(planned: Planned, captured: Captured) -> list[Plan]:
    """The favourite first. That is data parallelism, unless the search's plan is surely faster.

    It runs the model's own modules, so it takes any length, and seldom waits for other ranks.
    """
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
    data = layout.predict(
        graph, layout.data_plan(graph, count, split_batch=split), machine, planned.per_node
    )
    rivals = [
        alone,
        data,
        layout.expert_plan(graph, count, split_batch=split),
        layout.plan_layout(graph, count, per_node=planned.per_node, split_batch=split),
    ]
    plans = {_likeness(chosen): chosen}
    for rival in rivals:
        plan = layout.predict(graph, rival, machine, planned.per_node)
        if (plan.seconds or 0) <= MOST_BEHIND * (chosen.seconds or 0):
            plans.setdefault(_likeness(plan), plan)
    is_close = (data.seconds or 0) <= TRUSTED_GAIN * (chosen.seconds or 0)
    favourite = data if is_close and not graph.mixed_by(split) else chosen
    return [plans.pop(_likeness(favourite)), *plans.values()]


def _likeness(plan: Plan) -> object:
    return plan.mesh, plan.operators, plan.parameters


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

    def step(self) -> float:
        """Its seconds on the slowest rank."""
        mesh, began = self.runtime.mesh, time.perf_counter()
        self._optimizer.zero_grad()
        _loss(self.runtime.forward(self._inputs)).backward()
        self._optimizer.step()
        devices.synchronize(mesh.device)
        return mesh.lanes.slowest(time.perf_counter() - began, WHAT)
