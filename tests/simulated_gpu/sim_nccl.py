"""ProcessGroupNCCL as its source describes it, with its worst habits, over real Gloo."""

import contextlib
import ctypes
import os
import queue
import threading
import time
import uuid
from types import SimpleNamespace

import sim_cuda
import sim_streams as streams
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

SUCCESS, COMM_ERROR = 0, 2
launches = []  # Of all groups in this process. Every rank must have the same list.
groups = []
Gloo = dist.ProcessGroupGloo


def take_record():
    """What has happened since the last call."""
    record = {"launches": launches[:], "problems": streams.problems[:], "gpus": [*streams.touched]}
    launches.clear()
    streams.problems.clear()
    return record


class Work:
    def __init__(self, group, tensors):
        self.group, self.tensors = group, tensors
        self.clock, self.result = dict(group.stream.clock), torch.futures.Future()

    def get_future_result(self):
        """Seeing it done is seeing the kernel end."""

        def done():
            if ended := self.result.done():
                streams.merge(streams.finished, self.clock)
            return ended

        return SimpleNamespace(done=done, value=self.result.value)

    def is_completed(self):
        return self.get_future_result().done()

    def wait(self):
        if self.result.done() and self.result.value() == COMM_ERROR:
            streams.fail("wait() on a failed operation aborts one group alone, which may block")
        while self in self.group.stream.running:  # Here kernels run at once, so the host stands in.
            time.sleep(0.001)
        streams.merge(streams.current_stream(self.group.stream.device).clock, self.clock)
        self.tensors = None


class Nccl:
    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        self.rank, self.size = (lambda: rank), (lambda: size)
        self.name = store.compare_set("name", "", uuid.uuid4().hex[:6]).decode()
        self.aborted, self.connected, self.builder = False, set(), threading.current_thread()
        self.kills = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") != "0"
        self.stream, self.queue = streams.Stream(), queue.SimpleQueue()
        self.ending = threading.Lock()
        place = f"{os.environ.get('NCCL_HOSTID')} {self.stream.device}"
        if store.add(f"ranks on {place}", 1) > 1:
            raise dist.DistBackendError("Duplicate GPU detected")
        settings = Gloo._Options()
        settings._devices, settings._timeout = [Gloo.create_device("127.0.0.1")], options._timeout
        self.gloo = Gloo(store, rank, size, settings)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.gloo))  # Dropping a busy one blocks.
        groups.append(self)
        threading.Thread(target=self._serve, daemon=True).start()

    def allreduce(self, tensors):
        return self._launch("allreduce", *tensors * 2, lambda out, _: self.gloo.allreduce([out]))

    def broadcast(self, tensor, root):
        return self._launch("bcast", tensor, tensor, lambda out, _: self.gloo.broadcast(out, root))

    def _reduce_scatter_base(self, part, whole, options):
        def run(out, given):
            self.gloo.allreduce([given]).wait()
            out.copy_(given.view(self.size(), len(out))[self.rank()])

        return self._launch("reduce_scatter", part, whole, run)

    def _allgather_base(self, whole, part, options):
        def run(out, given):
            return self.gloo.allgather([list(out.view(self.size(), len(given)))], [given])

        return self._launch("all_gather", whole, part, run)

    def alltoall_base(self, incoming, outgoing, received, sent, options):
        def run(out, given):
            return self.gloo.alltoall_base(out, given, received, sent, options)

        return self._launch("all_to_all", incoming, outgoing, run)

    def abort(self):
        """Its kernels end with garbage and no error. It returns when no group's is stuck."""
        self.aborted = True
        for work in list(self.stream.running):
            self._end(work, float("nan"))
        streams.synchronize(self.stream.device)

    def shutdown(self):
        self.stream.synchronize()

    def _launch(self, kind, target, source, run):
        if {target.device, source.device} != {self.stream.device}:
            streams.fail(f"{kind} got tensors on {target.device} and {source.device}")
        if kind not in self.connected and threading.current_thread() is not self.builder:
            streams.fail(f"{kind} connects at its first use, which blocks the host")
        self.connected.add(kind)
        launches.append(f"{self.name} {kind} {'' if kind == 'all_to_all' else source.numel()}")
        self.stream.wait_stream(streams.current_stream(self.stream.device))
        self.stream.tick()
        for tensor, writes in ((source, False), (target, True)):
            tensor.untyped_storage().block.recorded.add(self.stream)
            sim_cuda.use(tensor, self.stream, writes, kind)
        work = Work(self, (source, target))
        work.target = sim_cuda.on_cpu(target)
        self.stream.running.add(work)
        self.queue.put((work, run, work.target.clone(), sim_cuda.on_cpu(source).clone()))
        return work

    def _serve(self):
        while True:
            work, run, out, given = self.queue.get()
            try:
                if (sent := run(out, given)) is not None:
                    sent.wait()
                self._end(work, out)
            except RuntimeError:
                if self.kills:
                    os._exit(134)
                with self.ending:  # The kernel stays stuck.
                    if not work.result.done():
                        work.result.set_result(COMM_ERROR)

    def _end(self, work, values):
        with self.ending:
            if work in self.stream.running:
                with contextlib.suppress(RuntimeError):  # An integer cannot be NaN.
                    work.target[...] = values
                self.stream.running.discard(work)
                if not work.result.done():
                    work.result.set_result(SUCCESS)


def _staging(name):
    """Gloo copies CUDA tensors through the host."""
    real = getattr(Gloo, name)
    setattr(Gloo, name, lambda *a: real(*tree_map_only(torch.Tensor, sim_cuda.on_cpu, a)))


class Ddp(torch.nn.Module):
    """torch's own times itself with CUDA events from C++."""

    parameters_to_ignore, process_group = (), None

    def __init__(self, module, **options):
        super().__init__()
        self.module, self.forward = module, module.forward
        for parameter in module.parameters():
            parameter.register_post_accumulate_grad_hook(lambda p: dist.all_reduce(p.grad))


def install():
    dist.ProcessGroupNCCL = Nccl
    torch.cuda.nccl.version = lambda: tuple(map(int, os.environ["SIMULATED_NCCL"].split(".")))
    torch.nn.parallel.DistributedDataParallel = Ddp
    for name in ("allreduce", "alltoall_base"):
        _staging(name)
    # The script's own groups are Gloo's, but take their place in NCCL's order.
    start = dist.init_process_group

    def init_process_group(backend, **options):
        Gloo.name = lambda self: "nccl" if "nccl" in backend else "gloo"
        start("gloo", **options)

    dist.init_process_group = init_process_group
    sim_cuda.Gpu.on_collective = staticmethod(launches.append)
