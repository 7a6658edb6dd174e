"""Times each codec against a copy of the same values, on one thread or on a GPU."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable
from statistics import median

import torch

from ascwfbp.compat.devices import Clock
from ascwfbp.solver.schedule import FORMATS, NARROW
from ascwfbp.wire import Codec, has_kernels
from ascwfbp.wire.codecs import in_operators
from ascwfbp.wire.compiled import Compiled
from ascwfbp.wire.formats import room
from experiments.harness.rounds import interleave, rotated
from experiments.tables.markdown import Row, spread, table

PIECE_BYTES = {"cpu": 2 << 20, "cuda": 16 << 20}  # A rank's part of a piece, on two ranks.
PIECES = 32  # Together they are larger than any cache.


def measure(codec: Codec, values: torch.Tensor, rounds: int) -> Row:
    data = values.new_zeros((PIECES, room(codec.wire, values.shape[1])), dtype=torch.uint8)
    results, clock = torch.zeros_like(values), Clock(values.device)
    sent = sum(map(codec.encode, values, data))
    actions: dict[str, tuple[Callable[..., object], torch.Tensor, torch.Tensor]] = {
        "Copy": (torch.Tensor.copy_, results, values),
        "Encode": (codec.encode, values, data),
        "Decode": (codec.decode, data, results),
        "Decode and add": (functools.partial(codec.decode, add=True), data, results),
    }

    def seconds(name: str) -> float:
        (action, *arguments), began = actions[name], clock.now()
        list(map(action, *arguments))
        return clock.between(began, clock.now())

    times = interleave(actions, seconds, rounds, rotated)
    copy = median(times.pop("Copy"))
    return {
        "Format": codec.wire,
        "Codec": "compiled" if isinstance(codec, Compiled) else "torch's operators",
        "Bytes left": f"{sent / values.nbytes:.1%}",
        "Copy, GB/s": f"{values.nbytes / copy / 1e9:.1f}",
        **{f"{name} / copy": spread([t / copy for t in own], 1) for name, own in times.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.codec_speed", description=__doc__)
    parser.add_argument("--device", choices=PIECE_BYTES, default="cpu")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=7, metavar="N")
    args = parser.parse_args()
    torch.set_num_threads(1)
    device = torch.device(args.device)
    values = torch.randn(PIECES, PIECE_BYTES[device.type] // 4, device=device)
    compiled = FORMATS if device.type == "cpu" and has_kernels() else ()
    codecs: list[Codec] = [Compiled(wire, 0) for wire in compiled]
    codecs += [in_operators(wire, values.device, 0) for wire in NARROW]
    print(table([measure(codec, values, args.rounds) for codec in codecs]))


if __name__ == "__main__":
    main()
