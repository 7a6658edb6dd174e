"""The seam between the CPU and a GPU."""

import ast
import itertools
import time
from pathlib import Path

import torch

from ascwfbp.compat import devices

ROOT = Path(__file__).parents[2]


def test_only_the_seam_calls_torch_cuda():
    callers = {
        str(path.relative_to(ROOT))
        for folder in ("ascwfbp", "profiler", "solver")
        for path in (ROOT / folder).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Attribute) and ast.unparse(node) == "torch.cuda"
    }
    assert callers == {"ascwfbp/compat/devices.py"}


def test_a_clock_leaves_its_pauses_out(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", itertools.count().__next__)
    clock = devices.Clock(torch.device("cpu"))
    first = clock.now()
    with devices.paused([clock]):
        inside = time.perf_counter()
    middle = clock.now()
    with devices.paused([clock]):
        pass
    last = clock.now()
    assert (inside, middle.moment, last.moment) == (2, 4, 7)
    assert [clock.between(*pair) for pair in ((middle, last), (first, middle))] == [2, 2]
    assert clock.between(first, last) == 4


def test_a_rank_that_is_shown_one_gpu_takes_it(monkeypatch):
    chosen = []
    for count in (0, 1, 4):
        monkeypatch.setattr(devices, "gpu_count", lambda count=count: count)
        chosen.append(str(devices.device_of_rank(3)))
    assert chosen == ["cpu", "cuda:0", "cuda:3"]


def test_backward_stays_on_the_callers_thread_until_no_owner_asks():
    first, second, threaded = object(), object(), []
    for owner, wanted in ((first, True), (second, True), (first, False), (second, False)):
        devices.backward_on_callers_thread(owner, wanted)
        threaded.append(torch.autograd.is_multithreading_enabled())
    assert threaded == [False, False, False, True]
