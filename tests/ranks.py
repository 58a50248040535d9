"""Runs a function on several real processes, with the environment that torchrun would give them.

    def train(rank):
        ...
        return model.state_dict()

    weights = run_ranks(train, ranks=2)           # what each rank returned; fails if one did not
    outcomes = launch(train, on_gpus=True)        # an Outcome for each rank, whatever happened

Closures and lambdas work. Tensors come back on the CPU. A hang is a failure, and no process stays.
"""

import contextlib
import faulthandler
import io
import multiprocessing.connection
import os
import pickle
import socket
import sys
import tempfile
import time
import traceback
import warnings
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import cloudpickle
import torch
import torch.distributed as dist

LOOPBACK = "127.0.0.1"
LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"

_processes = multiprocessing.get_context("forkserver")
# The first optimizer of a process imports torch._dynamo, which takes longer than most tests.
_processes.set_forkserver_preload(["torch", "torch._dynamo", "cloudpickle", "numpy", "pytest", "ddpfix.api"])


@dataclass
class Outcome:
    """How one rank ended."""

    value: object = None
    error: str | None = None  # "RuntimeError: the message", or how the process died or hung
    traceback: str = ""
    warnings: list[str] = field(default_factory=list)
    hung: bool = False


def run_ranks(function, *args, **settings):
    """What `function(rank, *args)` returned on each rank. Takes the settings of `launch`."""
    return [outcome.value for outcome in succeeded(launch(function, *args, **settings))]


def succeeded(outcomes):
    failures = [
        f"rank {rank}: {outcome.error}\n{outcome.traceback}"
        for rank, outcome in enumerate(outcomes)
        if outcome.error
    ]
    assert not failures, "\n".join(failures)
    return outcomes


def launch(
    function, *args, ranks=2, on_gpus=False, group=None, env=None, limit=90, may_hang=False, until_error=False
):
    """Call `function(rank, *args)` in `ranks` processes, and return an `Outcome` for each.

    on_gpus: run inside `tests.conftest.gpus(ranks)`, or on that number of GPUs. False hides real ones.
    group: True, or a timeout in seconds, calls `init_process_group` first (NCCL on GPUs, else gloo).
    env: changes to the environment, where None removes a variable.
    limit: seconds until the ranks are killed. That fails the test unless `may_hang`.
    until_error: kill the others once a rank has failed, since NCCL would let them wait. They count as hung.
    """
    on_gpus = ranks if on_gpus is True else on_gpus
    if on_gpus:
        from .conftest import gpus

        gpus(on_gpus)  # skips the test where there are none, real or simulated
    job = cloudpickle.dumps((function, args))
    with tempfile.TemporaryDirectory() as folder, _agent_store() as port:
        files = [Path(folder, str(rank)) for rank in range(ranks)]
        processes = []
        try:
            for rank, file in enumerate(files):
                environment = {**_environment(rank, ranks, port, on_gpus), **(env or {})}
                settings = (job, rank, ranks, on_gpus, group, environment, limit, file)
                process = _processes.Process(target=_run_rank, args=settings)
                process.start()
                processes.append(process)
            deadline = time.monotonic() + limit + 1
            while (left := deadline - time.monotonic()) > 0:
                running = [process.sentinel for process in processes if process.is_alive()]
                if until_error and any(process.exitcode for process in processes):
                    may_hang = True
                    break
                if not running:
                    break
                multiprocessing.connection.wait(running, left)
            outcomes = [_outcome(process, file) for process, file in zip(processes, files, strict=True)]
        finally:
            for process in processes:
                process.kill()
                process.join()
    if not may_hang and any(outcome.hung for outcome in outcomes):
        succeeded(outcomes)
    return outcomes


@contextlib.contextmanager
def own_warnings():
    """Records all of this rank's warnings. With a handler of its own, it leaves none to another rank."""
    caught = []
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda *fields: caught.append(warnings.WarningMessage(*fields))
        yield caught


def free_port():
    with socket.create_server((LOOPBACK, 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def _agent_store():
    """torchrun's agent hosts the store, so that no rank has to find a free port."""
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    # In torch 2.4 only the older server takes a socket that is bound already.
    server = {"master_listen_fd": listener.detach(), "use_libuv": torch.__version__ >= (2, 6)}
    store = dist.TCPStore(LOOPBACK, port, is_master=True, wait_for_workers=False, **server)
    yield store.port


def _environment(rank, ranks, port, on_gpus):
    return {
        **os.environ,
        **({} if on_gpus else {"CUDA_VISIBLE_DEVICES": ""}),
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "GROUP_RANK": "0",
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RUN_ID": "tests",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE,
        "NCCL_SOCKET_IFNAME": LOOPBACK_INTERFACE,
        "OMP_NUM_THREADS": "1",
    }


def _outcome(process, file):
    if file.exists():
        return pickle.loads(file.read_bytes())
    if process.is_alive():
        stacks = file.with_suffix(".stacks")
        return Outcome(error="hung", traceback=stacks.read_text() if stacks.exists() else "", hung=True)
    return Outcome(error=f"exited with status {process.exitcode}")


class _ToHost(cloudpickle.Pickler):
    def reducer_override(self, value):
        if isinstance(value, torch.Tensor) and (value.is_cuda or value.grad_fn is not None):
            return value.detach().cpu().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return super().reducer_override(value)


def _run_rank(job, rank, ranks, on_gpus, group, environment, limit, file):
    os.environ.clear()
    os.environ.update({name: value for name, value in environment.items() if value is not None})
    torch.set_num_threads(1)
    outcome, written = Outcome(), io.BytesIO()
    with contextlib.ExitStack() as stack:
        faulthandler.dump_traceback_later(
            limit * 0.9, file=stack.enter_context(file.with_suffix(".stacks").open("w"))
        )
        caught = stack.enter_context(own_warnings())
        try:
            if on_gpus:
                from .conftest import gpus

                stack.enter_context(gpus(on_gpus))
            if group:
                timeout = timedelta(seconds=limit if group is True else group)
                dist.init_process_group("nccl" if on_gpus else "gloo", timeout=timeout)
            function, args = pickle.loads(job)
            _ToHost(written).dump(function(rank, *args))
            outcome.value = _Pickled(written.getvalue())
        except BaseException as error:
            outcome.error, outcome.traceback = f"{type(error).__name__}: {error}", traceback.format_exc()
        outcome.warnings = [str(warning.message) for warning in caught]
        file.with_suffix(".part").write_bytes(pickle.dumps(outcome))
        file.with_suffix(".part").rename(file)
        sys.stdout.flush()
        sys.stderr.flush()
        if outcome.error:
            os._exit(1)  # tearing down a group with collectives in flight can block


@dataclass
class _Pickled:
    """A value that is pickled already, and that unpickles as itself."""

    data: bytes

    def __reduce__(self):
        return pickle.loads, (self.data,)
