"""A script with a choice of faults: `train.py FAULT` has one, and `train.py FAULT fixed` its remedy too."""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

import ddpfix

FAULT, IS_FIXED = sys.argv[1], "fixed" in sys.argv


def has(fault):
    return fault == FAULT and not IS_FIXED


class Augmented(Dataset):
    def __init__(self):
        self.points, self.labels = torch.randn(36, 6), torch.randint(3, (36,))

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        return self.points[index] + 0.1 * torch.randn(6), self.labels[index]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.drop, self.last = nn.Linear(6, 16), nn.Dropout(0.3), nn.Linear(16, 3)
        self.norm = nn.BatchNorm1d(16) if FAULT == "batch-norm" else nn.Identity()

    def forward(self, x):
        if FAULT == "error":
            x = x.to(next(self.parameters()).dtype)
        if has("outputs-differ"):
            x = x - x.mean(0)
        return self.last(self.drop(self.norm(self.first(x)).tanh()))


loader = DataLoader(Augmented(), 8, shuffle=True)
if not has("same-samples"):
    loader = ddpfix.shard(loader, split_batches=FAULT != "per-device")
model = Net().cuda()
if has("error"):
    model = nn.DataParallel(model)
elif not has("ranks-differ"):
    model = ddpfix.prepare(model, sync_batch_norm=not has("batch-norm"))
ranks = dist.get_world_size() if dist.is_initialized() else 1
optimizer = torch.optim.Adam(model.parameters(), lr=0.01 * (ranks if has("learning-rate") else 1))

print("the script's own output")
for _ in range(3):
    for x, y in loader:
        x = (
            torch.randn(len(x), 6, generator=torch.Generator().manual_seed(ddpfix.rank()))
            if has("different-samples")
            else x
        )
        scores, y = model((x + 0.1 * torch.randn_like(x)).cuda()), y.cuda()
        if not any(map(has, ("scaled-loss", "loss-across-samples", "ranks-differ"))):
            scores, y = ddpfix.gather((scores, y))
        loss = F.cross_entropy(scores, y, reduction="sum" if FAULT == "scaled-loss" else "mean")
        if FAULT == "loss-across-samples":
            loss = loss + (scores @ scores.T).logsumexp(1).mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        if FAULT == "hang" and ranks > 1 and (IS_FIXED or ddpfix.rank() == 0):
            dist.all_reduce(loss.detach())
    if FAULT == "shared-file":
        (ddpfix.save if IS_FIXED else torch.save)(model.state_dict(), "last.pt")
