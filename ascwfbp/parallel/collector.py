"""What every way of summing the parameters' gradients does around a backward pass."""

from __future__ import annotations

import abc

from torch import Tensor

from ascwfbp.compat import devices, horovod_support
from ascwfbp.compat.torch_private import after_backward, backward_id
from ascwfbp.engine.backward_end import BackwardEnd
from ascwfbp.parallel.hooks import Hooks


class Collector(abc.ABC):
    def __init__(self) -> None:
        self.hooks, self._is_open = Hooks(self.parameters), False
        # Queued once more, so that it follows the callbacks of the engines or of FSDP2.
        self._end = BackwardEnd(lambda: after_backward(self.finish))
        devices.backward_on_callers_thread(self, True)
        horovod_support.let_rest(self, True)

    @abc.abstractmethod
    def parameters(self) -> list[Tensor]:
        """Those that train."""

    def begin(self) -> None:
        """From inside backward, which will then end in `finish`."""
        self._is_open = True
        self._end.watch()

    @abc.abstractmethod
    def finish(self) -> None:
        """Puts all gradients in place, and calls `_ended` on the way."""

    def drop_unfinished(self) -> None:
        """What a backward that raised has left, where `zero_grad` does not reach."""
        if self._is_open and backward_id() == -1:
            self._ended(restore=False)
            self._abandon()

    def close(self) -> None:
        devices.backward_on_callers_thread(self, False)
        horovod_support.let_rest(self, False)

    @abc.abstractmethod
    def _abandon(self) -> None: ...

    def _ended(self, restore: bool = True) -> dict[Tensor, Tensor | None]:
        """Returns what the loss has given directly to parameters with hooks."""
        self._is_open = False
        return self.hooks.release(restore)
