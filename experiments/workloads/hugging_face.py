"""Hugging Face's architectures, shrunk through their configurations, and data for them.

Dropout is off, so that all peers must find the same losses.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

WIDTH, HEADS, ROWS, LENGTH, CLASSES, BATCHES = 256, 4, 4, 64, 10, 16
Batch = tuple[torch.Tensor, torch.Tensor]


class WithLoss(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor = self.model(inputs, labels=labels).loss
        return loss


def build(name: str, data: torch.Generator) -> tuple[nn.Module, list[Batch]]:
    model = _model(name)
    model.config.use_cache = False
    if name == "vision":
        inputs = torch.randn(BATCHES, ROWS, 3, 32, 32, generator=data)
    elif name == "crowded":
        inputs = torch.randint(model.config.vocab_size, (BATCHES, 256, 32), generator=data)
    else:  # Zipf's law, as in real text.
        chances = 1 / torch.arange(1.0, model.config.vocab_size + 1)
        tokens = chances.multinomial(BATCHES * ROWS * LENGTH, replacement=True, generator=data)
        inputs = tokens.view(BATCHES, ROWS, LENGTH)
    labels = inputs
    if name not in ("decoder", "tied"):
        labels = torch.randint(CLASSES, inputs.shape[:2], generator=data)
    return WithLoss(model), list(zip(inputs, labels, strict=True))


def _model(name: str) -> Any:
    import transformers

    library: Any = transformers
    library.logging.set_verbosity_error()

    def sizes(layers: int, width: int = WIDTH) -> dict[str, int]:
        return {
            "num_hidden_layers": layers,
            "hidden_size": width,
            "intermediate_size": 4 * width,
            "num_attention_heads": HEADS,
        }

    if name == "decoder":
        config = library.LlamaConfig(vocab_size=8000, tie_word_embeddings=False, **sizes(4))
        return library.LlamaForCausalLM(config)
    if name == "tied":
        config = library.Qwen2Config(
            vocab_size=12000, tie_word_embeddings=True, num_key_value_heads=HEADS, **sizes(4)
        )
        return library.Qwen2ForCausalLM(config)
    rest = {"num_labels": CLASSES, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    if name == "vision":
        config = library.ViTConfig(image_size=32, patch_size=4, **sizes(8), **rest)
        return library.ViTForImageClassification(config)
    if name == "encoder":
        config = library.BertConfig(vocab_size=24000, **sizes(6), **rest)
    else:
        config = library.BertConfig(vocab_size=4096, **sizes(1, WIDTH // 2), **rest)
    return library.BertForSequenceClassification(config)
