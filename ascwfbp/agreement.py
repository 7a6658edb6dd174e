"""Checks that all ranks describe the same thing, before a mismatch can corrupt a transfer."""

from __future__ import annotations

import hashlib
import json
import warnings

import torch

from ascwfbp.errors import MismatchError, name_ranks
from ascwfbp.lanes import Lanes


def require_same(lanes: Lanes, facts: dict[str, str], fix: str) -> None:
    """Raise the same MismatchError on every rank unless all gave the same facts."""
    what = "Comparing the ranks"
    message = json.dumps(facts, sort_keys=True).encode()
    digests = lanes.gather(hashlib.sha256(message).digest(), what)
    other = next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None)
    if other is None:
        return
    first, second = (json.loads(lanes.broadcast(message, root, what)) for root in (0, other))
    differences = [
        f"{key} is {first.get(key, 'missing')} on rank 0 "
        f"but {second.get(key, 'missing')} on rank {other}"
        for key in {**first, **second}
        if first.get(key) != second.get(key)
    ]
    more = f", and {len(differences) - 3} more" if differences[3:] else ""
    raise MismatchError(f"The ranks differ: {'; '.join(differences[:3])}{more}. {fix}")


def warn_if_weights_differ(lanes: Lanes, parameters: dict[str, torch.Tensor]) -> None:
    """Compare two sums of each parameter, loosely: unlike devices round their updates unlike."""
    rows = [[0.0, 0.0]]
    for parameter in parameters.values():
        values = parameter.detach()
        values = torch.view_as_real(values) if values.is_complex() else values
        total = values.sum(dtype=torch.promote_types(values.dtype, torch.float32))
        rows.append([float(total), float(torch.linalg.vector_norm(values, dtype=total.dtype))])
    what = "Comparing the weights"
    mine = torch.tensor(rows, dtype=torch.float64, device="cpu").nan_to_num()
    first = mine.clone()
    lanes.broadcast_into(first, 0, what)
    apart = ((mine - first).abs() > 1e-4 * first.abs().amax(1, keepdim=True)).any(1)[1:].tolist()
    name = next((name for name, differs in zip(parameters, apart, strict=True) if differs), "")
    names = lanes.gather(name.encode(), what)
    if ranks := [rank for rank, name in enumerate(names) if name]:
        warnings.warn(
            f"The weights on {name_ranks(ranks)} differ from rank 0's, such as "
            f"{names[ranks[0]].decode()!r}, so the ranks are training different models. Call "
            "broadcast_parameters(model.state_dict(), root_rank=0) before training, and pass "
            "named_parameters.",
            stacklevel=2,
        )
