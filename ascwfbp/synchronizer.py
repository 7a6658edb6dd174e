"""Joins the hooks, the reducer and the planner: everything that happens between two updates."""

from __future__ import annotations

import os
from collections.abc import Callable

import torch

from ascwfbp import devices, horovod_support
from ascwfbp.agreement import require_same, warn_if_weights_differ
from ascwfbp.arrivals import Arrivals
from ascwfbp.backward_end import BackwardEnd
from ascwfbp.errors import CommunicationError, MismatchError
from ascwfbp.guard import NEEDS_REDUCED, Guard
from ascwfbp.lanes import Lanes
from ascwfbp.launch_order import LaunchOrder
from ascwfbp.options import Options
from ascwfbp.pinned import check_names
from ascwfbp.planner import Planner
from ascwfbp.profiler.observation import Observation
from ascwfbp.reducer import Entry, Reducer, Round, Signal, agree_on_layout, describe
from ascwfbp.reporting import Reports
from ascwfbp.solver import Schedule
from ascwfbp.sums import Sums
from ascwfbp.updates import Updater, check_layout
from ascwfbp.world import World, find_world

AUDIT_EVERY = 256
WEIGHTS_ROUND = 2


class Synchronizer:
    """The first round only observes. It learns the order and the layout, and then sends."""

    def __init__(
        self, options: Options, parameters: Callable[[], dict[str, torch.Tensor]], updater: Updater
    ) -> None:
        self.options, self.updater = options, updater
        self.round: Round | None = None  # One that has closed, and is for the updater.
        self.step = 1
        self.passes = options.passes
        self.reduced = False  # Whether a round has closed since the last update or zero_grad.
        self.in_closure = False
        self.closed = False
        self.lanes: Lanes | None = None
        self._find_parameters = parameters
        self.parameters = parameters()
        self._pid = os.getpid()
        self._world: World | None = None
        self._layout: dict[str, Entry] = {}
        self._unhooked: list[torch.Tensor] = []
        self.planner: Planner | None = None
        self._reducer: Reducer | None = None
        self._order: LaunchOrder | None = None
        self._sums: Sums | None = None
        self._rounds = 0
        self._passes_ended = 0
        self._laid_out = False
        self._reports = Reports()
        self._arrivals = Arrivals(options.passes, self._on_trigger)
        self._backward_end = BackwardEnd(self._on_pass)
        self._guard: Guard | None = None
        self._streams = devices.Streams(())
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
        alone = self._world is not None and self.lanes is None
        return isinstance(self.options.schedule, str) and not (alone or self.closed)

    def observe(self) -> Observation | None:
        return self.planner.observe() if self.planner else self._reports.last

    def is_final(self) -> bool:
        """Whether the gradients are those of the last round, so that another would repeat it."""
        if not self.reduced or self._arrivals.any():
            return False
        if self.round is not None and self.round.was_empty and not self.round.delivered:
            return True
        parameters = self.parameters.values()
        return self.lanes is None or any(parameter.grad is not None for parameter in parameters)

    def set_passes(self, passes: int) -> None:
        self.passes = passes
        with self._arrivals.lock:
            started = self._arrivals.any()
            self._arrivals.set_passes(passes)
            if self._order is not None:
                self._order.set_passes(passes)
            if self._reducer is not None and not started:
                self._reducer.expect(self._arrivals.expected)

    def gradients_dropped(self) -> None:
        self.reduced, self._guard = False, None
        self._passes_ended = 0

    def updated(self) -> None:
        self.step += 1
        self.reduced, self.round = False, None
        if (planner := self.planner) is None or self.lanes is None:
            return
        self.updater.step_ended(planner.recorder, self.parameters)
        if planner.report_due:
            planner.report_due = False
            self._reports.offer(planner, self.lanes.speaks)
        if planner.recorder is not None:
            planner.recorder.update_ended()
        planner.meter.update_ended()

    def reduce(self, signals: Signal = Signal.TRAINING | Signal.WHOLE) -> Signal:
        """Close a round, and return the signals of all ranks. WHOLE makes each `.grad` final."""
        with self._arrivals.lock:
            self.updater.flush()
            self.ensure_connected()
            if self.in_closure:
                signals |= Signal.CLOSURE
            try:
                if self.lanes is not None:
                    signals = self._close_round(self.lanes, signals)
            except CommunicationError:
                self._reducer = None  # Backward must keep working until an elastic job reconnects.
                raise
            finally:
                self._passes_ended = 0
                if self._order is not None:
                    self._order.round_ended()
                if self._arrivals.end_round() and self._reducer is not None:
                    self._reducer.expect(self._arrivals.expected)
            self.reduced = True
            if self.lanes is not None and Signal.TRAINING in signals:
                self._after_round(self.lanes)
            return signals

    def ensure_connected(self) -> None:
        if self._world is None or not self._world.is_current():
            self._connect()

    def close(self) -> None:
        self.closed = True
        if os.getpid() == self._pid:
            self._arrivals.close()
            self._disconnect()

    def _connect(self) -> None:
        """At the start, and again after each `hvd.init()`, when the ranks may be other ones."""
        self._disconnect()
        self.step, self._rounds = 1, 0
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
        if self._sums is not None:
            self._sums.close()
        if self.lanes is not None:
            self.lanes.close()
        self._drop_plan()
        self.lanes = self._world = self._order = self._sums = self.round = None
        self._layout = {}

    def _before_closing(self) -> None:
        self.updater.flush()
        if self.planner is not None and self.lanes is not None:
            self._reports.offer(self.planner, self.lanes.speaks)

    def _drop_plan(self) -> None:
        if self.planner is not None:
            self.planner.close()
        self.planner = self._reducer = None

    def _compare_ranks(self, lanes: Lanes) -> None:
        self.parameters = self._find_parameters()
        facts = {**self.options.shared(), **describe(self.parameters)}
        require_same(lanes, facts, "Give every rank the same model and options.")

    def _watch(self) -> None:
        """Hook each parameter that trains now, or has done."""
        pairs = self.parameters.items()
        active = {name: p for name, p in pairs if p.requires_grad or name in self._layout}
        self._unhooked = [p for name, p in pairs if name not in active]
        self._arrivals.watch(active)
        self._streams = devices.Streams(active.values())

    def _on_trigger(self, name: str) -> None:
        self._backward_end.watch()
        self.updater.flush()  # The buffers are needed again.
        if (planner := self.planner) is not None:
            planner.meter.gradient_ready()
            if planner.recorder is not None:
                planner.recorder.gradient_ready(name)
        if self._order is not None:
            self._order.gradient_ready()
        self._pass_on_arrivals()

    def _pass_on_arrivals(self) -> None:
        self._guard = None
        complete = self._arrivals.read()
        if self._reducer is not None and self._order is not None:
            self._reducer.ready(complete, self._order.may_launch)

    def _on_pass(self) -> None:
        with self._arrivals.lock:
            self._pass_on_arrivals()
            self._passes_ended += 1
            if self._order is not None and self._order.pass_ended() and self._reducer is not None:
                self._reducer.issue_all_but_last()
            if self.options.sync == "backward" and self._passes_ended >= self.passes:
                self.reduce()
            elif self.lanes is not None:
                audit = self._rounds < 2 or self._rounds % AUDIT_EVERY == 0
                if audit:  # It reads the gradients of earlier passes too.
                    self._streams.use(parameter.grad for parameter in self.parameters.values())
                self._guard = Guard(self.parameters, audit)

    def _close_round(self, lanes: Lanes, signals: Signal) -> Signal:
        lanes.check()
        recorder = self.planner.recorder if self.planner else None
        arrived = None
        if recorder is not None:
            recorder.backward_ended()
            arrived = recorder.reduction_ended
        guard, self._guard = self._guard, None
        altered = guard.altered() if guard and not self._arrivals.has_unread() else None
        if altered is not None:
            signals |= Signal.ALTERED
        if self._sums is not None:
            self._sums.share()
        # In `join`, a thread serves each optimizer, and only the other ranks know whose turn it is.
        follow = Signal.JOINED in signals and self._order is not None and self._order.has_rivals()
        result = Signal.NEW_LAYOUT
        if self._reducer is not None:
            mine = signals | Signal.NEW_LAYOUT if self._needs_new_plan() else signals
            result, self.round = self._reducer.finish(self.step, mine, arrived, follow)
        if Signal.NEW_LAYOUT in result and Signal.OUT_OF_STEP not in result:
            training = torch.tensor([Signal.TRAINING in signals], dtype=torch.int32, device="cpu")
            if not lanes.combine(training, "Comparing the ranks"):
                self.round = None
                return signals  # All have joined, and their threads would open lanes in any order.
            result, self.round = self._lay_out(lanes).finish(self.step, signals, None, follow)
        self._raise_if_refused(lanes, result, altered)
        assert self.round is not None
        if self.round.delivered:
            if self._sums is not None:
                self._sums.mark()
            if not self.round.buffers.sharded:
                self.round = None  # It would keep the buffers alive past a change of schedule.
        return result

    def _needs_new_plan(self) -> bool:
        """Whether a parameter has come, gone or thawed, or compiling has begun or failed."""
        now = self._find_parameters()
        if now is not self.parameters or (self.planner and self.planner.fusing.has_news()):
            return True
        return any(p.requires_grad or p.grad is not None for p in self._unhooked)

    def _lay_out(self, lanes: Lanes) -> Reducer:
        self._drop_plan()
        self._compare_ranks(lanes)
        wire = self.options.wire(lanes.size)
        self._layout = agree_on_layout(lanes, self.parameters, wire, self._layout)
        if self.options.splits_update:
            check_layout(self._layout, self.options.shard)
        order = self._arrivals.order()
        self.planner = Planner(lanes, self.options, self._layout, order, not self._laid_out)
        self._laid_out = True
        self._watch()
        if self.options.op == "sum":
            if self._sums is not None:
                self._sums.close()
            self._sums = Sums([entry.parameter for entry in self._layout.values()], lanes.size)
        return self._use_schedule(lanes, self.planner.schedule)

    def _use_schedule(self, lanes: Lanes, schedule: Schedule) -> Reducer:
        self._reducer = None  # Free the old buffers first.
        self._reducer = Reducer(lanes, self._layout, schedule, self.options.wire(lanes.size))
        self._reducer.expect(self._arrivals.expected)
        return self._reducer

    def _after_round(self, lanes: Lanes) -> None:
        assert self.planner is not None and self._reducer is not None
        self._rounds += 1
        if self._rounds == WEIGHTS_ROUND:
            warn_if_weights_differ(lanes, {n: entry.parameter for n, entry in self._layout.items()})
        if self.planner.end_round(self.step, self._reducer.pack_seconds):
            self._use_schedule(lanes, self.planner.schedule)
        # A profile needs every arrival's time, a GPU its stream, and sync="backward" every pass.
        every = self.planner.recorder or self._reducer.on_gpu or self.options.sync == "backward"
        every = every or self.planner.meter.is_tracing
        self._arrivals.place_triggers(None if every else self._reducer.group_of)

    def _raise_if_refused(self, lanes: Lanes, signals: Signal, altered: str | None) -> None:
        if Signal.OUT_OF_STEP in signals:
            steps = [int(step) for step in lanes.gather(b"%d" % self.step, "Comparing steps")]
            behind, ahead = steps.index(min(steps)), steps.index(max(steps))
            raise MismatchError(
                f"Rank {behind} is at step {min(steps)} but rank {ahead} is at step {max(steps)}. "
                "Every rank must call synchronize() and step() equally often: to skip an update, "
                "skip it on all."
            )
        if Signal.ALTERED in signals:
            which = "A gradient on another rank" if altered is None else f"Gradient {altered!r}"
            raise RuntimeError(f"{which} was changed after backward. {NEEDS_REDUCED}")
        if Signal.NEW_LAYOUT in signals:
            raise MismatchError(
                "A gradient's type, shape or sparsity differs between ranks, or from its "
                "parameter's. Give every rank the same model."
            )
        if Signal.JOINED in signals and Signal.CLOSURE in signals:
            raise MismatchError("join() cannot stand in for step(closure). Even out the data.")
        if Signal.JOINED in signals and Signal.TRAINING in signals and self.options.shard:
            raise MismatchError(
                "With shard=True every rank must take every step, since it updates a part of the "
                "weights, so join() cannot stand in. Even out the data, or leave shard out."
            )
