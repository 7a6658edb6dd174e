"""What each rank says in a vote, and what all conclude from that. Nothing here communicates."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

from ascwfbp.base.errors import MismatchError, name_ranks

TOGETHER = (
    "Every rank must call step() equally often and in the same way: to skip an update, skip it "
    "on all."
)


class Intent(enum.IntEnum):
    LOOK = enum.auto()  # The script is using `.grad`. It may go on to more passes, or be alone.
    SYNCHRONIZE = enum.auto()  # It has said that its passes are over.
    STEP = enum.auto()
    CLOSURE = enum.auto()  # A step begins, and its closure will make the gradients.
    CONSOLIDATE = enum.auto()
    JOIN = enum.auto()  # It has run out of data.
    DEPUTY = enum.auto()  # It is blocked elsewhere, and a thread answers for it.


class Change(enum.IntEnum):
    NONE = 0
    DROPPED = 1
    EDITED = 2


LOOKS = (Intent.LOOK, Intent.SYNCHRONIZE)
WANT_SUMS = (*LOOKS, Intent.STEP)
CALLS = {
    Intent.STEP: "step()",
    Intent.CLOSURE: "step(closure)",
    Intent.CONSOLIDATE: "consolidate_state_dict()",
}


class Ballot(NamedTuple):
    """`drops` and `passes` count from the last unanimous turn. `message.BALLOT` has the widths."""

    intent: int
    step: int = 0
    drops: int = 0
    passes: int = 0
    news: int = False  # Its gradients are not those that the latest sums were made of.
    assigned: int = 0  # A digest of those that the script replaced after they were final.
    sealed: int = False
    stale: int = False
    new_layout: int = False
    altered: int = False  # The script changed a local gradient, as if it were the mean.
    whole: int = False  # It wants the sums in `.grad`.
    shown: int = False  # It has them there.
    change: int = Change.NONE  # To them, made while other ranks had not seen them.
    spoiled: int = False  # It edited them, and then ran another pass.
    checking: int = False  # The last three are for comparing the replicas.
    settings: int = 0
    writes: int = 0
    frozen: int = 0


class Turn(NamedTuple):
    served: list[int]  # The ranks whose wait is over. The others vote again.
    unanimous: bool
    needs_round: bool


def decide(ballots: Sequence[Ballot], last: Sequence[Ballot], sharded: bool) -> Turn:
    """`last` are the ballots of the latest round. Raises alike on every rank.

    Of ranks that look at different points, the earliest goes first, since it may be only logging
    and have passes to come. If it has none, the others get the very same sums.
    """
    active = {rank: b for rank, b in enumerate(ballots) if b.intent != Intent.JOIN}
    if not active:
        return Turn(list(range(len(ballots))), True, False)
    if sharded and len(active) < len(ballots):
        raise MismatchError(
            "With shard=True every rank must take every step, since it updates a part of the "
            "weights, so join() cannot stand in. Even out the data, or leave shard out."
        )
    _require_same_step(active)
    left_behind = []
    for rank, ballot in active.items():
        if ahead := _moved_on(active, last, rank):
            if ballot.intent == Intent.STEP:
                raise MismatchError(
                    f"Rank {rank} takes step {ballot.step}, but {name_ranks(ahead)} dropped that "
                    f"step's averaged gradients and made new ones. {TOGETHER} To judge each rank's "
                    "own gradient, pass sync='step'."
                )
            left_behind += [rank] if ballot.intent in LOOKS and not ballot.shown else []
    if left_behind:
        return Turn(left_behind, False, False)
    served = _next_served(active, joined=len(active) < len(ballots))
    differ = len({ballot.assigned for ballot in active.values()}) > 1
    news = differ or any(ballot.news for ballot in active.values())
    needs_round = news and active[served[0]].intent in WANT_SUMS
    edited = {rank for rank, b in active.items() if b.change == Change.EDITED and needs_round}
    if early := [rank for rank, b in active.items() if b.spoiled or rank in edited]:
        raise MismatchError(
            f"On {name_ranks(early)} the script changed the mean gradient, but more was added to "
            "it afterwards. Where ranks run different numbers of passes, call "
            "optimizer.synchronize() on all of them before changing .grad."
        )
    # A rank that has joined cannot repeat what a script does to the mean after a look.
    unanimous = len(served) == len(ballots if active[served[0]].intent in LOOKS else active)
    return Turn(list(range(len(ballots))) if unanimous else served, unanimous, needs_round)


def _require_same_step(active: dict[int, Ballot]) -> None:
    steps = {rank: ballot.step for rank, ballot in active.items()}
    behind, ahead = min(steps, key=steps.__getitem__), max(steps, key=steps.__getitem__)
    if steps[behind] != steps[ahead]:
        raise MismatchError(
            f"Rank {behind} is at step {steps[behind]} but rank {ahead} is at step "
            f"{steps[ahead]}. {TOGETHER}"
        )


def _moved_on(active: dict[int, Ballot], last: Sequence[Ballot], rank: int) -> list[int]:
    """The ranks that have skipped the update whose gradients this one still holds."""
    mine = active[rank]
    if not last or mine.news or mine.drops != last[rank].drops:
        return []
    return [r for r, b in active.items() if b.news and last[r].drops == mine.drops < b.drops]


def _next_served(active: dict[int, Ballot], joined: bool) -> list[int]:
    points = {r: (b.drops, b.passes) for r, b in active.items() if b.intent == Intent.LOOK}
    if points:
        return [rank for rank, point in points.items() if point == min(points.values())]
    if ranks := [rank for rank, b in active.items() if b.intent == Intent.SYNCHRONIZE]:
        return ranks
    calls = {CALLS[Intent(ballot.intent)]: rank for rank, ballot in active.items()}
    if len(calls) > 1:
        where = ", but ".join(f"rank {rank} is in {call}" for call, rank in calls.items())
        raise MismatchError(f"The ranks differ: {where}. Make these calls on every rank.")
    if joined and CALLS[Intent.STEP] not in calls:
        raise MismatchError(f"join() cannot stand in for {next(iter(calls))}. Even out the data.")
    return list(active)
