"""Takes a closed round to new weights, for `overlap=` and `shard=True`."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from ascwfbp import torch_private
from ascwfbp.errors import CommunicationError
from ascwfbp.profiler.recorder import Recorder
from ascwfbp.reducer import Buffers, Round
from ascwfbp.updates import shard_state
from ascwfbp.updates.pending import Pending, Unit
from ascwfbp.updates.shards import Shards, is_piece, refuse_pieces
from ascwfbp.updates.sources import GatheredWeights, SummedGradients
from ascwfbp.updates.stepper import Stepper
from ascwfbp.updates.uses import Uses


class Updater:
    """Without either option it has nothing to do, and every method returns at once."""

    def __init__(self, plain: type[Any], model: nn.Module | None) -> None:
        self._plain = plain
        self._uses = None if model is None else Uses(model)
        self._pending: Pending | None = None
        self._state_failure = ""
        self._units: WeakKeyDictionary[Buffers, tuple[object, list[Unit]]] = WeakKeyDictionary()
        self._shards: Shards | None = None
        self._whole_state: shard_state.State | None = None
        self._parameters: Mapping[str, torch.Tensor] | None = None

    def step(self, optimizer: torch.optim.Optimizer, sent: Round) -> None:
        """Update what is due now, and leave the rest to the modules that need it."""
        with torch_private.plain_execution():
            stepper = Stepper(optimizer, self._plain)
            if sent.buffers.sharded:
                self._update_shards(optimizer, sent, stepper)
            else:
                stepper.step((entry.parameter, entry.parameter) for entry in sent.sparse)
                source = SummedGradients(sent, stepper)
                self._pending = Pending(self._units_of(sent.buffers), source, sent.what)
        assert self._pending is not None
        self._pending.settle_due()

    def step_ended(self, recorder: Recorder | None, parameters: Mapping[str, torch.Tensor]) -> None:
        if self._uses is not None:
            if parameters is not self._parameters:
                self._uses.learn()
            else:
                self._uses.step_ended(recorder, parameters)
            self._parameters = parameters

    def flush(self) -> None:
        if (pending := self._pending) is not None:
            pending.flush()
            self._pending, self._state_failure = None, pending.failure or self._state_failure

    def before_saving(self, *_: object) -> None:
        self.flush()
        if self._state_failure:
            raise RuntimeError(self._state_failure)

    def before_loading(self, *_: object) -> None:
        pending, self._pending = self._pending, None
        if pending is not None and not pending.failure:
            # After a failure, its parameters raise until they are loaded too.
            with contextlib.suppress(CommunicationError):
                pending.flush()
        self._whole_state, self._state_failure = None, ""

    def consolidate(self, optimizer: torch.optim.Optimizer) -> None:
        self.before_saving()
        if self._shards is not None:
            with torch_private.plain_execution():
                self._whole_state = shard_state.consolidate(optimizer.state, self._shards)

    @contextlib.contextmanager
    def whole_state(self, optimizer: torch.optim.Optimizer) -> Iterator[None]:
        """Inside, the optimizer has the consolidated state, if there is one."""
        if self._whole_state is None:
            yield
            return
        sharded, optimizer.state = optimizer.state, defaultdict(dict, self._whole_state)
        try:
            yield
        finally:
            optimizer.state = sharded

    def close(self, optimizer: torch.optim.Optimizer) -> None:
        """Leave the plain optimizer its whole state, if that has been consolidated."""
        if self._uses is not None:
            self._uses.close()
        if self._whole_state is not None and any(map(is_piece, optimizer.state)):
            with self.whole_state(optimizer):
                saved = optimizer.state_dict()
            optimizer.load_state_dict(saved)
        if self._shards is not None and any(map(is_piece, optimizer.state)):
            refusal = optimizer.register_step_pre_hook(refuse_pieces)  # It would start afresh.
            optimizer.register_load_state_dict_post_hook(lambda _: refusal.remove())
        self._shards = self._whole_state = None

    def _update_shards(
        self, optimizer: torch.optim.Optimizer, sent: Round, stepper: Stepper
    ) -> None:
        buffers, state = sent.buffers, optimizer.state
        self._whole_state = None
        buffers.streams.use()
        if self._shards is None or self._shards.buffers is not buffers:
            shards = Shards(sent.lanes, buffers)
            if self._shards is not None:
                shard_state.hand_over(state, self._shards, shards)
            self._shards = shards
        shard_state.cut_up(state, self._shards)
        rest = [entry.parameter for entry in sent.sparse]
        if sent.delivered:  # The script may have changed, dropped or made gradients since.
            sent.used = [entry.parameter.grad is not None for entry in buffers.entries]
            inside = {id(entry.parameter) for entry in buffers.entries}
            rest = [p for g in optimizer.param_groups for p in g["params"] if id(p) not in inside]
        source = GatheredWeights(sent)
        self._pending = Pending(self._units_of(buffers)[::-1], source, sent.what)
        try:
            for number in reversed(range(len(buffers.groups))):  # The order that forward needs.
                self._shards.update(number, stepper, sent.used, sent.delivered)
                source.issue(number)
            stepper.step((parameter, parameter) for parameter in rest)
        except BaseException as error:
            self._pending.fail(error)
            sent.lanes.close(f"raised {type(error).__name__} in its part of the update")
            raise

    def _units_of(self, buffers: Buffers) -> list[Unit]:
        guards = self._uses.guards if self._uses else None
        if buffers not in self._units or self._units[buffers][0] is not guards:
            self._units[buffers] = guards, list(_units(buffers, guards or {}))
        return self._units[buffers][1]


def _units(buffers: Buffers, guards: dict[int, list[nn.Module]]) -> Iterator[Unit]:
    carriers: list[list[int]] = [[] for _ in buffers.entries]
    for number, group in enumerate(buffers.groups):
        for index in group.carries:
            carriers[index].append(number)
    for number, group in enumerate(buffers.groups):
        indices = [index for index in group.carries if carriers[index][-1] == number]
        parameters = [buffers.entries[index].parameter for index in indices]
        transfers = sorted({number}.union(*(carriers[index] for index in indices)))
        waits = all(buffers.groups[n].deferred for n in transfers)
        modules = None
        if waits and all(id(parameter) in guards for parameter in parameters):
            modules = list(dict.fromkeys(m for p in parameters for m in guards[id(p)]))
        yield Unit(indices, parameters, transfers, modules)
