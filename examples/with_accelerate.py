"""Fine-tunes a pretrained language model with Accelerate. Run it under torchrun."""

import argparse
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

from ascwfbp.integrations.accelerate import Accelerator


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=35)
    args = parser.parse_args()

    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False).input_ids)
    rows: Any = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, 32, 32)]

    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    model, optimizer, loader = accelerator.prepare(
        model.train(),
        torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True),
        torch.utils.data.DataLoader(rows, batch_size=4, shuffle=True),
    )
    for step, batch in zip(range(1, args.steps + 1), loader, strict=False):
        loss = model(**batch).loss
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        accelerator.print(f"step {step:3}  loss {loss.item():.3f}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
