"""Sequence taggers with a conditional random field."""

import torch
from torch import nn

from ..subject import Batch
from .losses import LENGTH, WORDS, Built

_TAGS = 5


class Tagger(nn.Module):
    """The CRF returns a log-likelihood: a sum, a mean, or one for each row."""

    def __init__(self, crf: nn.Module, **options: str) -> None:
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 8)
        self.lstm = nn.LSTM(8, 8, batch_first=True, bidirectional=True)
        self.emissions = nn.Linear(16, _TAGS)
        self.crf, self.options = crf, options

    def forward(self, words: torch.Tensor, tags: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return -self.crf(self.emissions(self.lstm(self.embedding(words))[0]), tags, mask, **self.options)


def _tagging(model: nn.Module, batch: Batch) -> torch.Tensor:
    return model(batch.integers(1, WORDS, LENGTH), batch.integers(0, _TAGS, LENGTH), batch.mask(LENGTH))


def pytorch_crf_sum() -> Built:
    from torchcrf import CRF

    return Tagger(CRF(_TAGS, batch_first=True)), _tagging


def pytorch_crf_token_mean() -> Built:
    from torchcrf import CRF

    return Tagger(CRF(_TAGS, batch_first=True), reduction="token_mean"), _tagging


def torchcrf() -> Built:
    from TorchCRF import CRF

    return Tagger(CRF(_TAGS)), _tagging


def bi_lstm_crf() -> Built:
    from bi_lstm_crf import BiRnnCrf

    def loss(model: nn.Module, batch: Batch) -> torch.Tensor:
        words = batch.integers(1, WORDS, LENGTH) * batch.mask(LENGTH)
        # It trains through a method, which the stock wrappers offer only on `.module`.
        owner = model if hasattr(model, "loss") else model.module
        return owner.loss(words, batch.integers(0, _TAGS, LENGTH))

    return BiRnnCrf(WORDS, _TAGS, embedding_dim=8, hidden_dim=8), loss


BUILDERS = (pytorch_crf_sum, pytorch_crf_token_mean, torchcrf, bi_lstm_crf)
