"""Two encoders that learn from in-batch negatives, as CLIP does. Every rank compares with the whole batch.

python contrastive.py runs/clip
torchrun --nproc-per-node 3 contrastive.py runs/clip    # the same output and files
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ddpfix


class DualEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(nn.Linear(24, 32), nn.GELU(), nn.Linear(32, 8))
        self.text = nn.Sequential(nn.Linear(12, 32), nn.GELU(), nn.Linear(32, 8))
        self.log_scale = nn.Parameter(torch.tensor(1.5))

    def forward(self, images, texts):
        return F.normalize(self.image(images)), F.normalize(self.text(texts))


def pairs(count):
    """Two views of the same hidden meaning."""
    meanings = torch.randn(count, 6)
    return [meanings @ torch.randn(6, width) + 0.3 * torch.randn(count, width) for width in (24, 12)]


def main(folder, epochs=4):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    images, texts = pairs(180)
    train_loader = DataLoader(TensorDataset(images[:130], texts[:130]), batch_size=32, shuffle=True)
    train_loader = ddpfix.shard(train_loader, split_batches=True)
    test_loader = DataLoader(TensorDataset(images[130:], texts[130:]), batch_size=16)
    test_loader = ddpfix.shard(test_loader, split_batches=True)
    model = ddpfix.prepare(DualEncoder()).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5)

    for epoch in range(1, epochs + 1):
        model.train()
        losses = []
        for images, texts in train_loader:
            images, texts = ddpfix.gather(model(images.to(device), texts.to(device)))
            scores = model.log_scale.exp() * images @ texts.T
            partners = torch.arange(len(scores), device=device)
            loss = (F.cross_entropy(scores, partners) + F.cross_entropy(scores.T, partners)) / 2
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())

        model.eval()
        with torch.no_grad():
            batches = [model(images.to(device), texts.to(device)) for images, texts in test_loader]
        images, texts = ddpfix.gather([torch.cat(side) for side in zip(*batches, strict=True)])
        found = (images @ texts.T).argmax(1).cpu() == torch.arange(len(images))
        if ddpfix.rank() == 0:
            print(f"epoch {epoch}: loss {sum(losses) / len(losses):.4f}, found {found.sum()} of {len(found)}")

    folder.mkdir(parents=True, exist_ok=True)
    ddpfix.save(model.state_dict(), folder / "encoders.pt")
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    main(parser.parse_args().folder)
