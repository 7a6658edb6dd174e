"""Builds a Hugging Face model from its configuration alone, with a batch of the right shapes."""

from __future__ import annotations

import importlib
import inspect
from typing import Any

import torch

from ascwfbp.base.text import visible
from ascwfbp.commands.processes import CommandError

USUAL_LENGTH, USUAL_SIDE = 1024, 224
HEADS = ("CausalLM", "Seq2SeqLM", "SpeechSeq2Seq", "MaskedLM", "ImageClassification")
FIX = "Write a function that returns the model and a batch, and give file.py:function."


def read_config(name: str) -> Any:
    """From the hub, a folder or a file. No weights are fetched, and none of the model's code."""
    try:
        return _library().AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, TypeError, RecursionError) as error:
        cause = visible(str(error).strip().partition("\n")[0][:300])
        raise CommandError(
            f"{name!r} gives no Hugging Face configuration ({cause}). Give a model's name, its "
            "folder or its config.json, or else file.py:function."
        ) from None


def build(config: Any, batch: int, length: int | None) -> tuple[Any, dict[str, torch.Tensor]]:
    """Call it on the meta device. The model is in training mode, and of the configured type."""
    model = _class_of(config)(config).train().to(config.dtype or torch.float32)
    positions = ("max_target_positions", "max_position_embeddings")
    most = next((n for name in positions if (n := getattr(config, name, None))), None)
    if length and most and length > most:
        raise CommandError(f"--length is {length}, but the model takes up to {most} tokens")
    tokens = (batch, length or min(most or USUAL_LENGTH, USUAL_LENGTH))
    inputs = {model.main_input_name: _main_input(model, config, tokens)}
    parameters, kind = inspect.signature(model.forward).parameters, type(model).__name__
    if model.main_input_name == "input_ids" and "attention_mask" in parameters:
        inputs["attention_mask"] = torch.ones(tokens, dtype=torch.int64)
    if "labels" in parameters:
        is_one = kind.endswith(("SequenceClassification", "ImageClassification"))
        inputs["labels"] = torch.zeros(tokens[:1] if is_one else tokens, dtype=torch.int64)
    elif config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.zeros(tokens, dtype=torch.int64)
    return model, inputs


def _library() -> Any:
    try:
        return importlib.import_module("transformers")
    except ModuleNotFoundError:
        raise CommandError(
            "a Hugging Face model needs `pip install transformers`. For another model, write "
            "module:function or file.py:function."
        ) from None


def _class_of(config: Any) -> Any:
    library = _library()
    named = (getattr(library, name, None) for name in config.architectures or ())
    tables = (getattr(library, f"AutoModelFor{head}")._model_mapping for head in HEADS)
    usual = (table[type(config)] for table in tables if type(config) in table)
    for found in (*named, *usual):
        if isinstance(found, type) and issubclass(found, library.PreTrainedModel):
            return found
    raise CommandError(f"the configuration's `architectures` names no model class. {FIX}")


def _main_input(model: Any, config: Any, tokens: tuple[int, int]) -> torch.Tensor:
    if (name := model.main_input_name) == "input_ids":
        return torch.zeros(tokens, dtype=torch.int64)
    if name == "pixel_values":
        side = getattr(config, "image_size", USUAL_SIDE)
        sides = (side, side) if isinstance(side, int) else side
        return torch.zeros(tokens[0], getattr(config, "num_channels", 3), *sides, dtype=model.dtype)
    if name == "input_features" and hasattr(config, "num_mel_bins"):
        return torch.zeros(
            tokens[0], config.num_mel_bins, 2 * config.max_source_positions, dtype=model.dtype
        )
    raise CommandError(f"the shape of {type(model).__name__}'s {name} is not known. {FIX}")
