"""Each GPU's peak tensor bytes in a DataParallel step: ddpfix, with a trial and without, beside stock.

    python benchmarks/gpu_memory.py

It uses two GPUs where there are two. Simulated ones count tensors only, and no workspace or cache.
"""

import contextlib
import gc
import logging
import os
import warnings

import torch
from measuring import table
from steps import HAS_GPUS
from torch import nn

import ddpfix

GPUS = [0, 1]
STEPS = 16  # the 16th call is tried again, when the optimizer's state takes room too


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 2000, "n_positions": 64, "n_embd": 128, "n_layer": 4, "n_head": 4}
    model = GPT2LMHeadModel(GPT2Config(**sizes, use_cache=False, bos_token_id=0, eos_token_id=0))
    return model, torch.randint(2000, (8, 64))


def gpt2_loss(model, ids):
    return model(ids, labels=ids).loss.mean()


def mlp():
    return nn.Sequential(*(nn.Linear(512, 512) for _ in range(6))), torch.randn(16, 512)


def cnn():
    blocks = (each for width in (3, 32, 32, 32) for each in (nn.Conv2d(width, 32, 3), nn.ReLU()))
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1)), torch.randn(16, 3, 32, 32)


def squares(model, batch):
    return model(batch).square().mean()


MODELS = {"small GPT-2": (gpt2, gpt2_loss), "MLP, mostly weights": (mlp, squares), "CNN": (cnn, squares)}


def peaks(build, loss, wrap):
    """For each step, each GPU's peak in MiB."""
    gc.collect()
    torch.manual_seed(0)
    plain, batch = build()
    model, batch = wrap(plain.cuda(), device_ids=GPUS), batch.cuda()
    optimizer = torch.optim.AdamW(plain.parameters(), lr=1e-4)
    found = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        for gpu in GPUS:
            torch.cuda.reset_peak_memory_stats(gpu)
        loss(model, batch).backward()
        optimizer.step()
        found.append([torch.cuda.max_memory_allocated(gpu) / 2**20 for gpu in GPUS])
    return found


def main():
    torch.set_num_threads(1)
    logging.getLogger("ddpfix").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "Was asked to gather")  # stock's, about the replicas' losses
    rows = []
    with contextlib.nullcontext() if HAS_GPUS else ddpfix.simulate(gpus=2, memory="16GiB"):
        for name, (build, loss) in MODELS.items():
            ours, stock = (peaks(build, loss, wrap) for wrap in (ddpfix.prepare, nn.DataParallel))
            for step, label in ((1, "with a trial"), (15, "without"), (16, "with a trial")):
                pairs = zip(ours[step - 1], stock[step - 1], strict=True)
                cells = (each for own, other in pairs for each in (own, other, own / other))
                rows.append([f"{name}, step {step}, {label}", *cells])
    where = torch.cuda.get_device_name() if HAS_GPUS else "SIMULATED GPUs"
    print(f"Peak tensor MiB on {where}, with AdamW, torch {torch.__version__}")
    header = (each for gpu in GPUS for each in (f"cuda:{gpu} ddpfix", "stock", "ratio"))
    print(table(["step", *header], rows))


if __name__ == "__main__":
    os.environ.setdefault("HF_HUB_OFFLINE", "1")
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    main()
