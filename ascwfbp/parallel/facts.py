"""What a call depends on, besides the Python values that its capture watches."""

from __future__ import annotations

import zlib
from collections.abc import Iterable

import torch

from ascwfbp.profiler.graph import Captured, Inputs
from ascwfbp.profiler.graph.slots import Slot
from ascwfbp.profiler.graph.torch_private import own_tensors

FIX = (
    "Every rank must call the model alike: with the same whole batch, the same attributes, and the "
    "same seeds for what its Python code draws. To give each rank a batch of its own, of equal "
    "size, pass split_batch=True."
)
Modules = Iterable[tuple[str, torch.nn.Module]]


class Facts:
    def __init__(self, model: torch.nn.Module, slots: list[Slot], device: torch.device) -> None:
        self._model, self._slots, self._kind = model, slots, device.type
        self._modules = list(model.named_modules())
        self._held = _tensors_of(self._modules)

    def of(self, inputs: Inputs, shapes: bool = True) -> dict[str, str]:
        self._require_same(self._modules)
        modes = bytes([module.training for _, module in self._modules])
        tensors = [slot.get() for slot in self._slots]
        frozen = bytes([tensor.requires_grad + 2 * tensor.itemsize for tensor in tensors])

        def described(x: torch.Tensor) -> object:
            has_batch = x.shape[:1] == (inputs.batch,)
            outline = ["batch" if has_batch and not at else "any" for at in range(x.dim())]
            return list(x.shape) if shapes else outline, x.dtype, x.requires_grad

        leaves = [described(x) if isinstance(x, torch.Tensor) else x for x in inputs.leaves]
        autocast = torch.is_autocast_enabled(self._kind) and torch.get_autocast_dtype(self._kind)
        return {
            "the list of inputs": str(leaves),
            "the way they are passed": " ".join(str(inputs.structure).split()),
            "the digest of train() and eval() modes": str(zlib.crc32(modes)),
            "the digest of frozen parameters": str(zlib.crc32(frozen)),
            "autocast": str(autocast),
        }

    def require_same_model(self) -> None:
        """Before a capture. It also sees new modules, which is too slow for every call."""
        self._require_same(self._model.named_modules())

    def _require_same(self, modules: Modules) -> None:
        if changed := self._held ^ _tensors_of(modules):
            path, name, _ = min(changed)
            raise ValueError(
                f"{f'{path}.{name}'.lstrip('.')!r} has been added, removed or replaced since "
                "parallelize(). Change the model first, and then call parallelize()."
            )


def copies(inputs: Inputs, split_batch: bool) -> dict[str, torch.Tensor]:
    """The inputs that all ranks must pass alike."""
    pairs = enumerate(zip(inputs.tensors, inputs.batched(), strict=True))
    return {f"input {at}": x for at, (x, rows) in pairs if not (rows and split_batch)}


def unregistered(captured: Captured) -> dict[str, torch.Tensor]:
    """The tensors that the model reads and no rank has shared. They must be alike too."""
    constants = enumerate(captured.code.constants.values())
    return {f"unregistered tensor {at} (make it a buffer)": x for at, x in constants}


def _tensors_of(modules: Modules) -> set[tuple[str, str, int]]:
    return {
        (path, name, id(table))
        for path, module in modules
        for table in own_tensors(module)
        for name, tensor in table.items()
        if tensor is not None
    }
