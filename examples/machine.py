"""Gives an example its GPUs: real ones where there are enough, else simulated ones."""

import atexit
import contextlib
import os
import sys
import uuid

import torch

import ddpfix


def use_gpus(count, *, one_process_each=False):
    """It may start the script again, so call it first."""
    if "DDPFIX_VERIFY_FOLDER" in os.environ:  # `ddpfix verify` chooses the GPUs of each of its runs
        return
    if torch.cuda.is_available() and torch.cuda.device_count() < count:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the simulator needs real GPUs hidden
        _start_again()
    if one_process_each and "LOCAL_RANK" not in os.environ:
        if sys.platform == "linux":
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        _start_again(
            *("-m", "torch.distributed.run", f"--nproc-per-node={count}", "--local-addr=127.0.0.1"),
            *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=1"),
            f"--rdzv-id={uuid.uuid4()}",
        )
    if not torch.cuda.is_available():
        _simulate(int(os.environ.get("LOCAL_WORLD_SIZE", count)))
    name = torch.cuda.get_device_name(0)
    kind = (
        "SIMULATED GPUs, which compute on the CPU" if "simulated" in name.lower() else f"real GPUs ({name})"
    )
    say(f"Running on {torch.cuda.device_count()} {kind}.")


def say(*values):
    """Print once, however many ranks there are."""
    if os.environ.get("RANK", "0") == "0":
        print(*values, flush=True)


def _start_again(*options):
    os.execv(sys.executable, [sys.executable, *options, *sys.argv])


def _simulate(count):
    until_exit = contextlib.ExitStack()
    try:
        until_exit.enter_context(ddpfix.simulate(gpus=count))
    except RuntimeError as error:
        sys.exit(f"This example needs {count} GPUs, or the simulator. {error}")
    atexit.register(until_exit.close)
