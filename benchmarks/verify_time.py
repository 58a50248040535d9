"""`ddpfix.verify` on a small model, as a multiple of a bare `import torch`, alternating in one run."""

import statistics
import subprocess
import sys
import time

import torch
from torch import nn

import ddpfix

TARGET = 5.0
ROUNDS = 3


class Net(nn.Module):
    """Stock DataParallel and stock DDP each fail on it, and ddpfix has to repair it."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 4))
        self.unused = nn.Linear(4, 4)

    def forward(self, x):
        return self.layers(x.to(next(self.parameters()).dtype))


def step(model, index, rank):
    model(torch.randn(8, 32).cuda()).square().mean().backward()


def timed(function):
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def main():
    imports, verifications = [], []
    for _ in range(ROUNDS):
        imports.append(timed(lambda: subprocess.run([sys.executable, "-c", "import torch"], check=True))[0])
        seconds, verdict = timed(lambda: ddpfix.verify(Net, step))
        if not verdict:
            sys.exit(str(verdict))
        verifications.append(seconds)
    ratio = statistics.median(ours / bare for ours, bare in zip(verifications, imports, strict=True))
    print(f"verify on 2 {'simulated' if verdict.simulated else 'real'} GPUs, torch {torch.__version__}")
    print(f"verify {statistics.median(verifications):.1f} s, import torch {statistics.median(imports):.1f} s")
    print(f"ratio {ratio:.2f}, target at most {TARGET}: {'met' if ratio <= TARGET else 'MISSED'}")


if __name__ == "__main__":
    main()
