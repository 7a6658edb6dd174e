"""Reports, from observations that are built by hand."""

from dataclasses import replace

from ascwfbp.profiler.observation import Observation, Trace
from ascwfbp.report import Report
from ascwfbp.solver import Gradient, Network, Workload, simulate, solve

GIGABIT = Network.linear(1e-3, 12e-9, 2)
FAST = Network.linear(5e-5, 1e-10, 2)


def observe(network, slowness=(1, 1, 1, 1), strategy="buckets:4MB", layers=20, name="layer"):
    """What rank 0 would see of 40 MB of gradients and 152 ms of compute, if the model held."""
    scale = max(slowness)
    gradients = [
        Gradient(f"{name}{i}", 40_000_000 // layers, scale * (0.05 + 0.1 * (i + 1) / layers))
        for i in range(layers)
    ]
    workload = Workload(gradients, 0.05 * scale, 0.1 * scale, 0.002 * scale)
    schedule = solve(workload, network, strategy, 2)
    timeline = simulate(schedule, workload, network)
    step, own = timeline.step_seconds, slowness[0]
    waits = ((0.15 * own, step - 0.002 * own),)
    return Observation(
        schedule=schedule,
        workload=workload,
        network=network,
        hosts=tuple(f"host{rank}" for rank in range(len(slowness))),
        interface="eth0",
        transport="gloo",
        rank_compute_seconds=tuple(0.152 * factor for factor in slowness),
        step_seconds=step,
        wait_seconds=step - 0.152 * own,
        trace=Trace(0.05 * own, 0.15 * own, step, timeline.transfers, (), waits),
        trials=((schedule, step), (solve(workload, network, "single"), step * 1.25)),
        settled=True,
        step=30,
        overlap=False,
        shard=False,
        element_bytes=4,
    )


def test_a_wait_that_the_profile_does_not_explain_is_blamed_on_nothing():
    seen = observe(FAST)
    report = Report(replace(seen, step_seconds=0.4, wait_seconds=0.248))
    assert report.cause == "unknown"
    assert "far apart" in str(report)
