"""A model under torch's FSDP2, whose gathered weights the script never sees."""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.utils.checkpoint import checkpoint

from ascwfbp.parallel import shard_lanes, torch_private
from ascwfbp.parallel.mesh import Mesh
from ascwfbp.parallel.replacing import adopt, succeed
from ascwfbp.parallel.weights import Part, Weights
from ascwfbp.profiler.graph.slots import Slot
from ascwfbp.profiler.graph.torch_private import flatten, unflatten
from ascwfbp.solver.layout.graph import Graph
from ascwfbp.solver.layout.plan import Block, Plan
from ascwfbp.spread.torch_private import local_part


class Shards(Weights):
    """Every parameter is cut along its first dimension, as by `chunk`, so sizes need not divide."""

    def __init__(
        self,
        model: nn.Module,
        slots: list[Slot],
        values: Iterable[tuple[Slot, Tensor]],
        graph: Graph,
        plan: Plan,
        mesh: Mesh,
    ) -> None:
        super().__init__(model, mesh, is_split=True)
        self.slots = slots
        self._blocks = {block.name: block for block in (Block("", True), *(plan.blocks or ()))}
        self._members: dict[str, list[Slot]] = {name: [] for name in self._blocks}
        for slot in filter(lambda slot: slot.is_parameter, slots):
            self._members[graph.block_of(slot.name)].append(slot)
            self.parts.update(dict.fromkeys(slot.names, Part(slot, (0,), [0], torch.empty(0))))
        self._units: dict[str, Any] = {name: model.get_submodule(name) for name in self._blocks}
        self._classes = list(map(type, self._units.values()))
        self._gatherers = {name: shard_lanes.Gatherer(mesh.lanes, name) for name in self._blocks}
        self.sums = shard_lanes.Sums(mesh.lanes)
        self._scatterers = {name: shard_lanes.Scatterer(self.sums) for name in self._blocks}
        self.parameters: list[Tensor] = []
        self._gathered: list[tuple[Slot, Tensor]] = []
        self._order: list[str] = []
        self._is_bypassed = False
        self._take(values, graph)
        self._connect()
        torch_private.finish_sharding(model)
        self._places = {part.slot: _place(part.slot) for part in self.parts.values()}

    def rest(self) -> None:
        """Free all gathered weights, which the optimizer may since have outdated."""
        self.show_gathered()
        for name, unit in self._units.items():
            if self._gatherers[name].is_open:  # For a block that did not run after all.
                unit.unshard()
            unit.reshard()
            self._scatterers[name].parameters = [slot.get() for slot in self._members[name]]
        for slot, place in self._places.items():
            if _place(slot) != place:  # FSDP2 would go on gathering the old values.
                raise ValueError(
                    f"{slot.name!r} has been given new memory since parallelize(). Set its type "
                    "and device first, and change its values in place, as with copy_()."
                )
        self.parameters = [slot.get() for slots in self._members.values() for slot in slots]

    def run(self, call: Callable[[], Any]) -> tuple[Any, str]:
        """At rest. Returns the call's result, and a digest of the order in which blocks ran."""
        self._order = []
        with self._running():
            result = call()
        if not torch.is_grad_enabled() or any(g.is_open for g in self._gatherers.values()):
            self.rest()
        slots = (slot for slots in self._members.values() for slot in slots)
        for slot, parameter in zip(slots, self.parameters, strict=True):
            if slot.get() is not parameter:  # Or `model.zero_grad()` would miss the real ones.
                self._gathered.append((slot, slot.get()))
                slot.put(parameter)
        return result, str(zlib.crc32(" ".join(self._order).encode()))

    def show_gathered(self) -> None:
        """Put back what a forward has left gathered, for its backward."""
        while self._gathered:
            slot, parameter = self._gathered.pop()
            if parameter.untyped_storage().nbytes():  # `state_dict()` frees them.
                slot.put(parameter)

    def abandon(self) -> None:
        """After a forward or a backward that raised."""
        with contextlib.suppress(RuntimeError):  # If the lanes have failed, that error is told.
            self.show_gathered()
            self.sums.finish()
            torch_private.reset_sharding(self._model)
            self.rest()

    @contextlib.contextmanager
    def bypassed(self) -> Iterator[None]:
        """At rest. Inside, the model is a plain one, for a capture."""
        self._is_bypassed, sharded = True, list(map(type, self._units.values()))
        for unit, kind in zip(self._units.values(), self._classes, strict=True):
            unit.__class__ = kind  # FSDP2's class is torch's, whose attributes are not watched.
        try:
            yield
        finally:
            self._is_bypassed = False
            for unit, kind in zip(self._units.values(), sharded, strict=True):
                unit.__class__ = kind

    @contextlib.contextmanager
    def for_methods(self, blocks: Iterable[str]) -> Iterator[None]:
        self.rest()
        with self._running():
            yield
        self.rest()

    @torch.no_grad()
    def whole(self, part: Part) -> Tensor:
        parameter, lanes = part.slot.get(), self._mesh.lanes
        mine, rows = local_part(parameter), -(-len(parameter) // lanes.size)
        padded = mine.new_zeros((lanes.size * rows, *parameter.shape[1:]))
        padded[lanes.rank * rows :][: len(mine)] = mine
        work = lanes.all_gather(shard_lanes.GATHERING, padded.view(-1))
        lanes.wait(work, f"Gathering {part.slot.name!r}")
        return padded[: len(parameter)].to("cpu", copy=True)

    def _own_part(self, part: Part, value: Tensor) -> Tensor:
        lanes = self._mesh.lanes
        rows = -(-len(value) // lanes.size)
        return value[lanes.rank * rows :][:rows]

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """FSDP2 reuses its buffers, which training could not write to if inference made them."""
        records = torch.is_grad_enabled()
        try:
            with torch.inference_mode(False), torch.set_grad_enabled(records):
                yield
        except Exception:
            self.abandon()
            raise

    def _take(self, values: Iterable[tuple[Slot, Tensor]], graph: Graph) -> None:
        """A block is cut as soon as it has its values, so that no rank needs room for all."""
        originals: dict[Slot, Tensor] = {}
        for slot, value in values:
            if slot.is_parameter:
                originals[slot] = slot.get()
                slot.put(value.contiguous(), originals[slot].requires_grad)
            else:
                adopt(slot, value)
            name = graph.block_of(slot.name)
            if name and slot is self._members[name][-1]:
                self._shard(self._blocks[name], originals)
            if slot is self.slots[-1]:
                self._shard(self._blocks[""], originals)

    def _shard(self, block: Block, originals: dict[Slot, Tensor]) -> None:
        module, meshes = self._units[block.name], self._meshes or []
        module.register_forward_hook(self._unless_bypassed(_without_views))
        module.register_forward_pre_hook(self._unless_bypassed(self._note, block.name))
        if block.recomputes:
            module.forward = functools.partial(self._recomputed, module.forward)
        with torch_private.changing_new_hooks(module, self._unless_bypassed):
            fully_shard(module, mesh=meshes[0], reshard_after_forward=not block.keeps)
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
        module.set_unshard_in_backward(type(module).forward is not nn.Embedding.forward)
        for slot in self._members[block.name]:
            succeed(
                originals.pop(slot), slot.get(), functools.partial(self._cut, self.parts[slot.name])
            )

    def _connect(self) -> None:
        """On a GPU, FSDP2's own streams overlap its collectives."""
        mesh, units = self._mesh, list(self._units.items())
        mesh.lanes.open_up_to(mesh.device, len(shard_lanes.LANES), None, two_way=True)
        for module in self._model.modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                module.sparse = False
        if hasattr(self._model, "generate"):
            register_fsdp_forward_method(self._model, "generate")
        for at, (name, unit) in enumerate(units if mesh.device.type == "cpu" else ()):
            unit.set_custom_all_gather(self._gatherers[name])
            unit.set_custom_reduce_scatter(self._scatterers[name])
            unit.set_modules_to_forward_prefetch([next for _, next in units[at + 1 : at + 2]])

    def _unless_bypassed(self, hook: Callable[..., Any], *first: Any) -> Callable[..., Any]:
        return lambda *arguments: None if self._is_bypassed else hook(*first, *arguments)

    def _note(self, name: str, *_: object) -> None:
        self._order.append(name)

    def _recomputed(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_bypassed or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)


def _place(slot: Slot) -> int:
    return local_part(slot.get()).untyped_storage().data_ptr()


def _without_views(module: nn.Module, inputs: Any, result: Any) -> Any:
    """A view of a weight would be freed, and a change to any view would drop FSDP2's hook."""
    leaves, structure = flatten(result)
    copies = [x.clone() if torch_private.is_view_or_parameter(x) else x for x in leaves]
    return unflatten(copies, structure)
