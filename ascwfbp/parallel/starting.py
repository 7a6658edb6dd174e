"""Gives every rank rank 0's weights, one module at a time, so that none needs room for all."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ascwfbp.lanes import Lanes
from ascwfbp.parallel.randomness import Randomness, new_seed
from ascwfbp.profiler.graph.slots import Slot, find_slots, replaced

Init = Callable[[torch.nn.Module], object]


def starting_values(
    slots: Sequence[Slot], init: Init, lanes: Lanes | None, device: torch.device
) -> Iterator[tuple[Slot, torch.Tensor]]:
    """Each slot's whole value. `init` fills what rank 0 has on the meta device."""
    some_are_meta = on_first_rank(lanes, lambda: any(slot.get().is_meta for slot in slots))
    randomness = Randomness(new_seed(), device)
    for _, group in itertools.groupby(slots, lambda slot: slot.module):
        own = list(group)
        values = [slot.get().detach() for slot in own]
        if some_are_meta:
            with randomness.drawing() as reseed:
                reseed(0)
                on_first_rank(lanes, functools.partial(_initialize, own, values, init, device))
        for slot, value in zip(own, values, strict=True):
            value = torch.empty_like(value, device=device) if value.is_meta else value.to(device)
            if lanes is not None:
                send(lanes, value, 0, f"Sharing {slot.name!r}")
            yield slot, value


def default_init(model: torch.nn.Module) -> Init:
    """Hugging Face's models have one method for all their modules, and torch's each have one."""
    init: Init = getattr(model, "_init_weights", _reset)
    return init


def send(lanes: Lanes, tensor: torch.Tensor, root: int, what: str) -> None:
    """Overwrite a tensor with the root's."""
    if tensor.numel():
        staged = tensor.cpu().contiguous()
        lanes.broadcast_into(staged.view(-1).view(torch.uint8), root, what)
        tensor.copy_(staged)


def on_first_rank(lanes: Lanes | None, work: Callable[[], Any]) -> Any:
    """Rank 0's result, which must suit JSON, on every rank. If it fails, all raise."""
    if lanes is None:
        return work()
    failure, answer = None, {}
    if lanes.rank == 0:
        try:
            answer = {"result": work()}
        except Exception as error:
            failure, answer = error, {"error": str(error)}
    answer = json.loads(lanes.broadcast(json.dumps(answer).encode(), 0, "Waiting for rank 0"))
    if "error" in answer:
        raise failure or ValueError(f"On rank 0: {answer['error']}")
    return answer["result"]


def _reset(module: torch.nn.Module) -> None:
    for name in ("reset_parameters", "_reset_parameters"):  # The second is attention's.
        if hasattr(module, name):
            getattr(module, name)()
            return


@torch.no_grad()
def _initialize(
    slots: list[Slot], values: list[torch.Tensor], init: Init, device: torch.device
) -> None:
    """`init` also reaches this module's other tensors and its children's, so those are hidden."""
    if not any(value.is_meta for value in values):
        return
    blank = [_blank(value, device) for value in values]
    with replaced(slots, blank), _hidden(slots):
        init(slots[0].module)
        filled = [slot.get().detach() for slot in slots]
    for at, (slot, tensor) in enumerate(zip(slots, filled, strict=True)):
        if not values[at].is_meta:
            continue
        if tensor.is_meta or (tensor.is_floating_point() and bool(tensor.isnan().any())):
            raise ValueError(
                f"{slot.name!r} is on the meta device, and nothing gave it a value. Pass init=, a "
                f"function that fills the tensors of a module such as {type(slot.module).__name__}."
            )
        values[at] = tensor.to(device)


def _blank(value: torch.Tensor, device: torch.device) -> torch.Tensor:
    return torch.full_like(value, torch.nan if value.is_floating_point() else 0, device=device)


def _hidden(slots: list[Slot]) -> Any:
    own = {id(slot.get()) for slot in slots}
    others = [slot for slot in find_slots(slots[0].module) if id(slot.get()) not in own]
    shapes = [(slot.get().shape, slot.get().dtype) for slot in others]
    return replaced(others, [torch.empty(s, dtype=dtype, device="meta") for s, dtype in shapes])
