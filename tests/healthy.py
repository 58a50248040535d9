"""Models with no fault, some of which look as if they had one. Each builder gives (model, example)."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from .cases.case import TwoLayers


def bert():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=32, **sizes))
    return model, torch.randint(1, 32, (4, 6))


def resnet():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm, self.relu = nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU(True)

        def forward(self, x):
            out = self.norm(self.conv(x))
            out += x
            return self.relu(out)

    return nn.Sequential(Block(), Block(), nn.Flatten(), nn.Linear(48, 2)), torch.randn(4, 3, 4, 4)


def lstm():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(32, 8)
            self.rnn = nn.LSTM(8, 8, num_layers=2, dropout=0.1, batch_first=True)

        def forward(self, ids):
            self.rnn.flatten_parameters()
            start = torch.zeros(2, len(ids), 8, device=ids.device)
            return self.rnn(self.embed(ids), (start, start))[0]

    return Tagger(), torch.randint(1, 32, (4, 6))


def look_alikes():
    class Model(TwoLayers):
        def __init__(self):
            super().__init__()
            self.size = sum(each.numel() for each in self.parameters())
            self.optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
            self.groups = [self.first, self.second]
            self.scale, self.order, self.shift = torch.tensor(2.0), torch.arange(8).flip(0), torch.ones(8)

        @property
        def device(self):
            return next(self.parameters()).device

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters()), self.groups

        def update(self):
            self.average = list(self.parameters())

        def forward(self, x):
            held = SimpleNamespace(table={})
            held.table.update(scale=self.scale)
            held.scale = self.scale
            norms = x.detach().cpu().abs().sum(1) + torch.ones(len(x))
            x = x[:, self.order] * self.scale + self.shift.to(x.device)
            return super().forward(x / norms.to(x.device)[:, None])

    return Model(), torch.randn(4, 8)


HEALTHY = {build.__name__: build for build in (bert, resnet, lstm, look_alikes)}
