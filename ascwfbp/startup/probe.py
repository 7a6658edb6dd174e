"""Records a job's steps for `ascwfbp compare`, and holds the process once it must not go on."""

from __future__ import annotations

import functools
import itertools
import json
import multiprocessing.util
import os
import random
import sys
import time
import weakref
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from ascwfbp.base.files import write_whole
from ascwfbp.compat import launchers, torch_private
from ascwfbp.compat.devices import Clock, Mark
from ascwfbp.frontends.ddp.wrapper import alive, in_use
from ascwfbp.startup.saves import Guard

HELD_SECONDS = 60.0  # Then the command is gone, or cannot reach this host.


class Probe:
    """A step ends when the first optimizer to have stepped steps again."""

    def __init__(self, folder: str, steps: int, scratch: str, began: float) -> None:
        self._folder, self._steps = Path(folder), steps
        self._optimizer: Any = lambda: None
        self._clock = Clock(torch.device("cpu"))
        self._marks: list[Mark] = []
        self._tuning: list[bool] = []
        self._losses: list[list[torch.Tensor]] = [[]]
        self._rank, self._size, self._pid = 0, 1, os.getpid()
        self._wrappers: dict[int, bool] = {}  # Whether each of ours has left the job to torch.
        _seed()
        Guard(Path(scratch), began, self._hold)
        register_optimizer_step_post_hook(self._stepped)
        backward = torch.autograd.backward

        @functools.wraps(backward)
        def noting_the_loss(tensors: Any, *args: Any, **kwargs: Any) -> None:
            self._note_loss(tensors)
            backward(tensors, *args, **kwargs)

        torch.autograd.backward = noting_the_loss

    @torch_private.outside_compiler
    def _note_loss(self, root: Any) -> None:
        if torch.is_tensor(root) and root.numel() == 1 and torch_private.backward_id() == -1:
            self._losses[-1].append(root.detach().clone())

    @torch_private.outside_compiler
    def _stepped(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if self._optimizer() is None:
            self._optimizer, self._pid = weakref.ref(optimizer), os.getpid()
            if not self._marks:
                self._clock = Clock(optimizer.param_groups[0]["params"][0].device)
                # Unlike an exit handler, it also runs in a rank that was forked.
                multiprocessing.util.Finalize(None, self._write, [None], exitpriority=0)
        if optimizer is not self._optimizer():
            return
        self._marks.append(self._clock.now())
        self._losses.append([])
        wrappers = alive()
        self._tuning.append(any(model.tuning for model in in_use(wrappers)))
        self._wrappers |= {id(model): model.is_torchs for model in wrappers}
        if dist.is_initialized():
            self._rank, self._size = dist.get_rank(), dist.get_world_size()
        if len(self._marks) >= self._steps:
            self._hold("")

    def _hold(self, reason: str) -> NoReturn:
        """An exception would run the script's handlers, which may save."""
        self._write(reason)
        time.sleep(HELD_SECONDS)
        os._exit(1)

    def _write(self, held_for: str | None) -> None:
        marks = self._marks if os.getpid() == self._pid else []  # A loader's worker may be held.
        record = {
            "rank": self._rank,
            "ranks": self._size,
            "seconds": [self._clock.elapsed(*pair) for pair in itertools.pairwise(marks)],
            "losses": [sum(map(float, losses)) for losses in self._losses[: len(marks)] if losses],
            "tuning": self._tuning[: len(marks)],
            "wrappers": list(self._wrappers.values()),
            "has_optimizer": "ascwfbp.frontends.optimizer.optimizer" in sys.modules,
            "held_for": held_for,
        }
        write_whole(self._folder / f"{os.getpid()}.json", json.dumps(record).encode())


def _seed() -> None:
    """So that the losses can be compared even if the script sets no seed."""
    launch = launchers.find_launch()
    seed = (launch and launch.rank) or 0
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
