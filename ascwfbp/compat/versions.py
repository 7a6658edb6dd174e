"""Refuses a feature that needs a newer torch than is installed."""

from __future__ import annotations


class OldTorchError(RuntimeError):
    """The installed torch is older than any on which the feature has run."""


def torch_is_at_least(least: str) -> bool:
    """`least` is a release such as "2.11". Its nightly and vendors' builds count too."""
    import torch

    return _release(torch.__version__) >= _release(least)


def require_torch(feature: str, least: str) -> None:
    import torch

    if not torch_is_at_least(least):
        raise OldTorchError(
            f"{feature} needs torch {least} or later, and this is {torch.__version__}. "
            f"Run `pip install 'torch>={least}'`, then `ascwfbp install-horovod` for Horovod."
        )


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))
