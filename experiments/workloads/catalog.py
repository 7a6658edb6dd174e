"""What the experiments train. No torch here: the driver reads this too."""

from __future__ import annotations

import csv
import math
from dataclasses import dataclass
from pathlib import Path

from ascwfbp.solver import Gradient, Workload

TABLES = Path(__file__).parents[1] / "models"


@dataclass(frozen=True)
class Layer:
    name: str
    forward_flops: int
    elements: tuple[int, ...]  # Of each of its parameters.


@dataclass(frozen=True)
class Model:
    title: str
    hosts: int  # On the testbed.
    compute_seconds: float | None = None  # The forward and backward time to replay.
    tensors: int | None = None  # Of a model that is nothing but tiny tensors.


# The compute times are those measured on GPUs for the ASC-WFBP paper: see models/README.md.
PAPER_MODELS = {
    "resnet152": Model("ResNet-152", hosts=4, compute_seconds=0.274),
    "densenet201": Model("DenseNet-201", hosts=4, compute_seconds=0.219),
    "inceptionv4": Model("Inception-v4", hosts=4, compute_seconds=0.189),
    "bert-base": Model("BERT-Base", hosts=4, compute_seconds=0.305),
}
LANGUAGE_MODELS = {
    "decoder": Model("Decoder, untied", 2),
    "tied": Model("Decoder, tied", 2),
    "encoder": Model("Encoder", 2),
}
HEADLINE_MODELS = LANGUAGE_MODELS | {"vision": Model("Vision transformer", 2)}
HUGGING_FACE_MODELS = HEADLINE_MODELS | {"crowded": Model("Most rows touched", 2)}
TRANSFORMERS = {
    name: Model(title, 2)
    for name, title in {
        "decoder": "Llama",
        "tied": "Qwen2",
        "gpt2": "GPT-2",
        "mixtral": "Mixtral",
        "encoder": "BERT",
        "t5": "T5",
        "vision": "ViT",
        "whisper": "Whisper",
    }.items()
}
OWN_MODELS = {"cnn": Model("CNN (real)", 2), "transformer": Model("Transformer (real)", 2)}
REAL_MODELS = TRANSFORMERS | HUGGING_FACE_MODELS | OWN_MODELS
TENSOR_MODELS = {
    f"tensors{count}": Model(f"{count:,} tensors", hosts=2, tensors=count)
    for count in (500, 1000, 2500, 5000)
}
MODELS = PAPER_MODELS | REAL_MODELS | TENSOR_MODELS


def read_layers(model: str) -> list[Layer]:
    """A paper model's layers at their full size, in forward order."""
    with open(TABLES / f"{model}.csv", newline="") as file:
        return [
            Layer(row["name"], int(row["forward_flops"]), tuple(map(int, row["elements"].split())))
            for row in csv.DictReader(file)
        ]


def replayed_workload(model: str, scale: float = 1.0) -> Workload:
    """A paper model's timing, with nothing between its layers and no update."""
    layers, seconds = read_layers(model), PAPER_MODELS[model].compute_seconds or 0.0
    total = sum(layer.forward_flops for layer in layers)
    gradients, before = [], total
    for layer in reversed(layers):
        before -= layer.forward_flops
        needed = seconds / 3 * before / total
        for index, elements in enumerate(layer.elements):
            size = 4 * math.ceil(elements * scale)
            gradients.append(Gradient(f"{layer.name}.{index}", size, seconds - 2 * needed, needed))
    return Workload(tuple(gradients), seconds / 3, seconds * 2 / 3)
