"""How the layers above take part in an engine's work, without the engine knowing them."""

from __future__ import annotations

from collections.abc import Generator, Mapping

import torch

from ascwfbp.engine.planning.planner import Planner
from ascwfbp.engine.planning.profiling import Survey
from ascwfbp.lanes import Lanes
from ascwfbp.reducer import Buffers, Entry


class Extension:
    """Each method does nothing until it is overridden. They are in the order of a job's life."""

    tunes = False  # Whether `tune` has work for this layout. It must be the same on all ranks.

    def connected(self, lanes: Lanes | None) -> None:
        """With None when the engine has disconnected."""

    def laid_out(self, lanes: Lanes, layout: dict[str, Entry]) -> None:
        """A collective. The ranks have agreed on which gradients travel."""

    def tune(self, planner: Planner) -> Generator[None, None, Survey | None]:
        """Ahead of each profile. It yields for a round, and returns any survey that it took."""
        yield from ()
        return None

    def before_buffers_reused(self) -> None: ...

    def pass_ended(self, held: bool) -> None: ...

    def needs_new_plan(self) -> bool:
        return False

    def before_packing(self, replaced: bool) -> bool:
        """Returns whether it may have changed a gradient. `replaced`: the script has set some."""
        return False

    def before_delivery(self) -> bool:
        """Returns whether each gradient's memory may be exchanged for another."""
        return True

    def delivered(self) -> None:
        """On all ranks, `.grad` holds the sums."""

    def step_ended(
        self, planner: Planner, buffers: Buffers | None, parameters: Mapping[str, torch.Tensor]
    ) -> None: ...

    def plan_settled(self, planner: Planner) -> None:
        """Also just before the lanes close, however far the plan has come."""

    def plan_dropped(self) -> None: ...
