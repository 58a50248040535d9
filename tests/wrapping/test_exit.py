"""A script ends as quietly with `prepare` as without."""

import os
import subprocess
import sys

import pytest

from ..conftest import gpus
from ..ranks import LOOPBACK, LOOPBACK_INTERFACE, free_port

# While `sys` refers to `__main__`, as it does once dill is imported, Python clears the globals of every
# module before it frees the script's objects.
SCRIPT = """
import atexit, copy, os, sys, torch, ddpfix
from torch import nn

sys.main_module, sys.kept = sys.modules["__main__"], dict(sys.modules)
device, wrapper = sys.argv[1:]
torch.manual_seed(0)  # else `average` differs between ranks, which is a fault of its own
if device == "cuda" and torch.cuda.device_count() < 2:
    simulation = ddpfix.simulate(gpus=2)
    simulation.__enter__()
    atexit.register(simulation.__exit__, None, None, None)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)
        self.encode = lambda x: self.layer(x)

    def forward(self, x):
        return self.encode(x)

class Counted(nn.Linear):
    alive = 1

    def describe(self):
        return self.weight is not None

    def __del__(self, write=os.write):
        type(self).alive -= 1
        write(1, b"model %d %d\\n" % (self.describe(), hasattr(self, "missing")))

class Trainer:
    def __del__(self, write=os.write):
        model = self.model
        is_odd = isinstance(model, int) or hasattr(model, "missing")
        write(1, b"trainer %d %d\\n" % (model.describe(), is_odd))

trainer = Trainer()
trainer.model = ddpfix.prepare(Counted(2, 2).to(device))
model = ddpfix.prepare(Net().to(device))
small = ddpfix.prepare(nn.Linear(2, 2).to(device))
average, inner = copy.deepcopy(small), small.module
called = nn.DataParallel(model) if wrapper == "DataParallel" else model
x = torch.ones(4, 2, device=device)
trainer.model(small(called(x))).sum().backward()
without_backward = small(called(x))
atexit.register(lambda: print("atexit", len(small.module.state_dict()), flush=True))
"""


def start(device="cpu", wrapper="none", **environment):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    return subprocess.Popen(
        [sys.executable, "-c", SCRIPT, device, wrapper],
        env=os.environ | hidden | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def assert_quiet(*processes):
    try:
        for process in processes:
            printed, errors = process.communicate(timeout=120)
            assert (process.returncode, "Traceback" in errors, "Exception" in errors) == (0, False, False), (
                errors
            )
            assert set(printed.splitlines()) >= {"atexit 2", "model 1 0", "trainer 1 0"}
    finally:
        for process in processes:
            process.kill()


def test_on_the_cpu():
    assert_quiet(start())


@pytest.mark.parametrize("wrapper", ["none", "DataParallel"])
def test_on_replicas(wrapper):
    gpus(2)  # skips the test where there are none, real or simulated
    assert_quiet(start("cuda", wrapper))


def test_on_ranks():
    shared = {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    shared["GLOO_SOCKET_IFNAME"] = LOOPBACK_INTERFACE
    assert_quiet(*(start(RANK=rank, LOCAL_RANK=rank, **shared) for rank in "01"))


@pytest.mark.long
def test_a_rank_that_warns_after_the_stores_host_has_finished():
    script = """
import time, torch.distributed as dist
from ddpfix.reporting.warning import warn
dist.init_process_group("gloo")
dist.barrier()
time.sleep(2.5 * dist.get_rank())
warn("the same on both")
"""
    shared = {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    shared |= {"GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE, **os.environ}
    command = [sys.executable, "-c", script]
    processes = [
        subprocess.Popen(command, env=shared | {"RANK": rank}, stderr=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    errors = "".join(process.communicate(timeout=120)[1] for process in processes)
    assert (errors.count("UserWarning"), "Exception" in errors) == (1, False), errors
