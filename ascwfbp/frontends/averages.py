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


class Averages:
    """It finds out which averages the script updates between its steps.

    The others, such as a snapshot or one that is updated after each `join`, miss nothing.
    """

    def __init__(self) -> None:
        self._counts = weakref.WeakKeyDictionary[AveragedModel, int]()  # In a loop's first step.
        self._in_loop = weakref.WeakSet[AveragedModel]()
        self._has_counted = False

    def stepped(self) -> None:
        if not self._has_counted:
            self._counts.update({each: int(each.n_averaged) for each in neighbours.averages})
            self._has_counted = True

    def loop_ended(self) -> None:
        for each in neighbours.averages if self._has_counted else ():
            if int(each.n_averaged) > self._counts.get(each, 0):
                self._in_loop.add(each)
        self._has_counted = False

    def send(self, lanes: Lanes, source: int, is_behind: bool) -> list[int]:
        """A collective. Returns the ranks on which one is left that has missed steps.

        It sends those that every rank has and can tell apart, unless one is ahead of the source's.
        """
        forms = {each: _form(each) for each in neighbours.averages}
        mine = {}
        for form in set(forms.values()):
            alike = [each for each in forms if forms[each] == form]
            if len(found := [each for each in alike if each in self._in_loop] or alike) == 1:
                mine[form] = found[0]
        rows = lanes.pool({form: int(each.n_averaged) for form, each in mine.items()}, "Joining")
        moving = [forms[each] for each in self._in_loop]
        left = {*moving, *lanes.share(moving, "Joining", source)} & set(forms.values())
        for form in sorted(set(mine).intersection(*rows)):
            if rows[source][form] == max(row[form] for row in rows):
                send_tensors(lanes, _tensors(mine[form]), source)
                left.discard(form)
        stale = lanes.pool(is_behind and bool(left), "Joining")
        return [rank for rank, is_stale in enumerate(stale) if is_stale]


def refuse_stale(ranks: list[int]) -> None:
    if ranks:
        raise MismatchError(
            f"On {name_ranks(ranks)} an AveragedModel has missed the steps after the data ended, "
            "and join() finds no single one like it on every rank. Keep and update it on all "
            "ranks, and tell two alike apart, as with average.name = 'first'."
        )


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
