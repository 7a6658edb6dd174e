"""Usage: fingerprint.py TRANSPORT. Writes a digest of the weights after a jittery, pinned run."""

import hashlib
import random
import sys
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from ranks.jobs import Job, layers, loss, sgd, train


def jittery(model, rank, step):
    time.sleep(random.random() / 100)
    return loss(model[(rank + step) % 3 :], rank, step)


job = Job(transport=sys.argv[1])
torch.manual_seed(0)
model = layers(6)
train(job, model, job.wrap(sgd(model.parameters()), model), jittery, range(30))
weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
Path(f"digest.{job.rank}").write_text(hashlib.sha256(weights.tobytes()).hexdigest())
