"""The experiments: which peers train which models on which links."""

from __future__ import annotations

from dataclasses import dataclass

from ascwfbp.commands.testbed.network import LOOPBACK
from experiments.harness.links import BALANCED
from experiments.harness.trials import FRAMEWORKS
from experiments.workloads.catalog import (
    HEADLINE_MODELS,
    HUGGING_FACE_MODELS,
    OWN_MODELS,
    PAPER_MODELS,
    TENSOR_MODELS,
)


@dataclass(frozen=True)
class Experiment:
    title: str
    models: tuple[str, ...]
    peers: tuple[str, ...]
    links: tuple[str, ...] = ("1gbit",)  # On the testbed.
    simulated_links: tuple[str, ...] = ("10gbit",)  # None at all if it cannot be simulated.
    ranks: tuple[int, ...] = ()  # By default, the model's.
    hosts: int | None = None  # By default, one for each rank.
    timed: bool = True


_PAPER = tuple(PAPER_MODELS)
_ALL = (*PAPER_MODELS, *OWN_MODELS)
EXPERIMENTS = {
    "contention": Experiment("All-reduces that run at once", (), (), ranks=(4,)),
    "paper": Experiment(
        "The paper's comparison", _PAPER, ("ours-wfbp", "ours-mg", "ours-mg2", "ours-asc", "ours")
    ),
    "networks": Experiment(
        "Simultaneous all-reduces under caps and delay",
        ("resnet152",),
        ("best-ddp", "ours-mg", "ours-asc", "ours"),
        links=("1gbit", "1gbit+500mbit", "1gbit+250mbit", "1gbit+1ms", "1gbit+5ms"),
        simulated_links=(),
    ),
    "hosts": Experiment(
        "Several ranks on each of two hosts",
        ("resnet152", "bert-base"),
        ("horovod-gloo", "best-ddp", "ours-buckets", "ours", "ours-overlap"),
        links=("500mbit",),
        simulated_links=(),
        ranks=(4,),
        hosts=2,
    ),
    "peers": Experiment(
        "Against Horovod and DDP",
        _ALL,
        ("horovod-gloo", "horovod-mpi", "best-horovod", "ddp", "best-ddp", "ours"),
        links=("1gbit", "500mbit", "250mbit", LOOPBACK),
        simulated_links=("10gbit", "5gbit", "2.5gbit"),
    ),
    "ablations": Experiment(
        "What each part gives",
        _PAPER,
        ("ours-wfbp", "ours-buckets", "ours-fusion", "ours-lanes", "ours"),
    ),
    "scaling": Experiment(
        "More ranks, and other links",
        _PAPER,
        ("ours-wfbp", "ours-mg", "ours-asc", "ours-buckets", "ours", "ours-overlap"),
        links=(),
        simulated_links=("1gbit", "10gbit", "100gbit"),
        ranks=(4, 32, 256, 1024),
    ),
    "overlap": Experiment(
        "Past the step barrier",
        _ALL,
        (
            *("horovod-gloo", "best-ddp", "fsdp2", "zero"),
            *("ours", "ours-shard", "ours-overlap", "ours-both"),
        ),
        links=(BALANCED,),
        simulated_links=(BALANCED,),
    ),
    "memory": Experiment(
        "Optimizer state on each rank",
        ("transformer",),
        ("alone", "fsdp2", "zero", "ours-shard"),
        links=(LOOPBACK,),
        simulated_links=(),
        ranks=(4,),
        timed=False,
    ),
    "tensors": Experiment(
        "Processor time against the number of tensors",
        tuple(TENSOR_MODELS),
        ("alone", "ddp", "ours"),
        links=(LOOPBACK,),
        simulated_links=(),
    ),
    "bench": Experiment(
        "The reference benchmark",
        tuple(HUGGING_FACE_MODELS),
        ("horovod-gloo", "best-ddp", "ours", "ours-overlap"),
        links=("twice", BALANCED, "half", LOOPBACK),
        simulated_links=(),
    ),
    "doors": Experiment(
        "The wrapper and the frameworks",
        tuple(HEADLINE_MODELS),
        (
            *("best-ddp", "ours-wrapper", "trainer"),
            *(f"{side}-{name}" for name in FRAMEWORKS for side in ("best", "ours")),
        ),
        links=("twice", LOOPBACK),
        simulated_links=(),
    ),
    "wire": Experiment(
        "Fewer bits on a slow link",
        tuple(HEADLINE_MODELS),
        (
            "best-ddp",
            "best-ddp-fp16",
            "ours-bf16",
            "ours-int8",
            "ours-int4",
            "ours-auto",
        ),
        links=("tenfold", "fourfold"),
        simulated_links=(),
    ),
    "replays": Experiment(
        "The paper's models against Horovod and DDP",
        (*PAPER_MODELS, "transformer"),
        ("horovod-gloo", "horovod-mpi", "ddp", "best-ddp", "ours"),
    ),
}
