"""What a forward does besides its result. A capture takes that back, and a real call does it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ascwfbp.profiler.graph import beforehand, places
from ascwfbp.profiler.graph.calls import Code
from ascwfbp.profiler.graph.python_state import PythonState, name_of
from ascwfbp.profiler.graph.slots import Slot


class Absent(torch.Tensor):
    """Stands where a forward has stored an activation, which no rank need hold whole."""

    place = "an attribute"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        place = next((each.place for each in args if isinstance(each, Absent)), cls.place)
        if func is torch.Tensor.__repr__:
            return f"<no value in {place}>"
        raise RuntimeError(
            f"The model's forward or a hook stores a tensor in {place}, where it has no value "
            "under a layout. Return it from the forward, or keep it in a buffer."
        )


class Effects:
    """`code` returns the tensors that were stored. A cache among them can be given its value."""

    def __init__(
        self, python: PythonState, code: Code, slots: Sequence[Slot], device: torch.device
    ) -> None:
        self._python, self._code, self._device = python, code, device
        self._buffers = {r: s for r, s in zip(code.state, slots, strict=True) if not s.is_parameter}
        known = beforehand.following_from(code, self._buffers) if code.outputs else set()
        self._caches = [ref for ref in code.outputs if ref in known]
        self.stores_activations = len(self._caches) < len(code.outputs)
        self.outdated_by = python.changed
        # Text, such as a Hugging Face model's `problem_type`, is a note that is made once.
        self.accumulate = not all(isinstance(value, str) for _, _, value in python.writes)

    def __bool__(self) -> bool:
        return bool(self._python.writes)

    def perform(self) -> str:
        """Once. Returns a place that has changed, so that the capture is good for no other call."""
        python, changed = self._python, ""
        if not python.writes:
            return ""
        buffers = {ref: slot.get() for ref, slot in self._buffers.items()}
        computed = beforehand.compute(self._code, self._caches, buffers, self._device)
        caches = dict(zip(self._caches, computed, strict=True))
        refs = dict(zip(map(id, python.stored), self._code.outputs, strict=True))

        def value_of(traced: torch.Tensor) -> torch.Tensor:
            if (ref := refs[id(traced)]) in caches:
                return caches[ref]
            absent = torch.empty(0, device="cpu").as_subclass(Absent)
            absent.place = name_of(place, key)
            return absent

        for place, key, written in python.writes:
            value = python.with_tensors(written, value_of)
            if not places.same(value, place.before.get(key, places.MISSING), _equal):
                place.put(key, value)
                changed = name_of(place, key)
        python.writes, python.stored = [], []
        return changed


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return isinstance(a, Absent) or (
        (a.dtype, a.device) == (b.dtype, b.device) and torch.equal(a, b)
    )
