"""Fine-tunes a pretrained language model with Trainer. Run it under torchrun."""

import argparse
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

from ascwfbp.integrations.transformers import Trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=35)
    parser.add_argument("--output", default="results/trainer", help="for the checkpoint")
    args = parser.parse_args()

    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False).input_ids)
    rows: Any = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, 32, 32)]

    on_cpu = not torch.cuda.is_available()
    settings = transformers.TrainingArguments(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=4,
        logging_steps=5,
        use_cpu=on_cpu,
        ddp_backend="gloo" if on_cpu else "nccl",
    )
    Trainer(model, settings, train_dataset=rows).train()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
