"""Write the layer tables in models/ from the models' real definitions, on the meta device.

pip install --no-deps --target /tmp/models pytorchcv==0.0.74
pip install --target /tmp/models transformers
PYTHONPATH=/tmp/models python -m experiments.make_tables
"""

from __future__ import annotations

import csv
import itertools

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from experiments.workloads.catalog import PAPER_MODELS, TABLES, Layer
from experiments.workloads.networks import paper_model


def trace_layers(model: nn.Module, sample: torch.Tensor) -> list[Layer]:
    """The modules that own parameters, in the order of the forward pass.

    Work without parameters, such as attention's products, counts towards the layer before it: in
    backward, that layer's gradient is the first that has to wait for it.
    """
    counter = FlopCounterMode(display=False)
    names = {module: name for name, module in model.named_modules()}
    starts: dict[nn.Module, int] = {}

    def note_start(module: nn.Module, _: object) -> None:
        starts.setdefault(module, counter.get_total_flops())

    for module in names:
        if list(module.parameters(recurse=False)):
            module.register_forward_pre_hook(note_start)
    with counter:
        model(sample)
    spans = itertools.pairwise([*starts.values(), counter.get_total_flops()])
    return [
        Layer(names[module], end - start, tuple(p.numel() for p in module.parameters(False)))
        for module, (start, end) in zip(starts, spans, strict=True)
    ]


def main() -> None:
    with torch.device("meta"):
        for name in PAPER_MODELS:
            model, sample = paper_model(name, batch=1)
            layers = trace_layers(model.eval(), sample)
            traced = sum(sum(layer.elements) for layer in layers)
            if traced != sum(parameter.numel() for parameter in model.parameters()):
                raise RuntimeError(f"the forward pass of {name} missed some of its parameters")
            with open(TABLES / f"{name}.csv", "w", newline="") as file:
                writer = csv.writer(file, lineterminator="\n")
                writer.writerow(["name", "forward_flops", "elements"])
                for layer in layers:
                    sizes = " ".join(map(str, layer.elements))
                    writer.writerow([layer.name, layer.forward_flops, sizes])
            print(f"{name}: {len(layers)} layers, {traced:,} parameters")


if __name__ == "__main__":
    main()
