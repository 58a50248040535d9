"""How much of ddpfix one training step of a two-layer model enters, once the first steps are over.

    python benchmarks/step_size.py           # the counts
    python benchmarks/step_size.py --list    # and each file's functions

It always uses simulated GPUs and gloo. The simulator's functions, lambdas and comprehensions do not count.
"""

import os

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # before torch is imported

import argparse
import sys
import threading
from pathlib import Path

import torch
import torch.distributed as dist
from measuring import table
from steps import on_ranks, step_of
from torch import nn

import ddpfix

PACKAGE = Path(ddpfix.__file__).parent
# The next step is neither one of the first, which ddpfix studies, nor one of its rare later checks.
WARM_UP = 20


def functions_entered(device):
    """The file, line and name of each function of ddpfix's that one step enters, in any thread."""
    torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)
    model = ddpfix.prepare(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).to(device))
    step = step_of(model, torch.randn(6, 8, device=device))
    for _ in range(WARM_UP):
        step()
    entered = set()

    def record(frame, event, argument):
        if event == "call" and not frame.f_code.co_name.startswith("<"):
            entered.add((frame.f_code.co_filename, frame.f_code.co_firstlineno, frame.f_code.co_name))

    threading.setprofile(record)  # for the replicas' threads, which each step starts anew
    sys.setprofile(record)
    try:
        step()
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    return sorted(
        (str(Path(file).relative_to(PACKAGE)), line, name)
        for file, line, name in entered
        if Path(file).is_relative_to(PACKAGE) and not Path(file).is_relative_to(PACKAGE / "simulator")
    )


def on_the_cpu():
    return functions_entered("cpu")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--list", action="store_true", help="name the functions too")
    arguments = parser.parse_args()
    with ddpfix.simulate(gpus=2):
        found = {"DataParallel, two SIMULATED GPUs": functions_entered("cuda")}
    found["DDP, rank 0 of two on gloo"] = on_ranks(on_the_cpu)
    rows = [[step, len(entered), len({file for file, *_ in entered})] for step, entered in found.items()]
    print(table(["one step", "functions", "files"], rows))
    for step, entered in found.items() if arguments.list else ():
        print(f"\n{step}", *(f"  {file}:{line} {name}" for file, line, name in entered), sep="\n")


if __name__ == "__main__":
    main()
