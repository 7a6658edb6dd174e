"""Every use of a private torch name. Its tests fail when one of them moves."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join
from torch.multiprocessing.spawn import _wrap
from torch.nn.parallel import DistributedDataParallel
from torch.optim import optimizer as torch_optimizer
from torch.utils import _foreach_utils
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.hooks import RemovableHandle

F = TypeVar("F", bound=Callable[..., Any])

version: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
"""A count of the in-place changes to a tensor."""


grad_of: Callable[[torch.Tensor], torch.Tensor | None] = torch.Tensor.grad.__get__  # type: ignore[union-attr]
set_grad: Callable[[torch.Tensor, torch.Tensor | None], None] = torch.Tensor.grad.__set__  # type: ignore[union-attr]
"""torch's own `.grad`, whatever the parameter's class has put in its place."""

identity: Callable[[torch.Tensor], int] = operator.attrgetter("_cdata")
"""Changes when `torch.utils.swap_tensors` gives a parameter other contents, and so drops hooks."""


def count_change(tensor: torch.Tensor) -> None:
    torch.autograd.graph.increment_version(tensor)


def accumulation_hooks(parameter: torch.Tensor) -> Any:
    """Those of `register_post_accumulate_grad_hook`, in the order in which they run."""
    return (parameter._post_accumulate_grad_hooks or {}).values()


def restore_hooks(parameter: torch.Tensor) -> None:
    """After a swap, the parameter still lists its hooks, but autograd does not."""
    if (hooks := parameter._post_accumulate_grad_hooks) is not None:
        parameter._post_accumulate_grad_hooks = hooks


def allow_foreach(kind: Any) -> None:
    """Let torch's clipping and optimizers treat this subclass as a plain tensor."""
    _foreach_utils._foreach_supported_types.append(kind)
    torch_optimizer._foreach_supported_types.append(kind)


def intercept(function: Any, handler: Callable[..., Any]) -> None:
    """From now on a clipping function calls `handler(original, ...)`.

    It is changed inside its wrapper, since a script may have imported it by name already.
    """
    cell = function.__closure__[function.__code__.co_freevars.index("func")]
    cell.cell_contents = functools.partial(handler, cell.cell_contents)


def intercept_unscaling(handler: Callable[[Any, torch.Tensor], torch.Tensor | None]) -> None:
    """From now on GradScaler first offers its work to `handler(optimizer, factor)`.

    That returns whether the gradients were finite, or None to decline.
    """
    original = torch.amp.GradScaler._unscale_grads_

    def unscale(scaler: Any, optimizer: Any, factor: Any, found_inf: Any, *rest: Any) -> Any:
        if (finite := handler(optimizer, factor)) is None:
            return original(scaler, optimizer, factor, found_inf, *rest)
        return {found_inf.device: torch.empty_like(found_inf).copy_(~finite)}

    torch.amp.GradScaler._unscale_grads_ = unscale  # type: ignore[method-assign,assignment]


def reduced_by(ddp: DistributedDataParallel) -> set[torch.Tensor]:
    """The parameters in its buckets, which are those that trained when it was built."""
    buckets = ddp.reducer._get_zeros_like_grad_buckets() if hasattr(ddp, "reducer") else ()
    return {parameter for bucket in buckets for parameter in bucket.parameters()}


def has_own_hook(ddp: DistributedDataParallel) -> bool:
    """A communication hook that is not known to give all ranks the same gradients."""
    ordinary = "torch.distributed.algorithms.ddp_comm_hooks."
    modules = {getattr(hook, "__module__", "") for hook, _ in ddp._comm_hooks}
    return bool(modules - {f"{ordinary}default_hooks", f"{ordinary}powerSGD_hook"})


def around_joining(
    context: Callable[[list[Any], torch.device], contextlib.AbstractContextManager[Any]],
) -> None:
    """Hold a context, given the joinables, while a rank in torch's `Join` waits for the others.

    It gives a function, which makes each call that waits. It begins with the first count of busy
    ranks, since a `with` that has begun has its `__exit__` already.
    """
    count_busy = Join._get_num_nonjoined_procs

    def count(join: Join) -> Any:
        if join._throw_on_early_termination:  # Then no rank takes a step without the others.
            return count_busy(join)
        if "_ascwfbp" not in (held := vars(join)):
            stack = contextlib.ExitStack()
            run = stack.enter_context(context(join._joinables, join._device))
            held["_ascwfbp"] = stack, run
            for hook in join._join_hooks:
                stack.callback(vars(hook).pop, "main_hook")
                vars(hook)["main_hook"] = functools.partial(run, hook.main_hook)
        stack, run = held["_ascwfbp"]
        if not (busy := run(functools.partial(count_busy, join))):
            del held["_ascwfbp"]
            stack.close()
        return busy

    Join._get_num_nonjoined_procs = count


def is_in_ddp_forward() -> bool:
    return DistributedDataParallel._active_ddp_module is not None


def zero_all(tensors: list[torch.Tensor]) -> None:
    if tensors:
        torch._foreach_zero_(tensors)


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def scale_all(tensors: list[torch.Tensor], factor: torch.Tensor) -> None:
    for device in {tensor.device for tensor in tensors}:
        torch._foreach_mul_([t for t in tensors if t.device == device], factor.to(device))


def storage_users(tensor: torch.Tensor) -> int:
    """How many tensors share this one's memory, plus a constant."""
    storage = tensor.untyped_storage()  # Some releases count this object only while it is held.
    return int(torch._C._storage_Use_Count(storage._cdata))


def other_users(tensor: torch.Tensor) -> int:
    """How many other tensors share this one's memory."""
    return storage_users(tensor) - 2  # The tensor, and the storage object that was asked.


CAN_REFUSE_READS = hasattr(torch._C, "_set_storage_access_error_msg")  # Builds for CUDA can.


def unreadable(tensor: torch.Tensor, message: str) -> torch.Tensor:
    """One of the same form with no memory. Using its values raises the message, from C++ too."""
    blank = tensor.detach()
    torch._C._set_storage_access_error_msg(blank, message)
    return blank


def backward_id() -> int:
    """Identifies the running backward pass. A nested pass has its own number."""
    return int(torch._C._current_graph_task_id())


def hook_each_backward(hooks_for: Callable[[Any], list[RemovableHandle]]) -> None:
    """From now on `hooks_for(roots)` may hook the graph of each pass, for as long as it runs."""
    original = vars(torch.autograd)["_engine_run_backward"]

    @never_compiled
    def run(roots: Any, *args: Any, **kwargs: Any) -> Any:
        hooks = hooks_for(roots) if kwargs.get("accumulate_grad") else []
        try:
            return original(roots, *args, **kwargs)
        finally:
            for hook in hooks:
                hook.remove()

    vars(torch.autograd)["_engine_run_backward"] = run


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def enclosing_node() -> Any:
    """In an `after_backward` callback, the node that started this pass, if the pass is nested."""
    return torch._C._current_autograd_node()


def note_step(optimizer: Any) -> None:
    """Tell the LR schedulers that watch this optimizer that it has stepped."""
    optimizer._opt_called = True


_our_step_hooks: set[int] = set()


def before_every_step(hook: Callable[..., None]) -> None:
    """Of any optimizer. The hook reads no gradient of an `Optimizer`'s, so it counts as none."""
    _our_step_hooks.add(torch_optimizer.register_optimizer_step_pre_hook(hook).id)


def has_step_hooks(optimizer: Any) -> bool:
    return bool(
        vars(optimizer).get("_optimizer_step_pre_hooks")
        or vars(optimizer).get("_optimizer_step_post_hooks")
        or torch_optimizer._global_optimizer_pre_hooks.keys() - _our_step_hooks
        or torch_optimizer._global_optimizer_post_hooks
    )


def with_step_hooks(step: F) -> F:
    return torch.optim.Optimizer.profile_hook_step(step)  # type: ignore[return-value]


def without_step_hooks(optimizer: Any) -> Callable[[], Any]:
    """Take an optimizer's hooks away, and return its bare `step`."""
    optimizer._optimizer_step_pre_hooks = OrderedDict()
    optimizer._optimizer_step_post_hooks = OrderedDict()
    step = type(optimizer).step
    return functools.partial(step.__wrapped__ if hasattr(step, "hooked") else step, optimizer)


def hook_before_forward(modules: list[torch.nn.Module], hook: Any) -> Callable[[], None]:
    """Run a hook ahead of any others. Returns its remover. A third of the public way's cost."""
    key, tables = id(hook), [module._forward_pre_hooks for module in modules]
    for table in tables:
        table[key] = hook
        table.move_to_end(key, last=False)  # type: ignore[attr-defined]

    def remove() -> None:
        for table in tables:
            table.pop(key, None)

    return remove


def without_subclasses() -> contextlib.AbstractContextManager[None]:
    """Inside, tensor subclasses do not intercept operations."""
    return torch._C.DisableTorchFunctionSubclass()


@contextlib.contextmanager
def plain_execution() -> Iterator[None]:
    """Leave the modes that a forward may be in: autocast, inference, dispatch and device."""
    with (
        _outside_transforms(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch._C._DisableAutocast(),
        torch._C.DisableTorchFunction(),
        _disable_current_modes(),
    ):
        yield


@contextlib.contextmanager
def _outside_transforms() -> Iterator[None]:
    """Those of `torch.func`, and `torch.jit.trace`."""
    functorch, trace, layers = torch._C._functorch, torch._C._get_tracing_state(), []
    set_trace = vars(torch._C)["_set_tracing_state"]
    try:
        set_trace(None)
        while functorch.peek_interpreter_stack() is not None:
            layers.append(functorch.pop_dynamic_layer_stack())
        yield
    finally:
        while layers:
            functorch.push_dynamic_layer_stack(layers.pop())
        set_trace(trace)


def outside_compiler(function: F) -> F:
    """`torch.compiler.disable`, without loading the compiler until the first call."""
    return torch._disable_dynamo(function)  # type: ignore[attr-defined,return-value]


def never_compiled(function: F) -> F:
    """Compiled code may call it, and it is not traced. What it calls still may be."""
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "skip_code"):
        frames.skip_code(function.__code__)
    else:
        skip, usual = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, usual))
    return function


def break_graph() -> None:
    """End the graph that Dynamo is tracing, if any, unless the script has forbidden that."""
    if torch.compiler.is_dynamo_compiling() and _may_break_graph():
        torch._dynamo.graph_break()


def _may_break_graph() -> bool:
    tracing = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    return not (tracing.one_graph or getattr(tracing, "error_on_graph_break", False))


vars(_may_break_graph)["_dynamo_marked_constant"] = True  # Dynamo calls it, and traces nothing.
never_compiled(break_graph)


def allow_graphs(count: int) -> None:
    """Let Dynamo compile one function so often. Past its limit it runs the function eagerly."""
    for name in ("cache_size_limit", "accumulated_cache_size_limit"):
        setattr(torch._dynamo.config, name, max(getattr(torch._dynamo.config, name), count))


def compiled_inside(module: object) -> torch.nn.Module | None:
    """The module that this one compiles, if it is a result of `torch.compile`."""
    return vars(module).get("_modules", {}).get("_orig_mod")  # type: ignore[no-any-return]


def is_compiled_in_place(module: torch.nn.Module) -> bool:
    return module._compiled_call_impl is not None


def compiled_class() -> type:
    return torch._dynamo.OptimizedModule


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def spawn_index() -> int | None:
    """The number that `torch.multiprocessing.spawn` gave this process, if it started it."""
    process = vars(multiprocessing.current_process())
    return int(process["_args"][1]) if process.get("_target") is _wrap else None


def gloo_group(store: dist.Store, rank: int, size: int, address: str, timeout: timedelta) -> Any:
    """A Gloo group with one worker, so that its operations run in the order given."""
    backend: Any = dist.ProcessGroupGloo
    options = backend._Options()
    options._timeout = timeout
    options._threads = 1
    options._devices = [backend.create_device(hostname=address)]
    return backend(store, rank, size, options)


def nccl_group(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    backend: Any = dist.ProcessGroupNCCL
    options = backend.Options()
    options._timeout = timeout
    options.is_high_priority_stream = True
    return backend(store, rank, size, options)


def end_nccl_group(group: Any, abort: bool) -> None:
    """Free the communicator, at once or when its operations have ended. Either may block."""
    (group.abort if abort else getattr(group, "shutdown", None) or group._shutdown)()


def reduce_scatter(group: Any, part: torch.Tensor, whole: torch.Tensor) -> Any:
    start = getattr(group, "reduce_scatter_single", None) or group._reduce_scatter_base
    return start(part, whole, dist.ReduceScatterOptions())


def all_gather(group: Any, whole: torch.Tensor, part: torch.Tensor) -> Any:
    start = getattr(group, "all_gather_single", None) or group._allgather_base
    return start(whole, part, dist.distributed_c10d.AllgatherOptions())


def launches(backend: str) -> int:
    """How many collectives the groups of torch.distributed have started on such a backend."""
    total = 0
    for group in list(dist.distributed_c10d._world.pg_map):
        with contextlib.suppress(RuntimeError):  # It has none for GPUs, or one that keeps no count.
            found = group._get_backend(torch.device("cuda"))
            total += found._get_sequence_number_for_group() if backend in found.name() else 0
    return total
