"""Takes one rank through votes until it has what it came for: the sums, or leave to step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch

from ascwfbp.base.errors import CommunicationError, MismatchError
from ascwfbp.compat import devices, torch_private
from ascwfbp.compat.grad_attribute import unwatched
from ascwfbp.engine.sender import Sender
from ascwfbp.engine.voting.ballots import LOOKS, WANT_SUMS, Ballot, Intent, Turn, decide
from ascwfbp.engine.voting.deputy import Deputy
from ascwfbp.engine.voting.local_edits import NEEDS_REDUCED
from ascwfbp.engine.voting.message import Array, pack, unpack
from ascwfbp.engine.voting.peek import adopt
from ascwfbp.engine.voting.standing import Standing
from ascwfbp.lanes import Lanes
from ascwfbp.reducer.snapshot import Snapshot, grads_of

LOOKS_WITHOUT_A_STEP = 3  # Then the script updates some other way, and looks compare replicas.
READING = "reading .grad, which waits for all ranks unless sync='step',"
Digests = Mapping[int, Sequence[int]]  # Of each rank that has not joined.


class Witness(Protocol):
    """Checks that the ranks are still alike, by signs that travel with the votes."""

    suspect: bool  # Set when they may not be.

    def reset(self) -> None:
        """The ranks may be other ones from now on."""

    def digests(self) -> tuple[int, ...]:
        """The ballot's `settings`, `writes` and `frozen`."""

    def sample(self) -> Array:
        """Numbers for the vote to sum, equally many on all ranks."""

    def align(self, lanes: Lanes, joined: bool) -> None:
        """A collective before an update, which mends what forwards have changed unlike."""

    def judge(self, lanes: Lanes, step: int, digests: Digests, sums: Array) -> None:
        """A collective on a unanimous turn. Raises alike on every rank."""


class _Vote(NamedTuple):
    ballots: list[Ballot]
    used: list[bool]  # Whether any rank has each gradient.
    samples: Array  # Of the weights, summed.
    arrived: int  # This rank's count of arrivals, before it packed.

    @property
    def active(self) -> list[Ballot]:
        return [ballot for ballot in self.ballots if ballot.intent != Intent.JOIN]


class Settler:
    """The sums of a round go to every `.grad` only on a unanimous turn. Until then it is a peek."""

    def __init__(self, sender: Sender, witness: Witness | None) -> None:
        self.sender, self.standing = sender, Standing(sender)
        self.votes = 0
        self.whole_was_wanted = False  # By a script, in this step.
        self._witness = witness
        self._lanes: Lanes | None = None
        self._deputy: Deputy | None = None
        self._failure: Exception | None = None  # The deputy's.
        self._last: list[Ballot] = []
        self._commits = 0  # Since the last step.
        self._uncounted = False  # Whether the planner has yet to hear of the latest round.
        self.attach()

    def settle(self, intent: Intent, whole: bool = True, check: bool = False) -> Intent:
        """Returns what the ranks did, which for one that has joined is what the others asked."""
        sender, standing = self.sender, self.standing
        with sender.arrivals.lock, unwatched():
            if (failure := self._failure) is not None:
                self._failure = None
                raise failure
            sender.free_buffers()
            if intent is not Intent.DEPUTY:
                sender.ensure_connected()
            if (lanes := self.attach()) is None:
                standing.summed(None, sender.arrivals.total())
                standing.agreed()
                return intent
            if (deputy := self._deputy) and intent is not Intent.DEPUTY:
                deputy.script_votes()
            try:
                return self._vote_until_served(lanes, intent, whole, check)
            except CommunicationError:
                sender.reducer = None  # Backward must work until an elastic job reconnects.
                raise
            finally:
                standing.voted()
                if deputy is not None:
                    deputy.voting, deputy.call = False, None

    def vote_by_deputy(self, number: int) -> None:
        lock = self.sender.arrivals.lock
        if lock.acquire(blocking=False):
            try:
                if number == self.votes and self._lanes is self.sender.lanes:
                    devices.select(next(iter(self.sender.parameters.values())).device)
                    self.settle(Intent.DEPUTY, whole=False)
            except Exception as error:
                self._failure = error
            finally:
                lock.release()

    def step_ended(self) -> None:
        self.standing.forget_sums()
        self._last, self._commits, self.whole_was_wanted = [], 0, False

    def caught_up(self, lanes: Lanes, source: int) -> None:
        """After `join`, every rank is where the source is."""
        sender, standing = self.sender, self.standing
        point = sender.step, standing.drops, standing.passes
        sender.step, standing.drops, standing.passes = lanes.share(point, "Joining", source)
        if self._witness is not None:
            self._witness.reset()

    def attach(self) -> Lanes | None:
        """Start afresh if the lanes are new."""
        if (lanes := self.sender.lanes) is not self._lanes:
            if self._deputy is not None:
                self._deputy.close()
            self.standing.forget_sums()
            self._lanes, self._deputy, self._last = lanes, None, []
            self.votes, self._uncounted, self.standing.shared_turns = 0, False, 0
            if self._witness is not None and lanes is not None:
                self._witness.reset()
            if self.sender.config.has_deputy and lanes is not None:
                self._deputy = Deputy(self, lanes)
        return lanes

    def _vote_until_served(self, lanes: Lanes, intent: Intent, whole: bool, check: bool) -> Intent:
        sender, standing = self.sender, self.standing
        lanes.check()
        sender.arrivals.mend_hooks()
        in_hook = torch_private.backward_id() != -1  # It may run before the arrival is noted.
        if intent in WANT_SUMS and intent is not Intent.LOOK and (in_hook or not standing.rounded):
            standing.require_round()
        check |= intent in LOOKS and self._commits >= LOOKS_WITHOUT_A_STEP
        seal, laid_out = intent in WANT_SUMS and standing.has_news(), False
        while True:
            vote = self._vote(lanes, intent, seal, whole, check)
            turn = decide(vote.ballots, self._last, sender.config.shard)
            if turn.needs_round and not all(ballot.sealed for ballot in vote.ballots):
                if intent is Intent.JOIN and not seal:
                    standing.drop_like(min(ballot.drops for ballot in vote.active))
                elif any(ballot.passes for ballot in vote.active):
                    standing.others_went_on()
                seal = True
            elif turn.needs_round and any(ballot.new_layout for ballot in vote.ballots):
                self._lay_out(lanes, again=laid_out)
                laid_out = True
            else:
                self._take_turn(lanes, vote, turn)
                if turn.unanimous:
                    return Intent(vote.active[0].intent) if vote.active else Intent.JOIN
                if lanes.rank in turn.served or intent is Intent.DEPUTY:
                    return intent
                seal &= not turn.needs_round

    def _vote(self, lanes: Lanes, intent: Intent, seal: bool, whole: bool, check: bool) -> _Vote:
        sender, standing = self.sender, self.standing
        reducer, what = sender.reducer, f"Step {sender.step}"
        arrived, contents = sender.arrivals.total(), None
        now, altered = standing.review()
        assigned = standing.digest_of_assigned()
        if seal and (standing.make_local() or now is None):
            now = Snapshot.of(grads_of(sender.listed.values()))
        if seal and reducer is not None and now is not None:
            contents = reducer.seal(what, now)
            if sender.planner is not None:
                sender.planner.gradients_packed()
        digests = self._witness.digests() if self._witness and check else (0, 0, 0)
        mine = Ballot(
            intent=intent,
            step=sender.step,
            drops=standing.drops,
            passes=standing.passes,
            news=standing.has_news(),
            assigned=assigned,
            sealed=seal,
            stale=bool(contents and contents.stale),
            new_layout=seal and (not (contents and contents.fits) or sender.needs_new_plan()),
            altered=altered is not None,
            whole=whole,
            shown=standing.shown,
            change=standing.change(),
            spoiled=standing.spoiled,
            checking=check,
            settings=digests[0],
            writes=digests[1],
            frozen=digests[2],
        )
        used = contents.used if contents else [False] * len(sender.layout)
        samples = self._witness.sample() if self._witness else np.zeros(0)
        message = pack(mine, used, samples * (intent is not Intent.JOIN), lanes.rank, lanes.size)
        work, awaited = lanes.sum_now(torch.from_numpy(message)), ""
        if reducer is not None and seal:
            reducer.issue_all()
            awaited = reducer.collect_arrived()
        if intent is Intent.LOOK and self._deputy is not None:
            self._deputy.call, awaited = self.votes, f"{what}, {READING}"
        lanes.wait(work, awaited or f"{what}, the agreement that ends it,")
        self.votes += 1
        ballots, used, samples = unpack(message, len(used), lanes.size)
        if self._deputy and any(ballot.intent == Intent.DEPUTY for ballot in ballots):
            self._deputy.was_needed()
        if any(ballot.altered for ballot in ballots):
            which = "A gradient on another rank" if altered is None else f"Gradient {altered!r}"
            raise RuntimeError(f"{which} was changed after backward. {NEEDS_REDUCED}")
        return _Vote(ballots, used, samples, arrived)

    def _lay_out(self, lanes: Lanes, again: bool) -> None:
        if self.sender.reducer is not None:
            self.sender.reducer.abandon()
        if again:
            raise MismatchError(
                "A gradient's type, shape or sparsity differs between ranks, or from its "
                "parameter's. Give every rank the same model."
            )
        self.standing.forget_sums()
        self.standing.require_round()
        self.sender.lay_out(lanes)
        if self._witness is not None:
            self._witness.suspect = True

    def _take_turn(self, lanes: Lanes, vote: _Vote, turn: Turn) -> None:
        sender, standing, ballots = self.sender, self.standing, vote.ballots
        checking = sum(ballot.checking for ballot in ballots)
        if self._witness and turn.unanimous and checking >= max(len(vote.active), 1):
            self._witness.align(lanes, joined=ballots[lanes.rank].intent == Intent.JOIN)
            digests = {
                r: (b.settings, b.writes, b.frozen) for r, b in enumerate(ballots) if b.checking
            }
            self._witness.judge(lanes, vote.active[0].step, digests, vote.samples)  # Sums travel.
        if turn.needs_round and sender.reducer is not None:
            stale = any(ballot.stale for ballot in ballots)
            standing.summed(sender.reducer.complete(vote.used, stale), vote.arrived)
            sender.round_ended(vote.used)
            self._last, self._uncounted = ballots, True
        if not turn.unanimous:
            if standing.round is not None:
                standing.round.collect_all()  # Another round may need the buffers.
                standing.round.gather_sums()
            if lanes.rank in turn.served:
                standing.peek()
        elif vote.active and vote.active[0].intent in WANT_SUMS:
            if self._uncounted and sender.recorder is not None:
                sender.recorder.reduction_ended()
            self._deliver(lanes, vote, [] if turn.needs_round else ballots)
            standing.agreed()
            self._last = [ballot._replace(drops=0) for ballot in ballots]
            self._commits += 1
            if self._uncounted:
                self._uncounted = False
                sender.round_counted()

    def _deliver(self, lanes: Lanes, vote: _Vote, peekers: list[Ballot]) -> None:
        """If only some ranks have changed the mean, as when one had no batch, all take theirs."""
        sender, sent = self.sender, self.standing.round
        if sent is None or sent.delivered:
            return
        wanted = any(b.whole for b in vote.ballots) or any(b.shown for b in peekers)
        if sent.buffers.splits_update and not wanted:
            sent.deliver(may_lend=False, only_sparse=True)
            if vote.active[0].intent == Intent.STEP and not sent.buffers.sharded:
                sent.start_gathering()
            return
        self.whole_was_wanted = any(ballot.whole for ballot in vote.active)
        sent.gather_sums()
        self.standing.deliver(sent, by_look=vote.active[0].intent == Intent.LOOK)
        editors = [rank for rank, ballot in enumerate(peekers) if ballot.change]
        if 0 < len(editors) < len(vote.active):
            parameters = [entry.parameter for entry in sender.layout.values()]
            adopt(lanes, parameters, editors[0], f"{sent.what}, sharing the changed mean,")
        for extension in sender.extensions:
            extension.delivered()
