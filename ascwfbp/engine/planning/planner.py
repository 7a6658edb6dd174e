"""Takes a job from its first steps, which are also the profile, to the plan that it keeps."""

from __future__ import annotations

import statistics
import time
import warnings
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from typing import Protocol

import torch

from ascwfbp.base import log
from ascwfbp.base.race import Times, race
from ascwfbp.compat.devices import is_gpu
from ascwfbp.compat.torch_private import grad_of
from ascwfbp.engine.config import Config
from ascwfbp.engine.planning import drift, messages
from ascwfbp.engine.planning.profiling import PROFILE_ROUNDS, Survey, take_survey
from ascwfbp.engine.planning.saved_schedule import fit, with_sparse
from ascwfbp.engine.planning.step_timer import KEPT_STEPS, StepTimer
from ascwfbp.lanes import Lanes
from ascwfbp.profiler.observation import Observation
from ascwfbp.profiler.recorder import Recorder
from ascwfbp.profiler.shares import likely_tied
from ascwfbp.reducer import Entry
from ascwfbp.solver import Schedule, buckets
from ascwfbp.solver.shortlist import sharded
from ascwfbp.solver.wire import in_format

UNTIMED_ROUNDS = 2  # They allocate memory, and compare the weights.
DEFAULT_LANES = 2


class Tuner(Protocol):
    """See `Extension`."""

    tunes: bool

    def tune(self, planner: Planner) -> Generator[None, None, Survey | None]: ...


class Planner:
    """Lives as long as one layout. `schedule` changes on all ranks at the end of the same round.

    Its course is a generator, which each round's end takes as far as the next `yield`. The solver
    plans the dense gradients, and the rows of sparse ones follow them.
    """

    def __init__(
        self,
        lanes: Lanes,
        config: Config,
        layout: dict[str, Entry],
        order: list[str],
        first_layout: bool,
        tuners: Sequence[Tuner],
    ) -> None:
        self.lanes, self.config, self._layout = lanes, config, layout
        self._tuners = [tuner for tuner in tuners if tuner.tunes]
        dense = {name: entry for name, entry in layout.items() if not entry.gathered}
        self._sizes = {name: entry.template.nbytes for name, entry in dense.items()}
        main = max(dense.values(), key=lambda entry: entry.template.nbytes, default=None)
        self.device = main.device if main else torch.device("cpu")
        self._dtype = main.template.dtype.to_real() if main else torch.float32
        self._rounds_in_force = 0
        self._steps: deque[int] = deque(maxlen=KEPT_STEPS)  # Of the latest rounds.
        self._survey: Survey | None = None
        self._trials: Times = []
        self._timer = StepTimer(lanes, self.device)
        self._cost_seconds = 0.0  # Of the latest tuning: its pauses, and its slower steps.
        self._has_settled = False
        self.recorder: Recorder | None = None
        if isinstance(config.schedule, Schedule):
            self._use(fit(config.schedule, layout, config, strict=first_layout))
        else:
            self._open_lanes(1)
            if config.lanes is None and not lanes.concurrent:
                self.config = replace(config, lanes=1)
            self.use_buckets(order)
        solves = isinstance(config.schedule, str) and bool(dense)
        self.tuning = solves or bool(dense and self._tuners)
        self._course = self._run(solves) if self.tuning else iter(())

    @property
    def is_timing(self) -> bool:
        """Whether it needs to hear of every gradient."""
        return self.recorder is not None or self._timer.is_tracing

    @property
    def tied(self) -> list[str]:
        """The tables whose first share is wanted."""
        return self.schedule.tied if self.recorder is None else self.recorder.may_be_tied

    @property
    def rounds_per_step(self) -> int:
        """Lately. More than one if the script takes the mean between its passes."""
        return statistics.median_low(Counter(self._steps).values())

    @property
    def _step(self) -> int:
        return self._steps[-1]

    def gradient_ready(self, name: str) -> None:
        self._timer.gradient_ready()
        if self.recorder is not None:
            self.recorder.gradient_ready(name)

    def gradients_packed(self) -> None:
        """`.grad` is still this rank's own."""
        if self.recorder is not None:
            with self.recorder.counting():
                for name, entry in self._layout.items():
                    self.recorder.gradient_packed(name, grad_of(entry.parameter))

    def end_round(self, step: int, pack_seconds: float) -> bool:
        """Returns whether the schedule has other transfers from now on."""
        self._steps.append(step)
        self._rounds_in_force += 1
        self._timer.round_ended()
        if self.recorder is not None:
            self.recorder.packed(pack_seconds)
        before = self.schedule
        next(self._course, None)
        self._timer.restart()
        changed = self.schedule is not before and self.schedule.transfers != before.transfers
        self._rounds_in_force = 0 if changed else self._rounds_in_force
        return changed

    def update_ended(self) -> bool:
        """Returns whether a plan has just settled, and has been traced."""
        if self.recorder is not None:
            self.recorder.update_ended()
        self._timer.update_ended()
        settled, self._has_settled = self._has_settled, False
        return settled

    def observe(self) -> Observation | None:
        """None until a profile has been taken."""
        if (survey := self._survey) is None:
            return None
        step_seconds, wait_seconds = self._timer.typical(max(self._rounds_in_force - 1, 1))
        timed = zip(survey.candidates, self._trials, strict=False)
        return Observation(
            schedule=self._plan,
            workload=survey.workload,
            network=survey.network,
            hosts=survey.hosts,
            interface=self.lanes.route(self.device),
            transport=self._transport(),
            rank_compute_seconds=survey.rank_compute_seconds,
            step_seconds=step_seconds,
            wait_seconds=wait_seconds,
            trace=self._timer.trace(self._plan),
            trials=tuple((plan, statistics.median(times)) for plan, times in timed if times),
            settled=not self.tuning,
            step=self._step,
            overlap=self.config.overlap,
            shard=self.config.shard,
            wire=self.config.wire,
            reader=survey.reader,
            rounds_per_step=self.rounds_per_step,
            jitter_seconds=survey.jitter_seconds,
        )

    def close(self) -> None:
        self._course = iter(())  # It refers back to this object, which must not wait for the GC.
        self.lanes.clocks.clear()
        self.lanes.end_trace(abandon=True)

    # What a tuner may ask. Each is a collective.

    def survey(
        self, strategy: str, known: Survey | None = None
    ) -> Generator[None, None, Survey | str]:
        """Profile the next rounds, and solve. Returns the reason if there is no plan."""
        chooses = strategy == "optimal" and not self.config.shard
        tables = {name: e.template for name, e in self._layout.items() if chooses and e.is_table}
        order = list(self._plan.tensor_bytes)
        may_be_tied = likely_tied(order, tables) if self.config.compression is None else []
        recorder = self.recorder = Recorder(
            self.device, tables, may_be_tied, sum(self._sizes.values())
        )
        self.lanes.clocks["profile"] = recorder.clock
        recorder.reduction_ended()
        yield from _rounds(PROFILE_ROUNDS)
        began, self.recorder = time.perf_counter(), None
        del self.lanes.clocks["profile"]
        config = replace(self.config, schedule=strategy)
        found = take_survey(
            self.lanes,
            config,
            recorder,
            self._plan,
            self._sizes,
            self._dtype,
            self._open_lanes,
            known,
        )
        self.count_pause(began)
        return found

    def count_pause(self, began: float) -> None:
        self._cost_seconds += self._mean_over_ranks([time.perf_counter() - began])[0]

    def race(self, times: Times, use: Callable[[int], None]) -> Generator[None, None, int]:
        """Time real steps under each candidate, the favourite first. Returns the winner."""
        heats = race(times)
        candidate, steps = next(heats)
        while True:
            use(candidate)
            yield from _rounds(1 + steps)  # The first step after a change is not typical.
            try:
                candidate, steps = heats.send(self._mean_over_ranks(self._timer.latest(steps)))
            except StopIteration as finish:
                winner = int(finish.value)
                break
        best = statistics.median(times[winner])
        self._cost_seconds += sum(max(statistics.median(t) - best, 0) * len(t) for t in times)
        return winner

    def use_buckets(self, order: list[str]) -> None:
        """Plain buckets, in rank 0's order of arrival, with the unused gradients last."""
        names = dict.fromkeys([*self.lanes.share(order, "Sharing the order"), *self._sizes])
        sizes = [(name, self._sizes[name]) for name in names if name in self._sizes]
        bucket_bytes = min(max(sum(self._sizes.values()) // 12, 1 << 20), 25 << 20)
        plan = buckets(sizes, bucket_bytes, self.config.lanes or DEFAULT_LANES)
        plan = in_format(plan, self.config.fixed_wire)
        self._use(replace(sharded(plan) if self.config.shard else plan, strategy="warm-up"))

    def say(self, *lines: str) -> None:
        if self.lanes.speaks:
            log.say(*lines)

    # The course of a job.

    def _run(self, solves: bool) -> Iterator[None]:
        warm_up, plans, strategy = self._plan, 0, str(self.config.schedule)
        yield from _rounds(UNTIMED_ROUNDS - 1)
        while True:
            self._cost_seconds, known = 0.0, None
            for tuner in self._tuners:
                known = (yield from tuner.tune(self)) if tuner.tunes else known
            if not solves:
                self.tuning = False
                return
            if (survey := (yield from self._profile(strategy, known))) is None:
                self._use(replace(warm_up, strategy="fallback"))
                self.tuning = False
                return
            if strategy == "optimal":
                yield from self._choose(survey.candidates)
            self.tuning = False
            yield
            self._timer.trace_next(self._plan)
            yield from _rounds(2)
            self._has_settled = True
            if strategy != "optimal":
                return
            yield from self._watch(plans)
            plans, self.tuning = plans + 1, True
            self._use(warm_up)
            yield

    def _profile(self, strategy: str, known: Survey | None) -> Generator[None, None, Survey | None]:
        """Plan from the next rounds, and take up the favourite."""
        survey = yield from self.survey(strategy, known)
        if isinstance(survey, str):
            warnings.warn(
                f"ascwfbp could not plan ({survey}). Training goes on with plain buckets.",
                stacklevel=2,
            )
            return None
        is_first, self._survey, self._trials = self._survey is None, survey, []
        was_asked = self.config.overlap and not self.config.is_implicit
        if is_first and strategy == "optimal" and was_asked and not survey.reader:
            messages.warn_of_no_overlap(survey.candidates)
        self._use(survey.candidates[0])
        self._timer.trace_next(self._plan)
        route = self.lanes.route(self.device)
        self.say(messages.of_network(route, self._transport(), survey.network))
        self.say(*messages.of_plan(self._step + 1, self._plan, survey.workload))
        if (rounds := self.rounds_per_step) > 1:
            self.say(f"the gradients travel {rounds} times a step, and times are for one round")
        return survey

    def _choose(self, candidates: tuple[Schedule, ...]) -> Iterator[None]:
        self._trials = [[] for _ in candidates]
        winner = yield from self.race(self._trials, lambda number: self._use(candidates[number]))
        medians = [statistics.median(seconds) for seconds in self._trials]
        self._use(replace(candidates[winner], step_seconds=medians[winner]))
        self.say(*messages.of_race(self._step + 1, winner, candidates, medians))

    def _watch(self, earlier_plans: int) -> Iterator[None]:
        """Returns when the step time has drifted."""
        expected = self._plan.step_seconds or 0.0
        watch = drift.Drift(expected, self._cost_seconds, earlier_plans)
        while True:
            yield from _rounds(drift.WINDOW_STEPS)
            (seconds,) = self._mean_over_ranks([self._timer.earlier(drift.WINDOW_STEPS)])
            if watch.is_due(seconds):
                change = f"from {expected * 1e3:.1f} to {seconds * 1e3:.1f} ms"
                self.say(f"the step has drifted {change}: planning again after step {self._step}")
                return

    def _use(self, plan: Schedule) -> None:
        self._plan, self.schedule = plan, with_sparse(plan, self._layout)
        gathers = any(transfer.collective != "all_reduce" for transfer in self.schedule.transfers)
        self._open_lanes(self.schedule.lanes, gathers)
        coded = bool(self.schedule.formats)
        for kind in sorted(self.lanes.transports) if self.schedule.by_hosts or coded else ():
            self.lanes.open_twins(kind, self.schedule.lanes, coded)

    def _mean_over_ranks(self, seconds: list[float]) -> list[float]:
        values = torch.tensor(seconds, dtype=torch.float64, device="cpu") / self.lanes.size
        return self.lanes.combine(values, f"Step {self._step}, comparing step times,").tolist()

    def _open_lanes(self, count: int, two_way: bool = False) -> None:
        devices = {entry.device for entry in self._layout.values()} or {torch.device("cpu")}
        if self.config.transport == "nccl" and not any(map(is_gpu, devices)):
            raise ValueError("transport='nccl' needs CUDA gradients. On the CPU, leave it out.")
        for kind in sorted({device.type for device in devices}):
            of_kind = [device for device in devices if device.type == kind]
            exchanges = self.config.wire != "exact"
            self.lanes.open(of_kind, count, self.config.transport, two_way, exchanges)

    def _transport(self) -> str:
        return " and ".join(sorted(set(self.lanes.transports.values())))


def _rounds(count: int) -> Iterator[None]:
    return iter([None] * count)
