"""Random numbers that agree where ranks replicate an operator, and differ between its parts."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator

import torch

from ascwfbp.compat import devices


def draw() -> int:
    """A call that is random takes one number from the script's generator, on every rank."""
    return int(torch.randint(1 << 53, (), device="cpu"))


def next_draw() -> int:
    state = torch.get_rng_state()
    number = draw()
    torch.set_rng_state(state)
    return number


@contextlib.contextmanager
def drawing(device: torch.device) -> Iterator[Callable[[int], None]]:
    """Yields what seeds the generators. The script gets them back as they were."""
    generators = devices.generators(device)
    before = states(device)

    def reseed(seed: int) -> None:
        for generator in generators:
            generator.manual_seed(seed)

    try:
        yield reseed
    finally:
        for generator, state in zip(generators, before, strict=True):
            generator.set_state(state)


@contextlib.contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """If anything inside draws, that takes one number from the script's generator."""
    with drawing(device) as reseed:
        reseed(seed)
        before = states(device)
        yield
        is_random = not all(map(torch.equal, before, states(device)))
    if is_random:
        draw()


def states(device: torch.device) -> list[torch.Tensor]:
    return [generator.get_state() for generator in devices.generators(device)]


def seed_offset(operator: int, part: int) -> int:
    return random.Random(f"{operator} {part}").getrandbits(62)
