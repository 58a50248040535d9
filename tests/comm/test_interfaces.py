"""Which address gloo listens on. The long test makes two network namespaces, joined only to each other."""

import contextlib
import os
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

import ddpfix
from ddpfix.comm import channel

from ..oracle import assert_same_weights
from ..ranks import LOOPBACK, launch, succeeded
from ..training import one_device, seeded, stack, train, warned

ADDRESSES = "192.0.2.1", "192.0.2.2"  # they exist only inside the namespaces
SCRIPT = """
import os, sys, warnings
from datetime import timedelta
import torch, torch.distributed as dist
import ddpfix
from tests.oracle import assert_same_weights
from tests.training import one_device, seeded, stack, train

warnings.filterwarnings("error", "ddpfix")
if sys.argv[1] == "own group":
    # This stands for a NCCL group, which has a variable of its own.
    os.environ["GLOO_SOCKET_IFNAME"] = "veth0"
    dist.init_process_group("gloo", timeout=timedelta(seconds=40))
    del os.environ["GLOO_SOCKET_IFNAME"]
rank = int(os.environ["RANK"])
assert_same_weights(train(ddpfix.prepare(seeded(stack, rank)), rank), one_device(seeded(stack), range(2)))
dist.barrier(dist.new_group() if sys.argv[1] == "no group" else None)
"""


@pytest.mark.parametrize("is_usable", [True, False])
def test_the_channel_tries_the_routed_address_and_then_gloos_own(is_usable):
    def run(rank):
        tried, gloo_group = [], channel.gloo_group

        def connect(store, rank, size, timeout, address):
            tried.append(address)
            if address and not is_usable:
                raise RuntimeError("Gloo connectFullMesh failed")
            return gloo_group(store, rank, size, timeout, address)

        channel.routed_address, channel.gloo_group = lambda *_: LOOPBACK, connect
        return train(ddpfix.prepare(seeded(stack, rank)), rank), tried

    for outcome in succeeded(launch(run, group=True)):
        assert_same_weights(outcome.value[0], one_device(seeded(stack), range(2)))
        assert outcome.value[1] == ([LOOPBACK] if is_usable else [LOOPBACK, ""])
        assert not warned(outcome, "no-host-group")


@pytest.fixture(scope="module")
def hosts():
    def ip(command):
        subprocess.run(["ip", *command.split()], check=True, capture_output=True)

    names = [f"ddpfix-{uuid.uuid4().hex[:8]}" for _ in ADDRESSES]
    if shutil.which("ip") is None:
        pytest.skip("needs iproute2")
    with contextlib.ExitStack() as undo:
        for name in names:
            try:
                ip(f"netns add {name}")
            except subprocess.CalledProcessError as error:
                pytest.skip(f"cannot make a network namespace: {error.stderr.decode()}")
            undo.callback(ip, f"netns delete {name}")
        ip(f"-n {names[0]} link add name veth0 type veth peer name veth0 netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/30 dev veth0")
            ip(f"-n {name} link set dev veth0 up")
            ip(f"-n {name} link set dev lo up")
        yield names


@pytest.mark.long
@pytest.mark.parametrize("masters_own_name", [ADDRESSES[0], LOOPBACK], ids=["outside", "loopback"])
@pytest.mark.parametrize("script", ["own group", "no group"])
def test_two_hosts_whose_names_do_not_lead_to_them(hosts, script, masters_own_name):
    shared = {name: value for name, value in os.environ.items() if not name.endswith("_SOCKET_IFNAME")}
    shared |= {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "MASTER_PORT": "29500", "CUDA_VISIBLE_DEVICES": ""}
    with contextlib.ExitStack() as processes:
        ranks = []
        for rank, (host, master) in enumerate(zip(hosts, [masters_own_name, ADDRESSES[0]], strict=True)):
            process = subprocess.Popen(
                ["ip", "netns", "exec", host, sys.executable, "-c", SCRIPT, script],
                cwd=Path(__file__).parents[2],
                env={**shared, "RANK": str(rank), "MASTER_ADDR": master},
                stderr=subprocess.PIPE,
                text=True,
            )
            ranks.append(processes.enter_context(process))
            processes.callback(process.kill)
        for process in ranks:
            _, errors = process.communicate(timeout=120)
            assert process.returncode == 0, errors
