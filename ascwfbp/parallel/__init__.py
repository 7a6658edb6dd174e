"""Runs a model under a hybrid parallel layout."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

import torch

from ascwfbp.compat.versions import require_torch
from ascwfbp.engine.config import DEFAULT_TIMEOUT, check_timeout
from ascwfbp.lanes import Lanes
from ascwfbp.lanes.agreement import require_same
from ascwfbp.lanes.world import find_world
from ascwfbp.parallel.filling import Init
from ascwfbp.parallel.mesh import Mesh
from ascwfbp.parallel.planning import Given, Request, find_plan
from ascwfbp.parallel.starting import Start
from ascwfbp.profiler.graph import LEAST_TORCH, Inputs, capture, device_of
from ascwfbp.profiler.graph.slots import Slot, find_slots
from ascwfbp.solver import check_strategy
from ascwfbp.solver.wire import check_wire

if TYPE_CHECKING:
    from ascwfbp.parallel.model import Parallel

__all__ = ["parallelize"]

_taken: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()


def parallelize(
    model: torch.nn.Module,
    example_inputs: Any,
    *,
    plan: Given = None,
    memory: float | None = None,
    pipeline: bool = False,
    split_batch: bool = False,
    profile: bool = True,
    init: Init | None = None,
    schedule: str = "optimal",
    wire: str = "exact",
    interface: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Parallel:
    """Spread a model over the job's ranks. Use the result, with a plain optimizer.

    Args:
        example_inputs: One input, a tuple of positional ones, or a dict of keyword ones.
        plan: A `Plan`, its path, or a maker such as `ascwfbp.solver.layout.expert_plan`.
        memory: The bytes that a device may use.
        pipeline: Consider pipelined plans, which train through `step(inputs, loss_fn)`.
        split_batch: Each rank passes its own batch and gets its own outputs, as with DDP.
        profile: Measure the links and devices. Otherwise plans are ranked by amounts alone.
        init: Fills the own tensors of one module, for a model that is built on the meta device.
        schedule, wire, interface, timeout: As for `ascwfbp.Optimizer`. `wire` is for the sums of
            gradients that the plan leaves to a schedule.
    """
    require_torch("ascwfbp.parallelize", LEAST_TORCH)
    # These import names that an older torch lacks.
    from ascwfbp.parallel import race
    from ascwfbp.parallel.groups import start_distributed
    from ascwfbp.parallel.model import Parallel
    from ascwfbp.parallel.replacing import adopt
    from ascwfbp.parallel.runtime import Runtime
    from ascwfbp.parallel.sharded import ShardedRuntime
    from ascwfbp.parallel.shards import Shards

    request = Request(plan, memory, pipeline, split_batch, profile)
    check_strategy(schedule)
    check_wire(wire)
    check_timeout(timeout)
    if isinstance(model, Parallel) or model in _taken:
        raise ValueError("This model is parallel already. Use what parallelize() returned.")
    world, inputs = find_world(), Inputs.read(example_inputs)
    captured = capture(model, inputs, world.size if split_batch else 1)
    slots, device = find_slots(model), device_of(model, inputs)
    lanes = Lanes(world, timeout, interface) if world.size > 1 else None
    try:
        if lanes is not None:
            facts = {**request.shared(), "option schedule": schedule, **_describe(slots, inputs)}
            facts |= {"option wire": wire, "the graph": captured.graph.fingerprint}
            require_same(lanes, facts, "Give every rank the same model, example and options.")
        floats = (p.dtype for p in model.parameters() if p.is_floating_point())
        planned = find_plan(request, captured, lanes, device, next(floats, torch.float32))
        start = Start(slots, lanes)
        values = start.values(model, init, device)
        if lanes is None:
            for slot, value in values:
                adopt(slot, value)
            return Parallel(model, planned, start, None)
        start_distributed(lanes, device)
        planned = race.fastest(planned, model, (inputs, captured), lanes, device)
        mesh = Mesh(planned.plan, lanes, device)
        runtime: Runtime | ShardedRuntime
        if planned.plan.blocks is None:
            runtime = Runtime(model, (inputs, captured), values, planned.plan, mesh, schedule, wire)
        else:
            shards = Shards(model, slots, values, captured.graph, planned.plan, mesh)
            runtime = ShardedRuntime(model, shards, mesh, split_batch)
        parallel = Parallel(model, planned, start, runtime)
    except BaseException:
        if lanes is not None:
            lanes.close()
        raise
    _taken.add(model)
    return parallel


def _describe(slots: list[Slot], inputs: Inputs) -> dict[str, str]:
    facts = {"the example's shape": str([list(tensor.shape) for tensor in inputs.tensors])}
    for slot in slots:
        tensor = slot.get()
        frozen = ", frozen" if slot.is_parameter and not tensor.requires_grad else ""
        facts[f"tensor {slot.name!r}"] = f"{tensor.dtype} {list(tensor.shape)}{frozen}"
    return facts
