"""What a front end drives: one rank's side of every round."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable

import torch

from ascwfbp.compat import torch_private
from ascwfbp.engine.config import Config
from ascwfbp.engine.extension import Extension
from ascwfbp.engine.planning.planner import Planner
from ascwfbp.engine.sender import Sender
from ascwfbp.engine.voting import Intent, Settler, Witness
from ascwfbp.lanes import Lanes
from ascwfbp.lanes.agreement import send_tensors
from ascwfbp.lanes.world import World, find_world
from ascwfbp.reducer import Round
from ascwfbp.solver import Schedule


class Engine:
    """Building it is a collective. A step is backward passes, `reduce`, an update, `end_step`.

    `parameters` gives the same dictionary object for as long as they stay the same, and `world`
    is asked again whenever the ranks may have changed.
    """

    def __init__(
        self,
        parameters: Callable[[], dict[str, torch.Tensor]],
        config: Config | None = None,
        world: Callable[[], World] = find_world,
        extensions: Iterable[Extension] = (),
        witness: Witness | None = None,
    ) -> None:
        self.config = config or Config()
        self.sender = Sender(parameters, self.config, world, list(extensions))
        self.settler = Settler(self.sender, witness)
        self.standing = self.settler.standing

    @property
    def lanes(self) -> Lanes | None:
        """None while this rank is alone."""
        return self.sender.lanes

    @property
    def planner(self) -> Planner | None:
        return self.sender.planner

    @property
    def schedule(self) -> Schedule | None:
        if self.planner is not None:
            return self.planner.schedule
        return self.config.schedule if isinstance(self.config.schedule, Schedule) else None

    @property
    def tuning(self) -> bool:
        if self.planner is not None:
            return self.planner.tuning
        return isinstance(self.config.schedule, str) and not self.sender.is_alone

    def extend(self, extension: Extension) -> None:
        """For one that needs the engine, and so is built after it."""
        self.sender.extensions.append(extension)

    def expect_passes(self, passes: int) -> None:
        """A hint of how many backward passes the next steps have."""
        self.sender.set_passes(passes)

    def hold(self) -> contextlib.AbstractContextManager[None]:
        """Passes inside are known not to be a step's last, so nothing leaves during them."""
        return self.sender.arrivals.held()

    def reduce(
        self, intent: Intent = Intent.STEP, deliver: bool = True, check: bool = False
    ) -> Round | None:
        """A collective, which sends nothing twice. Returns the round, if its sums are still needed.

        Unless `deliver`, a split update's sums stay in the buffers. `check` asks the witness.
        """
        self.settler.settle(intent, deliver, check)
        return self.standing.round

    def discard(self) -> None:
        """All gradients have been dropped."""
        self.standing.begin_drop()
        self.standing.all_dropped()

    def end_step(self) -> None:
        self.settler.step_ended()
        self.sender.step_ended()

    def stand_in(self) -> bool:
        """Add zeros to what the other ranks do next. False once none is left with data.

        The first round gets what this rank had accumulated.
        """
        done = self.settler.settle(Intent.JOIN)
        if done is Intent.STEP:
            for parameter in self.sender.parameters.values():
                torch_private.set_grad(parameter, None)
            self.end_step()
        return done is not Intent.JOIN

    def catch_up(self, source: int) -> None:
        """A collective after standing in: every rank takes one rank's parameters, and its place."""
        if (lanes := self.lanes) is not None:
            send_tensors(lanes, self.sender.parameters, source)
            self.settler.caught_up(lanes, source)

    def step_aside(self) -> Lanes | None:
        """From now on this rank is alone. The caller gets its lanes, and must close them."""
        lanes = self.sender.step_aside()
        self.settler.attach()
        return lanes

    def close(self) -> None:
        self.sender.close()
        self.settler.attach()
