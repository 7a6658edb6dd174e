"""Usage: exiting.py raises|ends. An exit handler that is older than ascwfbp saves the state."""

import atexit
import sys
import time
from pathlib import Path

raises = sys.argv[1] == "raises"


@atexit.register
def save():
    time.sleep(raises * (SHUTDOWN_SECONDS + 1))
    optimizer.consolidate_state_dict()
    Path(f"saved.{rank}").write_text(str(len(optimizer.state_dict()["state"])))
    while len(list(Path().glob("saved.*"))) < 2:  # Or the launcher would end the slower rank.
        time.sleep(0.1)
    time.sleep(0.2)


import averaging  # noqa: E402

from ascwfbp.lanes.cleanup import SHUTDOWN_SECONDS  # noqa: E402

job, (model, plain) = averaging.Job(), averaging.model_and_optimizer()
optimizer, rank = job.wrap(plain, model, shard=not raises), job.rank
averaging.train(job, model, optimizer, steps=range(3))
if raises:
    raise ValueError("a bug in the script's own evaluation")
