"""The graph attention network. The same code trains in torch and predicts in NumPy.

It gives each operator a factor on each of its plain estimates, and a region's time is the sum of
the products. So a prediction has the machine's own scale, and grows with the region.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ascwfbp.profiler.operators.features import EDGE_TYPES, FEATURES, OPAQUE, Batch
from ascwfbp.profiler.operators.table import NAMES

WIDTH, HEADS, LAYERS = 32, 4, 2
_SHARPEST = 3.0  # Bounds the logarithms of attention's weights.
_FURTHEST = 6.0  # Bounds the logarithm of a factor, about its usual value.

_LAYER = {
    "message": (WIDTH, WIDTH),
    "gate": (EDGE_TYPES, WIDTH),
    "query": (WIDTH, HEADS),
    "key": (WIDTH, HEADS),
    "preference": (EDGE_TYPES, HEADS),
    "update": (WIDTH, WIDTH),
}
SHAPES = {
    **dict.fromkeys(("low", "high", "mean", "deviation"), (FEATURES,)),
    "input": (FEATURES, WIDTH),
    "names": (len(NAMES), WIDTH),
    **{f"{name}{layer}": shape for layer in range(LAYERS) for name, shape in _LAYER.items()},
    "hidden": (WIDTH, WIDTH),
    "output": (WIDTH, OPAQUE),
    "direct": (FEATURES, OPAQUE),
    "direct_names": (len(NAMES), OPAQUE),
    "usual": (OPAQUE,),
    "overhead": (1,),
}


class Arrays(NamedTuple):
    library: Any  # NumPy or torch.
    rows: Callable[[Any, Any], Any]  # The rows at the given indices.
    add_up: Callable[[Any, Any, int], Any]  # Given rows, their groups, and the number of groups.


def region_seconds(w: Mapping[str, Any], batch: Batch, arrays: Arrays) -> Any:
    library, rows, add_up = arrays
    tanh, exp, count = library.tanh, library.exp, len(batch.names)
    sender, receiver, edge_type = batch.sender, batch.receiver, batch.edge_type
    # Past the range that training saw, the factors stay as they were at its edge.
    features = (library.clip(batch.features, w["low"], w["high"]) - w["mean"]) / w["deviation"]
    state = tanh(features @ w["input"] + rows(w["names"], batch.names))
    for n in range(LAYERS):
        score = rows(state @ w[f"query{n}"], receiver) + rows(state @ w[f"key{n}"], sender)
        weight = exp(_SHARPEST * tanh(score + rows(w[f"preference{n}"], edge_type)))
        weight = weight / rows(add_up(weight, receiver, count), receiver)
        message = rows(state @ w[f"message{n}"], sender) * rows(w[f"gate{n}"], edge_type)
        message = message.reshape(-1, HEADS, WIDTH // HEADS) * weight[:, :, None]
        heard = add_up(message.reshape(-1, WIDTH), receiver, count)
        state = state + tanh(heard + state @ w[f"update{n}"])
    change = tanh(state @ w["hidden"]) @ w["output"]
    change = change + features @ w["direct"] + rows(w["direct_names"], batch.names)
    factors = exp(w["usual"] + _FURTHEST * tanh(change / _FURTHEST))
    seconds = (factors * batch.times[:, :OPAQUE]).sum(1) + batch.times[:, OPAQUE]
    launch = batch.launch_seconds
    return add_up(seconds, batch.region, len(launch)) + exp(w["overhead"]) * launch
