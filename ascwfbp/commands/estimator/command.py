"""Time regions that Inductor compiled, train the estimators of fusion, and report their errors."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tabulate import tabulate

from ascwfbp.base import cache, checks
from ascwfbp.base.outputs import check_output
from ascwfbp.base.text import visible
from ascwfbp.commands.processes import CommandError
from ascwfbp.compat import devices
from ascwfbp.compat.versions import require_torch
from ascwfbp.compiler import LEAST_TORCH
from ascwfbp.profiler.operators.estimators import NAMES
from ascwfbp.profiler.operators.trained import SHIPPED, Trained, own_path
from ascwfbp.profiler.operators.training import fitting, gathering
from ascwfbp.profiler.operators.training.models import MODELS
from ascwfbp.profiler.operators.training.samples import Sample
from ascwfbp.profiler.operators.training.scoring import (
    Score,
    errors_of,
    score_on_known_models,
    train,
)

MOST_ROUNDS, MOST_REGIONS, MOST_STEPS = 100, 200, 100_000
COLUMNS = {"median": "median", "percentile_90": "90th pct", "share_within_14_percent": "within 14%"}
LABELS = {"shipped": "shipped (knows the models)"}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", metavar="FILE", help="default: in the cache, where later jobs find it")
    add("--rounds", type=int, default=3, help="sizes of each model to try (default: 3)")
    add("--regions", type=int, default=24, help="for each model in each round (default: 24)")
    add("--models", nargs="+", choices=MODELS, metavar="NAME", help=f"of: {', '.join(MODELS)}")
    add("--steps", type=int, default=fitting.STEPS, help="of each training (default: %(default)s)")
    add("--device", choices=("cpu", "cuda"), help="default: cuda if there is a GPU")
    add("--threads", type=int, help="on the CPU: as many as a rank has (default: as torch chooses)")
    add("--samples", metavar="FOLDER", help="where the times are kept (default: in the cache)")
    add("--json", action="store_true", help="print the errors as JSON")


def run(args: argparse.Namespace) -> int:
    require_torch("Training the estimator", LEAST_TORCH)
    checks.whole(args.rounds, "--rounds", low=1, high=MOST_ROUNDS)
    checks.whole(args.regions, "--regions", low=2, high=MOST_REGIONS)
    checks.whole(args.steps, "--steps", low=1, high=MOST_STEPS)
    models = list(dict.fromkeys(args.models or MODELS))
    if len(models) < 2:
        raise CommandError("--models needs two or more, as one is left out to measure the error")
    device = _device(args.device)
    if args.threads is not None:
        torch.set_num_threads(checks.whole(args.threads, "--threads", 1, os.cpu_count() or 1))
    setting = gathering.setting_of(device)
    own_folder = cache.folder() / "region-times" / re.sub(r"[^\w.]+", "-", setting)
    folder = Path(args.samples or own_folder)
    output = _output(args.output, [SHIPPED, *gathering.files(folder, models, args.rounds).values()])
    try:
        samples = gathering.gather(folder, models, args.rounds, args.regions, device)
        trained, errors = train(samples, setting, args.steps)
        known = score_on_known_models(samples, args.steps)
    except gathering.CompilingError as error:
        raise CommandError(visible(str(error))) from None
    except KeyboardInterrupt:
        kept = f"The times so far are in {visible(str(folder))}"
        print(f"Stopped. {kept}, and the same command goes on from there.", file=sys.stderr)
        raise
    shipped = Trained.load(SHIPPED).estimator().predict([sample.region for sample in samples])
    errors["shipped"] = errors_of(shipped, samples)
    trained.save(output)
    report = _report(trained, samples, errors) | {"known_models": dataclasses.asdict(known)}
    print(json.dumps(report, indent=1) if args.json else _text(report))
    use = "Give jobs its path in ASCWFBP_ESTIMATOR" if args.output else "Later jobs use it"
    print(f"Wrote {visible(str(output))}. {use}.", file=sys.stderr)
    if np.median(errors["shipped"]) < 0.5 * np.median(errors[trained.default]):
        advice = "add --rounds, on an idle machine, or delete the new file"
        print(f"The shipped estimator did much better: {advice}.", file=sys.stderr)
    return 0


def _device(name: str | None) -> torch.device:
    if name == "cuda" and not devices.gpu_count():
        raise CommandError("there is no GPU here: use --device cpu")
    return torch.device(name or ("cuda" if devices.gpu_count() else "cpu"))


def _output(given: str | None, inputs: Iterable[Path]) -> Path:
    path = Path(given or own_path())
    if not given:
        path.parent.mkdir(parents=True, exist_ok=True)
    check_output(path, "--output", Trained.KIND, inputs)
    return path


def _report(trained: Trained, samples: Sequence[Sample], errors: dict[str, Any]) -> dict[str, Any]:
    def scores(chosen: Sequence[bool]) -> dict[str, Any]:
        rows = np.flatnonzero(chosen)
        return {n: dataclasses.asdict(Score.of(e[rows])) for n, e in errors.items() if len(rows)}

    return {
        "version": 1,
        "trained_on": trained.trained_on,
        "default": trained.default,
        "timing_spread": float(np.median([max(s.passes) / s.seconds - 1 for s in samples])),
        "all": scores([True] * len(samples)),
        "loops_only": scores([sample.loops_only for sample in samples]),
        "over_1_ms": scores([sample.seconds > 1e-3 for sample in samples]),
        "models": {
            model: scores([sample.model == model for sample in samples])
            for model in dict.fromkeys(sample.model for sample in samples)
        },
    }


def _text(report: dict[str, Any]) -> str:
    parts = [f"{visible(report['trained_on'])}\nErrors on models that were left out of training:"]
    titles = {"all": "All", "loops_only": "Loops only", "over_1_ms": "Over 1 ms"}
    for key, title in titles.items():
        if scores := report[key]:
            parts.append(_table(f"{title}, {scores['sum']['regions']} regions", scores))
    known = report["known_models"]
    parts.append(_table(f"Known models, {known['regions']} new regions", {"gnn": known}))
    medians = [
        [visible(model), *(scores[name]["median"] for name in NAMES)]
        for model, scores in report["models"].items()
    ]
    headers = ["Median by model", *NAMES]
    parts.append(tabulate(medians, headers, "plain", floatfmt=".1%", disable_numparse=[0]))
    spread = f"A region's own timings differ by {report['timing_spread']:.1%} (median)"
    return "\n\n".join([*parts, f"{spread}. The default is {report['default']}."])


def _table(title: str, scores: dict[str, Any]) -> str:
    rows = [[LABELS.get(name, name), *map(score.get, COLUMNS)] for name, score in scores.items()]
    return tabulate(rows, [title, *COLUMNS.values()], "plain", floatfmt=".1%")
