"""A model's parameters, cut into the parts that a plan gives this rank."""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

from ascwfbp.parallel import groups, moving
from ascwfbp.parallel.mesh import Mesh
from ascwfbp.parallel.replacing import adopt
from ascwfbp.profiler.graph.slots import Slot, replaced
from ascwfbp.solver.layout.moves import BROADCAST, Labels, share
from ascwfbp.solver.layout.plan import Axes, Plan
from ascwfbp.spread.marks import Kind, Mark
from ascwfbp.spread.torch_private import local_part


@dataclass(frozen=True, eq=False)
class Part:
    """`leaf` shares the parameter's memory, and gathers one backward's gradient for it."""

    slot: Slot
    axes: Axes
    stages: list[int]
    leaf: torch.Tensor

    @property
    def labels(self) -> Labels:
        return tuple(max(axis, BROADCAST) for axis in self.axes)


class Weights(abc.ABC):
    """What a rank holds of the parameters, under any plan."""

    def __init__(self, model: torch.nn.Module, mesh: Mesh, is_split: bool) -> None:
        self._model, self._mesh, self.is_split = model, mesh, is_split
        self._meshes = groups.stage_meshes(mesh) if is_split else None
        self.slots: list[Slot] = []
        self.parts: dict[str, Part] = {}

    @abc.abstractmethod
    def for_methods(self, blocks: Iterable[str]) -> contextlib.AbstractContextManager[None]:
        """A collective. Inside, the model's own code runs without gradients, on whole weights.

        Those of these blocks are gathered whenever they run.
        """

    @abc.abstractmethod
    def whole(self, part: Part) -> torch.Tensor:
        """A collective. The parameter's value, on the CPU."""

    @abc.abstractmethod
    def _own_part(self, part: Part, value: torch.Tensor) -> torch.Tensor: ...

    def cut_up(self, state: dict[str, Any], prefix: str) -> None:
        """Turn a plain model's state dict into one that this model can load."""
        for name, part in self.parts.items():
            value = state.get(prefix + name)
            is_plain = isinstance(value, torch.Tensor) and not isinstance(value, DTensor)
            if is_plain and state[prefix + name].shape == part.slot.get().shape:
                state[prefix + name] = self._cut(part, state[prefix + name].detach())

    def meet_to_gather(self) -> None:
        """Raises if another rank is in another call. Nothing is sent if each holds every weight."""
        if self.is_split:
            fix = "Call full_state_dict() or save_pretrained() on every rank."
            self._mesh.lockstep.check({"the call": "full_state_dict()"}, {}, fix)

    def marks(self) -> list[Mark]:
        mesh, found = self._mesh, []
        for part in dict.fromkeys(self.parts.values()):
            kind = Kind.PART if mesh.stages > 1 else Kind.DTENSOR if self.is_split else Kind.COPY
            copies = len(part.stages) * mesh.size * share(mesh.sizes, part.labels)
            found.append(Mark(part.slot.get(), kind, copies, mesh.lockstep))
        return found

    def _cut(self, part: Part, value: torch.Tensor) -> torch.Tensor:
        if self._meshes is None:
            return value
        mesh = self._mesh
        whole: torch.Tensor = DTensor.from_local(
            self._own_part(part, value).to(
                mesh.device, copy=True, memory_format=torch.contiguous_format
            ),
            self._meshes[mesh.stage if mesh.stage in part.stages else part.stages[0]],
            [Shard(label) if label >= 0 else Replicate() for label in part.labels],
            shape=value.shape,
            stride=torch.empty(value.shape, device="meta").stride(),
        )
        return whole


class Placed(Weights):
    """torch cannot mix DTensors and plain tensors, so parameters are plain only if all can be."""

    def __init__(
        self,
        model: torch.nn.Module,
        values: Iterable[tuple[Slot, torch.Tensor]],
        plan: Plan,
        holders: dict[str, list[int]],
        mesh: Mesh,
    ) -> None:
        stored = {choice.name: choice.axes for choice in plan.parameters}
        cut = mesh.size > 1 and any(max(axes) >= 0 for axes in stored.values())
        super().__init__(model, mesh, cut or plan.stages > 1)
        for slot, value in values:
            self.slots.append(slot)
            if slot.is_parameter:
                leaf = torch.nn.Parameter(value.new_empty(0), requires_grad=False)
                part = Part(slot, stored[slot.name], holders[slot.name], leaf)
                self.parts.update(dict.fromkeys(slot.names, part))
                adopt(slot, self._cut(part, value), functools.partial(self._cut, part))
            else:
                adopt(slot, value)
        self.held = [p for p in dict.fromkeys(self.parts.values()) if mesh.stage in p.stages]
        self._leaves = {part.slot: part.leaf for part in self.held}
        self.state()

    def state(self) -> list[torch.Tensor]:
        """What a program reads, for each slot. Leaves follow their parameters' changes."""
        state = []
        for slot in self.slots:
            tensor = slot.get()
            if (leaf := self._leaves.get(slot)) is not None:
                if leaf.data_ptr() != local_part(tensor).data_ptr():
                    leaf.data = local_part(tensor).detach()
                if leaf.requires_grad != tensor.requires_grad:
                    leaf.requires_grad_(tensor.requires_grad)
                tensor = leaf
            state.append(tensor)
        return state

    @contextlib.contextmanager
    def for_methods(self, blocks: Iterable[str]) -> Iterator[None]:
        left = [slot for slot in self.slots if slot.is_parameter]
        with contextlib.ExitStack() as stack:
            for name in blocks:
                own = [slot for slot in left if slot.name.startswith(f"{name}.")]
                left = [slot for slot in left if slot not in own]
                stack.enter_context(self._gathering(self._model.get_submodule(name), own))
            stack.enter_context(self._whole_for_now(left))
            yield

    @contextlib.contextmanager
    def _gathering(self, block: torch.nn.Module, slots: list[Slot]) -> Iterator[None]:
        with (
            contextlib.ExitStack() as run,
            block.register_forward_pre_hook(
                lambda *_: run.enter_context(self._whole_for_now(slots))
            ),
            block.register_forward_hook(lambda *_: run.close()),
        ):
            yield

    def _whole_for_now(self, slots: list[Slot]) -> contextlib.AbstractContextManager[None]:
        values = [self.whole(self.parts[slot.name]).to(self._mesh.device) for slot in slots]
        return replaced(slots, values)

    @torch.no_grad()
    def whole(self, part: Part) -> torch.Tensor:
        mesh, parameter = self._mesh, part.slot.get()
        what = f"Gathering {part.slot.name!r}"
        if mesh.stage == part.stages[0]:
            everywhere = (BROADCAST,) * len(mesh.sizes)
            steps = moving.actions(mesh, what, parameter.shape, part.labels, everywhere)
            value = moving.run(steps, local_part(parameter)).to("cpu", copy=True)
        else:
            value = torch.empty(parameter.shape, dtype=parameter.dtype, device="cpu")
        if mesh.stages > 1:
            mesh.lanes.broadcast_into(value, part.stages[0] * mesh.size, what)
        return value

    def _own_part(self, part: Part, value: torch.Tensor) -> torch.Tensor:
        return value[self._mesh.box(value.shape, part.labels)]
