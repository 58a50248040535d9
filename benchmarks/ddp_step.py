"""A whole training step on two ranks: ddpfix against stock DDP.

    python benchmarks/ddp_step.py               # time
    python benchmarks/ddp_step.py --scale 10    # ten times the layers
    python benchmarks/ddp_step.py --memory      # the growth of peak memory over 2,000 steps

It uses two GPUs and NCCL where there are two, and otherwise the CPU and gloo.
"""

import contextlib
import gc
import statistics
from functools import partial

import torch
import torch.distributed as dist
from measuring import alternate, median_ratio, table
from steps import (
    HAS_GPUS,
    PEAK_STEPS,
    RANKS,
    early_and_late_peak,
    on_ranks,
    parse_arguments,
    step_of,
    step_seconds,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ddpfix
from ddpfix.grad_sync.process_state import PROCESS

WARM_UP = 16  # ddpfix checks each of the first eight steps, and then each power of two
SAMPLE_STEPS = 6  # the drift check runs on every sixth step, so each sample includes one
BUILDS = 4  # where a model lies in memory moves its time by up to 0.04, so each run builds several


class Bert(nn.Module):
    """4 layers of width 128, on a batch of 8 x 64."""

    def __init__(self, scale, with_unused=False):
        from transformers import BertConfig, BertModel

        super().__init__()
        layers = 4 * scale
        config = BertConfig(
            vocab_size=1000,
            hidden_size=128,
            num_hidden_layers=layers + with_unused * layers // 4,
            num_attention_heads=4,
            intermediate_size=512,
        )
        self.bert = BertModel(config, add_pooling_layer=False)
        self.spare = self.bert.encoder.layer[layers:]
        del self.bert.encoder.layer[layers:]

    def forward(self, ids):
        return self.bert(ids).last_hidden_state

    @staticmethod
    def batch():
        return torch.randint(1000, (8, 64))


class ManyLayers(nn.Module):
    """400 of Linear(32, 32)."""

    def __init__(self, scale, with_unused=False):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(400 * scale))
        self.used = [index for index in range(len(self.layers)) if not (with_unused and index % 5 == 4)]

    def forward(self, x):
        layers = list(self.layers)
        for index in self.used:
            x = layers[index](x)
        return x

    @staticmethod
    def batch():
        return torch.randn(8, 32)


class ThirtyModels(nn.Sequential):
    """Thirty models of two Linear(32, 32) in a row. Each is wrapped by itself."""

    def __init__(self, scale):
        super().__init__(*(nn.Sequential(*(nn.Linear(32, 32) for _ in range(2 * scale))) for _ in range(30)))

    batch = staticmethod(ManyLayers.batch)


# Each row: the model, its keywords, and the keywords that stock DDP needs for it.
UNUSED = {"with_unused": True}, {"find_unused_parameters": True}
MODELS = {
    "small BERT": (Bert, {}, {}),
    "400 linear layers": (ManyLayers, {}, {}),
    "thirty small models": (ThirtyModels, {}, {}),
    "small BERT, a fifth unused": (Bert, *UNUSED),
    "400 linear layers, a fifth unused": (ManyLayers, *UNUSED),
}
USUAL_MODELS = list(MODELS)[:3]
WRAPPINGS = {
    "ddpfix": lambda model, **needed: ddpfix.prepare(model),
    "bucket views": partial(DistributedDataParallel, gradient_as_bucket_view=True),
    "stock again": DistributedDataParallel,
    "stock": DistributedDataParallel,
}


def training_step(name, wrapping, scale):
    kind, keywords, needed = MODELS[name]
    device = "cuda" if HAS_GPUS else "cpu"
    torch.manual_seed(dist.get_rank())
    model, wrap = kind(scale, **keywords).to(device), partial(WRAPPINGS[wrapping], **needed)
    model = nn.Sequential(*map(wrap, model)) if kind is ThirtyModels else wrap(model)
    return step_of(model, kind.batch().to(device))


@contextlib.contextmanager
def without_global_hooks():
    """ddpfix hooks all optimizers and `backward`, which would slow the stock steps of this process too."""
    while PROCESS._global_hooks:
        PROCESS._global_hooks.pop().remove()
    yield
    PROCESS.update_global_hooks()


def take_steps(step, wrapping, count):
    with contextlib.nullcontext() if wrapping == "ddpfix" else without_global_hooks():
        for _ in range(count):
            step()


def time_build(name, scale, rounds, first):
    """Each wrapping's times for one sample. `first` is the index of the one that is built first."""
    order = [*WRAPPINGS][first:] + [*WRAPPINGS][:first]
    steps = {
        wrapping: partial(take_steps, training_step(name, wrapping, scale), wrapping) for wrapping in order
    }
    for take in steps.values():
        take(WARM_UP)
    samples = {wrapping: partial(take, SAMPLE_STEPS) for wrapping, take in steps.items()}
    return alternate(samples, rounds, 0, step_seconds)


def time_builds(name, scale, rounds):
    builds = []
    for number in range(BUILDS):
        builds.append(time_build(name, scale, max(rounds // BUILDS, 1), number % len(WRAPPINGS)))
        gc.collect()
    return builds


def time_row(name, scale, rounds):
    """The milliseconds of a stock step, and each other wrapping's ratio to it."""
    builds = on_ranks(partial(time_builds, name, scale, rounds))
    ratios = {
        wrapping: statistics.mean(median_ratio(times[wrapping], times["stock"]) for times in builds)
        for wrapping in WRAPPINGS
        if wrapping != "stock"
    }
    return 1000 * statistics.median(builds[0]["stock"]) / SAMPLE_STEPS, ratios


def measure_memory(name, wrapping, scale, steps):
    return early_and_late_peak(training_step(name, wrapping, scale), steps)


def memory_row(name, scale):
    """A rank's peak MiB under stock DDP, and ddpfix's ratio to it."""
    ours, stock = (
        on_ranks(partial(measure_memory, name, each, scale, PEAK_STEPS))[1] for each in ("ddpfix", "stock")
    )
    return stock, {"ddpfix": ours / stock}


def print_growth(scale, steps):
    name = "400 linear layers"
    for wrapping in ("ddpfix", "stock"):
        early, late = on_ranks(partial(measure_memory, name, wrapping, scale, steps))
        print(f"{name}, {wrapping}: the peak at step {steps} is {late / early:.3f} of step {steps // 10}'s")


def main():
    arguments = parse_arguments(__doc__)
    where = f"{torch.cuda.get_device_name()} and NCCL" if HAS_GPUS else "the CPU and gloo"
    print(f"{RANKS} ranks on {where}, torch {torch.__version__}, scale {arguments.scale}")
    if arguments.memory:
        print_growth(arguments.scale, arguments.steps)
    else:
        timed = {name: time_row(name, arguments.scale, arguments.rounds) for name in MODELS}
        rows = [[name, ms, *map("{:.3f}".format, ratios.values())] for name, (ms, ratios) in timed.items()]
        print(f"Ratios of {'wall' if HAS_GPUS else 'process'} time to stock DDP")
        print(table(["model", "stock, ms", *list(WRAPPINGS)[:-1]], rows))


if __name__ == "__main__":
    main()
