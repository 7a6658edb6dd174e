"""Takes a job from its first steps, which are also the profile, to its plan."""

from __future__ import annotations

import json
import sys
import time
import warnings
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist

from ascwfbp.deadlines import within
from ascwfbp.lanes import Lanes
from ascwfbp.options import Options
from ascwfbp.pinned import complete
from ascwfbp.profiler import network
from ascwfbp.profiler.recorder import Recorder, summarise
from ascwfbp.reducer import Entry
from ascwfbp.solver import Network, Schedule, Workload, buckets, solve, solve_robustly

FIRST_TIMED_ROUND = 3  # The first two allocate memory, and have their gradients audited.
PLAN_ROUND = 8
DEFAULT_LANES = 2
MOST_LANES = 3
SOLVE_SECONDS = 30.0
CANDIDATE_SECONDS = 2.0


class Planner:
    """Lives as long as one layout. `schedule` changes on all ranks at the end of the same round."""

    def __init__(
        self, lanes: Lanes, options: Options, layout: dict[str, Entry], order: list[str]
    ) -> None:
        self._lanes, self._options = lanes, options
        self._entries = {name: entry for name, entry in layout.items() if not entry.gathered}
        self._sizes = {name: entry.template.nbytes for name, entry in self._entries.items()}
        self._rounds = 0
        self.recorder: Recorder | None = None
        if isinstance(options.schedule, Schedule):
            self.schedule = complete(options.schedule, self._entries)
        else:
            self.schedule = self._safe_schedule(order)
        self._open_lanes(self.schedule.lanes)

    def end_round(self, step: int, pack_seconds: float) -> bool:
        """Returns whether `schedule` has changed. Nothing may be in flight."""
        self._rounds += 1
        strategy = self._options.schedule
        if isinstance(strategy, Schedule) or not self._sizes:
            return False
        if self._rounds == FIRST_TIMED_ROUND - 1:
            self.recorder = Recorder(self._main_entry().device)
            self.recorder.reduction_ended()
        elif self.recorder is not None:
            self.recorder.packed(pack_seconds)
            if self._rounds == PLAN_ROUND:
                recorder, self.recorder = self.recorder, None
                return self._plan(recorder, strategy, step)
        return False

    def _safe_schedule(self, order: list[str]) -> Schedule:
        """Plain buckets, in rank 0's order of arrival, with the unused gradients last."""
        message = self._lanes.broadcast(json.dumps(order).encode(), 0, "Sharing the order")
        names = dict.fromkeys([*json.loads(message), *self._sizes])
        sizes = [(name, self._sizes[name]) for name in names if name in self._sizes]
        bucket_bytes = min(max(sum(self._sizes.values()) // 12, 1 << 20), 25 << 20)
        schedule = buckets(sizes, bucket_bytes, self._options.lanes or DEFAULT_LANES)
        return replace(schedule, strategy="warm-up")

    def _open_lanes(self, count: int) -> None:
        devices = {entry.device for entry in self._entries.values()} or {torch.device("cpu")}
        if self._options.transport == "nccl" and all(d.type != "cuda" for d in devices):
            raise ValueError("transport='nccl' needs CUDA gradients. On the CPU, leave it out.")
        for kind in sorted({device.type for device in devices}):
            of_kind = [device for device in devices if device.type == kind]
            self._lanes.open(of_kind, count, self._options.transport)

    def _main_entry(self) -> Entry:
        return max(self._entries.values(), key=lambda entry: entry.template.nbytes)

    def _plan(self, recorder: Recorder, strategy: str, step: int) -> bool:
        times = np.zeros((PLAN_ROUND - FIRST_TIMED_ROUND + 1, 3 + len(self._sizes)))
        try:
            times[:] = recorder.times(list(self._sizes))
        except Exception:  # The other ranks are waiting for this one's times, so it sends some.
            times[:] = np.inf
        self._lanes.combine(torch.from_numpy(times), "Sharing the profile", dist.ReduceOp.MAX)
        samples = self._measure_network()

        def plan() -> tuple[Schedule, Network]:
            if not np.isfinite(times).all():
                raise RuntimeError("a rank could not time its steps")
            found = network.fit(samples, self._lanes.size)
            return choose(
                summarise(times, self._sizes), found, strategy, self._options.lanes
            ), found

        message = ""
        if self._lanes.rank == 0:
            try:
                schedule, found = within(min(SOLVE_SECONDS, self._lanes.timeout / 3), plan)
                message = schedule.to_json()
                print(self._summary(schedule, found, step), file=sys.stderr, flush=True)
            except Exception as error:
                message = f"!{type(error).__name__}: {error}"
        message = self._lanes.broadcast(message.encode(), 0, "Sharing the plan").decode()
        if message.startswith("!"):
            warnings.warn(
                f"ascwfbp could not plan ({message[1:]}). Training goes on with plain buckets.",
                stacklevel=2,
            )
            self.schedule = replace(self.schedule, strategy="fallback")
            return False
        self.schedule = Schedule.from_json(message)
        self._open_lanes(self.schedule.lanes)
        return True

    def _measure_network(self) -> list[network.Sample]:
        lanes, entry, what = self._lanes, self._main_entry(), "Measuring the network"
        count = self._options.lanes or MOST_LANES
        self._open_lanes(count)

        def trial(size: int, used: int, repeats: int) -> float:
            buffers = torch.zeros((used, size // 4), dtype=torch.float32, device=entry.device)
            began = time.perf_counter()
            works = [lanes.all_reduce(i, buffers[i]) for _ in range(repeats) for i in range(used)]
            for work in works:
                lanes.wait(work, what)
            seconds = torch.tensor([time.perf_counter() - began], device="cpu")
            return float(lanes.combine(seconds, what, dist.ReduceOp.MAX))

        largest = min(sum(self._sizes.values()), 4 * network.LARGEST_BYTES // count)
        return network.measure(trial, count, largest)

    def _summary(self, schedule: Schedule, found: Network, step: int) -> str:
        lanes, size = self._lanes, found.link.bytes[-1]
        transports = " and ".join(sorted(set(lanes.transports.values())))
        return (
            f"ascwfbp: {lanes.size} ranks on {lanes.interface} over {transports}: an all-reduce "
            f"starts in {found.alone.seconds[0] * 1e3:.2f} ms and moves "
            f"{size / found.link.seconds[-1] / 1e6:.0f} MB/s\n"
            f"ascwfbp: from step {step + 1}, {schedule.strategy} schedule: "
            f"{len(self._sizes)} gradients ({sum(self._sizes.values()) / 1e6:.1f} MB) in "
            f"{len(schedule.transfers)} group(s) on {schedule.lanes} lane(s)\n"
            f"ascwfbp: predicted step {(schedule.step_seconds or 0) * 1e3:.1f} ms, lower bound "
            f"{(schedule.lower_bound_seconds or 0) * 1e3:.1f} ms"
        )


def choose(workload: Workload, found: Network, strategy: str, lanes: int | None) -> Schedule:
    if strategy != "optimal":
        return solve(workload, found, strategy, lanes)
    # A small all-reduce that runs beside others is all processor time, which backward then lacks.
    return solve_robustly(
        workload,
        found,
        lanes,
        max_lanes=MOST_LANES,
        group_seconds=found.link.seconds[0],
        budget_seconds=CANDIDATE_SECONDS,
    )
