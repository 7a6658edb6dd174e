"""`ascwfbp.DistributedDataParallel` in real ranks."""

import pytest
from launching import again, launches, under
from ranks import ddp
from ranks.jobs import cases_of

launched = launches("ddp", under("torchrun", 2), again("torchrun", 3))


@pytest.mark.parametrize("case", cases_of(ddp))
def test_wrapper(launched, case):
    launched.check(case)
