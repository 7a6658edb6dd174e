"""Jobs that learn from real data, so that their validation loss means something."""

from __future__ import annotations

import gzip
import pydoc_data.topics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from experiments.workloads.hugging_face import LENGTH, Batch, WithLoss

LANGUAGE_MODEL = "EleutherAI/pythia-14m"
IMAGES = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist.
TITLES = {"text": "Pythia-14M on Python's reference", "images": "A ViT on Fashion-MNIST"}


@dataclass(frozen=True)
class Task:
    name: str
    training: Batch
    validation: Batch
    rows: int  # Of a rank's batch.
    steps: int
    learning_rate: float

    def model(self, seed: int) -> WithLoss:
        library = _transformers()
        torch.manual_seed(seed)
        if self.name == "text":
            load = library.AutoModelForCausalLM.from_pretrained
            return WithLoss(load(LANGUAGE_MODEL, dtype=torch.float32, use_cache=False))
        sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 4}
        image = {"image_size": 28, "patch_size": 7, "num_channels": 1, "num_labels": 10}
        config = library.ViTConfig(num_hidden_layers=4, **sizes, **image)
        return WithLoss(library.ViTForImageClassification(config))


def text() -> Task:
    """The language reference that comes with Python, without the paragraphs that it repeats."""
    tokenizer = _transformers().AutoTokenizer.from_pretrained(LANGUAGE_MODEL)
    paragraphs = "\n\n".join(pydoc_data.topics.topics.values()).split("\n\n")
    tokens = torch.tensor(tokenizer("\n\n".join(dict.fromkeys(paragraphs))).input_ids)
    rows = tokens.unfold(0, LENGTH, LENGTH)
    is_held = torch.arange(len(rows)) % 25 == 0
    return Task("text", (rows[~is_held],) * 2, (rows[is_held],) * 2, 4, 90, 2e-4)


def images(folder: Path) -> Task:
    def read(part: str, kind: str, header_bytes: int) -> torch.Tensor:
        data = gzip.decompress((folder / f"{part}-{kind}-ubyte.gz").read_bytes())
        return torch.from_numpy(np.frombuffer(data, np.uint8, offset=header_bytes).copy())

    def examples(part: str, count: int) -> Batch:
        pixels = read(part, "images-idx3", 16).view(-1, 1, 28, 28)[:count]
        return pixels / 127.5 - 1, read(part, "labels-idx1", 8)[:count].long()

    return Task("images", examples("train", 60_000), examples("t10k", 2000), 32, 300, 1e-3)


def _transformers() -> Any:
    import transformers

    library: Any = transformers
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    return library
