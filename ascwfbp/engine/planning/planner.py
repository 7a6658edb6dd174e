"""Takes a job from its first steps, which are also the profile, to the plan that it keeps."""

from __future__ import annotations

import json
import statistics
import time
import warnings
from collections.abc import Generator, Iterator
from dataclasses import replace

import torch

from ascwfbp.base.race import Times, race
from ascwfbp.base.text import tell
from ascwfbp.compat.devices import is_gpu
from ascwfbp.compiler.fusing import Fusing
from ascwfbp.engine.config import Options
from ascwfbp.engine.planning import drift, messages
from ascwfbp.engine.planning.profiling import MOST_LANES, PROFILE_ROUNDS, Survey, take_survey
from ascwfbp.engine.planning.saved_schedule import complete, fit_options
from ascwfbp.engine.planning.step_timer import Meter
from ascwfbp.lanes import Lanes
from ascwfbp.profiler.observation import Observation
from ascwfbp.profiler.recorder import Recorder
from ascwfbp.reducer import Entry, lanes_needed
from ascwfbp.solver import Network, Schedule, buckets
from ascwfbp.solver.shortlist import sharded

UNTIMED_ROUNDS = 2  # They allocate memory, and compare the weights.
DEFAULT_LANES = 2


class Planner:
    """Lives as long as one layout. `schedule` changes on all ranks at the end of the same round.

    Its course is a generator, which each round's end takes as far as the next `yield`.
    """

    def __init__(
        self,
        lanes: Lanes,
        options: Options,
        layout: dict[str, Entry],
        order: list[str],
        first_layout: bool,
    ) -> None:
        self._lanes, self._options = lanes, options
        self._entries = {name: entry for name, entry in layout.items() if not entry.gathered}
        self._sizes = {name: entry.template.nbytes for name, entry in self._entries.items()}
        self._step = 0
        self._rounds_in_force = 0
        self._survey: Survey | None = None
        self._trials: Times = []
        self.meter = Meter(lanes)
        self.recorder: Recorder | None = None
        self.tuning = isinstance(options.schedule, str) and bool(self._sizes)
        self.report_due = False
        if isinstance(options.schedule, Schedule):
            pinned = complete(options.schedule, self._entries, strict=first_layout)
            self.schedule = fit_options(pinned, options)
        else:
            self._open_lanes(1)
            if options.lanes is None and not lanes.concurrent:
                self._options = replace(options, lanes=1)
            self.schedule = self._safe_schedule(order)
        self._open_lanes(lanes_needed(self.schedule))
        self.fusing = Fusing(
            lanes, {name: entry.parameter for name, entry in self._entries.items()}
        )
        self._course: Iterator[None] = iter(())
        if self.tuning:
            self._course = self._run(str(options.schedule))
        elif self.fusing.active:
            self._course, self.tuning = self._fuse_alone(), True

    def end_round(self, step: int, pack_seconds: float) -> bool:
        """Returns whether the schedule has other transfers from now on."""
        self._step = step
        self._rounds_in_force += 1
        self.meter.round_ended()
        if self.recorder is not None:
            self.recorder.packed(pack_seconds)
        before = self.schedule
        next(self._course, None)
        self.meter.restart()
        changed = self.schedule is not before and self.schedule.transfers != before.transfers
        self._rounds_in_force = 0 if changed else self._rounds_in_force
        return changed

    def observe(self) -> Observation | None:
        """None until a profile has been taken."""
        if (survey := self._survey) is None:
            return None
        step_seconds, wait_seconds = self.meter.typical(max(self._rounds_in_force - 1, 1))
        timed = zip(survey.candidates, self._trials, strict=False)
        return Observation(
            schedule=self.schedule,
            workload=survey.workload,
            network=survey.network,
            hosts=survey.hosts,
            interface=self._route(),
            transport=self._transport(),
            rank_compute_seconds=survey.rank_compute_seconds,
            step_seconds=step_seconds,
            wait_seconds=wait_seconds,
            trace=self.meter.trace(self.schedule),
            trials=tuple((plan, statistics.median(times)) for plan, times in timed if times),
            settled=not self.tuning,
            step=self._step,
            overlap=self._options.overlap is not None,
            shard=self._options.shard,
            element_bytes=self._main_entry().template.element_size(),
        )

    def close(self) -> None:
        self._course = iter(())  # It refers back to this object, which must not wait for the GC.
        self._lanes.clock = None
        self.fusing.close()

    def _run(self, strategy: str) -> Iterator[None]:
        warm_up, plans = self.schedule, 0
        yield from _rounds(UNTIMED_ROUNDS - 1)
        while True:
            survey, cost_seconds = yield from self._profile()
            if survey is None:
                self.schedule, self.tuning = replace(warm_up, strategy="fallback"), False
                return
            if strategy == "optimal":
                cost_seconds += yield from self._race(survey.candidates)
            self.tuning = False
            yield
            self.meter.trace_next(self.schedule)
            yield from _rounds(2)
            self.report_due = True
            if strategy != "optimal":
                return
            yield from self._watch(cost_seconds, plans)
            plans, self.tuning = plans + 1, True
            self._use(warm_up)
            yield

    def _fuse(self) -> Generator[None, None, tuple[Network | None, float]]:
        """Profile compiled graphs whole, and cut them. Returns the network, and the pause."""
        if not self.fusing.active:
            return None, 0.0
        self.fusing.start_profile()
        survey, began = yield from self._record(replace(self._options, schedule="single"), None)
        device = self._main_entry().device
        fusion = self.fusing.choose(survey, self._options.lanes or MOST_LANES, device)
        (seconds,) = self._mean_over_ranks([time.perf_counter() - began])
        if isinstance(survey, str):
            return None, seconds
        if fusion is not None:
            self.say(messages.of_fusion(fusion))
            if isinstance(self._options.schedule, str):
                order = fusion.reorder([gradient.name for gradient in survey.workload.gradients])
                self._use(self._safe_schedule(order))
            yield  # The first step with new code and buffers is not typical.
            kept = yield from self.fusing.try_out(lambda: self._latest(1)[0], device)
            if kept != "regions":
                self.say(f"the model runs {kept}, which was faster in real steps")
        return survey.network, seconds

    def _fuse_alone(self) -> Iterator[None]:
        """A saved schedule says nothing of regions."""
        yield from _rounds(UNTIMED_ROUNDS - 1)
        yield from self._fuse()
        self.tuning = False

    def _record(
        self, options: Options, network: Network | None
    ) -> Generator[None, None, tuple[Survey | str, float]]:
        """Survey the next rounds. Returns when the pause began, too."""
        device = self._main_entry().device
        recorder = self.recorder = Recorder(device)
        self._lanes.clock = recorder.clock
        recorder.reduction_ended()
        yield from _rounds(PROFILE_ROUNDS)
        began, self.recorder, self._lanes.clock = time.perf_counter(), None, None
        self._open_lanes(options.lanes or MOST_LANES)
        return take_survey(self._lanes, options, recorder, self._sizes, device, network), began

    def _profile(self) -> Generator[None, None, tuple[Survey | None, float]]:
        """Plan from the next rounds, and take up the favourite. Returns the pauses' seconds too."""
        network, fusing_seconds = yield from self._fuse()
        survey, began = yield from self._record(self._options, network)
        if isinstance(survey, str):
            warnings.warn(
                f"ascwfbp could not plan ({survey}). Training goes on with plain buckets.",
                stacklevel=2,
            )
            return None, 0.0
        self._survey, self._trials = survey, []
        self._use(survey.candidates[0])
        self.meter.trace_next(self.schedule)
        self.say(messages.of_network(self._route(), self._transport(), survey.network))
        self.say(*messages.of_plan(self._step + 1, self.schedule, self._sizes))
        return survey, fusing_seconds + self._mean_over_ranks([time.perf_counter() - began])[0]

    def _race(self, candidates: tuple[Schedule, ...]) -> Generator[None, None, float]:
        """Time the candidates and keep the winner. Returns the seconds lost to the others."""
        times = self._trials = [[] for _ in candidates]
        heats = race(times)
        candidate, steps = next(heats)
        while True:
            self._use(candidates[candidate])
            yield from _rounds(1 + steps)  # The first step has new buffers, and is not timed.
            try:
                candidate, steps = heats.send(self._latest(steps))
            except StopIteration as finish:
                winner = finish.value
                break
        medians = [statistics.median(seconds) for seconds in times]
        self._use(replace(candidates[winner], step_seconds=medians[winner]))
        self.say(*messages.of_race(self._step + 1, self.schedule, candidates, medians))
        return sum(
            max(s - medians[winner], 0) * len(t) for s, t in zip(medians, times, strict=True)
        )

    def _watch(self, cost_seconds: float, earlier_plans: int) -> Iterator[None]:
        """Returns when the step time has drifted."""
        expected = self.schedule.step_seconds or 0.0
        watch = drift.Drift(expected, cost_seconds, earlier_plans)
        while True:
            yield from _rounds(drift.WINDOW_STEPS)
            (seconds,) = self._mean_over_ranks([self.meter.typical(drift.WINDOW_STEPS)[0]])
            if watch.is_due(seconds):
                change = f"from {expected * 1e3:.1f} to {seconds * 1e3:.1f} ms"
                self.say(f"the step has drifted {change}: planning again after step {self._step}")
                return

    def _use(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self._open_lanes(lanes_needed(schedule))

    def _latest(self, steps: int) -> list[float]:
        return self._mean_over_ranks(self.meter.latest(steps))

    def _mean_over_ranks(self, seconds: list[float]) -> list[float]:
        values = torch.tensor(seconds, dtype=torch.float64, device="cpu") / self._lanes.size
        return self._lanes.combine(values, f"Step {self._step}, comparing step times,").tolist()

    def _safe_schedule(self, order: list[str]) -> Schedule:
        """Plain buckets, in rank 0's order of arrival, with the unused gradients last."""
        message = self._lanes.broadcast(json.dumps(order).encode(), 0, "Sharing the order")
        names = dict.fromkeys([*json.loads(message), *self._sizes])
        sizes = [(name, self._sizes[name]) for name in names if name in self._sizes]
        bucket_bytes = min(max(sum(self._sizes.values()) // 12, 1 << 20), 25 << 20)
        schedule = buckets(sizes, bucket_bytes, self._options.lanes or DEFAULT_LANES)
        return replace(sharded(schedule) if self._options.shard else schedule, strategy="warm-up")

    def _open_lanes(self, count: int) -> None:
        devices = {entry.device for entry in self._entries.values()} or {torch.device("cpu")}
        if self._options.transport == "nccl" and not any(map(is_gpu, devices)):
            raise ValueError("transport='nccl' needs CUDA gradients. On the CPU, leave it out.")
        for kind in sorted({device.type for device in devices}):
            of_kind = [device for device in devices if device.type == kind]
            self._lanes.open(of_kind, count, self._options.transport, self._options.shard)

    def _main_entry(self) -> Entry:
        return max(self._entries.values(), key=lambda entry: entry.template.nbytes)

    def _route(self) -> str:
        return self._lanes.route(self._main_entry().device)

    def _transport(self) -> str:
        return " and ".join(sorted(set(self._lanes.transports.values())))

    def say(self, *lines: str) -> None:
        for line in lines if self._lanes.speaks else ():
            tell(f"ascwfbp: {line}")


def _rounds(count: int) -> Iterator[None]:
    return iter([None] * count)
