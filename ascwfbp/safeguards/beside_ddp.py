"""Leaves the gradients to a DDP that holds the model, and refuses a step on any that it missed."""

from __future__ import annotations

import warnings
import weakref

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from ascwfbp.base.errors import MismatchError
from ascwfbp.compat import torch_private
from ascwfbp.engine import Engine
from ascwfbp.lanes import Lanes
from ascwfbp.safeguards.replicas import Replicas

IN_DDP = "The model is also in DistributedDataParallel (DDP)"


class BesideDDP:
    """It inherits the engine's lanes, over which it sends only what compares the replicas."""

    def __init__(self, engine: Engine, replicas: Replicas) -> None:
        self._engine, self._sender, self._replicas = engine, engine.sender, replicas
        self._lanes: Lanes | None = None
        self._held = weakref.WeakKeyDictionary[DistributedDataParallel, set[torch.Tensor]]()
        self._hooks: dict[torch.Tensor, RemovableHandle] = {}
        self._due: set[torch.Tensor] = set()  # DDP will average their next gradients.
        self._missed: set[torch.Tensor] = set()
        self._is_static = False  # Then DDP awaits as many gradients for each as it has learnt.

    @property
    def has_taken_over(self) -> bool:
        return bool(self._hooks)

    def ran(self, ddp: DistributedDataParallel) -> bool:
        """Before a training forward. Returns whether this DDP takes over now."""
        if ddp not in self._held:
            self._held[ddp] = torch_private.reduced_by(ddp)
        ours, theirs = self._sender.find_parameters(), self._held[ddp]
        if not (shared := theirs.intersection(ours.values())):
            return False
        outside = [name for name, p in ours.items() if p.requires_grad and p not in theirs]
        self._refuse(outside, dist.get_world_size(ddp.process_group))
        if takes_over := not self._sender.is_alone:
            warnings.warn(
                f"{IN_DDP}, which averages the gradients. So ascwfbp gains nothing. Use one of "
                "the two.",
                stacklevel=2,
            )
            self._lanes = self._engine.step_aside()
        if torch_private.lets_ranks_differ(ddp):
            self._close_lanes()
        if takes_over or self.has_taken_over:
            for p in shared.difference(self._hooks):
                if p.requires_grad:
                    self._hooks[p] = p.register_post_accumulate_grad_hook(self._arrived)
        if ddp.require_backward_grad_sync:  # That also averages what earlier passes left.
            self._due, self._missed, self._is_static = shared, set(), ddp.static_graph
        return takes_over

    def before_step(self) -> None:
        missed, self._missed, self._due = self._missed, set(), set()
        for name, p in self._sender.find_parameters().items() if missed else ():
            if p in missed and torch_private.grad_of(p) is not None:
                raise RuntimeError(
                    f"{IN_DDP}, which has not averaged the gradient of {name!r}, so each rank "
                    "would step on its own. Run each step's last pass through the DDP model, "
                    "outside its no_sync(). Or take the model out of DDP."
                )
        if self._lanes is not None:
            try:
                self._replicas.compare(self._lanes, self._sender.step)
            except MismatchError as error:
                raise MismatchError(f"{IN_DDP}, which only averages gradients. {error}") from None

    def refuse_join(self) -> None:
        if self.has_taken_over:
            raise RuntimeError(
                f"{IN_DDP}, for which join() cannot stand in. Leave it out and put the loop "
                "inside `with model.join():`, or take the model out of DDP."
            )

    def close(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()
        self._close_lanes()

    def _close_lanes(self) -> None:
        if self._lanes is not None:
            self._lanes.close()
            self._lanes = None

    def _arrived(self, parameter: torch.Tensor) -> None:
        # Inside DDP's forward a framework arms DDP by itself, as Lightning's manual steps do.
        if parameter not in self._due and not torch_private.is_in_ddp_forward():
            self._missed.add(parameter)
        elif not self._is_static:
            self._due.discard(parameter)

    def _refuse(self, outside: list[str], ranks: int) -> None:
        config, lanes = self._sender.config, self._sender.lanes or self._lanes
        obstacles = {
            f"it does not hold {outside[:1]}, as after unfreezing or adding a layer": outside,
            "it cannot do shard=True": config.shard,
            f"it cannot do op={config.op!r}": config.op != "average",
            f"it has {ranks} rank(s), and the job another number": lanes and lanes.size != ranks,
        }
        if reason := next((text for text, applies in obstacles.items() if applies), None):
            raise ValueError(
                f"{IN_DDP}, which would reduce the gradients a second time, and cannot take "
                f"over: {reason}. Take the model out of DDP."
            )
