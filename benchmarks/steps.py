"""What the benchmarks of a training step share: the step, its clock, its memory, its ranks and the flags."""

import argparse
import os
import re
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from measuring import process_seconds

RANKS = 2
HAS_GPUS = torch.cuda.device_count() >= RANKS
PEAK_STEPS = 20


def parse_arguments(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scale", type=int, default=1, help="multiplies the number of layers")
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--steps", type=int, default=2000, help="over which --memory measures growth, or 0")
    return parser.parse_args()


def step_of(model, batch):
    """A function that takes one optimizer step."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def step_seconds(step):
    """Process time, or wall time on real GPUs, whose work does not show in process time."""
    if not HAS_GPUS:
        return process_seconds(step)
    torch.cuda.synchronize()
    start = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def early_and_late_peak(step, steps):
    """Peak memory in MiB after a tenth of the steps, and after all of them."""
    for _ in range(steps // 10):
        step()
    early = _peak_mebibytes()
    for _ in range(steps - steps // 10):
        step()
    return early, _peak_mebibytes()


def _peak_mebibytes():
    if HAS_GPUS:
        return torch.cuda.max_memory_allocated() / 2**20
    # Not `ru_maxrss`, which a new process inherits from its parent.
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 2**10


def on_ranks(job):
    """What `job()` returns on rank 0, when it runs on every rank of a new process group."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    results = mp.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(_run_rank, (folder, job, results), nprocs=RANKS)
    return results.get()


def _run_rank(rank, folder, job, results):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # 400 layers shrink the gradients to where a CPU slows down
    if HAS_GPUS:
        torch.cuda.set_device(rank)
    backend = "nccl" if HAS_GPUS else "gloo"
    dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=RANKS)
    result = job()
    if rank == 0:
        results.put(result)
    dist.destroy_process_group()
