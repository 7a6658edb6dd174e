"""Checks that all ranks make the same call, on the same values where each should hold a copy."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from ascwfbp.base.errors import MismatchError, name_ranks
from ascwfbp.lanes import Lanes, Work
from ascwfbp.lanes.agreement import require_same
from ascwfbp.spread.checksums import checksum

ROUNDING = 1e-4
NUMBERS = 2  # That a message has room for.
WHAT = "Comparing the ranks' calls"


class _Call(NamedTuple):
    facts: dict[str, str]
    copies: Mapping[str, torch.Tensor]
    checksums: list[int]
    fix: str
    digest: int


class Lockstep:
    """A digest travels while the first operators run. Settle it before anything else is sent,
    since messages of unequal length crash a transport.
    """

    def __init__(self, lanes: Lanes) -> None:
        self.lanes = lanes
        self._message = torch.zeros(2 + NUMBERS, dtype=torch.float64, device="cpu")
        self._pending: tuple[Work, _Call] | None = None

    def begin(
        self,
        facts: dict[str, str],
        copies: Mapping[str, torch.Tensor],
        fix: str,
        word: int = 0,
        numbers: Sequence[float] = (),
    ) -> None:
        """`copies` must keep their values until `settle`, which returns the sum of the words.

        That sum is exact below 2**53.
        """
        self.settle()
        checksums = list(map(checksum, copies.values()))
        facts = facts | {name: f"{x.dtype} {list(x.shape)}" for name, x in copies.items()}
        digest = int.from_bytes(
            hashlib.sha256(repr((facts, checksums)).encode()).digest()[:5], "big"
        )
        message = [digest, word, *numbers, *[0.0] * (NUMBERS - len(numbers))]
        self._message = torch.tensor(message, dtype=torch.float64, device="cpu")
        call = _Call(facts, copies, checksums, fix, digest)
        self._pending = self.lanes.sum_now(self._message), call

    def settle(self) -> int:
        if self._pending is not None:
            (work, call), self._pending = self._pending, None
            self.lanes.wait(work, WHAT)
            if int(self._message[0]) != call.digest * self.lanes.size:
                self._compare(call)
        return int(self._message[1])

    def check(
        self, facts: dict[str, str], copies: Mapping[str, torch.Tensor], fix: str, word: int = 0
    ) -> int:
        self.begin(facts, copies, fix, word)
        return self.settle()

    def add_up(self, facts: dict[str, str], fix: str, *numbers: float) -> torch.Tensor:
        """A check that also sums up to `NUMBERS` over the ranks, in the same message."""
        self.begin(facts, {}, fix, 0, numbers)
        self.settle()
        return self._message[2 : 2 + len(numbers)]

    def _compare(self, call: _Call) -> None:
        """Unlike devices round unlike, so values whose bytes differ may still be close enough."""
        lanes = self.lanes
        which = {name: fact for name, fact in call.facts.items() if name == "the call"}
        require_same(lanes, which, call.fix)  # Unlike calls differ in all else too.
        require_same(lanes, call.facts, call.fix)
        rows = lanes.pool(call.checksums, WHAT)
        for (name, tensor), sums in zip(call.copies.items(), zip(*rows, strict=True), strict=True):
            if len(set(sums)) == 1:
                continue
            mine = tensor.detach().to_dense().cpu()
            first = mine.clone(memory_format=torch.contiguous_format)
            lanes.broadcast_into(first, 0, WHAT)
            verdicts = lanes.gather(b"" if _is_close(mine, first) else b"far", WHAT)
            if ranks := [rank for rank, verdict in enumerate(verdicts) if verdict]:
                raise MismatchError(
                    f"The ranks differ: {name} has other values on {name_ranks(ranks)} than on "
                    f"rank 0. {call.fix}"
                )


def _is_close(mine: torch.Tensor, first: torch.Tensor) -> bool:
    if not (first.is_floating_point() or first.is_complex()):
        return torch.equal(mine, first)
    kind = torch.finfo(first.dtype)
    wide = torch.promote_types(first.dtype, torch.float64)
    mine, first = mine.to(wide), first.to(wide)
    gap = (mine - first).masked_fill((mine == first) | (mine.isnan() & first.isnan()), 0)
    size = first[first.abs() < kind.max / 2].norm()  # Without the infinities of a mask.
    return bool(gap.norm() <= max(ROUNDING, 2 * kind.eps) * size)
