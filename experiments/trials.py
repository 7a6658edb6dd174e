"""What the driver asks of the ranks, and what it gets back."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Peer:
    title: str
    warmup_steps: int
    launcher: str = "gloo"
    optional: bool = False


# DDP settles its buckets in its second step. Ours has its plan in force by the tenth.
PEERS = {
    "horovod-gloo": Peer("Horovod, Gloo", 2),
    "horovod-mpi": Peer("Horovod, MPI", 2, launcher="mpi"),
    "ddp": Peer("Default DDP", 2),
    "best-ddp": Peer("Best DDP", 2),
    "ours": Peer("ascwfbp", 10),
    "ours-buckets": Peer("ascwfbp, plain buckets", 10, optional=True),
    "ours-wfbp": Peer("ascwfbp, WFBP", 10, optional=True),
    "ours-polling": Peer("ascwfbp, Horovod polling", 10, optional=True),
    "alone": Peer("No communication", 2, optional=True),
}


@dataclass(frozen=True)
class Trial:
    """One peer trains one model from scratch: its warm-up, then the timed steps."""

    model: str
    peer: str
    steps: int
    bucket_mib: float | None = None  # This and the next are the settings of best-ddp.
    batched_copy: bool = False


@dataclass(frozen=True)
class Outcome:
    step_seconds: float
    weight_sum: float
    predicted_seconds: float | None = None
    transfers: int | None = None
    lanes: int | None = None


@dataclass(frozen=True)
class Record:
    round: int  # From 1. The DDP sweep is round 0, and is no part of the results.
    trial: Trial
    outcome: Outcome
