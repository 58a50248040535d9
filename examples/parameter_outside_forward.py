"""A layer is unfrozen, and DDP says "Expected to mark a variable ready only once".

The loss calls the class centres outside forward. `find_unused_parameters=True` takes them for unused,
and then their gradient arrives. While they were frozen, there was none to arrive.
"""

import os

import torch
import torch.distributed as dist
from machine import say, use_gpus
from options import parse_options
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ddpfix


class Embedder(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8))
        self.centres = nn.Linear(8, 4, bias=False).requires_grad_(False)

    def forward(self, x):
        return nn.functional.normalize(self.backbone(x))


def main(options):
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    features = torch.randn(6, 16, 16)
    model = Embedder().cuda()
    model.centres.requires_grad_(True)
    if not options.stock:
        model = ddpfix.prepare(model)
    model = DistributedDataParallel(model, find_unused_parameters=True)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step, batch in enumerate(features):
        x = batch[rank::ranks].cuda()
        optimizer.zero_grad()
        logits = model.module.centres(model(x))
        loss = nn.functional.cross_entropy(logits, x[:, :4].argmax(1))
        loss.backward()
        optimizer.step()
        say(f"step {step}: loss {loss.item():.4f}")
    if not options.stock:
        say(ddpfix.report(model))
    dist.destroy_process_group()
    return model


if __name__ == "__main__":
    options = parse_options(__doc__)
    use_gpus(2, one_process_each=True)
    main(options)
