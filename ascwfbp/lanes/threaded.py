"""A lane whose collectives take several moves, made by a thread that sleeps while it is idle."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable

import torch

from ascwfbp.compat.devices import Handover
from ascwfbp.lanes.lane import Moves, Work

POLL_SECONDS = 0.1

Collective = Callable[[torch.Tensor], None]


class ThreadWork:
    def __init__(self, collective: Collective, buffer: torch.Tensor) -> None:
        self._collective, self._buffer = collective, buffer
        self._packed = Handover(buffer.device) if buffer.is_cuda else None
        self.finished = threading.Event()
        self.error: Exception | None = None

    def run(self) -> None:
        """On the CPU's memory, as the library underneath may not know CUDA."""
        buffer = self._buffer.data  # To autograd, a write at an unknown time would be an edit.
        if self._packed is None:
            self._collective(buffer)
            return
        with self._packed.taken():
            staged = buffer.cpu()
            self._collective(staged)
            buffer.copy_(staged)

    def wait(self, seconds: float) -> bool:
        finished = self.finished.wait(seconds)
        if self.error is not None:
            raise RuntimeError(f"{type(self.error).__name__}: {self.error}") from self.error
        return finished

    def is_done(self) -> bool:
        return self.finished.is_set()


class LaneThread:
    """Runs collectives in the order given. After one has failed, all do."""

    def __init__(self, name: str) -> None:
        self._stopping = False
        self._queue: queue.SimpleQueue[ThreadWork | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def start(self, collective: Collective, buffer: torch.Tensor) -> Work:
        work = ThreadWork(collective, buffer)
        self._queue.put(work)
        return work

    def move(self, moves: Callable[[torch.Tensor], Moves], buffer: torch.Tensor) -> Work:
        def collective(data: torch.Tensor) -> None:
            for work in moves(data):
                while not work.wait(POLL_SECONDS):
                    self.check()

        return self.start(collective, buffer)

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
        failure = None
        while (work := self._queue.get()) is not None:
            try:
                if failure is None:
                    work.run()
            except Exception as error:
                failure = error
            work.error = failure
            work.finished.set()
            del work  # An idle lane must not keep a buffer alive.
