"""Every use of a private name of torch's DDP. Its tests fail when one of them moves."""

# mypy: allow-untyped-calls

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel.distributed import DistributedDataParallel as TorchDDP
from torch.nn.parallel.distributed import _find_tensors

from ascwfbp.compat.torch_private import outside_compiler

BACKENDS = ("gloo", "nccl", "mpi", "ucc", "undefined")


def flatten(tensors: list[torch.Tensor]) -> torch.Tensor:
    """A copy. torch's own gives a view of a lone tensor."""
    flat: torch.Tensor = torch._utils._flatten_dense_tensors(tensors)
    return flat.clone(memory_format=torch.contiguous_format) if len(tensors) == 1 else flat


def unflatten(flat: torch.Tensor, like: list[torch.Tensor]) -> list[torch.Tensor]:
    return list(torch._utils._unflatten_dense_tensors(flat, like))


class WithoutReducer(TorchDDP):
    """torch's DDP, which builds its reducer only once a subclass gives up.

    Until then that subclass is told of each forward.
    """

    is_torchs = False

    def begin(self) -> None:
        """At the end of building, or of copying."""
        raise NotImplementedError

    def give_up(self, reason: str) -> None:
        raise NotImplementedError

    def before_forward(self) -> None:
        raise NotImplementedError

    def after_forward(self, outputs: Iterable[torch.Tensor]) -> None:
        raise NotImplementedError

    def obstacle(self) -> str:
        """What it was built with that only torch's reducer can do."""
        parameters, backend = self._module_parameters, dist.get_backend(self.process_group)
        obstacles = {
            "mixed_precision=": self.mixed_precision is not None,
            "delay_all_reduce_named_params=": self._delay_all_reduce_params,
            "torch's Python reducer": "python_reducer" in str(torch._dynamo.config.optimize_ddp),
            "an optimizer inside backward": self._steps_in_backward(),
            "a model that is split over a device mesh": any(
                hasattr(p, "_st_info") or hasattr(p, "device_mesh") for p in parameters
            ),
            f"a model on {self.device_type}": self.device_type not in ("cpu", "cuda"),
            f"the backend {backend!r}": not any(name in backend for name in BACKENDS),
        }
        return next((what for what, applies in obstacles.items() if applies), "")

    def build_reducer(self) -> None:
        self.is_torchs, is_static, self.static_graph = True, self.static_graph, False
        parameters, sparse = self._build_params_for_reducer()
        names = self._build_debug_param_to_name_mapping(parameters)
        super()._ddp_init_helper(parameters, sparse, names, is_static)
        if is_static:
            super()._set_static_graph()

    def is_joining(self) -> bool:
        """Whether ranks without data may be standing in."""
        config: Any = self._join_config
        return bool(config.enable and not config.throw_on_early_termination)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state if state.get("is_torchs") else {**state, "static_graph": False})
        self.static_graph = state["static_graph"]

    def _steps_in_backward(self) -> bool:
        return any(hasattr(p, "_in_backward_optimizers") for p in self._module_parameters)

    def _ddp_init_helper(self, *arguments: Any) -> None:
        if not self.is_torchs:
            self.reducer, self.logger = _Reducer(), None
            self.begin()
        if self.is_torchs:
            super()._ddp_init_helper(*arguments)

    @outside_compiler
    def _pre_forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if not (self.is_torchs or self._lazy_init_ran):
            if self._steps_in_backward():
                self.give_up("an optimizer inside backward")
            self._lazy_init_ran = not self.is_torchs
        if self.is_torchs:
            return super()._pre_forward(*inputs, **kwargs)
        self.before_forward()
        if not self.device_ids:
            return inputs, kwargs
        moved, moved_kwargs = self.to_kwargs(inputs, kwargs, self.device_ids[0])
        return moved[0], moved_kwargs[0]

    @outside_compiler
    def _post_forward(self, output: Any) -> Any:
        if self.is_torchs:
            return super()._post_forward(output)
        self.after_forward(_tensors_in(output))
        return output

    def _set_static_graph(self) -> None:
        if self.is_torchs:
            super()._set_static_graph()
        self.static_graph = True

    def _get_ddp_logging_data(self) -> Any:
        return super()._get_ddp_logging_data() if self.is_torchs else {}

    def _set_ddp_runtime_logging_sample_rate(self, sample_rate: int) -> None:
        if self.is_torchs:
            super()._set_ddp_runtime_logging_sample_rate(sample_rate)

    def _register_builtin_comm_hook(self, comm_hook_type: Any) -> None:
        self.give_up("a communication hook")
        super()._register_builtin_comm_hook(comm_hook_type)

    def _register_buffer_comm_hook(self, *arguments: Any, **keywords: Any) -> None:
        self.give_up("a communication hook for buffers")
        super()._register_buffer_comm_hook(*arguments, **keywords)

    def _update_process_group(self, new_process_group: Any) -> None:
        self.give_up("a change of process group")
        super()._update_process_group(new_process_group)


class _Reducer:
    """What frameworks call on torch's. `prepare` is for a backward inside the forward."""

    def __init__(self) -> None:
        self.prepare: Any = None

    def prepare_for_backward(self, outputs: list[torch.Tensor]) -> None:
        self.prepare(True, outputs)

    def prepare_for_forward(self) -> None: ...

    def _delay_all_reduce(self) -> None: ...

    def _rebuild_buckets(self) -> bool:
        return False


def _tensors_in(output: Any) -> Iterator[torch.Tensor]:
    """Lazily, since most forwards never ask."""
    yield from _find_tensors(output)


def substitute(replacement: type[nn.Module]) -> None:
    """Under both of the names by which scripts and frameworks import torch's class."""
    for module in (nn.parallel, nn.parallel.distributed):
        vars(module)["DistributedDataParallel"] = replacement
