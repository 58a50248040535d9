import os
import time
import warnings

import pytest
import torch
import torch.distributed as dist

from .ranks import launch, run_ranks


def test_ranks_share_a_group_and_return_tensors():
    def total(rank):
        value = torch.tensor(rank + 1.0)
        dist.all_reduce(value)
        return value

    assert run_ranks(total, ranks=3, group=True) == [6, 6, 6]


def test_errors_warnings_and_deaths_come_back():
    def misbehave(rank):
        warnings.warn("careful", stacklevel=1)
        if rank == 0:
            raise ValueError("no")
        os._exit(7)

    raised, died = launch(misbehave)
    assert (raised.error, raised.warnings) == ("ValueError: no", ["careful"])
    assert died.error == "exited with status 7"


def test_a_hang_is_a_failure():
    with pytest.raises(AssertionError, match="rank 0: hung"):
        launch(lambda rank: time.sleep(60), ranks=1, limit=0.5)
