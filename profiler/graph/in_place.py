"""Removes in-place changes, since two layouts of a value cannot share memory.

Export's own functionalization would also remove `detach` and `no_grad`, and so change gradients.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

import torch

from ascwfbp.profiler.graph import parts
from ascwfbp.profiler.graph.calls import Call, Code, Ref
from ascwfbp.profiler.graph.rewriting import RESHAPES
from ascwfbp.profiler.graph.tracing import CaptureError

aten = torch.ops.aten
SAME_ORDER = f"{RESHAPES} alias detach to type_as contiguous dropout"


def make_functional(code: Code) -> dict[int, Ref]:
    """Only buffers still change in place afterwards, and only as a whole.

    Returns the last value of each input that has changed, by its position.
    """
    versions = _Versions(code)
    for number, call in enumerate(code.calls):
        versions.add(number, call)
    code.outputs = [versions.now(ref) for ref in code.outputs]
    last = {at: new for at, ref in enumerate(code.inputs) if (new := versions.now(ref)) != ref}
    code.calls = versions.calls
    _keep_old_values(code)
    return last


class _Versions:
    """A change makes a new value, which is written back through the views that led to it."""

    def __init__(self, code: Code) -> None:
        self.calls: list[Call] = []
        self._lasting = {*code.state, *code.constants}
        self._last_use = {ref: at for at, call in enumerate(code.calls) for ref in call.inputs}
        self._last_use.update(dict.fromkeys([*code.outputs, *code.inputs], len(code.calls)))
        self._current: dict[Ref, Ref] = {}
        self._emitted: Counter[object] = Counter()
        self._views: dict[Ref, Call] = {}
        self._renamed: dict[Ref, Ref] = {}  # The result of a change is the tensor that changed.
        self._aliases: dict[Ref, list[Ref]] = defaultdict(list)  # By root.
        self._stale: set[Ref] = set()

    def now(self, ref: Ref) -> Ref:
        ref = self._renamed.get(ref, ref)
        if ref in self._stale:
            view = self._views[ref]
            fresh = self._emit(self._reading_now(view), view.outputs)
            self._current.update(zip(view.outputs, fresh, strict=True))
            self._stale.difference_update(view.outputs)
        return self._current.get(ref, ref)

    def add(self, number: int, call: Call) -> None:
        if call.changed and (call.operator == "detach_" or torch.Tag.inplace_view in call.tags):
            call = replace(_out_of_place(call), is_view=True)
        if call.changed:
            self._change(number, call)
            return
        self.calls.append(self._reading_now(call))
        if call.is_view:
            self._views.update(dict.fromkeys(call.outputs, call))
            self._aliases[self._chain(call.outputs[0])[-1]] += call.outputs

    def _change(self, number: int, call: Call) -> None:
        chain = self._chain(call.changed[0])
        target, root = chain[0], chain[-1]
        if call.changed != call.inputs[:1] or len(call.outputs) != 1:
            raise CaptureError(
                f"{call.operator} in {call.module or 'the model'} changes tensors in a way that "
                "cannot be followed. Use a form that returns its result."
            )
        new, blocked = call.outputs[0], call.no_grad
        is_seen = any(self._last_use.get(r, 0) > number for r in (root, *self._aliases[root]))
        if target in self._lasting:
            self.calls.append(self._reading_now(call))
        else:
            twin = self._reading_now(_out_of_place(call))
            self.calls.append(replace(twin, in_place=call.function if target == root else None))
            new = self._behind_autograd(call, target, new) if blocked else new
        if not (is_seen or root in self._lasting):
            self._current[call.outputs[0]] = new
            return
        for child, parent in itertools.pairwise(chain):
            view = self._views[child]
            (new,) = self._emit(_written_back(view, self.now(parent), new), (parent,))
            if blocked := blocked or view.no_grad or view.operator == "detach":
                new = self._behind_autograd(call, parent, new)
        if root in self._lasting and target != root:
            store = replace(
                call, function=aten.copy_.default, args=(self.now(root), new), kwargs={}
            )
            (new,) = self._emit(replace(store, no_grad=True), (root,))
        self._stale.update(ref for ref in self._aliases[root] if ref in self._views)
        self._current[root], self._renamed[call.outputs[0]] = new, target
        self._aliases[root].append(call.outputs[0])

    def _behind_autograd(self, call: Call, old: Ref, new: Ref) -> Ref:
        arguments = (self.now(old), new)
        call = replace(call, function=parts.overwrite, args=arguments, kwargs={}, no_grad=False)
        return self._emit(call, (new,))[0]

    def _chain(self, ref: Ref) -> list[Ref]:
        """From a view to the tensor that owns its memory."""
        ref = self._renamed.get(ref, ref)
        return [ref, *self._chain(self._views[ref].inputs[0])] if ref in self._views else [ref]

    def _reading_now(self, call: Call) -> Call:
        return call.reading({ref: self.now(ref) for ref in call.inputs})

    def _emit(self, call: Call, like: tuple[Ref, ...]) -> tuple[Ref, ...]:
        """Add a call that the model did not make, under a name of its own."""
        name = f"{call.name} #{len(self.calls)}"
        outputs = tuple(replace(ref, name=f"{name}[{at}]") for at, ref in enumerate(like))
        module, target, number = call.key
        self._emitted[call.key] += 1
        key = module, f"{target} #{self._emitted[call.key]}", number
        self.calls.append(replace(call, name=name, outputs=outputs, key=key))
        return outputs


def _written_back(view: Call, parent: Ref, child: Ref) -> Call:
    function: Any = None
    if view.operator in ("slice", "select"):
        function = getattr(aten, f"{view.operator}_scatter").default
        args = (parent, child, *view.args[1:])
    elif view.operator in ("transpose", "t"):
        function, args = view.function, (child, *view.args[1:])
    elif view.operator == "permute":
        order = [dim % len(parent.shape) for dim in view["dims"]]
        function, args = view.function, (child, sorted(range(len(order)), key=order.__getitem__))
    elif view.operator in SAME_ORDER.split() and parent.dtype == child.dtype:
        function, args = aten.reshape.default, (child, parent.shape)
    if function is None:
        raise CaptureError(
            f"{view.module or 'The model'} changes the result of {view.operator} in place, and "
            "then uses the tensor that it is a view of. Assign to a slice, or clone it first."
        )
    return replace(view, function=function, args=args, kwargs={}, no_grad=False, returns_list=False)


def _out_of_place(call: Call) -> Call:
    name, _, overload = call.function.__name__.partition(".")
    twin = getattr(getattr(aten, name.removesuffix("_"), None), overload, call.function)
    result = call.outputs[0].dtype
    widens = any(torch.promote_types(ref.dtype, result) != result for ref in call.inputs)
    if twin is not call.function and name != "zero_" and (name == "copy_" or not widens):
        return replace(call, function=twin)

    def on_a_copy(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return call.function(tensor.clone(), *args, **kwargs)

    on_a_copy.__name__ = name
    vars(on_a_copy)["tags"] = call.tags
    return replace(call, function=on_a_copy)


def _keep_old_values(code: Code) -> None:
    """What reads a buffer before it is overwritten gets a copy, as backward may need it."""
    for buffer in dict.fromkeys(call.args[0] for call in code.calls if call.operator == "copy_"):
        uses = [at for at, call in enumerate(code.calls) if buffer in call.inputs]
        readers = list(itertools.takewhile(lambda at: not code.calls[at].changed, uses))
        if readers:
            old = replace(buffer, name=f"{buffer.name} before")
            for at in readers:
                code.calls[at] = code.calls[at].reading({buffer: old})
            clone, key = aten.clone.default, ("", old.name, 0)
            code.calls.insert(readers[0], Call(old.name, clone, (buffer,), {}, (old,), "", key=key))
