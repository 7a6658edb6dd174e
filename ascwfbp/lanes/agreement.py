"""Checks that the ranks agree where a mismatch would corrupt a transfer."""

from __future__ import annotations

import hashlib
import json

import torch

from ascwfbp.base.errors import MismatchError
from ascwfbp.lanes.lanes import Lanes


def require_same(lanes: Lanes, facts: dict[str, str], fix: str) -> None:
    """Raise the same MismatchError on every rank unless all gave the same facts."""
    what = "Comparing the ranks"
    message = json.dumps(facts, sort_keys=True).encode()
    digests = lanes.gather(hashlib.sha256(message).digest(), what)
    other = next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None)
    if other is None:
        return
    first, second = (lanes.share(facts, what, root) for root in (0, other))
    differences = [
        f"{key} is {first.get(key, 'missing')} on rank 0 "
        f"but {second.get(key, 'missing')} on rank {other}"
        for key in {**first, **second}
        if first.get(key) != second.get(key)
    ]
    more = f", and {len(differences) - 3} more" if differences[3:] else ""
    raise MismatchError(f"The ranks differ: {'; '.join(differences[:3])}{more}. {fix}")


def send_tensors(lanes: Lanes, tensors: dict[str, torch.Tensor], root: int) -> None:
    facts = {f"tensor {name!r}": f"{t.dtype} {list(t.shape)}" for name, t in tensors.items()}
    require_same(lanes, facts, "Give every rank the same model.")
    for name, tensor in sorted(tensors.items()):
        lanes.broadcast_into(tensor, root, f"Broadcasting {name!r}")
