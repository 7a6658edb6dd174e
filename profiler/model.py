"""Times a model's training step on one device, with no communication."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ascwfbp.compat.devices import Clock, Mark, is_gpu
from ascwfbp.profiler.codecs import Sample
from ascwfbp.profiler.rows import Touches, is_table
from ascwfbp.profiler.shares import Shares, likely_tied
from ascwfbp.profiler.walks import leaves_in
from ascwfbp.solver import Gradient, Workload
from ascwfbp.wire import has_kernels

WARM_UP_STEPS = 2
USE_PASSES = 3

Forward = Callable[[], torch.Tensor]


@dataclass(frozen=True)
class Timing:
    workload: Workload
    device: torch.device
    unused: tuple[str, ...]  # Got no gradient. They travel as zeros, so they are ready at once.
    sparse: tuple[str, ...]  # Left out of the workload, as no schedule carries them.


def time_model(
    model: nn.Module, forward: Forward, optimizer: torch.optim.Optimizer | None, steps: int
) -> Timing:
    """The median of `steps` steps. `forward` returns the loss. The default update is plain SGD."""
    forward().backward()  # Before the parameters are listed: lazy layers have none until now.
    names = {p: name for name, p in model.named_parameters() if p.requires_grad}
    if all(p.grad is None for p in names):
        raise ValueError("the loss depends on none of the model's trainable parameters")
    sparse = {p: names.pop(p) for p in list(names) if p.grad is not None and p.grad.is_sparse}
    everything = [*names, *sparse]
    optimizer = optimizer or torch.optim.SGD(everything, lr=0.0)
    clock = Clock(max(everything, key=torch.numel).device)
    if clock.device.type != "cpu" and not is_gpu(clock.device):
        raise ValueError(f"the model is on {clock.device}, and only cpu and cuda can be timed")

    ready: dict[str, Mark] = {}
    hooks = [
        p.register_post_accumulate_grad_hook(lambda p: ready.__setitem__(names[p], clock.now()))
        for p in names
    ]
    sample = Sample(sum(p.nbytes for p in names))
    phases, arrivals, touches = [], [], Touches({name: p for p, name in names.items()})
    try:
        for step in range(-WARM_UP_STEPS, steps):
            model.zero_grad()
            ready.clear()
            began, loss = clock.now(), forward()
            ends = {"forward": clock.now()}
            loss.backward()
            ends["backward"] = clock.now()
            optimizer.step()
            ends["update"] = clock.now()
            if step >= 0:
                phases.append(_since(clock, began, ends))
                arrivals.append(_since(clock, began, ready))
                for parameter, name in names.items():
                    touches.count(name, parameter.grad)
                    sample.take(name, parameter.grad)
    finally:
        for hook in hooks:
            hook.remove()

    ended, ready_at = _medians(phases), _medians(arrivals)
    shares = _medians([_first_uses(forward, names, clock) for _ in range(USE_PASSES)])
    start, end = ended["forward"], ended["backward"]
    touched = touches.sent_bytes()
    gradients = [
        Gradient(
            name,
            p.nbytes,
            min(ready_at.get(name, start), end),
            shares.get(name, 0) * start,
            touched.get(name),
        )
        for p, name in names.items()
    ]
    gradients.sort(key=lambda gradient: gradient.ready_seconds)
    tables = {name: p for p, name in names.items() if is_table(p) and name in ready_at}
    for name in likely_tied([gradient.name for gradient in gradients], tables):
        if name not in touched and (tie := _tie(model, forward, tables[name], clock)):
            share, rows_bytes = tie
            early = start + share * (end - start)
            gradients = [
                replace(g, touched_bytes=rows_bytes, early_seconds=min(early, g.ready_seconds))
                if g.name == name
                else g
                for g in gradients
            ]
    dtype = max(everything, key=torch.numel).dtype.to_real()
    codecs = tuple(sample.costs(clock.device, dtype, has_kernels()))
    workload = Workload(tuple(gradients), start, end - start, ended["update"] - end, codecs=codecs)
    unused = tuple(name for name in names.values() if name not in ready_at)
    return Timing(workload, clock.device, unused, tuple(sparse.values()))


def _tie(
    model: nn.Module, forward: Forward, table: torch.Tensor, clock: Clock
) -> tuple[float, int] | None:
    """How far into backward a table gets its head's share, and the bytes of the rows that follow.

    None unless it gets such a share, and then more.
    """
    caught: list[tuple[Mark, torch.Tensor]] = []
    shares = Shares(lambda _, share: caught.append((clock.now(), share.detach().clone())))
    rests, moments = Touches({"": table}), []
    shares.watch({"": table})
    try:
        for _ in range(USE_PASSES):
            model.zero_grad()
            loss, began = forward(), clock.now()
            loss.backward()
            ended = clock.now()
            if not caught or table.grad is None:
                return None
            mark, share = caught.pop()
            moments.append(clock.between(began, mark) / clock.between(began, ended))
            rests.count("", share.sub_(table.grad))
    finally:
        shares.watch({})
    rows_bytes = rests.sent_bytes().get("")
    return (statistics.median(moments), rows_bytes) if rows_bytes else None


def _since(clock: Clock, began: Mark, marks: dict[str, Mark]) -> dict[str, float]:
    return {name: clock.between(began, mark) for name, mark in marks.items()}


class _Uses(TorchFunctionMode):
    """Module hooks would miss a parameter that its parent uses directly, as attention does."""

    def __init__(self, names: dict[nn.Parameter, str], clock: Clock) -> None:
        super().__init__()
        self._unseen = {id(p): name for p, name in names.items()}
        self._clock = clock
        self.marks: dict[str, Mark] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        new = {id(tensor) for tensor in leaves_in((args, kwargs), torch.Tensor)}
        new &= self._unseen.keys()
        mark = self._clock.now() if new else None
        result = func(*args, **(kwargs or {}))
        if mark and leaves_in(result, torch.Tensor):  # Reading a dtype is no use.
            self.marks.update({self._unseen.pop(key): mark for key in new})
        return result


def _first_uses(forward: Forward, names: dict[nn.Parameter, str], clock: Clock) -> dict[str, float]:
    """As shares of forward, because watching every operation slows it down."""
    began = clock.now()
    with _Uses(names, clock) as uses:
        forward()
    whole = clock.between(began, clock.now())
    return {name: seconds / whole for name, seconds in _since(clock, began, uses.marks).items()}


def _medians(rows: list[dict[str, float]]) -> dict[str, float]:
    names = {name for row in rows for name in row}
    return {name: statistics.median(row[name] for row in rows if name in row) for name in names}
