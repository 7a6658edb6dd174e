"""What the driver asks of a target, and what it gets back."""

from __future__ import annotations

from dataclasses import dataclass, field

from experiments.workloads.catalog import PAPER_MODELS

HOROVOD_FUSION_MIB = 128.0
DDP_FIRST_BUCKET_MIB, DDP_BUCKET_MIB = 1.0, 25.0
FRAMEWORKS = ("trainer", "accelerate", "lightning")


@dataclass(frozen=True)
class Peer:
    title: str
    library: str = "ascwfbp"
    launcher: str = "gloo"
    schedule: str = "optimal"  # This and the rest are for ascwfbp.
    lanes: int | None = None
    overlap: bool = False
    shard: bool = False
    horovod: str | None = None  # "resting" or "polling", to run after hvd.init().
    wire: str = "exact"  # For DDP, "fp16" is its hook.
    door: str = ""  # "wrapper", or the framework whose loop trains.

    @property
    def has_framework(self) -> bool:
        return self.door in FRAMEWORKS


PEERS = {
    "horovod-gloo": Peer("Horovod, Gloo", "horovod"),
    "horovod-mpi": Peer("Horovod, MPI", "horovod", launcher="mpi"),
    "best-horovod": Peer("Horovod, swept", "horovod"),
    "ddp": Peer("Default DDP", "ddp"),
    "best-ddp": Peer("Best DDP", "ddp"),
    "best-ddp-fp16": Peer("Best DDP, fp16 hook", "ddp", wire="fp16"),
    "trainer": Peer("Stock Trainer", "ddp", door="trainer"),
    **{f"best-{name}": Peer(f"{name.title()}, tuned", "ddp", door=name) for name in FRAMEWORKS},
    "fsdp2": Peer("FSDP2", "fsdp2"),
    "zero": Peer("ZeroRedundancyOptimizer", "zero"),
    "ours-wfbp": Peer("WFBP", schedule="wfbp"),
    "ours-mg": Peer("MG-WFBP", schedule="mg-wfbp"),
    "ours-mg2": Peer("MG-WFBP, two lanes", schedule="mg-wfbp", lanes=2),
    "ours-asc": Peer("ASC-WFBP", schedule="asc-wfbp"),
    "ours-buckets": Peer("Plain buckets", schedule="buckets", lanes=2),
    "ours-fusion": Peer("Fusion alone", lanes=1),
    "ours-lanes": Peer("Lanes alone", schedule="wfbp", lanes=3),
    "ours": Peer("ascwfbp"),
    "ours-shard": Peer("ascwfbp, shard", shard=True),
    "ours-overlap": Peer("ascwfbp, overlap", overlap=True),
    "ours-both": Peer("ascwfbp, both", overlap=True, shard=True),
    **{
        f"ours-{wire}": Peer(f"ascwfbp, overlap, {wire}", overlap=True, wire=wire)
        for wire in ("bf16", "int8", "int4", "auto")
    },
    "ours-horovod": Peer("ascwfbp after hvd.init()", horovod="resting"),
    "ours-polling": Peer("ascwfbp, Horovod polling", horovod="polling"),
    "ours-wrapper": Peer("ascwfbp's wrapper", door="wrapper"),
    **{f"ours-{name}": Peer(f"Our {name.title()}", overlap=True, door=name) for name in FRAMEWORKS},
    "alone": Peer("No communication", "none"),
}


@dataclass(frozen=True)
class Settings:
    """What all the results in one folder have in common."""

    target: str = "testbed"  # Or "cluster", or "simulator".
    hosts: str | None = None  # A cluster's, as in "a:4,b:4".
    device: str = "cpu"
    batch: int | None = None  # If given, the paper's models really train.
    scale: float = 0.1  # Of a replay's gradients, and so of every peer's byte thresholds.
    seconds: float = 1.2
    steps: int | None = None
    ddp_bucket_mib: float | None = None

    def replays(self, model: str) -> bool:
        return model in PAPER_MODELS and self.batch is None

    def scale_of(self, model: str) -> float:
        return self.scale if self.replays(model) else 1.0

    def strategy(self, peer: Peer) -> str:
        if peer.schedule == "buckets":
            return f"buckets:{round(DDP_BUCKET_MIB * 2**20 * self.scale)}"
        return peer.schedule


@dataclass(frozen=True)
class Cell:
    """One model on one network: a row of a table."""

    model: str
    link: str  # "loopback", a share of compute, or a rate with its `conditions`.
    ranks: int
    hosts: int
    bits_per_second: int  # Zero on a loopback.


@dataclass(frozen=True)
class Trial:
    """One peer's next `steps` timed steps. Its first trial also builds it and warms it up."""

    model: str
    peer: str
    steps: int
    bucket_mib: float | None = None  # DDP's bucket, or Horovod's fusion threshold.
    batched_copy: bool = False
    cycle_ms: float | None = None
    connections: int = 1  # Between two of DDP's ranks.


@dataclass(frozen=True)
class Outcome:
    step_seconds: float
    cpu_seconds: float | None = None  # Of a rank's process, in each step.
    weight_sum: float | None = None
    state_bytes: int | None = None
    setup_seconds: float | None = None  # Wrapping the optimizer, and the steps of the warm-up.
    setup_steps: int | None = None
    predicted_seconds: float | None = None  # For the planner's favourite, before any race.
    favourite_won: bool | None = None
    transfers: int | None = None
    lanes: int | None = None
    strategy: str | None = None
    formats: str | None = None  # How many transfers were coded, and how.
    tuning: bool = False  # Whether ascwfbp was planning again during the timed steps.
    losses: list[float] = field(default_factory=list)  # From the job's first step on.


class TrialError(Exception):
    """The ranks failed, hung or disagreed."""
