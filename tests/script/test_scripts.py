"""Whole scripts of other shapes, and the guide's recipes. Each gives its one-device result."""

import contextlib
import io
import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, WeightedRandomSampler

import ddpfix

from ..test_docs import ROOT, snippets
from .training import quietly


def step(model, loss):
    model.zero_grad()
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()


def the_guide():
    printed, names = io.StringIO(), {}
    with contextlib.redirect_stdout(printed):
        exec(snippets(ROOT / "docs" / "guide.md")[0], names)
    return torch.load("best.pt", weights_only=True), names["best"]


def carried_state():
    class Words(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.rnn, self.head = nn.Embedding(9, 4), nn.GRU(4, 4), nn.Linear(4, 9)

        def forward(self, words, state):
            hidden, state = self.rnn(self.table(words), state)
            return self.head(hidden), state.detach()

    table, model = torch.randint(9, (16, 7)), ddpfix.prepare(Words())
    (columns,) = ddpfix.shard(DataLoader(table.T, batch_size=table.shape[1]), split_batches=True)
    table = columns.T
    state = torch.zeros(1, table.shape[1], 4)
    for start in range(0, 15, 5):
        scores, state = model(table[start : start + 5], state)
        labels = table[start + 1 : start + 6].flatten()
        step(model, ddpfix.mean(F.cross_entropy(scores.flatten(0, 1), labels), weight=len(labels)))
    return model.state_dict()


def two_views_through_batch_norm():
    """Both views in one call, under a checkpoint, so batch norm has two rows for each sample."""
    model = ddpfix.prepare(nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh()), sync_batch_norm=True)
    data = [{"views": each, "name": str(each)} for each in torch.randn(16, 2, 4)]
    sampler = WeightedRandomSampler(range(1, 17), 16)
    for batch in ddpfix.shard(DataLoader(data, 7, sampler=sampler), split_batches=True):
        features = checkpoint(model, torch.cat(batch["views"].unbind(1)), use_reentrant=False)
        first, second = ddpfix.gather(features.chunk(2))
        step(model, F.cross_entropy(first @ second.T, torch.arange(len(first))))
    return model.state_dict()


def padded_outputs():
    def collate(sequences):
        return [nn.utils.rnn.pad_sequence(sequences, True, padding) for padding in (0, -100)]

    model = ddpfix.prepare(nn.Embedding(5, 5))
    sequences = [torch.randint(5, (1 + index % 6,)) for index in range(11)]
    for words, labels in ddpfix.shard(DataLoader(sequences, 5, True, collate_fn=collate), split_batches=True):
        scores, labels = ddpfix.gather(model(words), pad_value=0), ddpfix.gather(labels, pad_value=-100)
        step(model, F.cross_entropy(scores.transpose(1, 2), labels))
    return model.state_dict()


def two_loaders_and_a_validation_in_the_middle():
    def loader(count, size):
        return ddpfix.shard(DataLoader(torch.randn(count, 3), size, shuffle=True), split_batches=True)

    model, labelled, unlabelled, valid = (
        ddpfix.prepare(nn.Linear(3, 2)),
        loader(9, 4),
        loader(40, 9),
        loader(7, 6),
    )
    metrics = []
    for _ in range(2):
        for first, second in zip(labelled, unlabelled, strict=False):
            with torch.no_grad():
                metrics.append(torch.cat([ddpfix.gather(model(batch)) for batch in valid]).mean())
            loss = ddpfix.gather(model(first)).square().mean()
            loss = loss + ddpfix.gather(model(second)).tanh().mean()
            step(model, loss + ddpfix.mean(model(first).mean(), weight=len(first)))
    return model.state_dict(), metrics


def a_loader_that_is_cycled():
    model, loader = ddpfix.prepare(nn.Linear(3, 2)), DataLoader(torch.randn(9, 3), 4, shuffle=True)
    loader = ddpfix.shard(loader, split_batches=True)
    batches = iter(loader)
    for _ in range(8):
        if (batch := next(batches, None)) is None:
            batches = iter(loader)
            batch = next(batches)
        step(model, ddpfix.gather(model(batch).flatten()).square().mean())
    return model.state_dict()


def accumulation_over_batches():
    model = ddpfix.prepare(nn.Linear(3, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for index, batch in enumerate(ddpfix.shard(DataLoader(torch.randn(13, 3), 4), split_batches=True)):
        with contextlib.nullcontext() if index % 2 else model.no_sync():
            ddpfix.gather(model(batch)).square().mean().backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


SCRIPTS = [
    the_guide,
    carried_state,
    two_views_through_batch_norm,
    padded_outputs,
    two_loaders_and_a_validation_in_the_middle,
    a_loader_that_is_cycled,
    accumulation_over_batches,
]


def result_of(script):
    torch.manual_seed(0)
    return script()


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")

    def run(rank):
        os.chdir(folder)
        return {script.__name__: result_of(script) for script in SCRIPTS}

    return quietly(run, ranks=3)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the one-device run would take a GPU")
@pytest.mark.parametrize("script", SCRIPTS)
def test_script(script, on_ranks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = result_of(script)
    for results in on_ranks:
        torch.testing.assert_close(results[script.__name__], expected, rtol=1e-4, atol=1e-5)


def test_ranks_with_noise_of_their_own_resume():
    def run(rank):
        torch.manual_seed(rank)
        loader = ddpfix.shard(DataLoader(range(9), 4, shuffle=True), split_batches=True)
        states = ddpfix.gather(torch.get_rng_state()[None])
        unbroken = [batch + torch.rand(()) for batch in loader]
        torch.set_rng_state(states[ddpfix.rank()].clone())
        torch.testing.assert_close([batch + torch.rand(()) for batch in loader], unbroken)

    quietly(run)
