"""Host 1's rank dies after connecting once, while host 0's connects again. Then it dies at once."""

import os
import socket
import sys
import time

restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
doomed = socket.gethostname() == "host1"
if doomed and restarts == 1:
    sys.exit(1)

import averaging  # noqa: E402

import ascwfbp  # noqa: E402

ascwfbp.broadcast_parameters(averaging.layers(), timeout=60)
if doomed and restarts == 0:
    time.sleep(0.5)
    os._exit(1)
averaging.main()
