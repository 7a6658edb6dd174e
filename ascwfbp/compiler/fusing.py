"""The collectives by which one optimizer's ranks come to run the same regions, or all go eager."""

from __future__ import annotations

import dataclasses
import time
import warnings
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import torch

from ascwfbp.compiler import registry
from ascwfbp.compiler.choice import Fusion
from ascwfbp.engine import Extension
from ascwfbp.engine.planning.planner import Planner
from ascwfbp.engine.planning.profiling import Survey
from ascwfbp.lanes import Lanes
from ascwfbp.lanes.interference import busy_share
from ascwfbp.reducer import Entry
from ascwfbp.solver.fusion import Link

if TYPE_CHECKING:
    from ascwfbp.compiler.forward import CompiledForward


class Fusing(Extension):
    _lanes: Lanes

    def __init__(self) -> None:
        self.result: Fusion | None = None
        self._models: list[CompiledForward] = []
        self._parameters: list[torch.Tensor] = []
        self._names: dict[int, str] = {}
        self._changes = registry.changes

    def laid_out(self, lanes: Lanes, layout: dict[str, Entry]) -> None:
        dense = [entry for entry in layout.values() if not entry.gathered]
        self._lanes, self._parameters = lanes, [entry.parameter for entry in dense]
        self._changes, self._models = registry.changes, registry.holding(self._parameters)
        self._names = {id(entry.parameter): entry.name for entry in dense}
        for model in self._models:
            held = [p for p in model.model.parameters() if id(p) in self._names]
            model.claims[self] = sum(parameter.nbytes for parameter in held)
        self.tunes = True
        self.tunes = self._agree(bool(self._models))

    def needs_new_plan(self) -> bool:
        """Whether this rank has compiled a model, or failed to, since the ranks last agreed."""
        if self._changes == registry.changes:
            return False
        self._changes = registry.changes
        models = registry.holding(self._parameters)
        failed = self.tunes and any(model.backend.failure for model in models)
        return failed or not set(models) <= set(self._models)

    def tune(self, planner: Planner) -> Generator[None, None, Survey | None]:
        """Profile the compiled graphs whole, cut them, and see whether that pays."""
        self.result = None
        for model in self._own():
            model.backend.start_profile(self._names)
        survey = yield from planner.survey("single")
        self._stop_timing()
        if isinstance(survey, str):
            return None
        began = time.perf_counter()
        self.result = self._choose(survey, planner.device)
        planner.count_pause(began)
        if (fusion := self.result) is not None:
            planner.say(_in_words(fusion))
            if isinstance(planner.config.schedule, str):
                planner.use_buckets(fusion.reorder([g.name for g in survey.workload.gradients]))
            yield from self._try_out(planner, fusion)
        return survey

    def plan_dropped(self) -> None:
        self._stop_timing()
        for model in self._models:
            model.claims.pop(self, None)
        self.result, self._models, self._parameters = None, [], []

    def _choose(self, survey: Survey, device: torch.device) -> Fusion | None:
        """Rank 0 searches, and all compile its choice."""
        share = busy_share(self._lanes, survey.network, device, survey.workload.bytes)
        answer = self._search(survey, share) if self._lanes.rank == 0 else None
        if isinstance(answer := self._lanes.share(answer, "Sharing the regions"), str):
            warnings.warn(
                f"ascwfbp could not search for regions ({answer}). Each graph stays whole.",
                stacklevel=2,
            )
        if not isinstance(answer, dict):
            return None
        fusion = Fusion.of(answer)
        # The ranks meet after each region, so that no wait is as long as all the compiling.
        work = self._compile(fusion)
        while self._agree(next(work, False)):
            pass
        return fusion if self.tunes else None

    def _try_out(self, planner: Planner, fusion: Fusion) -> Iterator[None]:
        """Race the regions against whole graphs and eager mode."""
        modes = ["regions", "whole"] if len(fusion.regions) > len(fusion.cuts) else ["whole"]
        if planner.device.type == "cpu":  # On a GPU, eager mode may not fit in memory.
            modes.append("eager")
        if len(modes) == 1:
            winner = 0
            yield  # The first step with new code and buffers is not typical.
        else:
            winner = yield from planner.race([[] for _ in modes], lambda n: self._run_as(modes[n]))
        self._run_as(kept := modes[winner])
        self.result = dataclasses.replace(fusion, kept=kept)
        if winner:
            planner.say(f"the model runs {kept}, which was faster in real steps")
        if kept != "regions":
            for model in self._own():
                model.backend.cuts = ()  # New shapes need none.

    def _stop_timing(self) -> None:
        for model in self._own():
            model.backend.timing = False

    def _run_as(self, mode: str) -> None:
        for model in self._own():
            model.backend.mode = mode

    def _own(self) -> list[CompiledForward]:
        """Of several optimizers on one model, that with most of its bytes chooses the regions."""
        live = [model for model in self._models if self in model.claims and not model.eager]
        return [model for model in live if max(model.claims, key=model.claims.__getitem__) is self]

    def _search(self, survey: Survey, share: float) -> dict[str, Any] | str | None:
        if not (models := self._own()):
            return None
        from ascwfbp.compiler.choosing import choose  # It loads torch's compiler.

        link = Link(survey.network.at_best(), survey.most_lanes, share)
        try:
            fusion = choose(models, survey.workload, link, self._lanes.timeout / 2)
        except Exception as error:  # The other ranks are waiting for an answer.
            return f"{type(error).__name__}: {error}"
        return dataclasses.asdict(fusion)

    def _compile(self, fusion: Fusion) -> Iterator[bool]:
        for model in self._own():
            model.backend.cuts = fusion.cuts
            for graph in model.backend.graphs:
                yield from (True for _ in graph.cut())

    def _agree(self, flag: bool) -> bool:
        """Whether any rank raised the flag, and none has failed."""
        failure = max((model.backend.failure for model in self._models), default="")
        flags, failures = zip(*self._lanes.pool([flag, failure], "Compiling"), strict=True)
        for rank, failure in enumerate(failures):
            if failure:
                self.tunes = False
                for model in self._models:
                    model.fall_back(f" on rank {rank}", failure)
        return self.tunes and any(flags)


def _in_words(fusion: Fusion) -> str:
    source = "from the cache" if fusion.cached else f"search {fusion.search_seconds:.1f} s"
    return (
        f"backward runs as {len(fusion.regions)} region(s), with {fusion.recomputed} operator(s) "
        f"recomputed: predicted step {fusion.step_seconds * 1e3:.1f} ms, or "
        f"{fusion.whole_step_seconds * 1e3:.1f} ms uncut ({source})"
    )
