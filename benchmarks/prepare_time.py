"""The cost of `prepare` and `diagnose`, as ratios of process time within one run.

python benchmarks/prepare_time.py
"""

import gc
import logging
import multiprocessing
import statistics

import torch
from measuring import alternate, median_ratio, process_seconds, table
from torch import nn

import ddpfix

ROUNDS = 5


def share_of_building_bert(name):
    """In a new process, so that no cache is warm. ddpfix's modules are imported by then."""
    from transformers import BertConfig, BertForMaskedLM

    torch.set_num_threads(1)
    function, built = getattr(ddpfix, name), []
    building = process_seconds(lambda: built.append(BertForMaskedLM(BertConfig())))
    gc.collect()
    return process_seconds(lambda: function(built[0])) / building


def layers(count, held=None):
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(count)))
    model.held = held
    return lambda: ddpfix.restore(ddpfix.prepare(model))


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def cycle():
    value = []
    value.append(value)
    return value


def main():
    logging.getLogger("ddpfix").setLevel(logging.ERROR)
    rows = []
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in ("prepare", "diagnose"):
            shares = pool.map(share_of_building_bert, [name] * 3, chunksize=1)
            rows.append([f"{name} of bert-base, in % of building it", 100 * statistics.median(shares)])
    actions = {
        "1,000 modules": layers(1000),
        "10,000 modules": layers(10_000),
        "1,000 modules and ten million items": layers(1000, [0] * 10_000_000),
        "1,000 modules and a cycle": layers(1000, cycle()),
        "1,000 modules and lists 10,000 deep": layers(1000, nested(10_000)),
    }
    times = alternate(actions, ROUNDS)
    rows += [
        [f"{name}, to 1,000", median_ratio(times[name], times["1,000 modules"])] for name in list(times)[1:]
    ]
    print(table(["measure", "ratio"], rows))


if __name__ == "__main__":
    main()
