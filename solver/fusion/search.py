"""DisCo's backtracking search: change the best candidate in the queue, and queue what is close."""

from __future__ import annotations

import heapq
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from random import Random

from ascwfbp.base import checks
from ascwfbp.solver.fusion.graph import Candidate, positions
from ascwfbp.solver.fusion.moves import MOVES
from ascwfbp.solver.fusion.step import Step

ALPHA = 1.05  # A candidate is queued if it is within this factor of the best.
BETA = 4  # The most moves between two simulations.
PATIENCE = 1000  # Simulations in a row without a gain that end the search.
REPEAT_SHARE = 0.1  # What a candidate that was seen before counts towards that.
AGEING = 1.0002  # A candidate goes back in the queue looking this much slower.
REGION_PRICE = 1.001  # Each region takes time to compile, so it must gain this factor.
MOST_REGIONS = 48


@dataclass(frozen=True)
class Found:
    candidate: Candidate
    step_seconds: float
    simulated: int  # How many candidates were.


def search(
    step: Step,
    budget_seconds: float = math.inf,
    seed: int = 0,
    progress: Callable[[float], object] | None = None,
) -> Found:
    """The same seed finds the same candidate, unless the budget ends the search.

    `progress` is called with the best step's seconds after each simulation.
    """
    if budget_seconds != math.inf:
        checks.amount(budget_seconds, "budget_seconds")
    deadline, random, graph = time.monotonic() + budget_seconds, Random(seed), step.graph
    best, least, idle = graph.whole, cost(step, graph.whole), 0.0
    seen, queue = {best}, [(least, best)]
    step_seconds = step.seconds(best)

    def tries() -> Iterator[Candidate]:
        yield from _starts(step)
        while True:
            priority, parent = queue[0]
            heapq.heapreplace(queue, (priority * AGEING, parent))
            for move in MOVES:
                child = move(graph, parent, random)
                for _ in range(min(int(random.expovariate(1.0)), BETA - 1)):
                    child = random.choice(MOVES)(graph, child, random)
                yield child

    for candidate in tries():
        if idle >= PATIENCE or time.monotonic() > deadline:
            break
        if candidate in seen or len(candidate.regions) > MOST_REGIONS:
            idle += REPEAT_SHARE
            continue
        idle += 1
        seen.add(candidate)
        seconds = cost(step, candidate, ALPHA * least)
        if seconds < math.inf:
            heapq.heappush(queue, (seconds, candidate))
        if seconds < least * (1 - 1e-9):
            best, least, idle = candidate, seconds, 0
            step_seconds = step.seconds(best)
        if progress is not None:
            progress(step_seconds)
    return Found(best, step_seconds, len(seen))


def cost(step: Step, candidate: Candidate, cutoff: float = math.inf) -> float:
    """What the search makes least: the hedged step, and a small charge for regions and copies."""
    price = _price(candidate)
    return price * step.hedged_seconds(candidate, cutoff / price)


def _price(candidate: Candidate) -> float:
    return float(
        REGION_PRICE ** (len(candidate.regions) - 1 + candidate.recomputed.bit_count() / 10)
    )


def _starts(step: Step) -> Iterator[Candidate]:
    """Cuts after equal shares of the bytes: in the graph's order, and with gradients hurried."""
    graph = step.graph
    total = step.bytes_of(graph.everything)
    for count in (8, 16, 4, 32, 2):
        stages, stage, size = [], 0, 0
        for position in positions(graph.gradients):
            stage |= 1 << position
            size += step.bytes_of(1 << position)
            if size >= total / count:
                stages.append(stage)
                stage = size = 0
        heavy = [stage & ~graph.fusible or stage for stage in stages]
        yield graph.in_stages((1 << stage.bit_length()) - 1 for stage in stages[:-1])
        yield graph.in_stages(heavy[:-1], riders=True)
        yield graph.in_stages(stages[:-1])
        yield graph.in_stages(stages)
