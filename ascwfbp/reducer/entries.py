"""Which gradients travel, and in what form. The ranks agree on it before anything moves."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from ascwfbp.lanes import Lanes
from ascwfbp.profiler.rows import INDEX_BYTES, is_table


@dataclass(frozen=True)
class Summing:
    """How gradients become what is summed: scaled by `before`, compressed, and back again."""

    before: float = 1.0
    after: float = 1.0
    compression: Any = None
    sparse_as_dense: bool = False


@dataclass(frozen=True, eq=False)
class Entry:
    """One gradient. `template` is a tensor without memory, in the form that goes on the wire."""

    name: str
    parameter: torch.Tensor
    template: torch.Tensor
    form: tuple[torch.dtype, torch.device, torch.Size]
    sparse_dim: int  # Above 0 if every rank's gradient has been sparse.
    was_dense: bool  # Whether any rank's gradient has been dense.
    gathered: bool  # Sparse on the wire too, and so outside the buffers.
    rows: int  # The most that a rank's sparse gradient had, when the ranks agreed on this.

    @property
    def device(self) -> torch.device:
        return self.form[1]

    @property
    def is_table(self) -> bool:
        """Whether it is dense, and may travel as rows."""
        return (
            is_table(self.template) and not self.sparse_dim and self.template.shape == self.form[2]
        )

    @property
    def index_dims(self) -> int:
        return self.sparse_dim or 1

    @property
    def row_count(self) -> int:
        return self.template.shape[: self.index_dims].numel()

    @property
    def row_bytes(self) -> int:
        """Of one row with its indices."""
        values = self.template.shape[self.index_dims :].numel() * self.template.element_size()
        return INDEX_BYTES * self.index_dims + values

    def accepts(self, grad: torch.Tensor) -> bool:
        if (grad.dtype, grad.device, grad.shape) != self.form:
            return False
        if grad.is_sparse:
            return self.was_dense or grad.sparse_dim() == self.sparse_dim
        return not self.sparse_dim


def describe(parameters: dict[str, torch.Tensor]) -> dict[str, str]:
    """What must be equal on all ranks. GPUs are numbered by first use, as their indices differ."""
    gpus: dict[torch.device, int] = {}
    facts = {}
    for name, parameter in sorted(parameters.items()):
        place = parameter.device.type
        if place != "cpu" and (number := gpus.setdefault(parameter.device, len(gpus))):
            place += f" device {number + 1}"
        fact = f"{parameter.dtype} {list(parameter.shape)} on {place}"
        if not parameter.is_contiguous():
            pairs = zip(parameter.shape, parameter.stride(), strict=True)
            fact += f" with strides {[stride for length, stride in pairs if length > 1]}"
        facts[f"parameter {name!r}"] = fact
    return facts


def agree_on_layout(
    lanes: Lanes, parameters: dict[str, torch.Tensor], summing: Summing, known: dict[str, Entry]
) -> dict[str, Entry]:
    """Entries for the parameters that any rank trains, given that all have the same parameters."""
    names = sorted(parameters)
    rows = []
    for name in names:
        parameter, old = parameters[name], known.get(name)
        grad = parameter.grad
        active = parameter.requires_grad or grad is not None or old is not None
        dense = (grad is not None and not grad.is_sparse) or (old is not None and old.was_dense)
        sparse_dim, count = (old.sparse_dim, old.rows) if old else (0, 0)
        if grad is not None and grad.is_sparse:
            sparse_dim, count = grad.sparse_dim(), len(grad.coalesce().values())
        rows.append([active, dense, sparse_dim, count])
    seen = torch.tensor(rows, dtype=torch.int32, device="cpu")
    lanes.combine(seen, "Agreeing on the gradients", dist.ReduceOp.MAX)
    return {
        name: _entry(
            name, parameters[name], bool(dense), 0 if dense else sparse_dim, count, summing
        )
        for name, (active, dense, sparse_dim, count) in zip(names, seen.tolist(), strict=True)
        if active
    }


def _entry(
    name: str, parameter: torch.Tensor, dense: bool, sparse_dim: int, rows: int, summing: Summing
) -> Entry:
    gathered = sparse_dim > 0 and not summing.sparse_as_dense
    dtype = getattr(parameter, "grad_dtype", None) or parameter.dtype
    template = torch.empty_like(parameter, dtype=dtype, device="meta", requires_grad=False)
    if summing.compression is not None and not gathered:
        compressed, _ = summing.compression.compress(torch.zeros_like(parameter, dtype=dtype))
        template = torch.empty(compressed.shape, dtype=compressed.dtype, device="meta")
    form = (dtype, parameter.device, parameter.shape)
    return Entry(name, parameter, template, form, sparse_dim, dense, gathered, rows)
