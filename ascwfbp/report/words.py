"""Figures and users' names, as a report writes them."""

from __future__ import annotations

from ascwfbp.base.checks import escaped
from ascwfbp.base.text import count_text, size_text
from ascwfbp.profiler.observation import Observation
from ascwfbp.solver import Workload

LONGEST_NAME = 120


def plain(name: str) -> str:
    text = escaped(name[:LONGEST_NAME])
    return text + "..." if name[LONGEST_NAME:] else text


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{2 if seconds < 0.01 else 1}f} ms"


def gradients(workload: Workload) -> str:
    return f"{count_text(len(workload.gradients), 'gradient')} ({size_text(workload.bytes)})"


def rank_name(observation: Observation, rank: int) -> str:
    return f"rank {rank} ({plain(observation.hosts[rank])})"
