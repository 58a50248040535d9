"""A one-GPU script moves to DDP: "Expected all tensors to be on the same device".

Every rank still sends its model, batch and labels to GPU 0, while DDP, given `device_ids=[rank]`, moves
the batch to the rank's own GPU. Older torch said "arguments are located on different GPUs".
"""

import torch
import torch.distributed as dist
from machine import say, use_gpus
from options import parse_options
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ddpfix


def main(options):
    dist.init_process_group("gloo")  # NCCL stops earlier, at "Duplicate GPU detected"
    rank, ranks = dist.get_rank(), dist.get_world_size()
    device = torch.device("cuda:0")
    torch.manual_seed(0)
    images = torch.randn(6, 16, 1, 8, 8)
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 2)).to(device)
    model = DistributedDataParallel(model, device_ids=[rank])
    if not options.stock:
        model = ddpfix.prepare(model)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step, batch in enumerate(images):
        x = batch[rank::ranks]
        x, labels = x.to(device), (x.mean((1, 2, 3)) > 0).long().to(device)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        say(f"step {step}: loss {loss.item():.4f}")
    if not options.stock and rank == ranks - 1:  # GPU 0 is the right one for rank 0, which sees no fault
        print(ddpfix.report(model))
    dist.destroy_process_group()
    return model


if __name__ == "__main__":
    options = parse_options(__doc__)
    use_gpus(2, one_process_each=True)
    main(options)
