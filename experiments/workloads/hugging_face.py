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
    if not model.can_generate():
        labels = torch.randint(CLASSES, inputs.shape[:2], generator=data)
    if name == "whisper":
        inputs = torch.randn(BATCHES, ROWS, model.config.num_mel_bins, 2 * LENGTH, generator=data)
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
    if name == "mixtral":
        experts = {"num_local_experts": 4, "num_key_value_heads": HEADS}
        config = library.MixtralConfig(vocab_size=8000, **experts, **sizes(2))
        return library.MixtralForCausalLM(config)
    tokens = {"vocab_size": 8000, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    if name == "gpt2":
        steady = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
        return library.GPT2LMHeadModel(library.GPT2Config(**tokens, **steady, **sizes(4)))
    tokens |= {"decoder_start_token_id": 1, "d_model": WIDTH}
    if name == "t5":
        shape = {"d_kv": WIDTH // HEADS, "d_ff": 4 * WIDTH, "num_layers": 2, "num_heads": HEADS}
        config = library.T5Config(dropout_rate=0.0, **tokens, **shape)
        return library.T5ForConditionalGeneration(config)
    if name == "whisper":
        shape = {"layers": 2, "attention_heads": HEADS, "ffn_dim": 4 * WIDTH}
        shape = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in shape.items()}
        config = library.WhisperConfig(max_source_positions=LENGTH, **tokens, **shape)
        return library.WhisperForConditionalGeneration(config)
    rest = {"num_labels": CLASSES, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    if name == "vision":
        config = library.ViTConfig(image_size=32, patch_size=4, **sizes(8), **rest)
        return library.ViTForImageClassification(config)
    if name == "encoder":
        config = library.BertConfig(vocab_size=24000, **sizes(6), **rest)
    else:
        config = library.BertConfig(vocab_size=4096, **sizes(1, WIDTH // 2), **rest)
    return library.BertForSequenceClassification(config)
