"""The collectives by which one optimizer's ranks come to run the same regions, or all go eager."""

from __future__ import annotations

import dataclasses
import json
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch

from ascwfbp.base.race import LEAST_GAIN
from ascwfbp.compiler import registry
from ascwfbp.compiler.choice import Fusion
from ascwfbp.compiler.interference import busy_share
from ascwfbp.lanes import Lanes
from ascwfbp.solver.fusion import Link

if TYPE_CHECKING:
    from ascwfbp.compiler.forward import CompiledForward
    from ascwfbp.engine.planning.profiling import Survey

TRIAL_WINS = 3


class Fusing:
    """Building it is a collective. It is `active` on every rank or on none."""

    def __init__(self, lanes: Lanes, parameters: Mapping[str, torch.Tensor]) -> None:
        self.result: Fusion | None = None
        self._lanes, self._parameters = lanes, parameters
        self._changes = registry.changes
        self._models = registry.holding(parameters.values())
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        for model in self._models:
            held = [p for p in model.model.parameters() if id(p) in self._names]
            model.claims[self] = sum(parameter.nbytes for parameter in held)
        self.active = True
        self.active = self._agree(bool(self._models))

    def has_news(self) -> bool:
        """Whether this rank has compiled a model, or failed to, since the ranks last agreed."""
        if self._changes == registry.changes:
            return False
        self._changes = registry.changes
        models = registry.holding(self._parameters.values())
        failed = self.active and any(model.backend.failure for model in models)
        return failed or not set(models) <= set(self._models)

    def start_profile(self) -> None:
        self.result = None
        for model in self._own():
            model.backend.start_profile(self._names)

    def choose(self, survey: Survey | str, lanes: int, device: torch.device) -> Fusion | None:
        """Rank 0 searches, and all compile its choice."""
        for model in self._own():
            model.backend.timing = False
        if isinstance(survey, str):
            return None
        share = busy_share(self._lanes, survey.network, device, survey.workload.bytes)
        answer = self._search(survey, lanes, share) if self._lanes.rank == 0 else None
        message = self._lanes.broadcast(json.dumps(answer).encode(), 0, "Sharing the regions")
        if isinstance(answer := json.loads(message), str):
            warnings.warn(
                f"ascwfbp could not search for regions ({answer}). Each graph stays whole.",
                stacklevel=2,
            )
        elif answer is not None:
            fusion = Fusion.of(answer)
            # The ranks meet after each region, so that no wait is as long as all the compiling.
            work = self._compile(fusion)
            while self._agree(next(work, False)):
                pass
            self.result = fusion if self.active else None
        return self.result

    def try_out(
        self, step_seconds: Callable[[], float], device: torch.device
    ) -> Generator[None, None, str]:
        """Take real steps against whole graphs and eager mode, in turns. Returns the winner."""
        assert self.result is not None
        rivals = ["whole"] if len(self.result.regions) > len(self.result.cuts) else []
        if device.type == "cpu":  # On a GPU, eager mode may not fit in memory.
            rivals.append("eager")
        kept = "regions"
        for rival in rivals:
            wins = {rival: 0, kept: 0}
            while max(wins.values()) < TRIAL_WINS:
                seconds = {}
                for mode in wins:
                    self._run_as(mode)
                    yield
                    seconds[mode] = step_seconds()
                wins[rival if seconds[rival] < seconds[kept] * (1 - LEAST_GAIN) else kept] += 1
            kept = rival if wins[rival] > wins[kept] else kept
        self._run_as(kept)
        for model in self._own() if kept != "regions" else ():
            model.backend.cuts = ()  # New shapes need none.
        self.result = dataclasses.replace(self.result, kept=kept)
        return kept

    def close(self) -> None:
        for model in self._own():
            model.backend.timing = False
        for model in self._models:
            model.claims.pop(self, None)

    def _run_as(self, mode: str) -> None:
        for model in self._own():
            model.backend.mode = mode

    def _own(self) -> list[CompiledForward]:
        """Of several optimizers on one model, that with most of its bytes chooses the regions."""
        live = [model for model in self._models if self in model.claims and not model.eager]
        return [model for model in live if max(model.claims, key=model.claims.__getitem__) is self]

    def _search(self, survey: Survey, lanes: int, share: float) -> dict[str, Any] | str | None:
        if not (models := self._own()):
            return None
        from ascwfbp.compiler.choosing import choose  # It loads torch's compiler.

        link = Link(survey.network, lanes, share)
        try:
            fusion = choose(models, survey.workload, link, self._lanes.timeout / 2)
        except Exception as error:  # The other ranks are waiting for an answer.
            return f"{type(error).__name__}: {error}"
        return dataclasses.asdict(fusion) if fusion else None

    def _compile(self, fusion: Fusion) -> Iterator[bool]:
        for model in self._own():
            model.backend.cuts = fusion.cuts
            for graph in model.backend.graphs:
                yield from (True for _ in graph.cut())

    def _agree(self, flag: bool) -> bool:
        """Whether any rank raised the flag, and none has failed."""
        failure = max((model.backend.failure for model in self._models), default="")
        rows = self._lanes.gather(json.dumps([flag, failure]).encode(), "Compiling")
        flags, failures = zip(*map(json.loads, rows), strict=True)
        for rank, failure in enumerate(failures):
            if failure:
                self.active = False
                for model in self._models:
                    model.fall_back(f" on rank {rank}", failure)
        return self.active and any(flags)
