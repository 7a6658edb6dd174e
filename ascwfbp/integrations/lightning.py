"""Lightning's `DDPStrategy`, on our engine."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from ascwfbp.frontends.ddp.wrapper import DistributedDataParallel, driver_of
from ascwfbp.frontends.optimizer.optimizer import Optimizer
from ascwfbp.integrations.door import WithPlan, door_from, require_all_ranks


class Strategy(WithPlan, DDPStrategy):  # type: ignore[misc]
    """It takes `DDPStrategy`'s arguments, and as keywords the wrapper's, `overlap` and `shard`.

    `timeout` may be seconds or a `timedelta`, and holds for Lightning's waits too.
    """

    optimizers: list[Any]

    def __init__(self, *args: Any, timeout: float | timedelta | None = None, **kwargs: Any) -> None:
        kwargs["timeout"] = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        seconds = kwargs["timeout"]
        self._ascwfbp = door_from(kwargs)
        self._wrapper: DistributedDataParallel | None = None  # Kept after `fit`, for its report.
        if seconds is not None:
            kwargs["timeout"] = timedelta(seconds=seconds)
        super().__init__(*args, **kwargs)

    def setup_distributed(self) -> None:
        self.set_world_ranks()
        require_all_ranks("Lightning", self.world_size, "set devices= and num_nodes=")
        super().setup_distributed()

    def setup_optimizers(self, trainer: Any) -> None:
        super().setup_optimizers(trainer)
        if self._wrapper is None or self.model is not self._wrapper or not self.optimizers:
            return
        if self.lightning_module.automatic_optimization:
            self.optimizers = self._ascwfbp.take(self._wrapper, self.optimizers)
        else:
            self._ascwfbp.do_without(self._wrapper, "the module steps its optimizers by itself")

    def on_train_end(self) -> None:
        self._ascwfbp.flush()
        self._ascwfbp.consolidate()
        super().on_train_end()

    def teardown(self) -> None:
        """What Lightning does from here on, such as moving the state, is with plain optimizers."""
        for optimizer in self._ascwfbp.optimizers:
            optimizer.close()
        self.optimizers = list(map(_plain, self.optimizers))
        if self._wrapper is not None and (driver := driver_of(self._wrapper)) is not None:
            driver.close()
        super().teardown()

    def _setup_model(self, model: nn.Module) -> DistributedDataParallel:
        options = {**self._ddp_kwargs, **self._ascwfbp.wrappers_options}
        self._wrapper = DistributedDataParallel(model, self.determine_ddp_device_ids(), **options)
        self._ascwfbp.add(self._wrapper)
        return self._wrapper


def _plain(optimizer: Any) -> Any:
    is_implicit = isinstance(optimizer, Optimizer) and optimizer._ascwfbp.config.is_implicit
    return optimizer._ascwfbp.original if is_implicit else optimizer
