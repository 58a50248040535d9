"""Static graphs, arguments that a wrapper moves, and blocks that choose another GPU."""

import contextlib
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ddpfix

from ...oracle import assert_same_weights, weights_of
from ...ranks import run_ranks
from ...training import seeded, stack
from .scripts import Run, observed


def accumulating_with_a_static_graph(wrap):
    def script(run):
        model = stack(2) if len(run.ranks) > 1 else wrap(stack(2))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for index in range(9):
            with model.no_sync() if len(run.ranks) == 1 and index % 3 < 2 else contextlib.nullcontext():
                model(run.batch(index)).square().mean().backward()
            if index % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
        return weights_of(model)

    return script


def test_a_static_graph_accumulates():
    scripts = [
        accumulating_with_a_static_graph(lambda model: ddpfix.prepare(model, static_graph=True)),
        accumulating_with_a_static_graph(
            lambda model: DistributedDataParallel(ddpfix.prepare(model), static_graph=True)
        ),
    ]
    for results in run_ranks(lambda rank: [observed(each, Run((rank,)))[0] for each in scripts], group=20):
        for weights in results:
            assert_same_weights(weights, observed(scripts[0], Run((0, 1)))[0])


@dataclass(slots=True)
class Record:
    scale: torch.Tensor
    last: object = None


class WithPenalty(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = stack(1)

    def forward(self, x, notes):
        output = self.body(x)
        notes["terms"].append(output.square().mean())
        notes["record"].last = notes["last"] = output.abs().mean()
        return output


def test_what_forward_writes_into_an_argument_survives_the_move_to_a_gpu():
    def script(run, wrap, home):
        def loss(x, index):
            notes = {"terms": [], "record": Record(torch.ones((), device=home))}
            return (
                model(x.to(home), notes).mean() + sum(notes["terms"]) + notes["last"] + notes["record"].last
            )

        return run.fit(model := wrap(seeded(WithPenalty)), loss=loss)

    def run(rank):
        torch.cuda.set_device(rank)
        wraps = [
            lambda model: ddpfix.prepare(model.cuda()),
            lambda model: DistributedDataParallel(ddpfix.prepare(model.cuda()), [rank]),
            lambda model: DistributedDataParallel(ddpfix.prepare(model.cuda()), [rank], static_graph=True),
        ]
        return [script(Run((rank,)), wrap, home) for wrap in wraps for home in ("cpu", "cuda")]

    for results in run_ranks(run, group=True, on_gpus=True):
        for weights in results:
            assert_same_weights(weights, script(Run((0, 1)), lambda model: model, "cpu"))


def train_in_a_device_block(rank):
    run = Run((rank,), device="cuda")
    model = run.prepare(stack(1))
    with torch.cuda.device(0):
        _, said = observed(lambda run: run.fit(model), run)
    return said, observed(lambda run: run.fit(run.prepare(stack(1))), run)[1]


def test_a_device_block_is_named():
    _, ((warning,), without_block) = run_ranks(train_in_a_device_block, group=True, on_gpus=True)
    assert "Remove the torch.cuda.device block" in warning
    assert "`with torch.cuda.device(0):`" in warning
    assert without_block == []
