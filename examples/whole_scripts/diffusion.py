"""A diffusion model of points on a circle, with a moving average of its weights.

    python diffusion.py runs/ddpm
    torchrun --nproc-per-node 3 diffusion.py runs/ddpm

Each rank draws noise of its own, so the result is as good as one device's, but not equal to it.
"""

import argparse
import copy
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import ddpfix

TIME_STEPS = 50


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(3, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 2)
        )
        self.register_buffer("signal", torch.cumprod(1 - torch.linspace(1e-3, 0.2, TIME_STEPS), 0))

    def forward(self, points, noise, times):
        """Predicts the noise from the points with that noise added."""
        signal = self.signal[times, None]
        noisy = signal.sqrt() * points + (1 - signal).sqrt() * noise
        return self.layers(torch.cat([noisy, times[:, None] / TIME_STEPS], dim=1))


def main(folder, epochs=4):
    torch.manual_seed(0)  # the same data and first weights on every rank
    device = "cuda" if torch.cuda.is_available() else "cpu"
    circle = F.normalize(torch.randn(500, 2))
    loader = ddpfix.shard(DataLoader(circle, batch_size=64, shuffle=True), split_batches=True)
    model = Denoiser()
    average = copy.deepcopy(model).requires_grad_(False)
    model, average = ddpfix.prepare(model).to(device), average.to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    torch.manual_seed(1 + ddpfix.rank())  # and from here on, different noise

    for epoch in range(1, epochs + 1):
        losses = []
        for points in loader:
            points = points.to(device)
            noise, times = torch.randn_like(points), torch.randint(TIME_STEPS, (len(points),), device=device)
            loss = ddpfix.mean(F.mse_loss(model(points, noise, times), noise), weight=len(points))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            for kept, trained in zip(average.parameters(), model.parameters(), strict=True):
                kept.lerp_(trained.detach(), 0.1)
            losses.append(loss.item())
        if ddpfix.rank() == 0:
            print(f"epoch {epoch}: loss {sum(losses) / len(losses):.4f}")

    folder.mkdir(parents=True, exist_ok=True)
    ddpfix.save({"model": model.state_dict(), "average": average.state_dict()}, folder / "denoiser.pt")
    return nn.ModuleDict({"model": model, "average": average})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    main(parser.parse_args().folder)
