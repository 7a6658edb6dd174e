"""Each integration against its stock framework on torch's DDP, in the same ranks.

A recipe trains to the end, saving on the way. The other side then resumes from that checkpoint.
"""

import contextlib
import functools
import itertools
import logging
import os
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import accelerate
import lightning
import peft
import psutil
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader

import ascwfbp
from ascwfbp.integrations.accelerate import Accelerator
from ascwfbp.integrations.lightning import Strategy
from ascwfbp.integrations.transformers import Trainer, TrainerMixin
from ascwfbp.solver import buckets
from ranks.jobs import case, deferred

PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"
ON_GPU = torch.cuda.is_available()
ROWS, LENGTH, WINDOW, EPOCHS = 2, 12, 3, 3
BATCHES = 8  # Of each rank in an epoch, whose last window is therefore short.
STEPS = 3  # In an epoch.
_folders = itertools.count()
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


@dataclass
class Recipe:
    precision: str = "no"
    lora: bool = False
    pretrained: bool = False
    checkpointing: bool = False
    epochs: int = EPOCHS
    pinned: bool = True  # To an overlapping schedule, which a fast link would not choose.
    options: dict = field(default_factory=dict)

    def model(self):
        torch.manual_seed(0)
        if self.pretrained:
            steady = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
            model = transformers.AutoModelForMaskedLM.from_pretrained(PRETRAINED, **steady)
        else:
            sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
            config = transformers.LlamaConfig(vocab_size=500, num_hidden_layers=2, **sizes)
            model = transformers.LlamaForCausalLM(config)
        model.config.use_cache = False
        if self.checkpointing:
            enable = getattr(model, "activation_checkpointing_enable", None)
            (enable or model.gradient_checkpointing_enable)()
        if self.lora:
            config = peft.LoraConfig(r=4, target_modules="all-linear")
            model = peft.get_peft_model(model, config)
        return model.train()

    def keywords(self, model, is_ours):
        if not (is_ours and self.pinned):
            return {"timeout": 60, **self.options} if is_ours else {}
        sizes = [(name, p.nbytes) for name, p in model.named_parameters() if p.requires_grad]
        plan = deferred(buckets(sizes[::-1], sum(size for _, size in sizes) // 5, 2), halves=True)
        return {"timeout": 60, "schedule": plan, **self.options}


@dataclass
class Result:
    weights: dict
    evaluation: float
    sent: list  # Bytes that this rank had written, at each step's end.
    overlapped: bool
    folder: Path
    owner: object


class Watch:
    def __init__(self, model):
        self.model, self.sent, self.overlapped = model, [], False
        self.folder = Path(f"run{next(_folders)}").absolute()

    def stepped(self):
        self.sent.append(psutil.Process().io_counters().write_chars)
        self.overlapped |= any(type(p) is not torch.nn.Parameter for p in self.model.parameters())

    def result(self, evaluation, owner):
        weights = {n: p.detach().cpu().clone() for n, p in self.model.named_parameters()}
        dist.barrier()
        return Result(weights, float(evaluation), self.sent, self.overlapped, self.folder, owner)


def texts(batches=BATCHES):
    count = batches * ROWS * int(os.environ["WORLD_SIZE"])
    tokens = torch.randint(500, (count, LENGTH), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": row, "labels": row} for row in tokens]


def adam(model):
    """With `eps` near the gradients' size, a wrong scale shows, and rounding is not magnified."""
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 2e-3, eps=1e-3)


def afresh():
    """Accelerate keeps one precision for the process."""
    AcceleratorState._reset_state()
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)


def under_trainer(recipe, is_ours, resume=None, kind=None, **arguments):
    afresh()
    watch = Watch(model := recipe.model())

    class Watching(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            watch.stepped()

    settings = {
        "per_device_train_batch_size": ROWS,
        "gradient_accumulation_steps": WINDOW,
        "num_train_epochs": recipe.epochs,
        "learning_rate": 2e-3,
        "adam_epsilon": 1e-3,
        "warmup_steps": 2,
        "weight_decay": 0.1,
        "bf16": recipe.precision == "bf16",
        "fp16": recipe.precision == "fp16",
        "eval_strategy": "epoch",
        "save_strategy": "epoch",
        "logging_steps": 2,
        "disable_tqdm": True,
        "use_cpu": not ON_GPU,
        "ddp_backend": "nccl" if ON_GPU else "gloo",
        **arguments,
    }
    args = (transformers.Seq2SeqTrainingArguments if kind else transformers.TrainingArguments)(
        str(watch.folder), **settings
    )
    trainer = (kind or (Trainer if is_ours else transformers.Trainer))(
        model,
        args,
        train_dataset=texts(),
        eval_dataset=texts(2),
        callbacks=[Watching()],
        **recipe.keywords(model, is_ours),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume and str(resume / f"checkpoint-{STEPS}"))
    assert all(type(p) is torch.nn.Parameter for p in model.parameters())
    norms = [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]
    return watch.result(trainer.evaluate()["eval_loss"] + norms[-1], trainer)


def under_accelerate(recipe, is_ours, resume=None, make=adam, clips_always=False, **arguments):
    afresh()
    watch = Watch(model := recipe.model())
    accelerator = (Accelerator if is_ours else accelerate.Accelerator)(
        cpu=not ON_GPU,
        mixed_precision=recipe.precision,
        gradient_accumulation_steps=WINDOW,
        **arguments,
        **recipe.keywords(model, is_ours),
    )
    optimizer = make(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    loaders = DataLoader(texts(), ROWS), DataLoader(texts(2), ROWS)
    optimizer, loader, held_out = accelerator.prepare(optimizer, *loaders)
    model, scheduler = accelerator.prepare(model, scheduler)
    if resume:
        accelerator.load_state(str(resume / "0"))
    for epoch in range(bool(resume), recipe.epochs):
        for inputs in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**inputs).loss)
                if accelerator.sync_gradients or clips_always:
                    accelerator.clip_grad_norm_(model.parameters(), 0.2)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad(set_to_none=True)
            if accelerator.sync_gradients:
                watch.stepped()
        with torch.no_grad():
            losses = [accelerator.gather(model(**inputs).loss[None]) for inputs in held_out]
        accelerator.save_state(str(watch.folder / str(epoch)))
    assert accelerator.unwrap_model(model) is watch.model
    accelerator.kept = model
    return watch.result(torch.cat(losses).mean(), accelerator)


class Module(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, inputs):
        return self.model(**inputs).loss

    def validation_step(self, inputs):
        self.log("loss", self.model(**inputs).loss, sync_dist=True, batch_size=ROWS)

    def configure_optimizers(self):
        optimizer = adam(self)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Manual(Module):
    """Two optimizers take turns, as in a GAN."""

    def __init__(self, model):
        super().__init__(model)
        self.automatic_optimization = False

    def training_step(self, inputs):
        for optimizer in self.optimizers():
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(self.model(**inputs).loss)
                optimizer.step()

    def configure_optimizers(self):
        return [adam(self.model.model), adam(self.model.lm_head)]


def under_lightning(recipe, is_ours, resume=None, kind=Module, **arguments):
    watch = Watch(module := kind(recipe.model()))

    class Watching(lightning.Callback):
        def on_train_batch_end(self, trainer, *args):
            if trainer.global_step > len(watch.sent) + bool(resume) * STEPS:
                watch.stepped()

    strategy = (Strategy if is_ours else DDPStrategy)(
        parallel_devices=[torch.device("cuda:0" if ON_GPU else "cpu")] * 2,
        **arguments,
        **recipe.keywords(module, is_ours),
    )
    automatic = {"accumulate_grad_batches": WINDOW, "gradient_clip_val": 0.2}
    trainer = lightning.Trainer(
        strategy=strategy,
        max_epochs=recipe.epochs,
        precision={"no": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}[recipe.precision],
        callbacks=[Watching(), ModelCheckpoint(watch.folder, "{epoch}", save_top_k=-1)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **(automatic if module.automatic_optimization else {}),
    )
    loaders = DataLoader(texts(), ROWS), DataLoader(texts(2), ROWS)
    trainer.fit(module, *loaders, ckpt_path=resume and resume / "epoch=0.ckpt")
    assert all(type(optimizer) is torch.optim.AdamW for optimizer in trainer.optimizers)
    trainer.save_checkpoint(watch.folder / "last.ckpt")
    return watch.result(trainer.validate(module, loaders[1], verbose=False)[0]["loss"], strategy)


@contextlib.contextmanager
def as_a_script_would():
    torch.set_default_dtype(torch.float32)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", module="ascwfbp")
        # Ranks that share a GPU must all name it.
        with mock.patch.dict(os.environ, {"LOCAL_RANK": "0"} if ON_GPU else {}):
            yield


def assert_alike(ours, stock, recipe):
    """The error is a share of the way that training moved the weights."""
    start = dict(recipe.model().named_parameters())
    moved, error = (
        torch.cat(
            [
                (stock.weights[n] - other).flatten()
                for n, other in zip(stock.weights, others, strict=True)
            ]
        )
        for others in (start.values(), ours.weights.values())
    )
    tolerance = 1e-3 if recipe.precision == "no" else 0.05
    assert error.norm() < tolerance * moved.norm(), (error.norm(), moved.norm())
    assert ours.evaluation == pytest.approx(stock.evaluation, rel=tolerance)


def both_ways(under, recipe):
    @case
    @as_a_script_would()
    def compare(job):
        ours, stock = under(recipe, True), under(recipe, False)
        assert_alike(ours, stock, recipe)
        assert ours.overlapped and not stock.overlapped
        assert_alike(under(recipe, True, stock.folder), stock, recipe)
        assert_alike(under(recipe, False, ours.folder), stock, recipe)

    return compare


def like_stock(under, recipe, overlaps=True, **arguments):
    @case
    @as_a_script_would()
    def compare(job):
        ours = under(recipe, True, **arguments)
        assert_alike(ours, under(recipe, False, **arguments), recipe)
        assert ours.overlapped == overlaps

    return compare


def tuned(under):
    @case
    @as_a_script_would()
    def compare(job):
        """Bytes are counted in an epoch's second step, which has no save or evaluation."""
        recipe = Recipe(epochs=12, pinned=False)
        ours, stock = under(recipe, True), under(recipe, False)
        assert_alike(ours, stock, recipe)
        assert not ours.owner.tuning and ours.owner.schedule.step_seconds > 0
        assert "all-reduce" in str(ours.owner.report())
        mine, theirs = (result.sent[-2] - result.sent[-3] for result in (ours, stock))
        size = sum(weight.nbytes for weight in stock.weights.values())
        assert ON_GPU or (mine <= 1.01 * theirs and theirs >= size), (mine, theirs, size)

    return compare


for name, under in {
    "trainer": under_trainer,
    "accelerate": under_accelerate,
    "lightning": under_lightning,
}.items():
    globals().update(
        {
            f"{name}_resumes_both_ways": both_ways(under, Recipe()),
            f"{name}_pretrained": both_ways(under, Recipe(pretrained=True, epochs=2)),
            f"{name}_pretrained_lora_bf16": both_ways(under, Recipe("bf16", True, True, epochs=2)),
            f"{name}_lora_bf16": like_stock(under, Recipe("bf16", lora=True, epochs=2)),
            f"{name}_fp16": like_stock(under, Recipe("fp16", epochs=2)),
            f"{name}_checkpointing": like_stock(under, Recipe(checkpointing=True, epochs=2)),
            f"{name}_sharded": both_ways(under, Recipe(pinned=False, options={"shard": True})),
            f"{name}_tuned": tuned(under),
        }
    )

unpinned = Recipe(epochs=1, pinned=False)
trainer_with_an_optimizer_of_its_own = like_stock(under_trainer, unpinned, False, optim="adafactor")
trainer_without_clipping = like_stock(under_trainer, Recipe(epochs=2), max_grad_norm=0.0)
accelerate_clipping_between_passes = like_stock(under_accelerate, Recipe(), clips_always=True)
lightning_stepping_by_hand = like_stock(
    under_lightning, unpinned, False, kind=Manual, find_unused_parameters=True
)


@case
@as_a_script_would()
def trainer_mixin_and_a_second_call(job):
    class Ours(TrainerMixin, transformers.Seq2SeqTrainer): ...

    recipe, results = Recipe(epochs=2), []
    for kind in (Ours, transformers.Seq2SeqTrainer):
        results.append(under_trainer(recipe, kind is Ours, kind=kind, load_best_model_at_end=True))
        results[-1].owner.train()
        results[-1].weights = {n: p.cpu() for n, p in results[-1].owner.model.named_parameters()}
    assert_alike(*results, recipe)
    assert results[0].overlapped
    with pytest.raises(TypeError, match="List it first"):

        class Wrong(transformers.Seq2SeqTrainer, TrainerMixin): ...


@case
@as_a_script_would()
def accelerate_with_two_optimizers_for_one_model(job):
    found = []
    for kind in (Accelerator, accelerate.Accelerator):
        afresh()
        accelerator, model = kind(cpu=not ON_GPU), Recipe().model()
        optimizers = adam(model), torch.optim.SGD(model.lm_head.parameters(), 0.1)
        model, loader, *optimizers = accelerator.prepare(
            model, DataLoader(texts(), ROWS), *optimizers
        )
        for inputs in loader:
            model.zero_grad()
            accelerator.backward(model(**inputs).loss)
            for optimizer in optimizers:
                optimizer.step()
        found.append(model.state_dict())
    torch.testing.assert_close(*found)


@case
@as_a_script_would()
def accelerate_speaks_of_the_student_and_not_its_teacher(job):
    afresh()
    accelerator, student = Accelerator(cpu=not ON_GPU, schedule="wfbp"), Recipe().model()
    with pytest.raises(RuntimeError, match="has trained no model"):
        accelerator.report()
    student, teacher, optimizer, loader = accelerator.prepare(
        student, Recipe().model(), adam(student), DataLoader(texts(12), ROWS)
    )
    assert accelerator.tuning
    for inputs in loader:
        with torch.no_grad():
            teacher(**inputs)
        accelerator.backward(student(**inputs).loss)
        optimizer.step()
        optimizer.zero_grad()
    assert accelerator.schedule == student.schedule is not None and teacher.schedule is None
    assert str(accelerator.report()) and accelerator.tuning == student.tuning


@case
@as_a_script_would()
def accelerate_with_a_communication_hook(job):
    hook = functools.partial(
        accelerate.DistributedDataParallelKwargs, comm_hook=accelerate.DDPCommunicationHookType.FP16
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours = under_accelerate(unpinned, True, kwargs_handlers=[hook()])
    assert sum("ascwfbp cannot do" in str(each.message) for each in caught) == (ascwfbp.rank() == 0)
    assert_alike(ours, under_accelerate(unpinned, False, kwargs_handlers=[hook()]), unpinned)
