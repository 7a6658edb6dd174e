"""A job under a framework's own loop, which pauses after each step so that peers can take turns."""

from __future__ import annotations

import itertools
import logging
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import accelerate
import greenlet
import lightning
import torch
import transformers
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy

from ascwfbp.commands.testbed.testbed_host import torchruns_variables
from ascwfbp.integrations.accelerate import Accelerator
from ascwfbp.integrations.lightning import Strategy
from ascwfbp.integrations.transformers import Trainer
from experiments.harness.rank.jobs import Job

ENDLESS = 10**9
Options = dict[str, Any]  # For a tuned DDP. Without any, the framework's defaults hold.
Pause = Callable[[Any], None]


def begin(job: Job, name: str, is_ours: bool, options: Options, device: str) -> None:
    """Returns after the first step."""
    os.environ.update(torchruns_variables(), OMP_NUM_THREADS="1")  # Accelerate reads these.
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    job.optimizer, caller = job.make_optimizer(job.model.parameters()), greenlet.getcurrent()

    def pause(optimizer: Any) -> None:
        job.optimizer = optimizer
        caller.switch()

    loop = greenlet.greenlet(lambda: LOOPS[name](job, is_ours, options, device == "cpu", pause))
    job.loop = lambda ends=False: loop.throw() if ends else loop.switch()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        job.step()


class _Batches(torch.utils.data.IterableDataset[Any]):
    def __init__(self, job: Job) -> None:
        self._batches = job.batches

    def __iter__(self) -> Iterator[Any]:
        return itertools.cycle(self._batches)


def _under_trainer(job: Job, is_ours: bool, options: Options, on_cpu: bool, pause: Pause) -> None:
    model: Any = job.model.model
    base: Any = Trainer if is_ours else transformers.Trainer

    class Timed(base):  # type: ignore[misc]
        def get_train_dataloader(self) -> Any:
            def named(batch: Any) -> dict[str, torch.Tensor]:
                return {model.main_input_name: batch[0], "labels": batch[1]}

            return torch.utils.data.DataLoader(_Batches(job), batch_size=None, collate_fn=named)

        def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
            return job.note(super().training_step(*args, **kwargs))

    class Pausing(transformers.TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, *args: Any, optimizer: Any, **kwargs: Any) -> None:
            pause(optimizer.optimizer)

    tuned = {"ddp_find_unused_parameters": False, "ddp_broadcast_buffers": False} if options else {}
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            max_steps=ENDLESS,
            lr_scheduler_type="constant",
            max_grad_norm=job.max_norm,
            use_cpu=on_cpu,
            ddp_backend="gloo" if on_cpu else "nccl",
            ddp_bucket_cap_mb=options.get("bucket_cap_mb"),
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            **tuned,
        )
        trainer = Timed(model, settings, optimizers=(job.optimizer, None), callbacks=[Pausing()])
        trainer.accelerator.ddp_handler.gradient_as_bucket_view = bool(options)
        if isinstance(model, transformers.BertForSequenceClassification):
            # It ignores the count of labels, so Trainer would multiply its loss by the ranks.
            trainer.model_accepts_loss_kwargs = False
        trainer.train()


def _under_accelerate(
    job: Job, is_ours: bool, options: Options, on_cpu: bool, pause: Pause
) -> None:
    tuned = accelerate.DistributedDataParallelKwargs(
        bucket_cap_mb=options.get("bucket_cap_mb"),
        gradient_as_bucket_view=True,
        broadcast_buffers=False,
    )
    kind = Accelerator if is_ours else accelerate.Accelerator
    accelerator = kind(cpu=on_cpu, kwargs_handlers=[tuned] if options else [])
    model, optimizer = accelerator.prepare(job.model, job.optimizer)
    for batch in _Batches(job):
        accelerator.backward(job.note(model(*batch)))
        accelerator.clip_grad_norm_(model.parameters(), job.max_norm or 0.0)
        optimizer.step()
        optimizer.zero_grad()
        pause(optimizer.optimizer)


def _under_lightning(job: Job, is_ours: bool, options: Options, on_cpu: bool, pause: Pause) -> None:
    class Module(lightning.LightningModule):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = job.model

        def training_step(self, batch: Any) -> torch.Tensor:
            return job.note(self.model(*batch))

        def configure_optimizers(self) -> Any:
            return job.optimizer

        def on_train_batch_end(self, *args: Any) -> None:
            pause(self.trainer.optimizers[0])

    on_host = int(os.environ["LOCAL_WORLD_SIZE"])
    kind = Strategy if is_ours else DDPStrategy
    trainer = lightning.Trainer(
        accelerator="cpu" if on_cpu else "cuda",
        strategy=kind(cluster_environment=TorchElasticEnvironment(), **options),
        devices=on_host,
        num_nodes=int(os.environ["WORLD_SIZE"]) // on_host,
        max_steps=ENDLESS,
        gradient_clip_val=job.max_norm,
        barebones=True,
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(_Batches(job), batch_size=None))


LOOPS = {"trainer": _under_trainer, "accelerate": _under_accelerate, "lightning": _under_lightning}
