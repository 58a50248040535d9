import contextlib
import os

import pytest
import torch

import ddpfix
from ddpfix.simulator import why_unavailable

torch.set_num_threads(1)
if torch.cuda.device_count() == 1:  # the simulator needs the real one hidden
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def has_real_gpus(count):
    return torch.cuda.device_count() >= count


def gpus(count=2):
    """A block with `count` GPUs or more: real ones where the machine has them, else simulated ones."""
    if has_real_gpus(count):
        return contextlib.nullcontext()
    if reason := why_unavailable():
        pytest.skip(reason)
    return ddpfix.simulate(gpus=count)


@pytest.fixture
def two_gpus():
    with gpus(2):
        yield


def pytest_report_header():
    if has_real_gpus(2):
        return f"multi-GPU tests: {torch.cuda.device_count()} real GPUs and NCCL, torch {torch.__version__}"
    return f"multi-GPU tests: SIMULATED GPUs and gloo, torch {torch.__version__}"


# Once it sees CUDA, transformers looks for kernels on the Hub.
os.environ.setdefault("HF_HUB_OFFLINE", "1")
os.environ.setdefault("USE_HUB_KERNELS", "NO")
