"""The groups of one step whose new weights are not in the parameters yet."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import nn

from ascwfbp.base.errors import CommunicationError
from ascwfbp.compat import torch_private
from ascwfbp.compat.grad_attribute import unwatched
from ascwfbp.reducer import Round
from ascwfbp.updates import tripwire
from ascwfbp.updates.uses import Hook


@dataclass(frozen=True)
class Unit:
    """The parameters that one transfer completes. They get their new weights together."""

    indices: list[int]  # Of their entries in the buffers.
    parameters: list[torch.Tensor]
    transfers: list[int]  # All that carry a slice of them.
    guards: list[nn.Module] | None  # None if `step()` must finish it.

    def used(self, flags: list[bool]) -> list[tuple[int, torch.Tensor]]:
        """Each parameter for which a rank had a gradient, with its index."""
        return [(i, p) for i, p in zip(self.indices, self.parameters, strict=True) if flags[i]]


class Source(Protocol):
    """Where the new weights come from."""

    def has_arrived(self, number: int) -> bool: ...

    def collect(self, number: int) -> None:
        """Wait for a transfer. It changes no parameter."""

    def apply(self, unit: Unit) -> None: ...


class Pending:
    """Every transfer has been issued, so finishing asks nothing more of the other ranks' scripts.

    After a failure, the parameters that missed the step raise when read, until overwritten.

    On NCCL a forward's units wait on the stream alone, and the host stops at the last of them.
    Until then they count as missed if anything fails, since they may have been made from garbage.
    """

    def __init__(self, units: list[Unit], source: Source, sent: Round) -> None:
        self.failure = ""
        self._lock, self._pid = threading.RLock(), os.getpid()
        self._source, self._step, self._lanes = source, sent.what, sent.lanes
        self._left, self._count = dict(enumerate(units)), len(units)
        self._unconfirmed: dict[int, Unit] = {}
        self._hooks: dict[int, Hook] = {}
        self._encoders: list[Hook] = []
        for number, unit in self._left.items():
            tripwire.arm(unit.parameters, functools.partial(self._trip, number))
            if unit.guards:
                self._hooks[number] = Hook(
                    unit.guards, functools.partial(self.settle, [number], True)
                )

    def watch_encoders(self, encoders: list[nn.Module]) -> None:
        """In evaluation, torch's encoder pads its output otherwise if a weight is a subclass."""
        for encoder in encoders if self._left else ():
            self._encoders.append(Hook([encoder], functools.partial(_before_encoder, encoder)))

    def settle_due(self, kept: set[torch.Tensor]) -> None:
        units = self._left.items()
        self.settle([n for n, u in units if u.guards is None or (kept and kept & {*u.parameters})])
        self._withhold()

    def flush(self) -> None:
        if not self.failure:
            self.settle(list(self._left))
        elif any(tripwire.is_armed(p) for unit in self._left.values() for p in unit.parameters):
            raise RuntimeError(self.failure)

    def settle(self, numbers: list[int], in_forward: bool = False) -> None:
        """Finish these units, and while their transfers are on their way, others that have come."""
        if not numbers:
            return
        if os.getpid() != self._pid:
            raise RuntimeError(
                "This process was forked while an update was pending, and cannot finish it. Call "
                "optimizer.flush() before starting a process that reads the weights."
            )
        with self._lock, torch_private.plain_execution(), unwatched():
            if self.failure:
                raise RuntimeError(self.failure)
            try:
                if self._lanes.streams_can_wait:  # Then one stop of the host serves them all.
                    for number in filter(self._left.__contains__, numbers):
                        self._collect(number)
                for number in numbers:
                    for other in list(self._left):
                        if number not in self._left or self._has_arrived(number):
                            break
                        if self._has_arrived(other):
                            self._finish(other, in_forward)
                    if number in self._left:
                        self._finish(number, in_forward)
                if not self._left:
                    self._confirm()
                    self._unhook()
            except BaseException as error:
                self.fail(error)
                raise

    def fail(self, error: BaseException) -> None:
        self._unhook()
        for number, unit in self._unconfirmed.items():
            self._left[number] = unit
            tripwire.arm(unit.parameters, functools.partial(self._trip, number))
        self._unconfirmed = {}
        self._withhold()
        missed = sum(len(unit.parameters) for unit in self._left.values())
        self.failure = (
            f"{self._step} was cut short, and {missed} parameter(s) missed its update, so the "
            "model is a mix of two steps that cannot be saved or used. Load the last checkpoint "
            f"into the model and the optimizer. The cause was {type(error).__name__}: {error}"
        )

    def spare_weights(self) -> None:
        """After a failure inside `step()`. If no weight has changed, the model is still whole."""
        if len(self._left) == self._count:
            for unit in self._left.values():
                tripwire.disarm(unit.parameters)
            self.failure = (
                f"{self._step} was cut short. The weights are those of the step before, but this "
                "rank's part of the optimizer's state is not. Load the last checkpoint."
            )

    def _unhook(self) -> None:
        for hook in (*self._hooks.values(), *self._encoders):
            hook.remove()
        self._hooks, self._encoders = {}, []

    def _withhold(self) -> None:
        with self._lock:
            if self._left:
                tripwire.withhold(p for unit in self._left.values() for p in unit.parameters)

    def _has_arrived(self, number: int) -> bool:
        return all(map(self._source.has_arrived, self._left[number].transfers))

    def _collect(self, number: int) -> None:
        for transfer in self._left[number].transfers:
            self._source.collect(transfer)

    def _confirm(self) -> None:
        self._lanes.confirm()
        self._unconfirmed = {}

    def _finish(self, number: int, in_forward: bool) -> None:
        unit = self._left[number]
        self._collect(number)
        if not in_forward:
            self._confirm()
        tripwire.disarm(unit.parameters)
        try:
            self._source.apply(unit)
        except BaseException:
            tripwire.arm(unit.parameters, functools.partial(self._trip, number))
            raise
        del self._left[number]
        if in_forward and self._lanes.streams_can_wait:
            self._unconfirmed[number] = unit
        if number in self._hooks:
            self._hooks.pop(number).remove()

    def _trip(self, number: int, parameter: torch.Tensor, overwritten: bool) -> None:
        if not overwritten:
            self.settle([number])
            return
        if not self.failure:
            # A restore may be the first to meet the fault that caused it. Later reads still raise.
            with contextlib.suppress(CommunicationError):
                self.settle([number])
        tripwire.disarm([parameter])


def _before_encoder(encoder: nn.Module) -> None:
    if not encoder.training:
        tripwire.settle(encoder.parameters())
