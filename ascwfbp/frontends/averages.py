"""Brings torch's weight averages up to date on a rank whose data ended early."""

from __future__ import annotations

import inspect
import weakref

import torch
from torch.optim.swa_utils import AveragedModel

from ascwfbp.base.errors import MismatchError, name_ranks
from ascwfbp.lanes import Lanes
from ascwfbp.lanes.agreement import send_tensors
from ascwfbp.safeguards import neighbours

_counts = weakref.WeakKeyDictionary[AveragedModel, int]()  # Of updates, after the last `join`.


class Averages:
    """Serves one `join`."""

    def __init__(self) -> None:
        self._found: list[AveragedModel] = neighbours.instances(AveragedModel)
        self._stale: set[int] = set()

    def send(self, lanes: Lanes, source: int, is_behind: bool) -> None:
        """A collective, for those that every rank has, and can tell from its others."""
        forms = list(map(_form, self._found))
        single = [form for form in forms if forms.count(form) == 1]
        shared = set(single).intersection(*lanes.pool(single, "Joining"))
        for form in sorted(shared):
            send_tensors(lanes, _tensors(self._found[forms.index(form)]), source)
        left = (each for each, form in zip(self._found, forms, strict=True) if form not in shared)
        missed = is_behind and any(map(_follows_steps, left))
        self._stale |= {rank for rank, its in enumerate(lanes.pool(missed, "Joining")) if its}

    def refuse_stale(self) -> None:
        """Last of all, so that a script that catches this has everything else."""
        _counts.update({average: int(average.n_averaged) for average in self._found})
        if self._stale:
            raise MismatchError(
                f"On {name_ranks(sorted(self._stale))} an AveragedModel has missed the steps after "
                "the data ended, and join() finds no single one like it on every rank. Keep and "
                "update it on all ranks, and tell two alike apart, as with average.name = 'first'."
            )


def _follows_steps(average: AveragedModel) -> bool:
    """One that is updated once between joins, as after each epoch, has missed nothing."""
    return int(average.n_averaged) > _counts.get(average, 0) + 1


def _tensors(average: AveragedModel) -> dict[str, torch.Tensor]:
    return {name: t for name, t in average.state_dict().items() if torch.is_tensor(t)}


def _form(average: AveragedModel) -> str:
    """Its tensors' shapes, any names that the script gave it, and its rule, with the decay."""
    shapes = [(name, t.dtype, t.shape) for name, t in _tensors(average).items()]
    names = sorted(value for value in vars(average).values() if isinstance(value, str))
    rule = average.multi_avg_fn or average.avg_fn
    held = (
        inspect.getclosurevars(inspect.unwrap(rule)).nonlocals if inspect.isfunction(rule) else {}
    )
    return str([shapes, names, [value for value in held.values() if isinstance(value, float)]])
