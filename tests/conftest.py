import contextlib
import os
from unittest import mock

import pytest
import torch

import ddpfix
from ddpfix.simulator import why_unavailable
from ddpfix.simulator.machine import machine

torch.set_num_threads(1)
machines_gpu_count = torch.cuda.device_count  # also inside `gpus`


def has_real_gpus(count):
    return machines_gpu_count() >= count


def gpus(count=2):
    """A block with exactly `count` GPUs: real ones where the machine has that many, else simulated ones."""
    if has_real_gpus(count):
        return _first_gpus(count)
    if reason := why_unavailable():
        pytest.skip(f"needs {count} GPUs" if has_real_gpus(1) else reason)
    return ddpfix.simulate(gpus=count)


@contextlib.contextmanager
def _first_gpus(count):
    """Without TF32, which cuDNN uses by default and which the tests' tolerances do not allow for."""
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        with mock.patch.object(torch.cuda, "device_count", lambda: count):
            yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


def is_simulated():
    return bool(machine.gpus)


@pytest.fixture
def two_gpus():
    with gpus(2):
        yield


def pytest_addoption(parser):
    parser.addoption(
        "--real-gpus", action="store_true", help="use a lone GPU, for the tests that need no more"
    )


def pytest_configure(config):
    if machines_gpu_count() == 1 and not config.getoption("--real-gpus"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the simulator needs the real one hidden


def pytest_collection_modifyitems(config, items):
    if machines_gpu_count() == 1 and config.getoption("--real-gpus"):
        config.hook.pytest_deselected(
            items=[each for each in items if not each.get_closest_marker("one_gpu")]
        )
        items[:] = [each for each in items if each.get_closest_marker("one_gpu")]


def pytest_report_header():
    count, kind = machines_gpu_count(), "SIMULATED" if is_simulated() else "real"
    if count == 0:
        what = "SIMULATED GPUs and gloo. This proves nothing about CUDA"
    elif count == 1:
        what = f"one {kind} GPU, which replicas and ranks share. Tests that need two are left out"
    else:
        what = f"{count} {kind} GPUs and NCCL. Tests that need more are skipped"
    return f"GPU tests: {what} (torch {torch.__version__})"


# Once it sees CUDA, transformers looks for kernels on the Hub.
os.environ.setdefault("HF_HUB_OFFLINE", "1")
os.environ.setdefault("USE_HUB_KERNELS", "NO")
