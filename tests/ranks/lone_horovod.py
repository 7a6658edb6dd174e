"""Under mpirun, with a Horovod that does not use MPI, and so finds one rank."""

import averaging
import horovod.torch as hvd
import pytest

import ascwfbp

job, (model, plain) = averaging.Job(), averaging.model_and_optimizer()
optimizer = job.wrap(plain, model)
averaging.check(job, model, optimizer)  # Importing it does no harm.
hvd.init()
assert hvd.size() == 1
for call in (lambda: averaging.train(job, model, optimizer), averaging.main, ascwfbp.size):
    with pytest.raises(RuntimeError, match=r"hvd\.size\(\) is 1.*Launch with horovodrun"):
        call()
