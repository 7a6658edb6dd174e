"""A job under a stock framework, which saves after step 12. Usage: unmodified_framework.py NAME"""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
ROWS = [{"values": row} for row in torch.randn(2 * 8 * 16, 8)]


class Model(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))

    def forward(self, values):
        return {"loss": (super().forward(values) - values).square().mean()}


if sys.argv[1] == "trainer":
    from transformers import Trainer, TrainingArguments

    settings = {"use_cpu": True, "ddp_backend": "gloo", "save_steps": 12, "save_total_limit": 1}
    Trainer(Model(), TrainingArguments("out", max_steps=16, **settings), None, ROWS).train()
elif sys.argv[1] == "accelerate":
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), Model()
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(ROWS, 8))
    for step, batch in enumerate(loader, 1):
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
        optimizer.zero_grad()
        if step == 12:
            accelerator.save_state("out")
else:
    import pytorch_lightning as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(**batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    saving = pl.callbacks.ModelCheckpoint("out", every_n_train_steps=12)
    trainer = pl.Trainer(accelerator="cpu", devices=2, max_epochs=1, callbacks=saving, logger=False)
    trainer.fit(Module(), DataLoader(ROWS, 8))
torch.distributed.barrier()
