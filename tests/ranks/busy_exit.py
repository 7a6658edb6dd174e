"""Each rank ends while its deputy is asking the store, as it does after an unfinished step."""

import time

import averaging

from ascwfbp.engine.voting import deputy

deputy.PERIOD_SECONDS = 0
deputy.Deputy._look_around = lambda self: self._store.check(["look"])
job, (model, plain) = averaging.Job(), averaging.model_and_optimizer()
optimizer = job.wrap(plain, model)
averaging.train(job, model, optimizer, steps=range(1))
time.sleep(job.rank == 0)  # Its store serves the others.
