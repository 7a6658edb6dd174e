"""Compiles random regions of a built-in model with Inductor, and times them."""

from __future__ import annotations

import platform
import random
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import fx
from tqdm import tqdm

from ascwfbp.base import checks
from ascwfbp.compat import devices
from ascwfbp.profiler.operators import stopwatch
from ascwfbp.profiler.operators.capturing import Timings, capture, outline
from ascwfbp.profiler.operators.records import Region
from ascwfbp.profiler.operators.training import torch_private
from ascwfbp.profiler.operators.training.choosing import cut_out, random_regions
from ascwfbp.profiler.operators.training.models import MODELS
from ascwfbp.profiler.operators.training.samples import Gathered, Sample, TimedGraph, TimedRegion
from ascwfbp.profiler.timing import seconds_of

BACKWARD_SHARE = 0.65  # The search spends its time there.
PASSES = 3
_LARGEST_REUSED_BYTES = 31 * 2**20


class CompilingError(Exception):
    def __init__(self, model: str, cause: Exception) -> None:
        reason = str(cause).strip().partition("\n")[0][:300]
        super().__init__(
            f"Inductor could not compile {model} ({type(cause).__name__}: {reason}). Check that "
            "torch.compile works here, or leave that model out"
        )


@dataclass(frozen=True)
class Compiled:
    region: Region
    function: Callable[[list[Any]], Any]
    inputs: Any  # As forms.


Prepared = list[tuple[fx.GraphModule, list[Compiled]]]


def gather(
    folder: Path, models: Sequence[str], rounds: int, count: int, device: torch.device
) -> list[Sample]:
    """`count` regions of each model in each round. What the folder holds is not timed again."""
    paths = files(folder, models, rounds)
    done = {key: _load(path, device) for key, path in paths.items() if path.exists()}
    folder.mkdir(parents=True, exist_ok=True)
    with tqdm(
        total=len(paths), initial=len(done), unit="model", disable=done.keys() == paths.keys()
    ) as bar:
        for round_number in range(rounds):
            # A round is compiled first, so the machine has to be idle only for its last seconds.
            prepared = {}
            for model in (m for m in models if (round_number, m) not in done):
                bar.set_description(f"Round {round_number + 1} of {rounds}, compiling {model}")
                try:
                    prepared[model] = prepare(model, round_number, count, device)
                except Exception as error:
                    raise CompilingError(model, error) from error
                bar.update()
            for model, graphs in prepared.items():
                bar.set_description(f"Round {round_number + 1} of {rounds}, timing {model}")
                done[round_number, model] = measure(model, graphs, device)
                done[round_number, model].save(paths[round_number, model])
    return [sample for key in paths for sample in done[key].samples]


def files(folder: Path, models: Sequence[str], rounds: int) -> dict[tuple[int, str], Path]:
    return {(r, m): folder / f"{m}-{r + 1}.json" for r in range(rounds) for m in models}


def _load(path: Path, device: torch.device) -> Gathered:
    found = Gathered.load(path)
    if found.setting != setting_of(device):
        raise ValueError(
            f"{path} was timed on {checks.show(found.setting)}, and this is "
            f"{setting_of(device)!r}: use another folder"
        )
    return found


def setting_of(device: torch.device) -> str:
    if devices.is_gpu(device):
        hardware = devices.model_name(device)
    else:
        vectors = torch.backends.cpu.get_cpu_capability()
        hardware = f"{platform.machine()} CPU, {vectors}, threads={torch.get_num_threads()}"
    return f"{hardware}, torch {torch.__version__}"


def prepare(model: str, round_number: int, count: int, device: torch.device) -> Prepared:
    """The round seeds the model's sizes and its regions, so a second try finds them compiled."""
    rng = random.Random(f"{model} {round_number}")
    module, example = MODELS[model](rng)
    with warnings.catch_warnings(), torch_private.built_together():
        warnings.simplefilter("ignore")  # Inductor's advice on models that the user did not write.
        forward, backward = torch_private.graphs_for_inductor(
            module.to(device), [example.to(device)]
        )
        later = round(count * BACKWARD_SHARE)
        return [
            (graph, [_compile(graph, r, graph is backward) for r in regions])
            for graph, share in ((forward, count - later), (backward, later))
            if (regions := random_regions(outline(graph), share, rng))
        ]


def measure(model: str, prepared: Prepared, device: torch.device) -> Gathered:
    # Once it has freed a large block, glibc reuses memory, as in any job that has run for a while.
    torch.empty(_LARGEST_REUSED_BYTES, dtype=torch.uint8)
    timings = Timings()
    graphs = []
    for module, regions in prepared:
        graph = capture(module, timings=timings)
        with stopwatch.undisturbed(device):
            passes = [[_time(one, device) for one in regions] for _ in range(PASSES)]
        timed = tuple(
            TimedRegion(tuple(sorted(one.region.members)), tuple(sorted(one.region.outputs)), times)
            for one, times in zip(regions, zip(*passes, strict=True), strict=True)
        )
        graphs.append(TimedGraph(graph.operators, graph.machine, timed))
    return Gathered(model, setting_of(device), tuple(graphs))


def _compile(module: fx.GraphModule, region: Region, backward: bool) -> Compiled:
    part = cut_out(module, region)
    inputs = stopwatch.forms_of([n.meta["val"] for n in part.graph.find_nodes(op="placeholder")])
    return Compiled(region, torch_private.compile_with_inductor(part, backward), inputs)


def _time(compiled: Compiled, device: torch.device) -> float:
    inputs = stopwatch.made_up(compiled.inputs)
    return seconds_of(lambda: compiled.function(list(inputs)), device)
