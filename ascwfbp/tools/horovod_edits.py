"""The edits that `install-horovod` makes to Horovod's source, as (file, old text, new text)."""

_STANDARD = "set(CMAKE_CXX_STANDARD 14)"
_NEW_STANDARD = 'set(CMAKE_CXX_STANDARD 17)\nset(CMAKE_CXX_FLAGS_RELWITHDEBINFO "-O2 -DNDEBUG")'

# torch's headers need C++17. Debug information only slows the build.
BUILD = [
    ("CMakeLists.txt", _STANDARD, _NEW_STANDARD),
    ("horovod/torch/CMakeLists.txt", _STANDARD, _NEW_STANDARD),
]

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

EDITS = BUILD + REST
