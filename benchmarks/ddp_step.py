"""A whole training step on two ranks: ddpfix against stock DDP.

    python benchmarks/ddp_step.py               # time
    python benchmarks/ddp_step.py --scale 10    # ten times the layers
    python benchmarks/ddp_step.py --memory      # peak memory, and its growth over 2,000 steps

It uses two GPUs and NCCL where there are two, and otherwise the CPU and gloo.
"""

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

STOCK = {
    "defaults": {},
    "find_unused": {"find_unused_parameters": True},
    "static_graph": {"static_graph": True},
}
WARM_UP = 12  # ddpfix studies the first eight steps


class Bert(nn.Module):
    """4 layers of width 128, on a batch of 8 x 64."""

    def __init__(self, scale, with_unused):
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

    def __init__(self, scale, with_unused):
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


MODELS = {
    "small BERT": (Bert, False),
    "400 linear layers": (ManyLayers, False),
    "small BERT, a fifth unused": (Bert, True),
    "400 linear layers, a fifth unused": (ManyLayers, True),
}


def training_step(name, wrapping, scale):
    kind, with_unused = MODELS[name]
    device = "cuda" if HAS_GPUS else "cpu"
    torch.manual_seed(dist.get_rank())
    model, batch = kind(scale, with_unused).to(device), kind.batch().to(device)
    model = (
        ddpfix.prepare(model) if wrapping == "ddpfix" else DistributedDataParallel(model, **STOCK[wrapping])
    )
    return step_of(model, batch)


def time_steps(scale, rounds):
    rows = []
    for name, (_, with_unused) in MODELS.items():
        stock = [wrapping for wrapping in STOCK if STOCK[wrapping] or not with_unused]  # the defaults raise
        steps = {wrapping: training_step(name, wrapping, scale) for wrapping in ("ddpfix", *stock)}
        times = alternate(steps, rounds, WARM_UP, step_seconds)
        ratios = [
            f"{median_ratio(times['ddpfix'], times[each]):.3f}" if each in times else None for each in STOCK
        ]
        rows.append([name, 1000 * statistics.median(times["ddpfix"]), *ratios])
    return rows


def measure_memory(name, wrapping, scale, steps):
    return early_and_late_peak(training_step(name, wrapping, scale), steps)


def print_memory(scale, steps):
    rows = []
    for name in list(MODELS)[:2]:
        ours, stock = (
            on_ranks(partial(measure_memory, name, each, scale, PEAK_STEPS))[1]
            for each in ("ddpfix", "defaults")
        )
        rows.append([name, ours, f"{ours / stock:.3f}"])
    print(f"Peak memory of a rank ({'GPU' if HAS_GPUS else 'resident set'}) over {PEAK_STEPS} steps")
    print(table(["model", "MiB", "to defaults"], rows))
    if steps:
        early, late = on_ranks(partial(measure_memory, name, "ddpfix", scale, steps))
        print(f"{name}: the peak at step {steps} is {late / early:.3f} of that at step {steps // 10}")


def main():
    arguments = parse_arguments(__doc__)
    where = f"{torch.cuda.get_device_name()} and NCCL" if HAS_GPUS else "the CPU and gloo"
    print(f"{RANKS} ranks on {where}, torch {torch.__version__}, scale {arguments.scale}")
    if arguments.memory:
        print_memory(arguments.scale, arguments.steps)
    else:
        rows = on_ranks(partial(time_steps, arguments.scale, arguments.rounds))
        print(f"ddpfix, as the median ratio of {'wall' if HAS_GPUS else 'process'} time to stock DDP")
        print(table(["model", "ms", *(f"to {name}" for name in STOCK)], rows))


if __name__ == "__main__":
    main()
