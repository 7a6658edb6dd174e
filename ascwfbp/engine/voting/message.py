"""A vote as numbers, whose sum over the ranks holds every ballot.

The weights' samples need doubles, so all else is packed into the whole numbers that those can hold.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ascwfbp.engine.voting.ballots import Ballot

Array = NDArray[np.float64]
Flags = Sequence[bool] | NDArray[np.bool_]

BITS = 48
BALLOT = struct.Struct("<BQII?I??????B??III")
WORDS = -(-BALLOT.size * 8 // BITS)


def pack(ballot: Ballot, used: Flags, samples: Array, rank: int, ranks: int) -> Array:
    """The other ranks' ballots are left at zero. Each gradient gets a count of a few bits."""
    ballots = np.zeros((ranks, WORDS))
    number = int.from_bytes(BALLOT.pack(*ballot), "little")
    ballots[rank] = [(number >> (BITS * word)) % 2**BITS for word in range(WORDS)]
    places = _places(ranks)
    flags = np.zeros((-(-len(used) // len(places)), len(places)))
    flags.flat[: len(used)] = used
    return np.concatenate([ballots.ravel(), (flags * places).sum(axis=1), samples])


def unpack(sums: Array, gradients: int, ranks: int) -> tuple[list[Ballot], list[bool], Array]:
    """Every rank's ballot, whether any has each gradient, and the summed samples."""
    places, start = _places(ranks), ranks * WORDS
    end = start - (-gradients // len(places))
    words = sums[:start].astype("<u8").view(np.uint8).reshape(ranks, WORDS, 8)[..., : BITS // 8]
    ballots = [Ballot(*BALLOT.unpack_from(row.tobytes())) for row in words]
    counts = sums[start:end, None].astype(np.int64) // places % 2 ** ranks.bit_length()
    return ballots, (counts.ravel()[:gradients] > 0).tolist(), sums[end:]


def _places(ranks: int) -> NDArray[np.int64]:
    width = ranks.bit_length()
    return np.left_shift(1, width * np.arange(BITS // width), dtype=np.int64)
