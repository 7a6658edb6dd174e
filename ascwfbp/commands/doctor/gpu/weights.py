"""The checks that each mode gives the weights of one process."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import ascwfbp
from ascwfbp.commands.doctor.gpu import training
from ascwfbp.commands.doctor.gpu.training import (
    STEPS,
    TIMEOUT,
    Check,
    Job,
    Result,
    against_one_process,
)
from ascwfbp.commands.doctor.probes import ABSENT, FAILED, OK
from ascwfbp.compat import devices
from ascwfbp.compat.versions import OldTorchError
from ascwfbp.frontends.ddp.wrapper import driver_of
from ascwfbp.lanes import Lanes
from ascwfbp.lanes.world import find_world
from ascwfbp.solver import Schedule, layout

TUNING_STEPS = 32


def collectives(device: torch.device) -> Result:
    with contextlib.closing(Lanes(find_world(), TIMEOUT)) as lanes:
        lanes.open([device], 2, "nccl", exchanges=True)
        rank, wrong = lanes.rank, []
        for dtype in (torch.float32, torch.float16):
            for length in (1, 7, 1 << 16):
                base = (torch.arange(length, device=device) % 100 + 1).to(dtype)
                whole, halves, other = base * (rank + 1), base * (rank + 1), torch.zeros_like(base)
                lengths = [0, length] if rank == 0 else [length, 0]
                works = [
                    lanes.all_reduce(0, whole),
                    lanes.reduce_scatter(1, halves),
                    lanes.exchange(0, base * (rank + 1), lengths, other, lengths),
                ]
                for work in works:
                    lanes.wait(work, "A collective")
                lanes.wait(lanes.all_gather(1, halves), "An all-gather")
                results = {"all-reduce": (whole, 3), "halves": (halves, 3)}
                results["exchange"] = (other, 2 - rank)
                wrong += [
                    f"{name} of {length} x {dtype}"
                    for name, (found, factor) in results.items()
                    if not torch.equal(found, base * factor)
                ]
        lanes.gather(b"", "Ending")
    if wrong:
        return {"state": FAILED, "fact": f"Wrong results: {', '.join(wrong)}."}
    transport = lanes.transports[device.type]
    fact = f"All are right over {transport}. Lanes may {'' if lanes.concurrent else 'not '}overlap."
    return {"state": OK, "fact": fact, "transport": transport, "concurrent": lanes.concurrent}


def tuned(job: Job, overlap: bool = False, shard: bool = False) -> None:
    model = job.model if overlap else None
    optimizer = job.optimizer(schedule="optimal", overlap=model, shard=shard)
    job.train(optimizer, TUNING_STEPS, clip=not overlap)
    if not job.alone and (optimizer.tuning or optimizer.schedule.step_seconds is None):
        raise RuntimeError(f"there was no tuned schedule after {TUNING_STEPS} steps")


def narrow(job: Job) -> None:
    job.train(job.optimizer(overlap=job.model, wire="int8"))


def backward(job: Job) -> None:
    optimizer = job.optimizer(sync="backward")
    for step in range(STEPS):
        optimizer.zero_grad()
        for loss in job.losses(step):
            loss.backward()
        nn.utils.clip_grad_norm_(job.model.parameters(), 0.1)
        optimizer.step()


def wrapper(job: Job) -> None:
    model: Any = job.model
    if not job.alone:
        model = ascwfbp.DistributedDataParallel(model, timeout=TIMEOUT)
        if (driver := driver_of(model)) is None:
            raise RuntimeError("torch's DDP took over")
        job.closing.callback(driver.close)
    optimizer = training.adam(model.parameters())
    for step in range(TUNING_STEPS):
        optimizer.zero_grad()
        for part in range(2):
            with contextlib.nullcontext() if part or job.alone else model.no_sync():
                for loss in job.losses(2 * step + part, lambda values, _: model(values)):
                    loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()


def uneven(job: Job) -> None:
    def skipping(turn: int, values: torch.Tensor, rank: int) -> torch.Tensor:
        for number, layer in enumerate(job.model):
            values = values if rank == 1 and number == turn % 5 else layer(values)
        return values

    optimizer = job.optimizer(backward_passes_per_step=2)
    for step in range(STEPS):
        optimizer.zero_grad()
        for part in range(2):
            for loss in job.losses(2 * step + part, functools.partial(skipping, step)):
                loss.backward()
                if not job.alone:
                    dist.all_reduce(loss.detach())
                    devices.synchronize(job.device)
        optimizer.step()


def scaler(job: Job) -> None:
    """The first scale overflows, so that steps are skipped too."""
    optimizer = job.optimizer(fused=True, sync="backward")
    scale = torch.amp.GradScaler(job.device.type, init_scale=2.0**40, backoff_factor=2.0**-28)
    for step in range(STEPS):
        optimizer.zero_grad()
        with torch.autocast(job.device.type, torch.float16, cache_enabled=False):
            losses = list(job.losses(step))
        for loss in losses:
            scale.scale(loss).backward()
        scale.step(optimizer)
        scale.update()


def join(job: Job) -> None:
    optimizers = [job.optimizer(job.model[:2]), job.optimizer(job.model[2:])]
    for step in range(STEPS if 0 in job.ranks else STEPS // 2):
        job.model.zero_grad()
        for rank, loss in zip(job.ranks, job.losses(step), strict=True):
            if rank == 0 or step < STEPS // 2:
                loss.backward()
        for optimizer in optimizers:
            optimizer.step()
    if not job.alone:
        ascwfbp.join()


def mixed(job: Job) -> None:
    def pair(layers: nn.Module, values: torch.Tensor) -> torch.Tensor:
        on_cpu, on_gpu = layers.children()
        result: torch.Tensor = on_gpu(on_cpu(values.cpu()).to(job.device))
        return result

    def checkpointed(values: torch.Tensor, rank: int) -> torch.Tensor:
        values = values.clone().requires_grad_()
        for layers in (job.model[:2], job.model[2:]):
            values = checkpoint(pair, layers, values, use_reentrant=True, preserve_rng_state=False)
        return values

    job.model[::2].cpu()
    optimizer = job.optimizer(sync="backward")
    for step in range(STEPS):
        optimizer.zero_grad()
        for loss in job.losses(step, checkpointed):
            loss.backward()
        optimizer.step()


def gloo(job: Job) -> None:
    job.train(job.optimizer(transport="gloo"))


def overlap(job: Job) -> None:
    """Pinned, since on a fast link the planner would defer nothing."""
    schedule = training.one_by_one(job.model)
    deferred = tuple(replace(transfer, needed_at="forward") for transfer in schedule.transfers)
    optimizer = job.optimizer(schedule=replace(schedule, transfers=deferred), overlap=job.model)
    job.train(optimizer, clip=False)


def tables(job: Job) -> None:
    """Two of the weights serve as tables, and the first as the head too."""
    tied, untied = (job.model.get_parameter(name) for name in ("0.0.weight", "1.0.weight"))

    def forward(values: torch.Tensor, rank: int) -> torch.Tensor:
        found = [nn.functional.embedding(values.argmax(1), table) for table in (tied, untied)]
        return nn.functional.linear(job.model[2:](found[0] + found[1]), tied)

    whole = {t.tensors[0]: t for t in training.one_by_one(job.model).transfers}
    head, lookups = whole.pop("0.0.weight"), whole.pop("1.0.weight")
    halves = [replace(t, collective="halves", needed_at="forward") for t in whole.values()]
    rows = [replace(lookups, collective="rows"), replace(head, collective="tied_rows")]
    optimizer = job.optimizer(schedule=Schedule((head, *halves, *rows)), overlap=job.model)
    for step in range(STEPS):
        optimizer.zero_grad()
        for loss in job.losses(step, forward):
            loss.backward()
        nn.utils.clip_grad_norm_(job.model.parameters(), 0.1)
        optimizer.step()


def compiled(job: Job) -> None:
    optimizer = job.optimizer(schedule="optimal", timeout=5 * TIMEOUT)
    if not job.alone:
        ascwfbp.compile(job.model)
    job.train(optimizer, 2 * TUNING_STEPS, clip=False)
    if not job.alone and optimizer.fusion is None:
        raise RuntimeError("no regions were chosen")


def program(job: Job) -> None:
    """Plain SGD, whose averaging and update are a program."""
    from ascwfbp import program as pg

    parameters = list(job.model.parameters())
    weights = nn.utils.parameters_to_vector(parameters).detach()
    if not job.alone:
        new = pg.input("weights", weights.shape, pg.Replicated)
        new -= pg.all_reduce(pg.input("gradient", weights.shape, pg.Local)) / ascwfbp.size()
        update = pg.Program(new).tune(device=job.device, timeout=5 * TIMEOUT)
    for step in range(STEPS):
        job.model.zero_grad()
        for loss in job.losses(step):
            loss.backward()
        gradient = torch.cat([p.grad.view(-1) for p in parameters if p.grad is not None])
        if job.alone:
            weights -= gradient
        else:
            update(gradient=gradient, weights=weights)
        nn.utils.vector_to_parameters(weights.clone(), parameters)


def parallelize(device: torch.device) -> Result:
    """Under a plan that splits the weights, whatever the search would choose on this link."""
    plain, example = training.new_model(device), training.batch(0, 0, device)[0]
    reference = training.new_model(device)
    split = ascwfbp.parallelize(plain, example, plan=layout.expert_plan, timeout=TIMEOUT)
    with contextlib.closing(split):
        for model in (split, reference):
            optimizer = training.adam(model.parameters())
            for step in range(STEPS):
                inputs, targets = training.batch(0, step, device)
                optimizer.zero_grad()
                (model(inputs) - targets).square().mean().backward()
                optimizer.step()
        weights = training.flat(split.full_state_dict().values())
    return training.compare(weights, training.flat(reference.parameters()))


def _if_torch_has_it(check: Check) -> Check:
    def attempt(device: torch.device) -> Result:
        try:
            return check(device)
        except OldTorchError as error:
            return {"state": ABSENT, "fact": str(error)}

    return attempt


CHECKS: dict[str, Check] = {
    "collectives": collectives,
    "tuned": against_one_process(tuned),
    "backward": against_one_process(backward),
    "wrapper": against_one_process(wrapper),
    "uneven": against_one_process(uneven),
    "scaler": against_one_process(scaler, tolerance=0.02),
    "join": against_one_process(join),
    "mixed": against_one_process(mixed),
    "gloo": against_one_process(gloo),
    "overlap": against_one_process(overlap),
    "tables": against_one_process(tables),
    "shard": against_one_process(functools.partial(tuned, shard=True)),
    "both": against_one_process(functools.partial(tuned, overlap=True, shard=True)),
    "wire": against_one_process(narrow, tolerance=0.05),
    "program": _if_torch_has_it(against_one_process(program)),
    "parallelize": _if_torch_has_it(parallelize),
    "compile": _if_torch_has_it(against_one_process(compiled)),
}
