"""A tagger written for one GPU, where it trains well. Each marked line goes wrong on two."""

import torch
from torch import nn


class Tagger(nn.Module):
    """Gives each token a tag. The demo needs its faults, so they must stay."""

    def __init__(self, words: int, tags: int, width: int = 16) -> None:
        super().__init__()
        self.embed = nn.Embedding(words, width)
        self.mix = nn.Linear(width, width)
        self.head = nn.Linear(width, tags)
        self.pooler = nn.Linear(width, width)  # never used
        self.scale = torch.linspace(0.5, 1.5, width).cuda()  # stays on the first GPU
        self.encode = lambda hidden: self.mix(hidden).tanh()  # a replica calls the original's layer

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        mask = (ids != 0).to(next(self.parameters()).dtype)  # a replica lists no parameters
        hidden = self.embed(ids) * self.scale
        return self.head(self.encode(hidden * mask[..., None]))
