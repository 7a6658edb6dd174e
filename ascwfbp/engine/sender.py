"""Joins the hooks, the reducer and the planner: all that one rank does for a round."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator

import torch
from torch.utils.dlpack import from_dlpack

from ascwfbp.compat import devices, horovod_support
from ascwfbp.compat.grad_attribute import unwatched
from ascwfbp.engine.arrivals import Arrivals
from ascwfbp.engine.backward_end import BackwardEnd
from ascwfbp.engine.config import Options
from ascwfbp.engine.launch_order import LaunchOrder
from ascwfbp.engine.planning.planner import Planner
from ascwfbp.engine.planning.saved_schedule import check_names
from ascwfbp.frontends.repeated_sum import Sums
from ascwfbp.frontends.reports import Reports
from ascwfbp.lanes import Lanes
from ascwfbp.lanes.agreement import require_same, warn_of_same_data
from ascwfbp.lanes.world import World, find_world
from ascwfbp.profiler.observation import Observation
from ascwfbp.profiler.recorder import Recorder
from ascwfbp.reducer import Entry, Reducer, agree_on_layout, describe
from ascwfbp.reducer.snapshot import grads_of
from ascwfbp.solver import Schedule
from ascwfbp.spread.marks import all_marks
from ascwfbp.updates import Updater, check_layout


class Synchronizer:
    """The first round only observes. It learns the order and the layout, and then sends."""

    def __init__(
        self, options: Options, parameters: Callable[[], dict[str, torch.Tensor]], updater: Updater
    ) -> None:
        self.options, self.updater = options, updater
        self.step = 1
        self.passes = options.passes
        self.after_pass: Callable[[bool], None] | None = None  # Told whether it was held back.
        self.closed = False
        self.lanes: Lanes | None = None
        self.find_parameters = parameters
        self.parameters = parameters()
        self._pid = os.getpid()
        self._world: World | None = None
        self.layout: dict[str, Entry] = {}
        self._unhooked: list[torch.Tensor] = []
        self.planner: Planner | None = None
        self.reducer: Reducer | None = None
        self._order: LaunchOrder | None = None
        self.sums: Sums | None = None
        self._laid_out = False
        self._reports = Reports()
        self.arrivals = Arrivals(options.passes, self._on_trigger)
        self._backward_end = BackwardEnd(self._on_pass)
        self.streams = devices.Streams(())
        if isinstance(options.schedule, Schedule):
            check_names(options.schedule, self.parameters)
        # A new elastic worker builds its optimizer while the others wait for it elsewhere.
        if horovod_support.is_elastic():
            self._watch()
        else:
            self._connect()

    @property
    def schedule(self) -> Schedule | None:
        if self.planner is not None:
            return self.planner.schedule
        return self.options.schedule if isinstance(self.options.schedule, Schedule) else None

    @property
    def tuning(self) -> bool:
        if self.planner is not None:
            return self.planner.tuning
        return isinstance(self.options.schedule, str) and not self.is_alone

    @property
    def recorder(self) -> Recorder | None:
        return self.planner.recorder if self.planner else None

    @property
    def is_alone(self) -> bool:
        """Until an elastic job connects, it is taken to have other ranks."""
        return self.closed or (self._world is not None and self.lanes is None)

    def observe(self) -> Observation | None:
        return self.planner.observe() if self.planner else self._reports.last

    def set_passes(self, passes: int) -> None:
        self.passes = passes
        with self.arrivals.lock:
            started = self.arrivals.any()
            self.arrivals.set_passes(passes)
            if self._order is not None:
                self._order.set_passes(passes)
            if self.reducer is not None and not started:
                self.reducer.expect(self.arrivals.expected)

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """Passes inside are known not to be a step's last, so nothing leaves during them."""
        with self.arrivals.lock:
            self.arrivals.read()
            before, self.arrivals.holding = self.arrivals.holding, True
        try:
            yield
        finally:
            with self.arrivals.lock:
                self.arrivals.read()
                self.arrivals.holding = before

    def set_apart(self, grad: torch.Tensor) -> None:
        """A gradient that was lent the buffer's memory would be saved with all of it."""
        reducer = self.reducer
        if reducer and not grad.is_sparse and grad.is_cpu and reducer.buffers.holds(grad):
            grad.data = from_dlpack(grad.detach()) if grad.numel() else grad.clone()

    def updated(self) -> None:
        self.step += 1
        if self.sums is not None:
            self.sums.in_use = False
        if (planner := self.planner) is None or self.lanes is None:
            return
        self.updater.step_ended(planner.recorder, self.parameters)
        if self.reducer is not None:
            self.updater.free_all_but(self.reducer.buffers)
        if planner.report_due:
            planner.report_due = False
            self._reports.offer(planner, self.lanes.speaks)
        if planner.recorder is not None:
            planner.recorder.update_ended()
        planner.meter.update_ended()

    def round_ended(self) -> None:
        if self._order is not None:
            self._order.round_ended()
        if self.arrivals.end_round() and self.reducer is not None:
            self.reducer.expect(self.arrivals.expected)

    def round_counted(self) -> None:
        """A collective, for each round that all ranks have taken. The schedule may change."""
        assert self.planner is not None and self.reducer is not None and self.lanes is not None
        if self.planner.end_round(self.step, self.reducer.pack_seconds):
            self._use_schedule(self.lanes, self.planner.schedule)
        # A profile needs every arrival's time, a GPU its stream, and sync="backward" every pass.
        every = self.planner.recorder or self.reducer.on_gpu or self.options.sync == "backward"
        every = every or self.planner.meter.is_tracing
        self.arrivals.place_triggers(None if every else self.reducer.group_of)

    def step_aside(self) -> None:
        """From now on this rank is alone."""
        self.arrivals.close()
        self._disconnect()
        self._world = World(0, 1)

    def ensure_connected(self) -> None:
        if self._world is None or not self._world.is_current():
            self._connect()

    def close(self) -> None:
        self.closed = True
        if os.getpid() == self._pid:
            self.arrivals.close()
            self._disconnect()

    def _connect(self) -> None:
        """At the start, and again after each `hvd.init()`, when the ranks may be other ones."""
        self._disconnect()
        self.step = 1
        world = self.options.world or find_world(self.options.process_set)
        if world.size > 1:
            lanes = Lanes(world, self.options.timeout, self.options.interface)
            try:
                self._compare_ranks(lanes)
                if self.options.transport == "mpi":  # Fail now if MPI cannot be used.
                    lanes.open([torch.device("cpu")], 1, "mpi")
            except BaseException:
                lanes.close()
                raise
            self.lanes, lanes.before_closing = lanes, self._before_closing
            on_gpu = any(parameter.is_cuda for parameter in self.parameters.values())
            self._order = LaunchOrder(lanes, self.passes, on_gpu, self.options.sends_early)
            horovod_support.let_rest(self, True)
            devices.backward_on_callers_thread(self, self.options.sync == "backward")
            self._watch()
        self._world = world

    def _disconnect(self) -> None:
        horovod_support.let_rest(self, False)
        devices.backward_on_callers_thread(self, False)
        if self._order is not None:
            self._order.close()
        if self.sums is not None:
            self.sums.close()
        if self.lanes is not None:
            self.lanes.close()
        self._drop_plan()
        self.lanes = self._world = self._order = self.sums = None
        self.layout = {}

    def _before_closing(self) -> None:
        self.updater.flush()
        if self.planner is not None and self.lanes is not None:
            self._reports.offer(self.planner, self.lanes.speaks)

    def _drop_plan(self) -> None:
        if self.planner is not None:
            self.planner.close()
        self.planner = self.reducer = None

    def _compare_ranks(self, lanes: Lanes) -> None:
        self.parameters = self.find_parameters()
        facts = {**self.options.shared(), **describe(self.parameters)}
        require_same(lanes, facts, "Give every rank the same model and options.")

    def _watch(self) -> None:
        """Hook each parameter that trains now, or has done."""
        pairs = self.parameters.items()
        active = {name: p for name, p in pairs if p.requires_grad or name in self.layout}
        self._unhooked = [p for name, p in pairs if name not in active]
        self.arrivals.watch(active)
        self.streams = devices.Streams(active.values())

    def _on_trigger(self, name: str, may_leave: bool) -> None:
        self._backward_end.watch()
        if self.reducer is not None:
            self.reducer.buffers.streams.note()  # Backward may make each one on another stream.
        if self.arrivals.holding:
            return
        self.updater.flush()  # The buffers are needed again.
        if (planner := self.planner) is not None:
            planner.meter.gradient_ready()
            if planner.recorder is not None:
                planner.recorder.gradient_ready(name)
        if self._order is not None:
            self._order.gradient_ready()
        if may_leave:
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
            if self.after_pass is not None:
                self.after_pass(self.arrivals.holding)

    def needs_new_plan(self) -> bool:
        """Whether a parameter has come, gone or thawed, or compiling has begun or failed."""
        now = self.find_parameters()
        if now is not self.parameters or (self.planner and self.planner.fusing.has_news()):
            return True
        return any(p.requires_grad or p.grad is not None for p in self._unhooked)

    def lay_out(self, lanes: Lanes) -> None:
        """A collective. Agree on which gradients travel, and start planning anew."""
        self._drop_plan()
        self._compare_ranks(lanes)
        if not self.layout:  # The first since connecting, for old and new elastic workers alike.
            names = () if all_marks() else sorted(self.parameters)  # Slices share their batch.
            warn_of_same_data(lanes, grads_of(self.parameters[name] for name in names))
        wire = self.options.wire(lanes.size)
        self.layout = agree_on_layout(lanes, self.parameters, wire, self.layout)
        if self.options.splits_update:
            check_layout(self.layout, self.options.shard)
        order = self.arrivals.order()
        self.planner = Planner(lanes, self.options, self.layout, order, not self._laid_out)
        self._laid_out = True
        self._watch()
        if self.options.op == "sum":
            if self.sums is not None:
                self.sums.close()
            self.sums = Sums([entry.parameter for entry in self.layout.values()], lanes.size)
        self._use_schedule(lanes, self.planner.schedule)

    def _use_schedule(self, lanes: Lanes, schedule: Schedule) -> None:
        self.reducer = None  # Free the old buffers first.
        self.reducer = Reducer(lanes, self.layout, schedule, self.options.wire(lanes.size))
        self.reducer.expect(self.arrivals.expected)
