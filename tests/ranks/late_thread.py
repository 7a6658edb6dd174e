"""A thread that is still leaving, in C++, when Python starts to exit. A lane's thread can be."""

import atexit
import ctypes
import os
import sys
import threading

go = threading.Event()
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
thread = threading.Thread(target=go.wait, daemon=True)
thread.start()
os.sched_setscheduler(thread.native_id, os.SCHED_IDLE, os.sched_param(0))


class AfterHandlers:
    def __del__(self):
        sys.setswitchinterval(0.2)
        go.set()
        thread.join()
        ctypes.PyDLL(None).usleep(50_000)  # Sleeps with the GIL held.


atexit.register(id, AfterHandlers())
