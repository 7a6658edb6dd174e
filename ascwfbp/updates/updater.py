"""Takes a closed round to new weights, for `overlap=` and `shard=True`."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from ascwfbp.base.errors import CommunicationError
from ascwfbp.compat import torch_private
from ascwfbp.compat.grad_attribute import unwatched
from ascwfbp.compat.pages import return_holes
from ascwfbp.engine import Extension
from ascwfbp.engine.planning.planner import Planner
from ascwfbp.lanes import Lanes
from ascwfbp.reducer import Buffers, Entry, Round
from ascwfbp.updates import shard_state
from ascwfbp.updates.checks import check_layout
from ascwfbp.updates.pending import Pending, Unit
from ascwfbp.updates.shards import Shards, is_piece, refuse_pieces
from ascwfbp.updates.sources import GatheredWeights, SummedGradients
from ascwfbp.updates.state import State, is_kept
from ascwfbp.updates.stepper import Stepper
from ascwfbp.updates.uses import Uses


class Updater(Extension):
    """Without either option it has nothing to do, and every method returns at once."""

    def __init__(self, plain: type[Any], uses: Uses | None, shard: bool) -> None:
        self._plain, self._uses, self._shard = plain, uses, shard
        self._pending: Pending | None = None
        self._state_failure = ""
        self._units: WeakKeyDictionary[Buffers, tuple[object, list[Unit]]] = WeakKeyDictionary()
        self._shards: Shards | None = None
        self._spent: Buffers | None = None
        self._whole_state: shard_state.State | None = None
        self._in_pieces: dict[torch.Tensor, None] = {}  # In one order on all ranks.
        self._is_whole = False  # Whether `optimizer.state` has been given the whole state.
        self._state_was_used = True
        self._parameters: Mapping[str, torch.Tensor] | None = None

    def step(self, optimizer: torch.optim.Optimizer, sent: Round) -> None:
        """Update what is due now, and leave the rest to the modules that need it."""
        with torch_private.plain_execution(), unwatched():
            stepper = Stepper(optimizer, self._plain)
            if sent.buffers.sharded:
                self._update_shards(optimizer, sent, stepper)
            else:
                stepper.step((entry.parameter, entry.parameter) for entry in sent.sparse)
                source = SummedGradients(sent, stepper)
                self._pending = Pending(self._units_of(sent), source, sent)
            assert self._pending is not None
            self._pending.watch_encoders(self._uses.encoders if self._uses else [])
            kept = self._kept(optimizer, sent.buffers) if self._uses else set()
        try:
            self._pending.settle_due(kept)
        except CommunicationError:
            if sent.buffers.sharded and not (sent.sparse or sent.delivered):
                self._pending.spare_weights()
            raise

    def watch_state(self, *optimizers: torch.optim.Optimizer) -> None:
        """Give all the first one's state. Loading replaces it, and so may the script."""
        if not isinstance(state := optimizers[0].state, State):
            state, self._state_was_used = State(self, state), True
            self._in_pieces, self._whole_state, self._is_whole = {}, None, False
        for optimizer in optimizers:
            optimizer.state = state

    def state_used(self, state: State) -> bool:
        self.flush()
        self._state_was_used = True
        if self._whole_state is not None:
            dict.update(state, self._whole_state)
            self._whole_state, self._is_whole = None, True
        return self._is_whole

    def in_pieces(self) -> Collection[torch.Tensor]:
        return () if self._is_whole else self._in_pieces

    def drop_pieces(self, state: State, key: Any) -> None:
        if key is None:
            self._in_pieces.clear()
        elif key in self._in_pieces and self._shards is not None:
            del self._in_pieces[key]
            shard_state.drop(state, self._shards, key)

    def laid_out(self, lanes: Lanes, layout: dict[str, Entry]) -> None:
        if self._shard or self._uses is not None:
            check_layout(layout, self._shard)

    def step_ended(
        self, planner: Planner, buffers: Buffers | None, parameters: Mapping[str, torch.Tensor]
    ) -> None:
        if self._uses is not None:
            if parameters is not self._parameters:
                self._uses.learn()
            else:
                self._uses.step_ended(planner.recorder, parameters)
            self._parameters = parameters
        # After a change of schedule, the old pieces are needed only as keys of the state.
        if self._shards is not None and buffers not in (None, self._shards.buffers):
            self._spent = self._shards.buffers

    def flush(self) -> None:
        if (pending := self._pending) is not None:
            pending.flush()
            self._pending, self._state_failure = None, pending.failure or self._state_failure
        if self._spent is not None:
            self._spent.free()
            self._spent = None
            return_holes()

    before_buffers_reused = flush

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
        self._state_failure = ""

    def consolidate(self, optimizer: torch.optim.Optimizer) -> None:
        self.before_saving()
        if self._shards is not None:
            with torch_private.plain_execution(), unwatched():
                whole = shard_state.consolidate(optimizer.state, self._shards)
            self._whole_state = None if self._is_whole else whole  # The script may hold that one.

    @property
    def is_consolidated(self) -> bool:
        return self._shards is None or self._is_whole or self._whole_state is not None

    def close(self, optimizer: torch.optim.Optimizer) -> None:
        """Leave the plain optimizer its whole state, if that has been consolidated."""
        if self._uses is not None:
            self._uses.close()
        if self._shards is not None and self.is_consolidated:
            optimizer.load_state_dict(optimizer.state_dict())
        if isinstance(optimizer.state, State):
            optimizer.state = defaultdict(dict, dict.items(optimizer.state))
        if self._shards is not None and any(map(is_piece, optimizer.state)):
            refusal = optimizer.register_step_pre_hook(refuse_pieces)  # It would start afresh.
            optimizer.register_load_state_dict_post_hook(lambda _: refusal.remove())
        self._shards = self._whole_state = None

    def _update_shards(
        self, optimizer: torch.optim.Optimizer, sent: Round, stepper: Stepper
    ) -> None:
        self.watch_state(optimizer)  # A step hook may have replaced it.
        buffers, state = sent.buffers, optimizer.state
        self._whole_state, self._is_whole = None, False
        buffers.streams.use()
        if self._shards is None or self._shards.buffers is not buffers:
            shards = Shards(sent.lanes, buffers)
            if self._shards is not None:
                self._refuse_resized(state, self._shards)
                sent.scratch.renew()  # That makes room for the state on its way.
                shard_state.hand_over(state, self._shards, shards)
            self._shards = shards
            return_holes()
        self._in_pieces |= {e.parameter: None for e in buffers.entries if e.parameter in state}
        assert isinstance(state, State)
        with state.cutting_up():
            shard_state.cut_up(state, self._shards)
        rest = [entry.parameter for entry in sent.sparse]
        if sent.delivered:  # The script may have changed, dropped or made gradients since.
            sent.used = [parameter.grad is not None for parameter in sent.packer.parameters]
            inside = {id(entry.parameter) for entry in buffers.entries}
            rest = [p for g in optimizer.param_groups for p in g["params"] if id(p) not in inside]
        used = itertools.compress(buffers.entries, sent.used)
        self._in_pieces |= {entry.parameter: None for entry in used}
        source = GatheredWeights(sent)
        self._pending = Pending(self._units_of(sent)[::-1], source, sent)
        try:
            for number in reversed(range(len(buffers.groups))):  # The order that forward needs.
                with shard_state.rehousing(state, self._shards.pieces[number]):
                    self._shards.update(number, stepper, sent.used, sent.delivered)
                source.issue(number)
            stepper.step((parameter, parameter) for parameter in rest)
        except BaseException as error:
            self._pending.fail(error)
            raise

    def _refuse_resized(self, state: shard_state.State, shards: Shards) -> None:
        for entry in shards.buffers.entries:
            parameter, shape = entry.parameter, entry.template.shape
            if parameter.shape != shape and parameter in self._in_pieces and parameter not in state:
                raise RuntimeError(
                    f"{entry.name!r} has changed from shape {list(shape)} to "
                    f"{list(parameter.shape)}, but its optimizer state has not. Call "
                    "optimizer.state.pop(parameter, None) on every rank."
                )

    def _kept(self, optimizer: torch.optim.Optimizer, buffers: Buffers) -> set[torch.Tensor]:
        """The parameters whose weights or state the script can reach with no tripwire."""
        parameters = [entry.parameter for entry in buffers.entries]
        kept = {parameter for parameter in parameters if torch_private.other_users(parameter)}
        if kept:  # Parameters may lie side by side in one block of memory.
            blocks = {parameter: parameter.untyped_storage().data_ptr() for parameter in kept}
            sharing = Counter(blocks.values())
            kept = {p for p in kept if torch_private.other_users(p) >= sharing[blocks[p]]}
        if self._state_was_used and not buffers.sharded:
            with_state = {p for p in parameters if is_kept(optimizer.state, p)}
            kept, self._state_was_used = kept | with_state, bool(with_state)
        return kept

    def _units_of(self, sent: Round) -> list[Unit]:
        buffers, guards = sent.buffers, self._uses.guards if self._uses else None
        if buffers not in self._units or self._units[buffers][0] is not guards:
            # If any must wait for forward on NCCL, all do, since one in `step()` stops the host.
            all_wait = sent.lanes.streams_can_wait and any(g.deferred for g in buffers.groups)
            units = list(_units(buffers, guards or {}, all_wait))
            self._units[buffers] = guards, units if all_wait else _joined(units, buffers)
        return self._units[buffers][1]


def _units(buffers: Buffers, guards: dict[int, list[nn.Module]], all_wait: bool) -> Iterator[Unit]:
    carriers: list[list[int]] = [[] for _ in buffers.entries]
    for number, group in enumerate(buffers.groups):
        for index in group.carries:
            carriers[index].append(number)
    for number, group in enumerate(buffers.groups):
        indices = [index for index in group.carries if carriers[index][-1] == number]
        parameters = [buffers.entries[index].parameter for index in indices]
        transfers = sorted({number}.union(*(carriers[index] for index in indices)))
        waits = all_wait or all(buffers.groups[n].deferred for n in transfers)
        modules = None
        if waits and all(id(parameter) in guards for parameter in parameters):
            modules = list(dict.fromkeys(m for p in parameters for m in guards[id(p)]))
        yield Unit(indices, parameters, transfers, modules)


def _joined(units: list[Unit], buffers: Buffers) -> list[Unit]:
    """Beside halves, whole groups are there by the step. One call of the optimizer serves them."""
    halves = {group.number for group in buffers.groups if group.is_scattered}
    whole = [unit for unit in units if halves.isdisjoint(unit.transfers)]
    if buffers.sharded or not (halves and whole):
        return units
    indices = [index for unit in whole for index in unit.indices]
    transfers = [number for unit in whole for number in unit.transfers]
    first = Unit(indices, [buffers.entries[index].parameter for index in indices], transfers, None)
    return [first, *(unit for unit in units if not halves.isdisjoint(unit.transfers))]
