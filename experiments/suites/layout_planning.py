"""What `ascwfbp layout` takes for a large model, and how a matmul's bytes fall with devices."""

from __future__ import annotations

import json
import subprocess
import sys
import time
from typing import Any

import torch

from ascwfbp.profiler.graph import capture
from ascwfbp.solver import layout
from experiments.harness.environment import ROOT

LARGE = "examples/layout_models.py:transformer_7b --devices 1024 --per-node 8 --memory 40GB"
OPTIONS = ("", "--performance --pipeline")
DEVICES, SIDE = (8, 64, 512, 4096), 2**16


def time_commands(rounds: int) -> list[dict[str, Any]]:
    """The whole command's seconds, from Python's start, and the search's share of them."""
    rows: dict[str, dict[str, Any]] = {}
    for options in OPTIONS * rounds:
        command = [sys.executable, "-m", "ascwfbp", "layout", *f"{LARGE} {options} --json".split()]
        began = time.perf_counter()
        done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True, timeout=600)
        seconds, answer = time.perf_counter() - began, json.loads(done.stdout)
        row = rows.setdefault(options, {"options": options, "seconds": [], "search_seconds": []})
        row["seconds"].append(seconds)
        row["search_seconds"].append(answer["search_seconds"])
        row["totals"] = answer["totals"]
    return list(rows.values())


def matmul_bytes() -> list[dict[str, Any]]:
    """A square product, with the gradients of both sides."""
    with torch.device("meta"):
        square = torch.empty(SIDE, SIDE, requires_grad=True)
        graph = capture(torch.nn.Linear(SIDE, SIDE, bias=False), square).graph
    return [
        {
            "devices": devices,
            "sent_bytes": layout.plan_layout(graph, devices, split_batch=True).sent_bytes,
            "data_sent_bytes": layout.data_plan(graph, devices, split_batch=True).sent_bytes,
        }
        for devices in DEVICES
    ]
