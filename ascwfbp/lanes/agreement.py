"""Checks that the ranks agree where a mismatch would corrupt a transfer, and differ in data."""

from __future__ import annotations

import hashlib
import json
import warnings
from collections.abc import Iterable

import torch

from ascwfbp.base.errors import MismatchError
from ascwfbp.engine.fingerprints import fingerprint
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


def warn_of_same_data(lanes: Lanes, grads: Iterable[torch.Tensor | None]) -> None:
    """A collective. It is no error, since a test or a warm-up step may do so on purpose."""
    found = [fingerprint(grad).tolist() for grad in grads if type(grad) is torch.Tensor]
    digests = lanes.gather(hashlib.sha256(repr(found).encode()).digest(), "Comparing the data")
    telling = any(0 < norm < 1e38 for norm, *_ in found)  # Neither all zero, nor overflowed.
    if len(set(digests)) == 1 and telling:
        warnings.warn(
            f"All {lanes.size} ranks computed the same first gradients, so they seem to read the "
            "same data. Give the sampler ascwfbp.rank() and ascwfbp.size(): RANK is not set by "
            "every launcher, and torch.distributed knows no rank before init_process_group().",
            stacklevel=2,
        )
