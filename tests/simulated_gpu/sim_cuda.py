"""Tensors that are on a GPU by name, over the CPU's memory."""

import contextlib
import ctypes
import os
import threading
import weakref
from types import SimpleNamespace

import sim_streams as streams
import torch
from torch._subclasses import fake_tensor
from torch.utils import _python_dispatch
from torch.utils._pytree import tree_leaves, tree_map_only

GPUS = int(os.environ["SIMULATED_GPUS"])
aten, FAKE = torch.ops.aten, torch._C._TorchDispatchModeKey.FAKE
COPIES = (aten.copy_, aten._to_copy, aten._foreach_copy_)
TAKE_CPU_INDICES = (aten.index, aten.index_put_, aten._index_put_impl_)
READ_ON_HOST = (aten._local_scalar_dense, aten.nonzero, aten.equal, aten.allclose)


def on_cpu(tensor):
    if not tensor.is_cuda:
        return tensor
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    storage = tensor.untyped_storage().memory
    return alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def on_gpu(tensor, stream, storage=None):
    if storage is None:
        memory = tensor.untyped_storage()
        storage = torch._C._construct_storage_from_data_pointer(
            memory.data_ptr(), stream.device, memory.nbytes()
        )
        storage.memory, storage.block = memory, streams.Block(stream)
        weakref.finalize(storage, storage.block.free).atexit = False
    form = {"size": tensor.shape, "stride": tensor.stride(), "dtype": tensor.dtype}
    form["storage_offset"] = tensor.storage_offset()
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(form, storage)


def use(tensor, stream, writes, name):
    if tensor.is_cuda and tensor.numel():
        pairs = zip(tensor.shape, tensor.stride(), strict=True)
        length = 1 + sum((size - 1) * stride for size, stride in pairs)
        start, width = tensor.storage_offset(), tensor.element_size()
        block = tensor.untyped_storage().block
        block.use(start * width, (start + length) * width, stream, writes, name)


class Gpu(_python_dispatch.TorchDispatchMode):
    on_collective = None

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        places = {tensor.device for tensor in inputs if tensor.is_cuda}
        target = kwargs.get("device") or next(iter(places), torch.device("cpu"))
        if torch._C._get_dispatch_mode(FAKE) or any(map(fake_tensor.is_fake, inputs)):
            return op(*args, **kwargs)
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented
        renames = op.is_view or torch.Tag.inplace_view in op.tags
        if renames or not (places or target.type == "cuda"):
            return op(*args, **kwargs)
        kind, name = op.overloadpacket, str(op)
        from_cpu = [x for x in inputs if x.is_cpu and x.dim()]
        mixes = len(places) > 1 or (places and from_cpu and kind not in TAKE_CPU_INDICES)
        if mixes and kind not in COPIES:
            streams.fail(f"{name} mixes devices: {[str(x.device) for x in inputs]}")
        stream = streams.current_stream(target if target.type == "cuda" else places.pop())
        streams.touched.add(stream.device.index)
        if op.namespace == "c10d":
            self.on_collective(name)
        if target.type == "cuda" and "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        results = self._run(op, args, kwargs, inputs, stream, target.type == "cuda")
        crosses = kind in COPIES and (target.type == "cpu" or any(x.is_cpu for x in inputs))
        if (crosses and not kwargs.get("non_blocking")) or kind in READ_ON_HOST:
            streams.stop_host(stream)
        return results

    def _run(self, op, args, kwargs, inputs, stream, makes_cuda):
        stream.tick()
        arguments = op._schema.arguments
        given = {**{a.name: value for a, value in zip(arguments, args, strict=False)}, **kwargs}
        for argument in arguments:
            writes = bool(argument.alias_info and argument.alias_info.is_write)
            for value in tree_leaves(given.get(argument.name)):
                if isinstance(value, torch.Tensor) and "_like" not in str(op):
                    use(value, stream, writes, str(op))
        aliases = {id(tensor): on_cpu(tensor) for tensor in inputs}
        originals = {id(aliases[id(tensor)]): tensor for tensor in inputs}
        storages = [tensor.untyped_storage() for tensor in inputs if tensor.is_cuda]
        args, kwargs = tree_map_only(torch.Tensor, lambda x: aliases[id(x)], (args, kwargs))

        def place(result):
            if id(result) in originals or not makes_cuda:
                return originals.get(id(result), result)
            shared = (s for s in storages if s.memory is result.untyped_storage())
            if (storage := next(shared, None)) is not None:
                if op.overloadpacket is not aten._to_copy:
                    return on_gpu(result, stream, storage)
                result = result.clone()  # Recursing would keep the inputs alive in a cycle.
            result = on_gpu(result, stream)
            if "empty" not in str(op):
                use(result, stream, True, str(op))
            return result

        return tree_map_only(torch.Tensor, place, op(*args, **kwargs))


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return torch._C.Generator("cpu")


def enter():
    """On each thread."""
    torch._C._set_only_lift_cpu_tensors(True)
    torch._C._push_on_torch_dispatch_stack(Gpu())


def install(driver):
    torch._C._ensureCUDADeviceGuardSet()
    ctypes.c_byte.in_dll(driver, "gpus").value = 8  # As many as torch's stand-in guard claims.
    generators = [torch.Generator() for _ in range(GPUS)]
    replacements = {
        "_lazy_init": lambda: None,
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "is_current_stream_capturing": lambda: False,
        "device_count": lambda: GPUS,
        "current_device": lambda: streams.thread().index,
        "get_device_name": lambda device=None: "Simulated GPU",
        "get_device_properties": lambda d: SimpleNamespace(uuid=streams.resolve(d).index),
        "manual_seed_all": lambda seed: None,
        "default_generators": generators,
        "get_rng_state": lambda device: torch.get_rng_state(),
        "set_rng_state": lambda state, device: None,
        "set_sync_debug_mode": lambda mode: setattr(streams, "debugging_syncs", mode == "warn"),
        "stream": streams.StreamContext,
    }
    for name in ("set_device", "current_stream", "set_stream", "synchronize", "Stream", "Event"):
        replacements[name] = getattr(streams, name)
    vars(torch.cuda).update(replacements)
    torch.accelerator.current_accelerator = lambda check_available=False: None
    attention = aten._scaled_dot_product_attention_math  # Choosing a kernel would ask the driver.
    torch.nn.functional.scaled_dot_product_attention = lambda *a, **k: attention(*a, **k)[0]
    fake_tensor.init_gpu_context = lambda device: None
    torch.Generator = Generator
    torch.Tensor.record_stream = lambda x, stream: x.untyped_storage().block.recorded.add(stream)
    torch.UntypedStorage.clone = _cloning(torch.UntypedStorage.clone)
    _python_dispatch._disable_current_modes = contextlib.nullcontext  # A GPU cannot be left.
    threading.Thread._bootstrap_inner = _on_the_gpu(threading.Thread._bootstrap_inner)
    enter()


def _on_the_gpu(run):
    def run_and_leave(thread):
        enter()
        try:
            run(thread)
        finally:
            # Else C++ drops the mode after join() has returned. That takes the GIL, and aborts
            # the process if Python has begun to exit meanwhile.
            torch._C._pop_torch_dispatch_stack(None)

    return run_and_leave


def _cloning(clone):
    def on_either(storage):
        if storage.device.type != "cuda":
            return clone(storage)
        whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return whole.clone().untyped_storage()

    return on_either
