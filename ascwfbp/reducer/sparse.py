"""Sums sparse gradients by gathering every rank's rows."""

from __future__ import annotations

import torch

from ascwfbp.lanes import Lanes
from ascwfbp.reducer.entries import Entry, Wire


@torch.no_grad()
def reduce_sparse(lanes: Lanes, entry: Entry, wire: Wire, what: str) -> torch.Tensor:
    grad, message = entry.parameter.grad, b""
    dtype, device, shape = entry.form
    if grad is not None:
        grad = grad.coalesce()
        message = _to_bytes(grad.indices()) + _to_bytes(grad.values() * wire.before)
    row_shape = shape[entry.sparse_dim :]
    index_bytes = entry.sparse_dim * torch.int64.itemsize
    indices = [torch.empty((entry.sparse_dim, 0), dtype=torch.int64, device="cpu")]
    values = [torch.empty((0, *row_shape), dtype=dtype, device="cpu")]
    for part in filter(None, lanes.gather(message, f"{what}, sparse gradient {entry.name!r}")):
        rows = len(part) // (index_bytes + row_shape.numel() * dtype.itemsize)
        cut = rows * index_bytes
        indices.append(torch.frombuffer(bytearray(part[:cut]), dtype=torch.int64).view(-1, rows))
        values.append(torch.frombuffer(bytearray(part[cut:]), dtype=dtype).view(rows, *row_shape))
    with torch.sparse.check_sparse_tensor_invariants():  # As an argument, torch 2.11 still warns.
        total = torch.sparse_coo_tensor(
            torch.cat(indices, 1), torch.cat(values) * wire.after, shape
        )
    return total.coalesce().to(device)


def _to_bytes(tensor: torch.Tensor) -> bytes:
    return tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
