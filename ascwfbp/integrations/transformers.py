"""Hugging Face's `Trainer`, on our engine."""

from __future__ import annotations

from typing import Any

import transformers

from ascwfbp.integrations.accelerate import Accelerator
from ascwfbp.integrations.door import WithPlan, door_from


class TrainerMixin(WithPlan):
    """List it before a subclass of `Trainer`, as in `class Mine(TrainerMixin, Seq2SeqTrainer)`.

    The result also takes the wrapper's keywords, and `overlap` and `shard`.
    """

    accelerator: Any

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            raise TypeError(
                f"{cls.__name__} lists TrainerMixin after its Trainer, where it would do nothing. "
                "List it first."
            )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._ascwfbp = door_from(kwargs)
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        self._theirs.create_accelerator_and_postprocess()
        built = type(self.accelerator)
        if not issubclass(built, Accelerator):
            self.accelerator.__class__ = type(built.__name__, (Accelerator, built), {})
        self.accelerator._open(self._ascwfbp, "Trainer", "set use_cpu=True")

    def train(self, *args: Any, **kwargs: Any) -> Any:
        result = self._theirs.train(*args, **kwargs)
        self._ascwfbp.flush()
        return result

    def _save_optimizer_and_scheduler(self, *args: Any, **kwargs: Any) -> None:
        self._ascwfbp.consolidate()
        self._theirs._save_optimizer_and_scheduler(*args, **kwargs)

    @property
    def _theirs(self) -> Any:
        return super()


class Trainer(TrainerMixin, transformers.Trainer):  # type: ignore[misc]
    """It takes the arguments of Hugging Face's, and as keywords those of `TrainerMixin`."""
