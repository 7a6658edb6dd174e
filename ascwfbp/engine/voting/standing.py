"""What one rank's `.grad` holds: its own gradients, the mean, or the mean as changed since."""

from __future__ import annotations

import weakref
import zlib

import torch

from ascwfbp.compat.grad_attribute import unwatched
from ascwfbp.engine.fingerprints import fingerprint
from ascwfbp.engine.sender import Sender
from ascwfbp.engine.voting.ballots import Change
from ascwfbp.engine.voting.local_edits import Guard
from ascwfbp.engine.voting.peek import Peek
from ascwfbp.reducer import Round
from ascwfbp.reducer.snapshot import Snapshot, grads_of


class Standing:
    """The script's doings come in from above, and the votes' results from the settler."""

    def __init__(self, sender: Sender) -> None:
        self.round: Round | None = None  # The latest, while its sums may be needed.
        self.drops = self.passes = 0  # Since the last unanimous turn.
        self.shared_turns = 0  # Likewise: those of optimizers that have some of the parameters.
        self.reduced_at = 0  # The count of arrivals that the latest sums include.
        self.shown = False  # Whether `.grad` has been given them.
        self.rounded = False  # Whether they are for the coming step.
        self.spoiled = False  # Whether more was added to a mean that this rank had edited.
        self.clipping = False  # Whether the look under way is that of torch's clipping.
        self._clipped = False  # Whether that has changed what a look delivered.
        self._sender, self._arrivals = sender, sender.arrivals
        self._written = False
        self._dropping_at = -1
        self._guard: Guard | None = None
        self._peek: Peek | None = None
        self._looked: Round | None = None  # What a unanimous look has delivered.
        self._assigned: set[torch.Tensor] = set()  # Replaced by the script, once final.
        self._shared: dict[torch.Tensor, weakref.WeakSet[Standing]] = {}

    @property
    def is_shared(self) -> bool:
        """Whether another optimizer has some of the parameters."""
        return bool(self._shared)

    @property
    def watches_for_edits(self) -> bool:
        """Whether the buffers must keep the sums, as other ranks may yet add to them."""
        return self._looked is not None

    def has_news(self) -> bool:
        return self._written or self._arrivals.total() != self.reduced_at

    def has_unseen_sums(self) -> bool:
        return self.round is not None and not (self.shown or self.round.delivered)

    def is_local(self, parameter: torch.Tensor) -> bool:
        return self.has_news() or self.has_unseen_sums() or parameter in self._assigned

    def is_final(self, parameter: torch.Tensor | None = None) -> bool:
        """Whether `.grad` holds the mean for the coming step."""
        return self.shown and not self.has_news() and parameter not in self._assigned

    # What the script does.

    def share(self, parameter: torch.Tensor, other: Standing) -> None:
        if other is not self:
            self._shared.setdefault(parameter, weakref.WeakSet()).add(other)

    def pass_ended(self) -> None:
        self.passes += 1
        self.guard()

    def guard(self) -> None:
        """The gradients must stay as they are now."""
        self._guard = Guard(self._sender.listed, self._arrivals.total())

    def audit(self, parameter: torch.Tensor) -> None:
        if self._guard is not None:
            self._sender.streams.use(grads_of([parameter]))
            self._guard.audit(parameter)

    def written(self, parameter: torch.Tensor, trusted: bool) -> None:
        self._dropping_at = -1
        self._guard = None if trusted else self._guard
        if not self.is_final():
            self._written = True
        elif self._peek is None:
            self._assigned.add(parameter)

    def clipped(self) -> None:
        """The buffers may not show it, since `.grad` may have been lent their memory."""
        self._clipped = True

    def suspect_writes(self) -> None:
        """The script may have written final gradients by hand, where we do not see it."""
        if self.is_final() and self._peek is None:
            self._assigned.update(self._sender.parameters.values())

    def begin_drop(self) -> bool:
        """Returns False if nothing has happened since gradients were last dropped."""
        if (arrived := self._arrivals.total()) == self._dropping_at:
            return False
        with self._arrivals.lock:
            self.drops, self._dropping_at = self.drops + 1, arrived
            self._written |= self.has_unseen_sums()
        return True

    def all_dropped(self) -> None:
        self._written |= self._peek is not None
        self._guard = self._looked = None
        self.shown = self.rounded = False
        self._assigned.clear()

    # What a ballot says.

    def review(self) -> tuple[Snapshot | None, str | None]:
        """The gradients, if they were looked over, and the name of one that the script altered."""
        guard, self._guard = self._guard, None
        if guard is None or guard.arrived != self._arrivals.total():
            return None, None
        now, altered = guard.review(self._shared)
        return now if guard.parameters is self._sender.listed else None, altered

    def change(self) -> Change:
        return self._peek.change() if self._peek else Change.NONE

    def digest_of_assigned(self) -> int:
        """If it is the same on all ranks, they were made from the mean, and need not travel."""
        digest, parameters = 0, self._sender.parameters
        for name in sorted(parameters) if self._assigned else ():
            if parameters[name] in self._assigned and (grad := parameters[name].grad) is not None:
                digest = zlib.crc32(fingerprint(grad).cpu().numpy().tobytes(), digest)
        return digest

    # What the votes do.

    def require_round(self) -> None:
        self._written = True

    def others_went_on(self) -> None:
        if self._looked is not None and self.is_final():
            self.spoiled |= self._clipped or self._looked.was_edited()

    def drop_like(self, drops: int) -> None:
        """A rank that has joined adds what it had accumulated, unless the others dropped theirs."""
        if drops > self.drops or not (self.has_news() or self.rounded):
            for parameter in self._sender.parameters.values():
                parameter.grad = None
        self.drops, self._guard = drops, None

    def make_local(self) -> bool:
        """Before packing: each `.grad` is this rank's share again. False if it surely was."""
        changed = [standing._take_back() for standing in {self}.union(*self._shared.values())]
        changed += [each.before_packing(bool(self._assigned)) for each in self._sender.extensions]
        return any(changed)

    def summed(self, sent: Round | None, arrived: int) -> None:
        self.round, self.reduced_at, self._looked = sent, arrived, None
        self._written = self.shown = False
        self.rounded = True
        self._assigned.clear()

    def peek(self) -> None:
        if (sent := self.round) is not None and self.has_unseen_sums():
            self._before_delivery()
            parameters = [entry.parameter for entry in self._sender.layout.values()]
            self._peek = Peek(parameters, lambda: sent.deliver(False), self._take_back)
            self.shown = True
        self._assigned.clear()

    def deliver(self, sent: Round, by_look: bool) -> None:
        """All ranks take the sums. After a look the buffers keep them, to show any edit.

        torch's clipping may work in the buffers, since it keeps no gradient, and tells of its edit.
        """
        if not self.shown:
            copies = self._shared or (by_look and not self.clipping)
            sent.deliver(may_lend=self._before_delivery() and not copies)
        sent.delivered, self._looked, self._clipped = True, sent if by_look else None, False

    def agreed(self) -> None:
        """After a unanimous turn."""
        sent = self.round
        self.shown = self.rounded and (sent is None or sent.delivered)
        if sent is not None and sent.delivered and not sent.buffers.sharded:
            self.round = None  # It would keep the buffers alive past a change of schedule.
        self.drops = self.passes = self.shared_turns = 0
        for other in set[Standing]().union(*self._shared.values()):
            other.shared_turns += 1
        self._end_peek()
        self._assigned.clear()

    def voted(self) -> None:
        self._dropping_at, self.spoiled = -1, False

    def forget_sums(self) -> None:
        self._end_peek()
        self.round = self._looked = None
        self.shown = self.rounded = False

    def _before_delivery(self) -> bool:
        movable = [extension.before_delivery() for extension in self._sender.extensions]
        return all(movable)

    def _take_back(self) -> bool:
        if self._peek is None:  # Then another optimizer's deputy must not wait for the lock.
            return False
        with self._arrivals.lock, unwatched():
            if (peek := self._peek) is not None:
                self.spoiled |= peek.change() is Change.EDITED
                peek.restore()
                self.shown = False
                self._end_peek()
        return True

    def _end_peek(self) -> None:
        if self._peek is not None:
            self._peek.close()
        self._peek = None
