"""A whole training step in one process: ddpfix against the bare model and stock DataParallel.

    python benchmarks/parallel_step.py               # time
    python benchmarks/parallel_step.py --scale 10    # ten times the layers, or the records
    python benchmarks/parallel_step.py --memory      # peak memory, and its growth over 2,000 steps

It uses two GPUs where there are two. Simulated ones show the host's cost only.
"""

import contextlib
import logging
import multiprocessing
import os
import statistics
import warnings

import torch
from ddp_step import Bert
from measuring import alternate, median_ratio, table
from steps import HAS_GPUS, PEAK_STEPS, early_and_late_peak, parse_arguments, step_of, step_seconds
from torch import nn

import ddpfix


class Fixed(nn.Module):
    """The small BERT under a head that is written with care."""

    def __init__(self, scale):
        super().__init__()
        self.encoder, self.head = Bert(scale, with_unused=False), nn.Linear(128, 128)

    def forward(self, ids):
        ramp = torch.arange(128, device=ids.device).to(self.head.weight.dtype)
        return self.head(self.encoder(ids) + ramp / 128)


class Faulty(Fixed):
    """The same, with a dtype probe, a captured submodule and a stray tensor."""

    def __init__(self, scale):
        super().__init__(scale)
        self.encode = lambda ids: self.encoder(ids)

    def forward(self, ids):
        ramp = torch.arange(128).to(next(self.parameters()).dtype)
        return self.head(self.encode(ids) + ramp / 128)


class WithLoss(Fixed):
    def forward(self, ids):
        return nn.functional.cross_entropy(super().forward(ids).flatten(0, 1), ids.flatten() % 128)


class Small(nn.Sequential):
    """Its step is short, so that a cost for each record would show."""

    def __init__(self, scale):
        super().__init__(nn.Embedding(1000, 128), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 128))


def with_records(scale):
    model = Small(scale)
    model.records = [
        [{"id": index, "tags": ["a"], "score": torch.zeros(4)} for index in range(1500)] for _ in range(scale)
    ]
    return model


def with_history(scale):
    model = Small(scale)
    model.history = [{"step": index, "loss": torch.zeros(())} for index in range(100 * scale)]
    return model


def healthy(scale):
    return Bert(scale, with_unused=False)


def on_one_gpu(model):
    return ddpfix.prepare(model, device_ids=[0])


def on_two_gpus(model):
    return ddpfix.prepare(model, device_ids=[0, 1])


def stock(model):
    return nn.DataParallel(model, [0, 1])


def bare(model):
    return model


# Each row: the device, then (model, wrapping) for ddpfix and for what it is compared with.
ROWS = {
    "small BERT on the CPU, to the bare model": ("cpu", (healthy, ddpfix.prepare), (healthy, bare)),
    "small BERT on one GPU, to the bare model": ("cuda", (healthy, on_one_gpu), (healthy, bare)),
    "small BERT on two GPUs, to stock": ("cuda", (healthy, on_two_gpus), (healthy, stock)),
    "the same returning its loss, to stock": ("cuda", (WithLoss, on_two_gpus), (WithLoss, stock)),
    "three faults, to stock fixed by hand": ("cuda", (Faulty, on_two_gpus), (Fixed, stock)),
    "1,500 unread records, to none": ("cuda", (with_records, on_two_gpus), (Small, on_two_gpus)),
    "a growing history, to none": ("cuda", (with_history, on_two_gpus), (Small, on_two_gpus)),
}


def machine(device):
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Was asked to gather")  # stock DataParallel, of a loss
    logging.getLogger("ddpfix").setLevel(logging.ERROR)
    return contextlib.nullcontext() if HAS_GPUS or device == "cpu" else ddpfix.simulate(gpus=2)


def training_step(build, wrap, device, scale, length=None):
    torch.manual_seed(0)
    model = build(scale).to(device)
    step = step_of(wrap(model), Bert.batch()[:, :length].to(device))

    def step_and_log():
        step()
        model.history.append({"step": len(model.history), "loss": torch.zeros((), device=device)})

    return step_and_log if hasattr(model, "history") else step


def time_row(name, scale, rounds):
    """The milliseconds of the baseline's step, and the ratios to it of ddpfix and of a second baseline."""
    device, ours, theirs = ROWS[name]
    with machine(device):
        variants = {"ddpfix": ours, "stock again": theirs, "stock": theirs}
        steps = {label: training_step(*each, device, scale) for label, each in variants.items()}
        times = alternate(steps, rounds, 3, step_seconds)
    baseline = times.pop("stock")
    return 1000 * statistics.median(baseline), {
        label: median_ratio(times[label], baseline) for label in times
    }


def measure_memory(build, wrap, scale, steps, length):
    with machine("cuda"):
        return early_and_late_peak(training_step(build, wrap, "cuda", scale, length), steps)


def print_memory(scale, steps):
    name = "three faults, to stock fixed by hand"
    _, ours, theirs = ROWS[name]
    # Else the allocator's own caches, one for each new thread, grow more than anything measured here.
    os.environ.setdefault("MALLOC_ARENA_MAX", "1")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        peak, baseline = (
            pool.apply(measure_memory, (*each, scale, PEAK_STEPS, None))[1] for each in (ours, theirs)
        )
        print(f"Peak memory ({'GPU' if HAS_GPUS else 'resident set'}) over {PEAK_STEPS} steps")
        print(table(["model", "MiB", "ratio"], [[name, peak, f"{peak / baseline:.3f}"]]))
        if steps:
            early, late = pool.apply(measure_memory, (*ours, scale, steps, 2))
            print(f"On short rows, the peak at step {steps} is {late / early:.3f} of step {steps // 10}'s")


def main():
    arguments = parse_arguments(__doc__)
    where = torch.cuda.get_device_name() if HAS_GPUS else "SIMULATED GPUs (the host's cost only)"
    print(f"One process on {where}, torch {torch.__version__}, scale {arguments.scale}")
    if arguments.memory:
        print_memory(arguments.scale, arguments.steps)
    else:
        timed = {name: time_row(name, arguments.scale, arguments.rounds) for name in ROWS}
        rows = [[name, ms, *map("{:.3f}".format, ratios.values())] for name, (ms, ratios) in timed.items()]
        print(f"Median ratios of {'wall' if HAS_GPUS else 'process'} time")
        print(table(["step", "baseline, ms", "ddpfix", "baseline again"], rows))


if __name__ == "__main__":
    os.environ.setdefault("HF_HUB_OFFLINE", "1")
    main()
