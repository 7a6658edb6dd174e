"""A lane on an NCCL group. Each group launches its kernels on a CUDA stream of its own."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from concurrent import futures
from typing import Any, cast

import torch
import torch.distributed as dist

from ascwfbp.base.deadlines import in_background, poll
from ascwfbp.compat import devices, torch_private
from ascwfbp.lanes import cleanup, nccl_settings
from ascwfbp.lanes.lane import LIBRARY_TIMEOUT, Moves, Runs, Work
from ascwfbp.lanes.watch import Watch

DRAIN_SECONDS = 1.0
WARM_UP_ELEMENTS = (1, 1 << 20)  # NCCL picks its algorithm by size, and connects each apart.


class NcclWork:
    """It exists before its launch, which can block too."""

    def __init__(self, lane: NcclLane) -> None:
        self.launched = time.monotonic()
        self._lane = lane
        self._parts: list[tuple[Any, Any]] | None = None  # torch's works, and their results.
        self._error = ""

    def launch(self, start: Callable[[], list[Any]]) -> None:
        try:
            self._parts = [(work, work.get_future_result()) for work in start()]
        except RuntimeError as error:
            self._parts, self._error = [], str(error)

    def wait(self, seconds: float) -> bool:
        if not poll(self.is_done, seconds):
            return False
        if not self.follow():
            raise RuntimeError(self.error())
        self._parts = []
        return True

    def follow(self) -> bool:
        """Make the current stream wait for it, and not the host. False if it has failed."""
        # Asked first: torch's `wait` is silent after an abort, and after an error it aborts this
        # one group inline, which blocks for as long as another lane's kernel is stuck.
        if self.error():
            return False
        for work, _ in self._parts or ():
            work.wait()
        return True

    def is_done(self) -> bool:
        parts = self._parts or ()
        return self._lane.aborted or all(end.done() or work.is_completed() for work, end in parts)

    def has_ended(self) -> bool:
        """Later than `is_done`, as torch's watchdog reports it, but with no call into CUDA."""
        parts = self._parts
        return parts is not None and all(end.done() for _, end in parts)

    def error(self) -> str:
        if self._lane.aborted:  # Its kernels then end, with nothing of use in their buffers.
            return "the lane was aborted"
        failed = any(end.done() and int(end.value()) != 0 for _, end in self._parts or ())
        return self._error or ("NCCL reported an error" if failed else "")


class StreamWork:
    """NCCL's operations with kernels between them, on a stream that follows each in turn."""

    def __init__(self, works: list[NcclWork], end: Any, device: torch.device) -> None:
        self._works, self._end, self._device = works, end, device

    def wait(self, seconds: float) -> bool:
        if not poll(self.is_done, seconds):
            return False
        if not self.follow():
            raise RuntimeError(self._error())
        return True

    def follow(self) -> bool:
        """See `NcclWork`."""
        if self._error():
            return False
        devices.follow(self._end, self._device)
        return True

    def is_done(self) -> bool:
        return bool(self._error()) or all(work.is_done() for work in self._works)

    def _error(self) -> str:
        return next(filter(None, (work.error() for work in self._works)), "")


class LaneStream:
    """As `LaneThread`, but all of a collective's moves are launched at once."""

    def __init__(self, device: torch.device) -> None:
        devices.select(device)
        self._stream = devices.SideStream(device)

    def start(self, moves: Callable[[torch.Tensor], Moves], buffer: torch.Tensor) -> Work:
        works = []
        with self._stream.using(buffer):
            for work in moves(buffer.data):
                works.append(cast(NcclWork, work))
                works[-1].follow()  # A failure shows when the whole is waited for.
        return StreamWork(works, self._stream.end(), buffer.device)

    def stop(self) -> bool:
        return True


class NcclLane:
    """Launches from the caller's thread: NCCL deadlocks unless all ranks launch in one order."""

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        device: torch.device,
        watch: Watch,
        exchanges: bool,
    ) -> None:
        self.aborted, self.launches = False, 0
        self._rank, self._size, self._device = rank, size, device
        self._timeout = watch.timeout
        self._running: deque[NcclWork] = deque()
        self._ending: futures.Future[None] | None = None
        devices.select(device)
        with nccl_settings.for_new_group():
            self._group = torch_private.nccl_group(store, rank, size, LIBRARY_TIMEOUT)
        watch.oversee(self)
        self._warm_up(exchanges)

    def all_reduce(self, buffer: torch.Tensor, awaited: bool = False) -> Work:
        # The group's stream first waits for the current one, which packed the buffer.
        return self._launch(lambda group: [group.allreduce([buffer])])

    def reduce_scatter(self, buffer: torch.Tensor, scratch: torch.Tensor | None = None) -> Work:
        def start(group: Any) -> list[Any]:
            equal, mine, rest = self._parts(buffer)
            works = [torch_private.reduce_scatter(group, mine, equal)] if len(equal) else []
            return works + ([group.allreduce([rest])] if len(rest) else [])

        return self._launch(start)

    def all_gather(self, buffer: torch.Tensor) -> Work:
        def start(group: Any) -> list[Any]:
            equal, mine, rest = self._parts(buffer)
            works = [torch_private.all_gather(group, equal, mine)] if len(equal) else []
            return works + ([group.broadcast(rest, self._size - 1)] if len(rest) else [])

        return self._launch(start)

    def exchange(self, runs: Runs, run_bytes: int) -> Work:
        return self._launch(lambda group: [runs.as_bytes().start(group)])

    def oldest(self) -> NcclWork | None:
        """The first operation that is still running, or has failed. For the watch's thread."""
        running = self._running
        while running and running[0].has_ended() and not running[0].error():
            running.popleft()
        return running[0] if running else None

    def abort(self) -> None:
        """Each lane's abort has a thread, since it returns only once no lane's kernel is stuck."""
        if not self.aborted and self._ending is None:
            self.aborted = True
            self._end(lambda: torch_private.end_nccl_group(self._group, abort=True))

    def release(self) -> bool:
        def shut_down() -> None:
            # An abort could cut off a peer that is still receiving, and a shutdown would wait for
            # ever on an operation that no peer has launched.
            works = list(self._running)
            done = poll(lambda: all(work.is_done() for work in works), DRAIN_SECONDS)
            self.aborted = not done or any(work.error() for work in works)
            torch_private.end_nccl_group(self._group, abort=self.aborted)

        return (self._ending or self._end(shut_down)).done()

    def _end(self, end: Callable[[], None]) -> futures.Future[None]:
        def run() -> None:
            devices.select(self._device)
            end()
            self._group = None

        self._ending = in_background(run)
        cleanup.finish_before_exit(self._ending, self._timeout)
        return self._ending

    def _launch(self, start: Callable[[Any], list[Any]]) -> NcclWork:
        work, group = NcclWork(self), self._group
        self.launches += 1
        self._running.append(work)
        work.launch(lambda: [] if self.aborted else start(group))
        return work

    def _parts(self, buffer: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """What NCCL's halves can take in place, this rank's part of it, and the few left over."""
        length = len(buffer) // self._size
        equal, rest = buffer.tensor_split([length * self._size])
        return equal, equal[self._rank * length :][:length], rest

    def _warm_up(self, exchanges: bool) -> None:
        """NCCL connects on first use and blocks the host to do so, which backward must not."""
        works = []
        for elements in WARM_UP_ELEMENTS:
            length = max(elements // self._size, 1) * self._size + 1
            buffer = torch.zeros(length, dtype=torch.float32, device=self._device)
            works += [self.all_reduce(buffer), self.reduce_scatter(buffer), self.all_gather(buffer)]
        if exchanges:
            lengths = [length // self._size] * self._size
            runs = Runs(buffer[1:], lengths, torch.empty_like(buffer[1:]), lengths)
            works.append(self.exchange(runs, 0))
        if not all(work.wait(self._timeout) for work in works):
            raise TimeoutError(f"NCCL did not connect in {self._timeout:g} s")
