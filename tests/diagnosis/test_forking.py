"""Notebook launchers fork after `prepare`, so it has to leave the process able to, or say that it did not."""

import os
import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import ddpfix

from ..device_thread import add_device, needs_device_thread
from ..ranks import run_ranks

NO_LAUNCHER = dict.fromkeys(["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"])


def alone(function, **settings):
    return run_ranks(lambda rank: function(), ranks=1, env=NO_LAUNCHER, **settings)[0]


def trains_after_fork(function):
    if (child := os.fork()) == 0:
        try:
            function().sum().backward()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def test_prepare_and_calls_on_the_cpu_leave_the_driver_alone():
    def run():
        asked, count = [], torch._C._cuda_getDeviceCount
        torch._C._cuda_getDeviceCount = lambda: asked.append(True) or count()
        model = ddpfix.prepare(nn.Sequential(nn.Linear(4, 4), nn.Dropout()))
        with pytest.warns(UserWarning, match="idle-gpus"):
            model(torch.randn(2, 4))
        with torch.no_grad():
            model.eval()(torch.randn(2, 4))
        ddpfix.report(model)
        ddpfix.diagnose(nn.Linear(4, 4))
        return asked, torch.cuda.is_initialized()

    assert alone(run, on_gpus=2) == ([], False)


def prepared_with(example):
    return ddpfix.prepare(nn.Linear(4, 4), example=example)


@needs_device_thread
@pytest.mark.parametrize(
    ("has_device", "has_example", "can_train"),
    [(True, True, False), (True, False, True), (False, True, True)],
)
def test_a_fork_warns_if_an_example_has_spoiled_it(has_device, has_example, can_train):
    def run():
        if has_device:
            add_device()
        x = torch.randn(2, 4)
        with warnings.catch_warnings(record=True) as caught:
            model = prepared_with(x if has_example else None)
            list(DataLoader(x, num_workers=1, multiprocessing_context="fork"))
            before_launch = [str(each.message) for each in caught]
            results = {trains_after_fork(lambda: model(x)) for _ in range(2)}
            results_of_remedy = trains_after_fork(lambda: prepared_with(x)(x))
        return results | {results_of_remedy}, before_launch, [str(each.message) for each in caught]

    results, before_launch, caught = alone(run)
    assert results == {can_train}
    assert not any("ddpfix" in each for each in before_launch)
    ours = [each for each in caught if each.startswith("ddpfix: fork-after-example")]
    assert ["return ddpfix.prepare(" in each for each in ours] == [True] * (not can_train)
