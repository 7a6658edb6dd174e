"""All that differs between the CPU and a GPU. No other module calls `torch.cuda`."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import time
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

_single_threaded_for: set[int] = set()


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def gpu_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def device_of_rank(local_rank: int) -> torch.device:
    """A launcher may show each rank all of its host's GPUs, or only its own."""
    count = gpu_count()
    return torch.device("cuda", local_rank % count) if count else torch.device("cpu")


def model_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if is_gpu(device) else device.type


def identity(device: torch.device) -> str:
    """The same for two ranks exactly if NCCL takes them to share a GPU."""
    host = os.environ.get("NCCL_HOSTID") or socket.gethostname()
    return f"{host} {torch.cuda.get_device_properties(device).uuid}"


def nccl_version() -> tuple[int, ...]:
    return tuple(torch.cuda.nccl.version()[:3])


def select(device: torch.device) -> None:
    """Every new thread starts on GPU 0, and would take memory there."""
    if is_gpu(device):
        torch.cuda.set_device(device)


def synchronize(device: torch.device) -> None:
    """Wait for all of a device's work, that of NCCL included."""
    if is_gpu(device):
        torch.cuda.synchronize(device)


def current_stream() -> object:
    """None until the process has used a GPU."""
    return torch.cuda.current_stream() if torch.cuda.is_initialized() else None


def generators(device: torch.device) -> list[torch.Generator]:
    on_gpu = [torch.cuda.default_generators[device.index]] if is_gpu(device) else []
    return [torch.default_generator, *on_gpu]


def forked_randomness(device: torch.device) -> contextlib.AbstractContextManager[None]:
    return torch.random.fork_rng([device] if is_gpu(device) else [])


def backward_on_callers_thread(owner: object, wanted: bool) -> None:
    """While any owner asks for it, autograd does not hand a GPU's part to a thread of its own.

    A wait there would ignore Ctrl-C, and a nested pass that ends there would look like the
    outermost. The setting belongs to the calling thread, and changes nothing on the CPU.
    """
    before = bool(_single_threaded_for)
    (_single_threaded_for.add if wanted else _single_threaded_for.discard)(id(owner))
    if wanted or before:
        torch.autograd.set_multithreading_enabled(not _single_threaded_for)


@contextlib.contextmanager
def noting_synchronizations() -> Iterator[list[str]]:
    """Afterwards, the list has the source line of each operator that stopped the host."""
    lines: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lines
        finally:
            torch.cuda.set_sync_debug_mode("default")
    stops = (w for w in caught if "called a synchronizing CUDA operation" in str(w.message))
    lines += [f"{os.path.basename(stop.filename)}:{stop.lineno}" for stop in stops]


class Handover:
    """Lets another thread use what the current stream has been given so far."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._given = torch.cuda.current_stream(device).record_event()

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        """On a stream of its own, so that it need not wait for later work."""
        select(self._device)
        self._given.synchronize()
        with torch.cuda.stream(torch.cuda.Stream(self._device)):
            yield


class SideStream:
    """Runs work beside the current stream's, after what that has been given so far."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device, priority=-1)

    @contextlib.contextmanager
    def using(self, buffer: torch.Tensor) -> Iterator[None]:
        self._stream.wait_stream(torch.cuda.current_stream(buffer.device))
        buffer.record_stream(self._stream)
        with torch.cuda.stream(self._stream):
            yield

    def end(self) -> Any:
        """An event, after what it has been given so far."""
        return self._stream.record_event()


def follow(event: torch.cuda.Event, device: torch.device) -> None:
    torch.cuda.current_stream(device).wait_event(event)


class Fetch:
    """Copies a tensor to the CPU. Only `result` waits for the GPU."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True)
        on_gpu = is_gpu(tensor.device)
        self._done = torch.cuda.current_stream(tensor.device).record_event() if on_gpu else None

    def result(self) -> torch.Tensor:
        if self._done is not None:
            self._done.synchronize()
        return self._copy


class Streams:
    """Orders the uses of some buffers, which hooks and scripts make on any stream they like."""

    def __init__(self, buffers: Iterable[torch.Tensor]) -> None:
        self._buffers = [buffer for buffer in buffers if buffer.is_cuda]
        self._devices = {buffer.device for buffer in self._buffers}
        self._ahead = set(map(torch.cuda.current_stream, self._devices))
        self._users = set(self._ahead)
        self._several = False

    def note(self) -> None:
        """The current streams hold work that the next use must follow."""
        self._ahead.update(map(torch.cuda.current_stream, self._devices))

    def use(self, reading: Iterable[torch.Tensor | None] = ()) -> None:
        """Call before each use. `reading` may be freed before the use has run."""
        if not self._devices:
            return
        current = {device: torch.cuda.current_stream(device) for device in self._devices}
        for stream in self._ahead - set(current.values()):
            current[stream.device].wait_stream(stream)
            self._several = True
        self._ahead = set(current.values())
        borrowed = [] if self._ahead <= self._users else list(self._buffers)
        self._users |= self._ahead
        if self._several:
            borrowed += [t for t in reading if t is not None and not t.is_sparse]
        for tensor in borrowed:  # The allocator reuses memory as soon as its own stream is done.
            if tensor.device in current:
                tensor.record_stream(current[tensor.device])


class Mark(NamedTuple):
    moment: Any
    pauses: int


class Clock:
    """Times a device's work, less its pauses. Taking a mark never waits for a GPU."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._pauses: list[tuple[Any, Any]] = []
        self._paused_seconds = [0.0]  # Before each pause that has been read, and after the last.

    def now(self) -> Mark:
        return Mark(self._moment(), len(self._pauses))

    def between(self, first: Mark, last: Mark) -> float:
        """Without the pauses."""
        paused = self._paused_seconds
        for pause in self._pauses[len(paused) - 1 : max(first.pauses, last.pauses)]:
            paused.append(paused[-1] + self._seconds(*pause))
        return self.elapsed(first, last) - paused[last.pauses] + paused[first.pauses]

    def elapsed(self, first: Mark, last: Mark) -> float:
        return self._seconds(first.moment, last.moment)

    def pauses(self, first: Mark) -> list[tuple[float, float]]:
        """When each began and ended, in seconds from a mark."""
        since = functools.partial(self._seconds, first.moment)
        return [(since(began), since(ended)) for began, ended in self._pauses[first.pauses :]]

    def _moment(self) -> Any:
        if not is_gpu(self.device):
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.device))
        return event

    def _seconds(self, first: Any, last: Any) -> float:
        if not is_gpu(self.device):
            return float(last - first)
        first.synchronize()
        last.synchronize()
        return float(first.elapsed_time(last)) / 1000


@contextlib.contextmanager
def paused(clocks: Iterable[Clock]) -> Iterator[None]:
    """On a GPU, only the time for which the stream stands idle inside counts as a pause."""
    began = [(clock, clock._moment()) for clock in clocks]
    yield
    for clock, moment in began:
        clock._pauses.append((moment, clock._moment()))
