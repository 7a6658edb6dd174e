"""Hugging Face's architectures, unmodified but for their sizes, and padded batches with labels."""

import functools

import torch
import transformers
from parallel.parallel_models import WORDS, Task, own_loss, sentences

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
WIDTH = 16
LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 4}
SIZES = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, **LAYERS}
DECODER = {"vocab_size": WORDS, "num_key_value_heads": 2, **SIZES}
STEADY = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 2], "num_labels": 4}
WHISPER = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 2 * WIDTH))
}


def images(rows, generator, length=None):
    pixels = torch.randn(rows, 3, 16, 16, generator=generator)
    return {"pixel_values": pixels, "labels": torch.randint(4, (rows,), generator=generator)}, None


def speech(rows, generator, length=8):
    labels = sentences(rows, generator, length)[0]["labels"]
    return {"input_features": torch.randn(rows, 8, 16, generator=generator), "labels": labels}, None


def _build(name, options):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**options))


def task_of(name, batch=sentences, **options):
    return Task(functools.partial(_build, name, options), batch, own_loss)


ZOO = {
    "llama": task_of("LlamaForCausalLM", **DECODER),
    "qwen2": task_of("Qwen2ForCausalLM", tie_word_embeddings=True, **DECODER),
    "gpt2": task_of(
        "GPT2LMHeadModel",
        vocab_size=WORDS,
        hidden_size=WIDTH,
        n_positions=32,
        **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),
        **LAYERS,
        **TOKENS,
    ),
    "mixtral": task_of("MixtralForCausalLM", num_local_experts=4, **DECODER),
    "bert": task_of(
        "BertForMaskedLM", vocab_size=WORDS, max_position_embeddings=32, **SIZES, **STEADY
    ),
    "t5": task_of(
        "T5ForConditionalGeneration",
        vocab_size=WORDS,
        d_model=WIDTH,
        d_kv=4,
        d_ff=2 * WIDTH,
        num_layers=2,
        num_heads=4,
        dropout_rate=0.0,
        decoder_start_token_id=0,
    ),
    "vit": task_of(
        "ViTForImageClassification", images, image_size=16, patch_size=8, num_labels=4, **SIZES
    ),
    "whisper": task_of(
        "WhisperForConditionalGeneration",
        speech,
        vocab_size=WORDS,
        d_model=WIDTH,
        num_mel_bins=8,
        max_source_positions=8,
        max_target_positions=32,
        decoder_start_token_id=1,
        **WHISPER,
        **TOKENS,
    ),
    "resnet": task_of("ResNetForImageClassification", images, embedding_size=8, **STAGES),
    "convnext": task_of("ConvNextForImageClassification", images, num_stages=2, **STAGES),
}
