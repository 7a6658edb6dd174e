"""The narrow codecs in torch's operators, for any device. They never make the host wait."""

from __future__ import annotations

import torch
from torch.nn import functional

from ascwfbp.wire.formats import BITS, BLOCK, room

UPPER_HALF = -(1 << 16)
LEAST_STEP = torch.finfo(torch.float32).tiny  # Its inverse is finite.


class Bfloat16:
    wire = "bf16"

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator

    def encode(self, values: torch.Tensor, data: torch.Tensor) -> int:
        bits = torch.empty_like(values, dtype=torch.int32)
        bits.random_(1 << 16, generator=self._generator).add_(values.view(torch.int32))
        rounded = bits.bitwise_and_(UPPER_HALF).view(torch.float32)
        self._halves(data, values).copy_(rounded.masked_fill_(values.isnan(), torch.nan))
        return room(self.wire, len(values))

    def decode(self, data: torch.Tensor, values: torch.Tensor, add: bool = False) -> None:
        (values.add_ if add else values.copy_)(self._halves(data, values))

    def _halves(self, data: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        return data[: room(self.wire, len(values))].view(torch.bfloat16)


class WholeNumbers:
    def __init__(self, wire: str, generator: torch.Generator) -> None:
        self.wire, self._generator = wire, generator
        self._most = (1 << BITS[wire] - 1) - 1

    def encode(self, values: torch.Tensor, data: torch.Tensor) -> int:
        spare, most = -len(values) % BLOCK, self._most
        blocks = (functional.pad(values, (0, spare)) if spare else values).view(-1, BLOCK)
        is_marked = ~blocks.abs().amax(1, keepdim=True).isfinite()
        levels = most - is_marked.float()
        top = blocks.nan_to_num(0, 0, 0).abs_().amax(1, keepdim=True)
        bits = top.div_(levels).clamp_(min=LEAST_STEP).view(torch.int32)
        step = bits.add_(0xFFFF).bitwise_and_(UPPER_HALF).view(torch.float32)
        codes = torch.empty_like(blocks).uniform_(generator=self._generator).copysign_(blocks)
        codes.addcdiv_(blocks, step).clamp_(-levels, levels)
        codes.add_(blocks.clamp(-1, 1).mul_(blocks.isinf())).nan_to_num_(-most - 1)
        packed, steps = self._planes(data, values)
        steps.copy_(torch.where(is_marked, -step, step))
        if self.wire == "int8":
            packed.copy_(codes)
        else:
            lower, upper = codes.to(torch.int8).chunk(2, 1)
            torch.add(lower.bitwise_and_(15), upper, alpha=16, out=packed)
        return room(self.wire, len(values))

    def decode(self, data: torch.Tensor, values: torch.Tensor, add: bool = False) -> None:
        codes, steps = self._planes(data, values)
        if self.wire == "int4":
            codes = torch.cat([codes << 4, codes], 1).bitwise_right_shift_(4)
        most, is_marked = self._most, steps < 0
        blocks = codes * steps.float().abs_()
        blocks.masked_fill_((codes == most).logical_and_(is_marked), torch.inf)
        blocks.masked_fill_((codes == -most).logical_and_(is_marked), -torch.inf)
        blocks.masked_fill_(codes < -most, torch.nan)
        (values.add_ if add else values.copy_)(blocks.view(-1)[: len(values)])

    def _planes(self, data: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The codes and the steps, with a row for each block."""
        blocks, width = -(-len(values) // BLOCK), BLOCK * BITS[self.wire] // 8
        codes, steps = data[: blocks * (width + 2)].split([blocks * width, 2 * blocks])
        return codes.view(torch.int8).view(-1, width), steps.view(torch.bfloat16).view(-1, 1)
