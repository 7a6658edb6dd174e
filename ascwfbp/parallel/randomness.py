"""Random numbers that agree where ranks replicate an operator, and differ between its parts."""

from __future__ import annotations

import contextlib
import itertools
import random
from collections.abc import Callable, Iterator

import torch

from ascwfbp import devices
from ascwfbp.profiler.graph.calls import Call

_seeds_made = itertools.count()


class Randomness:
    """Each use draws from a new seed, whatever the script's own generators hold."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._seeds = random.Random(seed)
        self._generators = devices.generators(device)

    @contextlib.contextmanager
    def drawing(self) -> Iterator[Callable[[int], None]]:
        """Yields what to call before a random operator. The script's generators are restored."""
        seed = self._seeds.getrandbits(62)
        states = [generator.get_state() for generator in self._generators]

        def reseed(offset: int) -> None:
            for generator in self._generators:
                generator.manual_seed(seed + offset)

        try:
            yield reseed
        finally:
            for generator, state in zip(self._generators, states, strict=True):
                generator.set_state(state)


def new_seed() -> int:
    """It follows torch's generator without drawing from it, as the ranks' batches may need that."""
    state = torch.get_rng_state().numpy().tobytes()
    return random.Random(state + b"%d" % next(_seeds_made)).getrandbits(62)


def is_random(call: Call) -> bool:
    if call["train"] is False or call["dropout_p"] == 0:
        return False
    return torch.Tag.nondeterministic_seeded in call.tags


def seed_offset(operator: int, part: int) -> int:
    return random.Random(f"{operator} {part}").getrandbits(62)
