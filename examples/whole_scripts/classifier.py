"""A CNN with batch norm, validation, a plateau scheduler, early stopping and resuming.

    python classifier.py runs/cnn
    torchrun --nproc-per-node 3 classifier.py runs/cnn    # the same output and files

Run it again with the same folder, and it goes on from `last.pt`.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import ddpfix

PATIENCE = 3


def images(count):
    """Noisy pictures of four patterns. A fifth of the labels are wrong, so the model overfits."""
    patterns, labels = torch.randn(4, 1, 8, 8), torch.randint(4, (count,))
    pictures = patterns[labels] + torch.randn(count, 1, 8, 8)
    return TensorDataset(pictures, torch.where(torch.rand(count) < 0.2, labels.roll(1), labels))


@torch.no_grad()
def evaluate(model, loader, device):
    model.eval()
    loss = hits = 0
    for x, y in loader:
        scores, y = ddpfix.gather((model(x.to(device)), y.to(device)))
        loss += F.cross_entropy(scores, y, reduction="sum").item()
        hits += (scores.argmax(1) == y).sum().item()
    return loss / len(loader.dataset), hits / len(loader.dataset)


def main(folder, epochs=20):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    train_set, valid_set = random_split(images(163), [98, 65])
    train_loader = ddpfix.shard(DataLoader(train_set, batch_size=32, shuffle=True), split_batches=True)
    valid_loader = ddpfix.shard(DataLoader(valid_set, batch_size=32), split_batches=True)
    layers = [nn.Conv2d(1, 8, 3, bias=False), nn.BatchNorm2d(8), nn.SiLU(), nn.Flatten(), nn.Linear(288, 4)]
    model = ddpfix.prepare(nn.Sequential(*layers), sync_batch_norm=True).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    folder.mkdir(parents=True, exist_ok=True)
    done = 0
    best = {"loss": float("inf"), "epoch": 0}
    if (folder / "last.pt").exists():
        last = torch.load(folder / "last.pt", map_location="cpu", weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(last[name])
        done, best = last["epoch"], last["best"]
        torch.set_rng_state(last["random_state"])

    for epoch in range(done + 1, epochs + 1):
        if epoch - best["epoch"] > PATIENCE:
            break
        model.train()
        for x, y in train_loader:
            scores, y = ddpfix.gather((model(x.to(device)), y.to(device)))
            optimizer.zero_grad()
            F.cross_entropy(scores, y).backward()
            optimizer.step()

        loss, accuracy = evaluate(model, valid_loader, device)
        scheduler.step(loss)
        if ddpfix.rank() == 0:
            rate = optimizer.param_groups[0]["lr"]
            print(f"epoch {epoch}: loss {loss:.4f}, accuracy {accuracy:.4f}, learning rate {rate}")
        if loss < best["loss"]:
            best = {"loss": loss, "epoch": epoch}
            ddpfix.save(model.state_dict(), folder / "best.pt")
        last = {name: part.state_dict() for name, part in parts.items()}
        last |= {"epoch": epoch, "best": best, "random_state": torch.get_rng_state()}
        ddpfix.save(last, folder / "last.pt")
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    main(parser.parse_args().folder)
