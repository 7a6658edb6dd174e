"""What the benchmark trains, and on which network. No torch here: the driver reads this too."""

from __future__ import annotations

import csv
from dataclasses import dataclass
from pathlib import Path

TABLES = Path(__file__).parent / "models"
RATE = "1gbit"


@dataclass(frozen=True)
class Layer:
    name: str
    forward_flops: int
    elements: tuple[int, ...]  # Of each of its parameters.


@dataclass(frozen=True)
class Workload:
    title: str
    hosts: int
    scale: float  # Of the gradients' sizes, and so of every peer's byte thresholds.
    compute_seconds: float | None  # The forward and backward time to replay; None if it is real.

    @property
    def replayed(self) -> bool:
        return self.compute_seconds is not None


# The compute times are those measured on GPUs for the ASC-WFBP paper: see models/README.md.
WORKLOADS = {
    "resnet152": Workload("ResNet-152", hosts=4, scale=0.1, compute_seconds=0.274),
    "densenet201": Workload("DenseNet-201", hosts=4, scale=0.1, compute_seconds=0.219),
    "inceptionv4": Workload("Inception-v4", hosts=4, scale=0.1, compute_seconds=0.189),
    "bert-base": Workload("BERT-Base", hosts=4, scale=0.1, compute_seconds=0.305),
    "transformer": Workload("Transformer (real)", hosts=2, scale=1.0, compute_seconds=None),
}


def read_layers(model: str) -> list[Layer]:
    """A replayed model's layers at their full size, in forward order."""
    with open(TABLES / f"{model}.csv", newline="") as file:
        return [
            Layer(row["name"], int(row["forward_flops"]), tuple(map(int, row["elements"].split())))
            for row in csv.DictReader(file)
        ]
