"""The table of step times and peak memory in docs/figures.md, and its chart. Run it on an idle machine.

    python benchmarks/step_table.py --chart docs/step-times.svg

It runs the rows of ddp_step.py and parallel_step.py, at the usual size and at ten times that.
"""

import argparse
import os

import ddp_step
import parallel_step
from measuring import table
from steps import HAS_GPUS

PEERS = ("bucket views", "stock again")
# For each size, the rounds under DDP, which have six steps each, and the rounds in one process.
ROUNDS = {1: (32, 90), 10: (8, 12)}


def rows_at(scale):
    """Each step's name, the baseline's milliseconds or MiB, and the ratios to it."""
    on_ranks, in_one_process = ROUNDS[scale]
    for name in ddp_step.USUAL_MODELS:
        yield f"{name}, two ranks, to stock DDP", *ddp_step.time_row(name, scale, on_ranks)
    for name in parallel_step.ROWS:
        yield name, *parallel_step.time_row(name, scale, in_one_process)
    for name in ddp_step.USUAL_MODELS[:2]:
        yield f"peak memory of {name}, to stock DDP", *ddp_step.memory_row(name, scale)


def cells(name, size, ratios):
    return [name, size, *(ratios.get(each) and f"{ratios[each]:.3f}" for each in ("ddpfix", *PEERS))]


def draw(rows, path):
    import matplotlib.pyplot as plt

    timed = [(name, ratios) for name, _, ratios in rows if not name.startswith("peak")]
    labels = {
        "ddpfix": "ddpfix",
        "bucket views": "gradient_as_bucket_view",
        "stock again": "the baseline again",
    }
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(8.5, 4.5), layout="constrained")
    for offset, (series, label), colour in zip(
        (-0.27, 0, 0.27), labels.items(), ("C0", "C1", "0.6"), strict=True
    ):
        bars = {row + offset: ratios[series] - 1 for row, (_, ratios) in enumerate(timed) if series in ratios}
        axes.barh(list(bars), list(bars.values()), height=0.25, left=1, color=colour, label=label)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(timed)), [name for name, _ in timed])
    axes.invert_yaxis()
    axes.set_xlabel(f"Step time over the baseline's{'' if HAS_GPUS else ', on the CPU and simulated GPUs'}")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--chart", help="where to save the chart of the usual size. It needs matplotlib.")
    arguments = parser.parse_args()
    print("Real GPUs, wall time" if HAS_GPUS else "The CPU, gloo and SIMULATED GPUs, process time")
    for scale in ROUNDS:
        rows = list(rows_at(scale))
        header = [f"{scale} times the size", "ms or MiB", "ddpfix", *PEERS]
        print(table(header, [cells(*row) for row in rows]), end="\n\n", flush=True)
        if arguments.chart and scale == 1:
            draw(rows, arguments.chart)


if __name__ == "__main__":
    os.environ.setdefault("HF_HUB_OFFLINE", "1")
    main()
