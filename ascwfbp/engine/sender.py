"""Sends gradients while backward runs, under the plan in force."""

from __future__ import annotations

import os
from collections.abc import Callable

import torch

from ascwfbp.compat import devices
from ascwfbp.compat.grad_attribute import unwatched
from ascwfbp.compat.torch_private import grad_of
from ascwfbp.engine.arrivals import Arrivals
from ascwfbp.engine.backward_end import BackwardEnd
from ascwfbp.engine.config import Config
from ascwfbp.engine.extension import Extension
from ascwfbp.engine.frozen import Frozen
from ascwfbp.engine.launch_order import LaunchOrder
from ascwfbp.engine.planning.planner import Planner
from ascwfbp.engine.planning.saved_schedule import check_names
from ascwfbp.lanes import Lanes
from ascwfbp.lanes.agreement import require_same
from ascwfbp.lanes.world import World
from ascwfbp.profiler.recorder import Recorder
from ascwfbp.profiler.shares import Shares
from ascwfbp.reducer import Entry, Reducer, agree_on_layout, describe
from ascwfbp.solver import Schedule


class Sender:
    """The first round only observes. It learns the order and the layout, and then sends."""

    def __init__(
        self,
        parameters: Callable[[], dict[str, torch.Tensor]],
        config: Config,
        world: Callable[[], World],
        extensions: list[Extension],
    ) -> None:
        self.config, self.extensions = config, extensions
        self.step, self.passes = 1, config.passes
        self.closed = False
        self.lanes: Lanes | None = None
        self.find_parameters = parameters
        self.parameters = self.listed = parameters()  # `listed` is in the reducer's order.
        self.layout: dict[str, Entry] = {}
        self.planner: Planner | None = None
        self.reducer: Reducer | None = None
        self.arrivals = Arrivals(config.passes, self._on_trigger)
        self.streams = devices.Streams(())
        self._find_world, self._pid = world, os.getpid()
        self._world: World | None = None
        self._unhooked: list[torch.Tensor] = []
        self._frozen, self._shares = Frozen(), Shares(self._on_share)
        self._order: LaunchOrder | None = None
        self._laid_out = False
        self._backward_end = BackwardEnd(self._on_pass)
        if isinstance(config.schedule, Schedule):
            check_names(config.schedule, self.parameters)
        if config.connects_late:
            self._watch()
        else:
            self._connect()

    @property
    def recorder(self) -> Recorder | None:
        return self.planner.recorder if self.planner else None

    @property
    def is_alone(self) -> bool:
        """Until it connects, it is taken to have other ranks."""
        return self.closed or (self._world is not None and self.lanes is None)

    def set_passes(self, passes: int) -> None:
        self.passes = passes
        with self.arrivals.lock:
            started = self.arrivals.any()
            self.arrivals.set_passes(passes)
            if self._order is not None:
                self._order.set_passes(passes)
            if self.reducer is not None and not started:
                self.reducer.expect(self.arrivals.expected)

    # During backward.

    def watch_pass(self) -> None:
        """Tell the extensions of this pass's end, even if no gradient arrives."""
        self._backward_end.watch()

    def _on_trigger(self, name: str, may_leave: bool) -> None:
        self._backward_end.watch()
        if self.reducer is not None:
            self.reducer.buffers.streams.note()  # Backward may make each one on another stream.
        if self.arrivals.holding:
            return
        self.free_buffers()
        if self.planner is not None:
            self.planner.gradient_ready(name)
        if self._order is not None:
            self._order.gradient_ready()
        if may_leave:
            self._pass_on_arrivals()

    @torch.no_grad()
    def _on_share(self, name: str, share: torch.Tensor) -> None:
        with self.arrivals.lock:
            reducer, recorder, order = self.reducer, self.recorder, self._order
            if reducer is None or order is None or self.arrivals.holding:
                return
            self._backward_end.watch()
            reducer.buffers.streams.note()
            self.free_buffers()
            order.gradient_ready()
            self._pass_on_arrivals()
            entry = self.layout[name]
            fits = all(entry.accepts(t) for t in (share, grad_of(entry.parameter)) if t is not None)
            wanted = recorder is not None or reducer.awaits_share(name)
            if not (wanted and fits and self.arrivals.completes_next(name)):
                return
            # Autograd adds to it later. Kept between steps, the copy would raise memory's peak.
            earlier = grad_of(entry.parameter)
            share = share.clone() if earlier is None else share + earlier.to_dense()
            if recorder is not None:
                recorder.share_ready(name, share)
            else:
                reducer.share_ready(name, share)
                self._pass_on_arrivals()

    def _pass_on_arrivals(self, pass_ended: bool = False) -> None:
        complete = self.arrivals.read()
        if self.reducer is not None and self._order is not None:
            self.reducer.ready(complete, self._order.may_launch, pass_ended)

    def _on_pass(self) -> None:
        with self.arrivals.lock, unwatched():
            if not self.arrivals.holding and self.arrivals.any():  # Else a hook has stepped.
                self._pass_on_arrivals(pass_ended=True)
                if self._order is not None and self._order.pass_ended() and self.reducer:
                    self.reducer.issue_all()
            for extension in self.extensions:
                extension.pass_ended(self.arrivals.holding)

    def free_buffers(self) -> None:
        for extension in self.extensions:
            extension.before_buffers_reused()

    # After it.

    def needs_new_plan(self) -> bool:
        """Whether a parameter has come, gone, frozen or thawed, or an extension has news."""
        return (
            self.find_parameters() is not self.parameters
            or self._frozen.is_due
            or any(extension.needs_new_plan() for extension in self.extensions)
            or any(p.requires_grad or p.grad is not None for p in self._unhooked)
        )

    def lay_out(self, lanes: Lanes) -> None:
        """A collective. Agree on which gradients travel, and start planning anew."""
        self._drop_plan()
        self._compare_ranks(lanes)
        summing = self.config.summing(lanes.size)
        self.layout = agree_on_layout(
            lanes, self.parameters, summing, self._frozen.drop(self.layout)
        )
        for extension in self.extensions:
            extension.laid_out(lanes, self.layout)
        order, first = self.arrivals.order(), not self._laid_out
        self.planner = Planner(lanes, self.config, self.layout, order, first, self.extensions)
        self._laid_out = True
        self._watch()
        self._use_schedule(lanes, self.planner.schedule)

    def round_ended(self, used: list[bool]) -> None:
        if self.reducer is not None and not self.config.shard:  # A shard's state is in its group.
            self._frozen.round_ended(self.reducer.entries, used)
        if self._order is not None:
            self._order.round_ended()
        if self.arrivals.end_round() and self.reducer is not None:
            self.reducer.expect(self.arrivals.expected)

    def round_counted(self) -> None:
        """A collective, for each round that all ranks have taken. The schedule may change."""
        assert self.planner is not None and self.reducer is not None and self.lanes is not None
        if self.planner.end_round(self.step, self.reducer.pack_seconds):
            self._use_schedule(self.lanes, self.planner.schedule)
        self._shares.watch({name: self.layout[name].parameter for name in self.planner.tied})
        # A profile needs every arrival's time, a GPU its stream, and sync="backward" every pass.
        every = self.planner.is_timing or self.reducer.on_gpu or self.config.sync == "backward"
        self.arrivals.place_triggers(None if every else self.reducer.group_of)

    def step_ended(self) -> None:
        self.step += 1
        if (planner := self.planner) is None:
            return
        buffers = self.reducer.buffers if self.reducer else None
        for extension in self.extensions:
            extension.step_ended(planner, buffers, self.parameters)
        if planner.update_ended():
            self._tell_of_plan()

    # The connection.

    def ensure_connected(self) -> None:
        if self._world is None or not self._world.is_current():
            self._connect()

    def step_aside(self) -> Lanes | None:
        self.arrivals.close()
        if (lanes := self.lanes) is not None:
            self._before_closing()
            self.lanes = lanes.before_closing = None
        self._disconnect()
        self._world = World(0, 1)
        return lanes

    def close(self) -> None:
        self.closed = True
        if os.getpid() == self._pid:
            self.arrivals.close()
            self._disconnect()

    def _connect(self) -> None:
        self._disconnect()
        self.step = 1
        world, config = self._find_world(), self.config
        if world.size > 1:
            lanes = Lanes(world, config.timeout, config.interface)
            try:
                self._compare_ranks(lanes)
                if config.transport == "mpi":  # Fail now if MPI cannot be used.
                    lanes.open([torch.device("cpu")], 1, "mpi")
            except BaseException:
                lanes.close()
                raise
            self.lanes, lanes.before_closing = lanes, self._before_closing
            on_gpu = any(parameter.is_cuda for parameter in self.parameters.values())
            self._order = LaunchOrder(lanes, self.passes, on_gpu, config.sends_early)
            devices.backward_on_callers_thread(self, config.sync == "backward")
            self._watch()
            for extension in self.extensions:
                extension.connected(lanes)
        self._world = world

    def _disconnect(self) -> None:
        for extension in self.extensions:
            extension.connected(None)
        devices.backward_on_callers_thread(self, False)
        if self._order is not None:
            self._order.close()
        if self.lanes is not None:
            self.lanes.close()
        self._drop_plan()
        self.lanes = self._world = self._order = None
        self.layout = {}

    def _before_closing(self) -> None:
        self.free_buffers()
        self._tell_of_plan()

    def _tell_of_plan(self) -> None:
        if self.planner is not None:
            for extension in self.extensions:
                extension.plan_settled(self.planner)

    def _drop_plan(self) -> None:
        if self.planner is not None:
            self.planner.close()
        for extension in self.extensions:
            extension.plan_dropped()
        self.planner = self.reducer = None
        self._shares.watch({})

    def _compare_ranks(self, lanes: Lanes) -> None:
        self.parameters = self.listed = self.find_parameters()
        facts = {**self.config.shared(), **describe(self.parameters)}
        require_same(lanes, facts, "Give every rank the same model and options.")

    def _watch(self) -> None:
        """Hook each parameter that trains now, or has done."""
        pairs = self.parameters.items()
        active = {name: p for name, p in pairs if p.requires_grad or name in self.layout}
        self._unhooked = [p for name, p in pairs if name not in active]
        self.arrivals.watch(active)
        self.streams = devices.Streams(active.values())

    def _use_schedule(self, lanes: Lanes, schedule: Schedule) -> None:
        self.reducer = None  # Free the old buffers first.
        self.reducer = Reducer(lanes, self.layout, schedule, self.config.summing(lanes.size))
        self.reducer.expect(self.arrivals.expected)
        self.listed = {e.name: e.parameter for e in self.reducer.entries} | self.parameters
