"""With this folder on PYTHONPATH, a CUDA build of torch has SIMULATED_GPUS GPUs and an NCCL.

Tensors say that they are on a GPU, autograd gives them its GPU thread, and our CUDA branches run.
The arithmetic is the CPU's and the traffic is Gloo's. The simulation knows the rules that CUDA and
NCCL document, and fails when we break one. It checks our logic, and proves nothing about a GPU.
"""

import ctypes
import os

driver = ctypes.CDLL(os.environ["SIMULATED_DRIVER"], ctypes.RTLD_GLOBAL)  # Before torch loads.

import sim_cuda  # noqa: E402
import sim_nccl  # noqa: E402

sim_cuda.install(driver)
sim_nccl.install()
