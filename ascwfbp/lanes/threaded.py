"""A lane whose collectives take several moves, made by a thread that sleeps while it is idle."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable

import torch

from ascwfbp.compat.devices import Handover
from ascwfbp.lanes.lane import LastMove, Moves, Work

POLL_SECONDS = 0.1

Collective = Callable[[torch.Tensor], Moves | None]  # It yields its moves, or makes them itself.


class ThreadWork:
    def __init__(self, collective: Collective, buffer: torch.Tensor) -> None:
        packed = Handover(buffer.device) if buffer.is_cuda else None
        # To autograd, a write at an unknown time would be an edit.
        self.moves = _on_the_cpu(collective, buffer.data, packed)
        self.move: Work | None = None
        self.finished = threading.Event()
        self.error: Exception | None = None

    def wait(self, seconds: float) -> bool:
        finished = self.finished.wait(seconds)
        if self.error is not None:
            raise RuntimeError(f"{type(self.error).__name__}: {self.error}") from self.error
        return finished

    def is_done(self) -> bool:
        return self.finished.is_set()


def _on_the_cpu(collective: Collective, buffer: torch.Tensor, packed: Handover | None) -> Moves:
    """The library underneath may not know CUDA."""
    if packed is None:
        yield from collective(buffer) or ()
        return
    with packed.taken():
        staged = buffer.cpu()
        moves = collective(staged)
    yield from moves or ()
    with packed.taken():
        buffer.copy_(staged)


class LaneThread:
    """Runs collectives in the order given. After one has failed, all do.

    While a `LastMove` travels, the next collective makes its first, so that the link need not wait
    for this thread to get a core. The moves still start in one order on all ranks.
    """

    def __init__(self, name: str) -> None:
        self._stopping = False
        self._failure: Exception | None = None
        self._queue: queue.SimpleQueue[ThreadWork | None] = queue.SimpleQueue()
        self._running: list[ThreadWork] = []
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def start(self, collective: Collective, buffer: torch.Tensor) -> Work:
        work = ThreadWork(collective, buffer)
        self._queue.put(work)
        return work

    def check(self) -> None:
        """A collective calls this while it waits."""
        if self._stopping:
            raise RuntimeError("the lane was closed")

    def stop(self) -> bool:
        """Whether the thread has ended."""
        self._stopping = True
        self._queue.put(None)
        self._thread.join(1)
        return not self._thread.is_alive()

    def _serve(self) -> None:
        while self._take_turn():
            pass

    def _take_turn(self) -> bool:
        running = self._running
        is_ending = len(running) == 1 and isinstance(running[0].move, LastMove)
        if running and not (is_ending and not self._queue.empty() and not self._stopping):
            self._advance(running[0])
        elif (work := self._queue.get()) is not None:
            running.append(work)
            self._advance(work)
        else:
            return False
        return True

    def _advance(self, work: ThreadWork) -> None:
        try:
            if self._failure is None:
                while work.move is not None and not work.move.wait(POLL_SECONDS):
                    self.check()
                work.move = next(work.moves, None)
        except Exception as error:
            self._failure = error
        if work.move is None or self._failure is not None:
            self._running.remove(work)
            work.moves, work.move, work.error = iter(()), None, self._failure
            work.finished.set()
