"""What one training step computes, and when its gradients appear."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import pairwise
from typing import ClassVar

import numpy as np

from ascwfbp.base import checks
from ascwfbp.solver.document import OPTIONAL, Document
from ascwfbp.solver.network import Floats
from ascwfbp.solver.schedule import Transfer, check_format

USUAL_SHARES = {"lossless": 0.89, "bf16": 1 / 2, "int8": 65 / 256, "int4": 33 / 256}  # Of float32.


@dataclass(frozen=True)
class Gradient:
    """One tensor to reduce. Times count from the start of the step, so they include forward.

    A table has `touched_bytes`: what a rank sends if only the rows that are not zero travel. If it
    is tied, the head's dense share is ready at `early_seconds`, and the rows are what comes after.
    """

    name: str
    bytes: int
    ready_seconds: float
    needed_seconds: float = 0.0  # When forward first uses the parameter.
    touched_bytes: int | None = field(default=None, metadata=OPTIONAL)
    early_seconds: float | None = field(default=None, metadata=OPTIONAL)

    def __post_init__(self) -> None:
        of = f"of {checks.text(self.name, 'the name of a gradient')[:200]!r}"
        checks.store(
            self,
            bytes=checks.whole(self.bytes, f"bytes {of}"),
            ready_seconds=checks.amount(self.ready_seconds, f"ready_seconds {of}"),
            needed_seconds=checks.amount(self.needed_seconds, f"needed_seconds {of}"),
        )
        if self.touched_bytes is not None:
            checks.store(
                self, touched_bytes=checks.whole(self.touched_bytes, f"touched_bytes {of}")
            )
        if self.early_seconds is not None:
            early = checks.amount(
                self.early_seconds, f"early_seconds {of}", high=self.ready_seconds
            )
            checks.store(self, early_seconds=early)
            if self.touched_bytes is None:
                raise ValueError(f"early_seconds {of} needs touched_bytes too")


@dataclass(frozen=True)
class CodecCost:
    """What a format does to these gradients.

    It leaves a `share` of their bytes, and takes `seconds_per_byte` to encode and decode them once.
    That changes them by `error`, as a share of their norm.
    """

    wire: str
    share: float
    seconds_per_byte: float = 0.0
    error: float = 0.0

    def __post_init__(self) -> None:
        check_format(self.wire)
        of = f"of {self.wire}"
        checks.store(
            self,
            share=checks.amount(self.share, f"share {of}", high=1),
            seconds_per_byte=checks.amount(self.seconds_per_byte, f"seconds_per_byte {of}", high=1),
            error=checks.amount(self.error, f"error {of}"),
        )
        if self.share < 0.001:
            raise ValueError(f"share {of} must be at least 0.001, not {self.share:g}")


@dataclass(frozen=True)
class Workload(Document):
    """A step's gradients in the order that backward finishes them, and its compute times.

    A group of m bytes can leave `pack_seconds_per_byte * m` after its last gradient is ready.
    `reads` is what the script needs of the mean before each update: its "norm", or its "values".
    `send_seconds_per_byte` is the processor time that an all-reduce takes from what runs beside it.
    Backward's times include that already.
    """

    KIND: ClassVar[str] = "workload"
    NEWEST_VERSION: ClassVar[int] = 3
    PARTS: ClassVar[dict[str, type]] = {"gradients": Gradient, "codecs": CodecCost}

    gradients: tuple[Gradient, ...]
    forward_seconds: float
    backward_seconds: float
    update_seconds: float = 0.0
    pack_seconds_per_byte: float = 0.0
    reads: str | None = field(default=None, metadata=OPTIONAL)
    send_seconds_per_byte: float | None = field(default=None, metadata=OPTIONAL)
    codecs: tuple[CodecCost, ...] | None = field(default=None, metadata=OPTIONAL)

    def __post_init__(self) -> None:
        checks.store(
            self,
            gradients=checks.instances(self.gradients, Gradient, "gradients"),
            forward_seconds=checks.amount(self.forward_seconds, "forward_seconds"),
            backward_seconds=checks.amount(self.backward_seconds, "backward_seconds"),
            update_seconds=checks.amount(self.update_seconds, "update_seconds"),
            pack_seconds_per_byte=checks.amount(
                self.pack_seconds_per_byte, "pack_seconds_per_byte"
            ),
        )
        if (sending := self.send_seconds_per_byte) is not None:
            checks.store(
                self, send_seconds_per_byte=checks.amount(sending, "send_seconds_per_byte")
            )
        if self.codecs is not None:
            checks.store(self, codecs=checks.instances(self.codecs, CodecCost, "codecs"))
        if self.reads not in (None, "norm", "values"):
            raise ValueError(f"unknown reads {checks.show(self.reads)}: use norm or values")
        names: set[str] = set()
        for gradient in self.gradients:
            if gradient.name in names:
                raise ValueError(f"two gradients are named {checks.show(gradient.name)}")
            names.add(gradient.name)
        for earlier, later in pairwise(self.gradients):
            if later.ready_seconds < earlier.ready_seconds:
                raise ValueError(
                    f"gradients must be in ready order, but {checks.show(later.name)} is ready "
                    f"before {checks.show(earlier.name)}"
                )
        checks.whole(self.bytes, "the sum of the gradients' bytes")

    @property
    def format_version(self) -> int:
        if self.codecs is not None:
            return 3
        has_tables = any(gradient.touched_bytes is not None for gradient in self.gradients)
        return 2 if has_tables or self.reads or self.send_seconds_per_byte is not None else 1

    @property
    def bytes(self) -> int:
        return sum(gradient.bytes for gradient in self.gradients)

    @property
    def compute_seconds(self) -> float:
        """When backward ends."""
        return self.forward_seconds + self.backward_seconds

    def codec(self, wire: str) -> CodecCost:
        """One that was not measured is taken to code float32, in no time."""
        measured = (cost for cost in self.codecs or () if cost.wire == wire)
        return next(measured, None) or CodecCost(wire, USUAL_SHARES[wire])

    def share(self, transfer: Transfer) -> float:
        """How much of its bytes crosses the link."""
        return 1.0 if transfer.wire is None else self.codec(transfer.wire).share

    def within_cycle(self) -> tuple[Floats, Floats, float]:
        """When each gradient is ready and needed, and when backward ends.

        Steps that overlap take turns on the link, so here no gradient is ready outside backward,
        and no parameter is first needed after forward.
        """
        ready = np.array([gradient.ready_seconds for gradient in self.gradients])
        needed = np.array([gradient.needed_seconds for gradient in self.gradients])
        end = float(ready.max(initial=self.compute_seconds))
        return ready.clip(min=self.forward_seconds), needed.clip(max=self.forward_seconds), end
