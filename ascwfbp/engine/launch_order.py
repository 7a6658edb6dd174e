"""Keeps a rank's NCCL launches in the order of every other rank's.

On Gloo and MPI each rank issues a group when it likes. NCCL's kernels wait for their peers on the
GPU, so all ranks must launch in one order, across every group in the process: ours, another
optimizer's, the script's and Horovod's. When a gradient is ready differs by rank, so:

- Nothing leaves before a step's last backward pass, and every group has left when that pass
  returns. A collective between passes, such as the loss's, then has one place in the order.
- Once another collective has been seen inside backward, as SyncBatchNorm's are, nothing leaves
  until the pass ends.
- Beside another optimizer on NCCL, nothing leaves until the round closes.
"""

from __future__ import annotations

import statistics
import weakref
from collections import deque

from ascwfbp.engine.arrivals import HISTORY
from ascwfbp.lanes import Lanes

_live: weakref.WeakSet[LaunchOrder] = weakref.WeakSet()


class LaunchOrder:
    """One for each connected engine. Unless `early`, groups always wait for the close."""

    def __init__(self, lanes: Lanes, passes: int, on_gpu: bool, early: bool) -> None:
        self.may_launch = True  # In the middle of the running pass.
        self._lanes, self._on_gpu, self._early = lanes, on_gpu, early
        self._history: deque[int] = deque(maxlen=HISTORY)
        self._expected, self._passes = passes, 0
        self._foreign: int | None = None  # Others' launches, when the running pass was first seen.
        self._interleaved = False
        _live.add(self)

    @property
    def matters(self) -> bool:
        """Until its lanes are open, a job on a GPU is taken to use NCCL."""
        return self._lanes.transports.get("cuda", "nccl" if self._on_gpu else "") == "nccl"

    def has_rivals(self) -> bool:
        """The parts of one layout are no rivals, since all its ranks run the same graph."""
        others = (order for order in list(_live) if not order._lanes.is_kin(self._lanes))
        return self.matters and any(order.matters for order in others)

    def gradient_ready(self) -> None:
        if self._foreign is None and self.matters:
            self._foreign = self._lanes.foreign_launches()
            self.may_launch = self._is_last_pass() and not self._interleaved

    def pass_ended(self) -> bool:
        """Whether to issue what is still waiting for a gradient."""
        if self._foreign is None:
            return False
        self._interleaved |= self._foreign != self._lanes.foreign_launches()
        last = self._is_last_pass()
        self._foreign, self._passes = None, self._passes + 1
        return last

    def round_ended(self) -> None:
        if self._passes:
            self._history.append(self._passes)
            self._expected = statistics.median_high(self._history)
        self._foreign, self._passes, self.may_launch = None, 0, True

    def set_passes(self, passes: int) -> None:
        self._history.clear()
        self._expected = passes

    def close(self) -> None:
        _live.discard(self)

    def _is_last_pass(self) -> bool:
        return self._early and self._passes + 1 >= self._expected and not self.has_rivals()
