"""The agreement that closes a round. On the CPU it can ride at the end of the last transfer.

Each flag is 0 or 1 and is read back as "any rank set it", which survives a sum in any type.
"""

from __future__ import annotations

import enum

import numpy as np
import torch

STEP_BITS = 8


class Signal(enum.IntFlag):
    STALE = enum.auto()  # A gradient got more, or was dropped, after it left.
    NEW_LAYOUT = enum.auto()  # A gradient has no place in the buffers.
    ALTERED = enum.auto()  # The script changed a gradient that it believed to be reduced.
    TRAINING = enum.auto()
    JOINED = enum.auto()  # A rank has run out of data, and sends zeros.
    CLOSURE = enum.auto()
    WHOLE = enum.auto()  # A script wants the sums in `.grad`, and so all ranks wait for them.
    LAUNCHING = enum.auto()  # A rank launches its transfers whatever the flags say.
    OUT_OF_STEP = enum.auto()  # Set on reading, when the step numbers differ.


SIGNAL_BITS = Signal.OUT_OF_STEP.bit_length()
HEADER = SIGNAL_BITS + 2 * STEP_BITS


def write_flags(target: torch.Tensor, signals: Signal, step: int, used: list[bool]) -> None:
    # A step number goes as its bits and their complements: two numbers differ if both are set.
    word = int(signals)
    if Signal.JOINED not in signals:
        mask = (1 << STEP_BITS) - 1
        word |= ((step & mask) | (~step & mask) << STEP_BITS) << SIGNAL_BITS
    bits = [bool(word >> bit & 1) for bit in range(HEADER)]
    target.copy_(torch.frombuffer(bytearray(bits + used), dtype=torch.uint8))


def read_flags(source: torch.Tensor) -> tuple[Signal, list[bool]]:
    """The signals of all ranks together, and which gradients any rank had."""
    flags = source.ne(0).numpy()
    word = int.from_bytes(np.packbits(flags[:HEADER], bitorder="little").tobytes(), "little")
    signals = Signal(word & (1 << SIGNAL_BITS) - 1)
    steps = word >> SIGNAL_BITS
    if steps & steps >> STEP_BITS:
        signals |= Signal.OUT_OF_STEP
    return signals, flags[HEADER:].tolist()
