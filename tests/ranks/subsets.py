"""Lanes among some of the ranks, and exchanges of uneven runs. For three ranks."""

import contextlib
import time

import pytest
import torch

from ascwfbp import CommunicationError
from ascwfbp.lanes import Lanes
from ascwfbp.lanes.world import find_world
from ranks.jobs import case

CPU = [torch.device("cpu")]


@case
def subsets_sum_apart(job):
    lanes = Lanes(find_world(), 30)
    for members in ((2, 0), (1,), (0, 1), (2, 1, 0)):
        if job.rank in members:
            subset = lanes.among(members)
            assert subset is lanes.among(members)
            assert (subset.rank, subset.size) == (members.index(job.rank), len(members))
            subset.open(CPU, 1, job.transport)
            values = torch.full((5,), 10.0**job.rank)
            subset.wait(subset.all_reduce(0, values), "Summing")
            assert values.tolist() == [sum(10.0**rank for rank in members)] * 5
    for wrong in ([job.rank, 3], [job.rank] * 2, []):
        with pytest.raises(ValueError, match="must be different ranks below 3"):
            lanes.among(wrong)
    lanes.gather(b"", "Ending")
    lanes.close()
    with pytest.raises(CommunicationError, match="closed"):
        subset.gather(b"", "Asking")


@case
def closing_a_subset_leaves_the_rest_open(job):
    lanes = Lanes(find_world(), 30)
    for _ in range(2 * (job.rank < 2)):
        subset = Lanes(lanes.world_among((0, 1)), 30)
        assert subset.gather(b"%d" % job.rank, "Asking") == [b"0", b"1"]
        subset.close()
    assert len(lanes.gather(b"", "Asking")) == 3
    lanes.close()


@case
def runs_of_any_length_are_exchanged(job):
    def run(sender, receiver):
        return torch.full(((sender + 2 * receiver) % 3,), 10 * sender + receiver).bfloat16()

    lanes = Lanes(find_world(), 30)
    lanes.open(CPU, 1, job.transport, two_way=True)
    sent = [run(job.rank, other) for other in range(3)]
    wanted = [run(other, job.rank) for other in range(3)]
    for run_bytes in (0, 1 << 20):
        incoming = torch.zeros_like(torch.cat(wanted))
        runs = torch.cat(sent), [*map(len, sent)], incoming, [*map(len, wanted)]
        lanes.wait(lanes.exchange(0, *runs, run_bytes), "Exchanging")
        assert torch.equal(incoming, torch.cat(wanted))
    large = torch.arange(100_001.0) * (job.rank + 1)
    lanes.wait(lanes.reduce_scatter(0, large), "Summing")
    lanes.wait(lanes.all_gather(0, large), "Gathering")
    assert torch.equal(large, torch.arange(100_001.0) * 6)
    lanes.gather(b"", "Ending")
    lanes.close()


@case
def a_late_member_is_named_by_its_rank_in_the_job(job):
    lanes = Lanes(find_world(), 4)
    subset = lanes.among((1, 2)) if job.rank else None
    lanes.gather(b"", "Starting")
    if job.rank == 2:
        time.sleep(5)
        lanes.close()
    else:
        failing = pytest.raises(CommunicationError, match="No word from rank 2")
        with pytest.warns(UserWarning, match="has waited"), failing:
            (subset or lanes).gather(b"", "Asking")
        with pytest.raises(CommunicationError, match="No word from rank 2"):
            lanes.check()
    # Without new lanes, the failure would abort MPI at exit.
    with contextlib.closing(Lanes(find_world(), 30)) as lanes:
        lanes.gather(b"", "Waiting until all have connected")
