"""Fine-tunes a pretrained language model with Lightning. Run it with `python`, on 2 ranks."""

import argparse
from pydoc_data.topics import topics
from typing import Any

import lightning
import torch
import transformers

from ascwfbp.integrations.lightning import Strategy


class Module(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model.train()

    def training_step(self, batch: dict[str, torch.Tensor]) -> Any:
        loss = self.model(**batch).loss
        self.print(f"step {self.global_step + 1:3}  loss {loss.item():.3f}")
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=35)
    args = parser.parse_args()

    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False).input_ids)
    rows: Any = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, 32, 32)]

    trainer = lightning.Trainer(
        strategy=Strategy(),
        devices=2,
        max_steps=args.steps,
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Module(model), torch.utils.data.DataLoader(rows, batch_size=4, shuffle=True))


if __name__ == "__main__":
    main()
