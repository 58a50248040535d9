"""Processes for the frameworks, which keep global state and so need fresh ones for each test."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import torch

import ddpfix

from ..conftest import gpus, has_real_gpus
from ..ranks import LOOPBACK_INTERFACE, run_ranks

ROOT = Path(__file__).parents[2]
NO_LAUNCHER = dict.fromkeys(
    ["RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID"]
)
_SLOW_IMPORTS = [
    *("torch", "torch._dynamo", "cloudpickle", "numpy", "pytest", "ddpfix.api"),
    *("accelerate", "lightning", "peft", "pytorch_pretrained_bert", "transformers.trainer"),
    "transformers.models.bert.modeling_bert",
]

# These imports take ten times as long as a test. They may start CUDA, which a fork does not survive.
if not has_real_gpus(1):
    multiprocessing.set_forkserver_preload(_SLOW_IMPORTS)


def on_ranks(function, *args, **kwargs):
    """What `function(*args, **kwargs)` returns on each of two ranks that have a GPU each."""
    with gpus(2):  # skips where there are none
        return run_ranks(lambda rank: function(*args, **kwargs), on_gpus=True, limit=200)


def in_one_process(function, *args, gpu_count=2, **kwargs):
    """What it returns in a list of one, from a process that no launcher started."""

    def run(rank):
        with contextlib.nullcontext() if torch.cuda.is_available() else ddpfix.simulate(gpu_count):
            return function(*args, **kwargs)

    with gpus(gpu_count):
        visible = ",".join(map(str, range(gpu_count)))
    visible = visible if has_real_gpus(gpu_count) else ""
    return run_ranks(run, ranks=1, env={**NO_LAUNCHER, "CUDA_VISIBLE_DEVICES": visible}, limit=200)


def python(*arguments, env=None, limit=280):
    """(status, output) of a Python command. If it hangs, it is ended with all that it started."""
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE, "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env={**environment, **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=limit)
        except BaseException:
            os.killpg(process.pid, signal.SIGTERM)  # torchrun passes this on to its ranks
            raise
    return process.returncode, output
