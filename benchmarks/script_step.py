"""What `gather`, `mean` and `sync_batch_norm=True` add to a training step on two ranks.

    python benchmarks/script_step.py               # a small CNN, 32 pictures on each rank
    python benchmarks/script_step.py --scale 4     # four times the layers

It uses two GPUs and NCCL where there are two, and otherwise the CPU and gloo.
"""

import statistics
import time
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from measuring import alternate, median_ratio, table
from steps import HAS_GPUS, RANKS, on_ranks, parse_arguments, step_seconds
from torch import nn

import ddpfix

BATCH = 32
WARM_UP = 12  # ddpfix studies the first eight steps

LOSSES = {
    "plain": F.cross_entropy,
    "gather": lambda scores, labels: F.cross_entropy(*ddpfix.gather((scores, labels))),
    "mean": lambda scores, labels: ddpfix.mean(F.cross_entropy(scores, labels), weight=len(labels)),
}


def network(scale, classes):
    """4 blocks of 32 channels, on pictures of 32 x 32."""
    layers = []
    for index in range(4 * scale):
        convolution = nn.Conv2d(32 if index else 3, 32, 3, stride=1 + (index == 1), padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(32), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, classes))


def training_step(scale, classes, loss_of, **settings):
    device = "cuda" if HAS_GPUS else "cpu"
    torch.manual_seed(dist.get_rank())
    model = ddpfix.prepare(network(scale, classes).to(device), **settings)
    pictures, labels = (
        torch.randn(BATCH, 3, 32, 32, device=device),
        torch.randint(classes, (BATCH,), device=device),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def step():
        optimizer.zero_grad()
        loss_of(model(pictures), labels).backward()
        optimizer.step()

    return step


def wall_seconds(step):
    """Process time would leave out the wait for the other rank, which is most of what a round trip costs."""
    start = time.perf_counter()
    step_seconds(step)
    return time.perf_counter() - start


def compare(title, steps, rounds):
    """A row for each step but the plain one."""
    wall, process = (alternate(steps, rounds, WARM_UP, clock) for clock in (wall_seconds, step_seconds))
    rows = []
    for name in list(steps)[1:]:
        ratios = [f"{median_ratio(times[name], times['plain']):.3f}" for times in (wall, process)]
        rows.append([f"{name}, {title}", 1000 * statistics.median(wall[name]), *ratios])
    return rows


def time_steps(scale, rounds):
    rows = []
    for classes in (10, 1000):
        steps = {name: training_step(scale, classes, loss_of) for name, loss_of in LOSSES.items()}
        rows += compare(f"{classes} classes", steps, rounds)
    # Last, since it ends the overlap of buckets with backward for the whole group.
    steps = {
        name: training_step(scale, 10, F.cross_entropy, sync_batch_norm=name != "plain")
        for name in ("plain", "sync_batch_norm")
    }
    return rows + compare(f"{4 * scale} layers", steps, rounds)


def main():
    arguments = parse_arguments(__doc__)
    where = f"{torch.cuda.get_device_name()} and NCCL" if HAS_GPUS else "the CPU and gloo"
    print(f"{RANKS} ranks on {where}, torch {torch.__version__}, scale {arguments.scale}")
    rows = on_ranks(partial(time_steps, arguments.scale, arguments.rounds))
    print("The median ratio to the same step without it")
    print(table(["step with", "ms", "wall time", "wall time again" if HAS_GPUS else "process time"], rows))


if __name__ == "__main__":
    main()
