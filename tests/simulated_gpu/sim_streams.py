"""Streams as vector clocks. Work runs at once, and fails if another legal order could differ."""

import threading
import time
import warnings
from dataclasses import dataclass, field

import torch

lock = threading.RLock()
problems = []  # Also raised, but a caller may swallow that.
touched = set()  # The GPUs on which this process has a context.
finished = {}  # For each stream, how much of its work the host knows to be over.
stops = []  # What the script's thread has waited for the GPU in, once for each run of waits.
debugging_syncs = False
_has_launched = False
_streams, _defaults = [], {}


def fail(text):
    problems.append(text)
    raise AssertionError(text)


def note_stop(name):
    """Waits with no kernel between them are one stop."""
    global _has_launched
    if threading.current_thread() is threading.main_thread() and _has_launched:
        stops.append(name)
        _has_launched = False


def merge(clock, other):
    with lock:
        clock.update({key: tick for key, tick in other.items() if tick > clock.get(key, 0)})


class _Thread:
    def __init__(self):
        self.index, self.streams = 0, {}


def thread():
    """Autograd's threads take on the device and streams of the script."""
    running = threading.current_thread()
    if isinstance(running, threading._DummyThread):
        running = threading.main_thread()
    return vars(running).setdefault("simulated", _Thread())


def resolve(device=None):
    if isinstance(device, int):
        return torch.device("cuda", device)
    index = None if device is None else torch.device(device).index
    return torch.device("cuda", thread().index if index is None else index)


def set_device(device):
    thread().index = resolve(device).index
    touched.add(thread().index)


def current_stream(device=None):
    device = resolve(device)
    with lock:
        if device not in _defaults:
            _defaults[device] = Stream(device)
    return thread().streams.get(device, _defaults[device])


def set_stream(stream):
    thread().streams[stream.device] = stream


class Stream:
    def __init__(self, device=None, priority=0):
        self.device, self.clock = resolve(device), {}
        self.running = set()  # Kernels that wait for other ranks.
        _streams.append(self)

    def tick(self):
        global _has_launched
        _has_launched = True
        merge(self.clock, finished)
        self.clock[self] = self.clock.get(self, 0) + 1

    def wait_stream(self, other):
        merge(self.clock, other.clock)

    wait_event = wait_stream

    def record_event(self):
        event = Event()
        event.record(self)
        return event

    def synchronize(self):
        note_stop("stream")
        while self.running:
            time.sleep(0.005)
        merge(finished, self.clock)


class StreamContext:
    def __init__(self, stream):
        self.stream = stream

    def __enter__(self):
        self.index, self.before = thread().index, current_stream(self.stream.device)
        set_device(self.stream.device)
        set_stream(self.stream)

    def __exit__(self, *_):
        set_stream(self.before)
        set_device(self.index)


class Event:
    def __init__(self, enable_timing=False):
        self.seen = False

    def record(self, stream):
        self.clock, self.time = dict(stream.clock), time.perf_counter()
        self.stops_before = len(stops)

    def synchronize(self):
        if len(stops) == self.stops_before:  # Else it is read late, and has long happened.
            note_stop("event")
        merge(finished, self.clock)
        self.seen = True

    def elapsed_time(self, last):
        if not (self.seen and last.seen):
            fail("an event was read before it was known to have happened")
        return 1000 * (last.time - self.time)


def synchronize(device=None):
    for stream in list(_streams):
        if stream.device == resolve(device):
            stream.synchronize()


def stop_host(stream):
    stream.synchronize()
    if debugging_syncs:
        warnings.warn("called a synchronizing CUDA operation", stacklevel=2)


@dataclass
class Block:
    """An allocation, and its uses that the host does not know to be over."""

    owner: Stream
    recorded: set = field(default_factory=set)
    uses: dict = field(default_factory=dict)

    def use(self, start, stop, stream, writes, name):
        with lock:
            for key, (tick, other_name) in list(self.uses.items()):
                low, high, other, wrote = key
                if tick <= finished.get(other, 0):
                    del self.uses[key]
                elif (writes or wrote) and low < stop and start < high:  # noqa: SIM102
                    if stream.clock.get(other, 0) < tick:
                        fail(f"{name} and {other_name} share memory on streams with no order")
            self.uses[start, stop, stream, writes] = stream.clock[stream], name

    def free(self):
        for (_, _, stream, _), (tick, name) in self.uses.items():
            known = max(self.owner.clock.get(stream, 0), finished.get(stream, 0))
            if tick > known and stream not in self.recorded:
                problems.append(f"memory was freed while another stream may still run {name}")
