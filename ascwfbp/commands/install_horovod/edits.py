"""The edits that `install-horovod` makes to Horovod's source, as (file, old text, new text)."""

from __future__ import annotations

Edit = tuple[str, str, str]

_STANDARD = "set(CMAKE_CXX_STANDARD 14)"
_NO_DEBUG = 'set(CMAKE_CXX_FLAGS_RELWITHDEBINFO "-O2 -DNDEBUG")'  # It only slows the build.

WITHOUT_CUDA_ADVICE = (
    "ascwfbp.Optimizer and ascwfbp.broadcast_parameters take CUDA tensors without it. "
    "Give Horovod's own functions a copy, as in hvd.allreduce(tensor.cpu())."
)

_KERNELS = "horovod/common/ops/cuda/CMakeLists.txt"
WITH_CUDA = [
    # The toolkit that was chosen, and not another that is on PATH.
    ("cmake/build_utils.py", "in ['nvcc', cuda_nvcc]:", "in [cuda_nvcc]:"),
    # The kernels are listed once for each C++ ABI, and torch uses one.
    (_KERNELS, "_kernels cuda_kernels.cu)", "_kernels EXCLUDE_FROM_ALL cuda_kernels.cu)"),
    # Every driver has this name. The other comes with its development files.
    ("horovod/torch/cuda_util.cc", 'dlopen("libcuda.so"', 'dlopen("libcuda.so.1"'),
]

_UNSUPPORTED = "    if not hasattr(mpi_lib, function):\n"
_REFUSAL = (
    f"This Horovod was built for CPU tensors only. {WITHOUT_CUDA_ADVICE} "
    "Or install the CUDA toolkit and run `ascwfbp install-horovod` again."
)
# Horovod has no switch for this: it builds for CUDA whenever torch has CUDA and sees some nvcc.
WITHOUT_CUDA = [
    (
        "cmake/Modules/FindPytorch.cmake",
        'string(TOUPPER "${Pytorch_CUDA}" Pytorch_CUDA)',
        "set(Pytorch_CUDA FALSE)",
    ),
    ("CMakeLists.txt", "include(CheckLanguage)\n", "if(FALSE)\n"),
    ("CMakeLists.txt", "\nmacro(ADD_CUDA)", "endif()\n\nmacro(ADD_CUDA)"),
    (
        "horovod/torch/mpi_ops.py",
        _UNSUPPORTED,
        # Some functions exist for CUDA tensors even so, and would hang.
        f"    if tensor.is_cuda and not torch.version.hip:\n"
        f"        raise ValueError({_REFUSAL!r})\n{_UNSUPPORTED}",
    ),
]

# Without its extension, `horovod.torch` imports, and merely lacks `init` and the other names.
_NO_EXTENSION = """if not _MPI_LIB_AVAILABLE:
    def __getattr__(name):
        raise AttributeError(
            f"horovod.torch has no {name!r}, because its compiled extension is missing. "
            "Run `ascwfbp install-horovod`."
        )

"""
_LAST = "# Please run this function in a subprocess\n"
MESSAGES = [("horovod/torch/__init__.py", _LAST, _NO_EXTENSION + _LAST)]

_WAIT = """  void RemoveJoinTensor();

  void WaitForTensors(int milliseconds) {
    std::unique_lock<std::mutex> lock(mutex_);
    added_.wait_for(lock, std::chrono::milliseconds(milliseconds),
                    [this] { return !tensor_table_.empty(); });
  }

  std::condition_variable added_;
"""
_LOOP = "bool RunLoopOnce(HorovodGlobalState& state) {\n"
# A rank outside a process set cannot tell that its members have work, so sets rule out resting.
_RESTING_LOOP = f"""std::atomic<int> rest_milliseconds{{0}};

{_LOOP}  if (rest_milliseconds > 0 && state.process_set_table.Ids().size() == 1) {{
    state.process_set_table.Get(0).tensor_queue.WaitForTensors(rest_milliseconds);
  }}
"""
_SWITCH = """extern "C" {

void horovod_set_rest_milliseconds(int milliseconds) { rest_milliseconds = milliseconds; }
"""

# Horovod's ranks ask each other for work every millisecond, even when they have none. These edits
# add a switch, off by default, that lets a rank with an empty queue sleep until something is added.
REST = [
    (
        "horovod/common/tensor_queue.h",
        "#include <mutex>",
        "#include <condition_variable>\n#include <mutex>",
    ),
    ("horovod/common/tensor_queue.h", "  void RemoveJoinTensor();\n", _WAIT),
    (
        "horovod/common/tensor_queue.cc",
        "  tensor_table_.emplace(",
        "  added_.notify_one();\n  tensor_table_.emplace(",
    ),
    ("horovod/common/operations.cc", _LOOP, _RESTING_LOOP),
    ("horovod/common/operations.cc", 'extern "C" {\n', _SWITCH),
]


def edits(standard: int, cuda: bool) -> list[Edit]:
    """For a torch whose headers need this C++ standard. The bundled Gloo needs no more than 17."""
    build = [
        (name, _STANDARD, f"set(CMAKE_CXX_STANDARD {number})\n{_NO_DEBUG}")
        for name, number in (("CMakeLists.txt", 17), ("horovod/torch/CMakeLists.txt", standard))
    ]
    return build + (WITH_CUDA if cuda else WITHOUT_CUDA) + MESSAGES + REST
