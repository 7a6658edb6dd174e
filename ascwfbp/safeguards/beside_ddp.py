"""Leaves the gradients to a DDP that holds the model, and refuses a step on any that it missed."""

from __future__ import annotations

import warnings
import weakref
import zlib

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from ascwfbp.base.errors import MismatchError
from ascwfbp.compat import torch_private
from ascwfbp.engine import Engine
from ascwfbp.lanes import Lanes
from ascwfbp.safeguards.replicas import RUN, Replicas

IN_DDP = "The model is also in DistributedDataParallel (DDP)"


class BesideDDP:
    """It inherits the engine's lanes, over which it sends only what compares the replicas."""

    def __init__(self, engine: Engine, replicas: Replicas) -> None:
        self._engine, self._sender, self._replicas = engine, engine.sender, replicas
        self.lanes: Lanes | None = None
        self._held = weakref.WeakKeyDictionary[DistributedDataParallel, set[torch.Tensor]]()
        self._hooks: dict[torch.Tensor, RemovableHandle] = {}
        self._due: set[torch.Tensor] = set()  # DDP will average their next gradients.
        self._missed: set[torch.Tensor] = set()
        self._is_static = False  # Then DDP awaits as many gradients for each as it has learnt.
        self._has_own_hook = False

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
                f"{IN_DDP}, which averages the gradients. So ascwfbp gains nothing. Put "
                "ascwfbp.DistributedDataParallel in its place, or use ascwfbp.integrations.",
                stacklevel=2,
            )
            self.lanes = self._engine.step_aside()
        self._has_own_hook |= torch_private.has_own_hook(ddp)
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
        self._compare(joined=False)

    def serves(self, ddp: DistributedDataParallel) -> bool:
        """Whether it compares the ranks beside this one."""
        ours = self._sender.find_parameters().values()
        return self.lanes is not None and not self._held.get(ddp, set()).isdisjoint(ours)

    def stand_in(self) -> bool:
        """Answer the other ranks' next step. False once none is left with data."""
        return self._compare(joined=True)

    def catch_up(self, source: int) -> None:
        """A collective after standing in. DDP sends the weights."""
        assert self.lanes is not None
        self._sender.step = self.lanes.share(self._sender.step, "Joining", source)
        self._replicas.reset()

    def refuse_join(self) -> None:
        if self.has_taken_over:
            raise RuntimeError(
                f"{IN_DDP}, for which join() cannot stand in. Leave it out and put the loop "
                "inside `with model.join():`, or take the model out of DDP."
            )

    def close(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()
        if self.lanes is not None:
            self.lanes.close()
            self.lanes = None

    def _compare(self, joined: bool) -> bool:
        """A collective in place of the vote. Returns whether any rank takes a step."""
        if (lanes := self.lanes) is None:
            return False
        replicas, step, rows = self._replicas, self._sender.step, np.zeros((lanes.size, 5))
        if not joined:
            rows[lanes.rank] = step, self._digest_of_grads(), *replicas.digests()
        message = np.concatenate([rows.ravel(), replicas.sample() * (not joined)])
        lanes.combine(torch.from_numpy(message), f"Step {step}, comparing the ranks,")
        found = message[: rows.size].astype(int).reshape(rows.shape).tolist()
        if active := {rank: row for rank, row in enumerate(found) if row[0]}:
            replicas.may_part |= len({row[1] for row in active.values()}) > 1
            replicas.align(lanes, joined)
            digests = {rank: row[2:] for rank, row in active.items()}
            try:
                replicas.judge(lanes, max(row[0] for row in found), digests, message[rows.size :])
            except MismatchError as error:
                raise MismatchError(f"{error} {IN_DDP}, which cannot mend this.") from None
        return bool(active)

    def _digest_of_grads(self) -> int:
        """A hook that leaves them unlike, as local SGD's does, means the weights to differ."""
        ours = self._sender.find_parameters().values() if self._has_own_hook else ()
        grads = [g for g in map(torch_private.grad_of, ours) if g is not None and not g.is_sparse]
        runs = [grad.detach().flatten()[:RUN].abs().float().cpu().numpy() for grad in grads]
        return zlib.crc32(b"".join(run.tobytes() for run in runs))

    def _arrived(self, parameter: torch.Tensor) -> None:
        # Inside DDP's forward a framework arms DDP by itself, as Lightning's manual steps do.
        if parameter not in self._due and not torch_private.is_in_ddp_forward():
            self._missed.add(parameter)
        elif not self._is_static:
            self._due.discard(parameter)

    def _refuse(self, outside: list[str], ranks: int) -> None:
        config, lanes = self._sender.config, self._sender.lanes or self.lanes
        obstacles = {
            f"it does not hold {outside[:1]}, as after unfreezing or adding a layer": outside,
            "it cannot do shard=True": config.shard,
            f"it cannot do wire={config.wire!r}": config.wire != "exact",
            f"it cannot do op={config.op!r}": config.op != "average",
            f"it has {ranks} rank(s), and the job another number": lanes and lanes.size != ranks,
        }
        if reason := next((text for text, applies in obstacles.items() if applies), None):
            raise ValueError(
                f"{IN_DDP}, which would reduce the gradients a second time, and cannot take "
                f"over: {reason}. Take the model out of DDP."
            )
