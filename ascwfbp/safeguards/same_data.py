"""Warns when all ranks seem to train on the same data."""

from __future__ import annotations

import hashlib
import warnings

import torch

from ascwfbp.engine import Extension
from ascwfbp.engine.fingerprints import fingerprint
from ascwfbp.lanes import Lanes
from ascwfbp.reducer import Entry
from ascwfbp.reducer.snapshot import grads_of
from ascwfbp.spread.marks import all_marks


class SameData(Extension):
    """It is no error, since a test or a warm-up step may do so on purpose."""

    _is_due = False

    def connected(self, lanes: Lanes | None) -> None:
        self._is_due = True  # For old and new elastic workers alike.

    def laid_out(self, lanes: Lanes, layout: dict[str, Entry]) -> None:
        if not self._is_due:
            return
        self._is_due = False
        entries = () if all_marks() else layout.values()  # Slices share their batch.
        grads = grads_of(entry.parameter for entry in entries)
        found = [fingerprint(grad).tolist() for grad in grads if type(grad) is torch.Tensor]
        digests = lanes.gather(hashlib.sha256(repr(found).encode()).digest(), "Comparing the data")
        telling = any(0 < norm < 1e38 for norm, *_ in found)  # Neither all zero, nor overflowed.
        if len(set(digests)) == 1 and telling:
            warnings.warn(
                f"All {lanes.size} ranks computed the same first gradients, so they seem to read "
                "the same data. Give the sampler ascwfbp.rank() and ascwfbp.size(): RANK is not "
                "set by every launcher, and torch.distributed knows no rank before "
                "init_process_group().",
                stacklevel=2,
            )
