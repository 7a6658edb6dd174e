"""A number for a tensor's bytes, at the speed of memory."""

from __future__ import annotations

import zlib

import torch

SHORT_BYTES = 32 << 10
WIDTH = 1021  # A prime, so that a tensor's own rows do not line up with it.


def checksum(tensor: torch.Tensor) -> int:
    """A long tensor is first folded where it lies, into the sums of its rows and of its columns."""
    flat = tensor.detach().to_dense().resolve_conj().resolve_neg().reshape(-1)
    if flat.stride(0) != 1 or flat.storage_offset() * flat.itemsize % 8:
        flat = flat.clone(memory_format=torch.contiguous_format)
    data = flat.view(torch.uint8)
    if len(data) > SHORT_BYTES:
        end = len(data) - len(data) % (8 * WIDTH)
        words = data[:end].view(torch.int64).view(-1, WIDTH)
        data = torch.cat([torch.cat([words.sum(0), words.sum(1)]).view(torch.uint8), data[end:]])
    return zlib.crc32(data.cpu().numpy().data)
