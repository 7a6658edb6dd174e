"""The collectives by which one optimizer's ranks come to run the same regions, or all go eager."""

from __future__ import annotations

import dataclasses
import json
import warnings
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch

from ascwfbp.compiler import registry
from ascwfbp.compiler.choice import Fusion
from ascwfbp.lanes import Lanes

if TYPE_CHECKING:
    from ascwfbp.compiler.forward import CompiledForward
    from ascwfbp.survey import Survey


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
        for model in self._own():
            model.backend.start_profile(self._names)

    def choose(self, survey: Survey | str, lanes: int) -> str:
        """Rank 0 searches, and all compile its choice. Returns a line of news, if there is any."""
        answer: dict[str, Any] | str | None = None
        if self._lanes.rank == 0 and not isinstance(survey, str):
            answer = self._search(survey, lanes)
        for model in self._own():
            model.backend.timing = False
        answer = json.loads(
            self._lanes.broadcast(json.dumps(answer).encode(), 0, "Sharing regions")
        )
        if isinstance(answer, str):
            warnings.warn(
                f"ascwfbp could not search for regions ({answer}). Each graph stays whole.",
                stacklevel=2,
            )
        if not isinstance(answer, dict):
            return ""
        fusion = Fusion.of(answer)
        # The ranks meet after each region, so that no wait is as long as all the compiling.
        work = self._compile(fusion)
        while self._agree(next(work, False)):
            pass
        if not self.active:
            return ""
        self.result = fusion
        return (
            f"backward runs as {len(fusion.regions)} region(s), with {fusion.recomputed} "
            f"operator(s) recomputed: predicted step {fusion.step_seconds * 1e3:.1f} ms, or "
            f"{fusion.whole_step_seconds * 1e3:.1f} ms uncut "
            + ("(from the cache)" if fusion.cached else f"(search {fusion.search_seconds:.1f} s)")
        )

    def close(self) -> None:
        for model in self._own():
            model.backend.timing = False
        for model in self._models:
            model.claims.pop(self, None)

    def _own(self) -> list[CompiledForward]:
        """Of several optimizers on one model, that with most of its bytes chooses the regions."""
        live = [model for model in self._models if self in model.claims and not model.eager]
        return [model for model in live if max(model.claims, key=model.claims.__getitem__) is self]

    def _search(self, survey: Survey, lanes: int) -> dict[str, Any] | str | None:
        if not (models := self._own()):
            return None
        from ascwfbp.compiler.choosing import choose  # It loads torch's compiler.

        try:
            fusion = choose(models, survey.workload, survey.network, lanes, self._lanes.timeout / 2)
        except Exception as error:  # The other ranks are waiting for an answer.
            return f"{type(error).__name__}: {error}"
        return fusion and dataclasses.asdict(fusion)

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
