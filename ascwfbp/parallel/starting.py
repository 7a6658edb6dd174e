"""Gives every rank rank 0's weights, one module at a time, so that none needs room for all."""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ascwfbp.compat.torch_private import version
from ascwfbp.lanes import Lanes
from ascwfbp.parallel import randomness
from ascwfbp.parallel.filling import Filler, Init
from ascwfbp.profiler.graph.slots import Slot
from ascwfbp.spread.checksums import checksum
from ascwfbp.spread.torch_private import local_part

_started = itertools.count()


class Start:
    """A value that may not be the constructor's is refused unless it is overwritten before use."""

    def __init__(self, slots: Sequence[Slot], lanes: Lanes | None) -> None:
        self._slots, self._lanes = slots, lanes
        self._doubtful: list[str] = []
        self._stamps: dict[Slot, object] = {}

    def values(
        self, model: torch.nn.Module, init: Init | None, device: torch.device
    ) -> Iterator[tuple[Slot, torch.Tensor]]:
        """Each slot's whole value, for the caller to put there. Rank 0 fills what is on meta."""
        slots, lanes, seeds = self._slots, self._lanes, _new_seeds()
        filler = None
        if on_first_rank(lanes, lambda: any(slot.get().is_meta for slot in slots)):
            filler = Filler(model, slots, init, device)
            with randomness.drawing(device):
                self._doubtful += on_first_rank(lanes, filler.set_by_constructors)
        for _, group in itertools.groupby(slots, lambda slot: slot.module):
            own = list(group)
            values = [slot.get().detach() for slot in own]
            if filler is not None:
                with randomness.drawing(device) as reseed:
                    reseed(seeds.getrandbits(62))
                    fill = functools.partial(filler.fill, own, values)
                    self._doubtful += on_first_rank(lanes, fill)
            for slot, value in zip(own, values, strict=True):
                value = (
                    torch.empty_like(value, device=device) if value.is_meta else value.to(device)
                )
                if lanes is not None:
                    lanes.broadcast_into(value, 0, f"Sharing {slot.name!r}")
                yield slot, value
        self._stamps = {slot: _stamp(slot) for slot in slots if slot.name in self._doubtful}

    def require_sure(self) -> None:
        """A collective, until it has passed once."""
        if not self._stamps:
            return
        mine = bytes(_stamp(slot) != stamp for slot, stamp in self._stamps.items())
        rows = self._lanes.gather(mine, "Checking the first values") if self._lanes else [mine]
        for slot, *written in zip(self._stamps, *rows, strict=True):
            if not any(written):
                raise ValueError(
                    f"{slot.name!r} was built on the meta device, which has lost the value that "
                    "the model's constructor gave it. Load a checkpoint first, or pass init=, a "
                    "function that fills the tensors of a module."
                )
        self._stamps = {}


def _new_seeds() -> random.Random:
    """They follow torch's generator without drawing from it, as the batches may need that."""
    return random.Random(f"{randomness.next_draw()} {next(_started)}")


def _stamp(slot: Slot) -> object:
    part = local_part(slot.get())
    return version(slot.get()), version(part), checksum(part)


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
    answer = lanes.share(answer, "Waiting for rank 0")
    if "error" in answer:
        raise failure or ValueError(f"On rank 0: {answer['error']}")
    return answer["result"]
