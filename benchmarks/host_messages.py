"""What one rank sends over the host channel in a healthy step, counted on 2, 8 and 32 real ranks.

    python benchmarks/host_messages.py

The bytes are those given to gloo, without its headers and TCP's. It forks, so it needs Linux.
"""

import os
import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from measuring import table
from steps import step_of
from torch import nn

import ddpfix

WARM_UP, STEPS = 16, 12  # the monitors send a message of their own on step 16, and next on step 32


def count(rank, ranks, folder, results):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=ranks)
    torch.manual_seed(rank)
    model = ddpfix.prepare(nn.Sequential(*(nn.Linear(8, 8) for _ in range(20))))
    step, sizes, send = step_of(model, torch.randn(4, 8)), [], dist.ProcessGroupGloo.send

    def counted(gloo, tensors, *args):
        sizes.append(tensors[0].nbytes)
        return send(gloo, tensors, *args)

    for number in range(WARM_UP + STEPS):
        if number == WARM_UP:
            dist.ProcessGroupGloo.send = counted
        step()
    if rank == 0:
        results.put([ranks, len(sizes) / STEPS, sum(sizes) / STEPS])
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    import torch._dynamo  # else each rank's optimizer would import it

    results = mp.get_context("fork").SimpleQueue()
    for ranks in (2, 8, 32):
        with tempfile.TemporaryDirectory() as folder:
            mp.start_processes(count, (ranks, folder, results), nprocs=ranks, start_method="fork")
    print(table(["ranks", "messages", "bytes"], [results.get() for _ in range(3)]))
