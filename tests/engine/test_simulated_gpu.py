"""Our CUDA branches, on GPUs that are simulated. They check our logic, and nothing of a GPU."""

import json
import sys

import pytest
from launching import RANKS, again, launches, only, run, under
from ranks import coded, on_gpu, on_nccl, situations
from ranks.jobs import cases_of
from simulating import needs_simulation, simulated

pytestmark = needs_simulation

# The simulation has no sparse tensors, and no Inductor.
SITUATIONS = [name for name in cases_of(situations) if "sparse" not in name and name != "compiled"]
STOPS = [
    "a_steady_step_stops_the_host",
    "clipping_stops_the_host_no_more_often",
    "nor_does_a_scaler_with_a_fused_optimizer",
    "nor_does_a_narrow_wire",
]
STREAMS = ["gradients_from_two_streams", "each_step_on_a_new_stream"]


def records(results, case):
    return [json.loads((results.folder / f"{case}.{rank}.record").read_text()) for rank in (0, 1)]


def check(results, case, gpus=(0, 1)):
    results.check(case)
    first, second = records(results, case)
    assert first["problems"] == second["problems"] == []
    assert first["launches"] == second["launches"]
    assert (first["gpus"], second["gpus"]) == tuple([gpu] for gpu in gpus)


over_nccl = launches("on_nccl", under("torchrun", 2, "device=cuda"), environment=simulated)


@pytest.mark.parametrize("case", [name for name in cases_of(on_nccl) if "broken" not in name])
def test_over_nccl(over_nccl, case):
    check(over_nccl, case)


def test_launches_in_different_orders_are_seen(over_nccl):
    first, second = (record["launches"] for record in records(over_nccl, "broken_launch_order"))
    assert first != second and sorted(first) == sorted(second)


@pytest.mark.parametrize(
    ("case", "problem"),
    [("broken_stream_order", "on streams with no order"), ("broken_placement", "mixes devices")],
)
def test_a_broken_rule_is_seen(over_nccl, case, problem):
    """The first rank to break it closes its lanes, so the other may not get that far."""
    seen = [found[0] for record in records(over_nccl, case) if (found := record["problems"])]
    assert seen and all(problem in text for text in seen)


over_mpi = launches(
    "on_nccl",
    under("mpirun", 2, "device=cuda", "transport=mpi", only(*STREAMS)),
    environment=simulated,
)
split = launches(
    "on_nccl",
    under("torchrun", 2, "device=cuda", "mode=overlap+halves", only(*STREAMS, *STOPS)),
    under("torchrun", 2, "device=cuda", "mode=overlap", only(*STREAMS, *STOPS)),
    again("torchrun", 2, "device=cuda", "mode=overlap+shard", only(*STREAMS, *STOPS)),
    again("torchrun", 2, "device=cuda", "mode=shard", only(*STREAMS, *STOPS)),
    environment=simulated,
)


@pytest.mark.parametrize("case", STREAMS)
def test_streams_over_mpi(over_mpi, case):
    check(over_mpi, case)


@pytest.mark.parametrize("case", [*STREAMS, *STOPS])
def test_streams_with_split_updates(split, case):
    check(split, case)


# A mode takes 20 s to simulate, so three are left out. Other cases run their collectives.
MODES = ["whole", "overlapped", "sharded"]
CPU_ONLY = ["large_runs_take_both_connections", "a_rank_that_has_no_kernels_agrees_with_the_rest"]
CODED = [case for case in cases_of(coded) if case not in MODES + CPU_ONLY]
in_formats = launches(
    "coded",
    again("torchrun", 4, "device=cuda", only(*CODED)),
    environment=lambda: simulated(gpus=4),
)


@pytest.mark.parametrize("case", CODED)
def test_formats_over_nccl(in_formats, case):
    in_formats.check(case)
    assert [record["problems"] for record in records(in_formats, case)] == [[], []]


sharing = launches("on_gpu", again("torchrun", 2), environment=lambda: simulated(gpus=1))


@pytest.mark.parametrize("case", cases_of(on_gpu))
def test_two_ranks_on_one_gpu(sharing, case):
    check(sharing, case, gpus=(0, 0))


setting = again("torchrun", 2, "device=cuda", only(*SITUATIONS))
trained = launches(
    "situations",
    pytest.param(*setting.values, marks=setting.marks, id="all"),
    environment=simulated,
)


@pytest.mark.parametrize("case", SITUATIONS)
def test_situation(trained, case):
    check(trained, case)


def test_a_thread_may_end_as_the_process_does(tmp_path):
    outcome = run([sys.executable, RANKS / "late_thread.py"], tmp_path, **simulated())
    assert outcome.status == 0, outcome.output
