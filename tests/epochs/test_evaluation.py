"""An evaluation over a sharded loader that is never gathered gets one warning, and a right script none."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import ddpfix
from ddpfix.epochs.evaluation import WATCH

from ..ranks import own_warnings, run_ranks


def train(model, loader):
    for batch in loader:
        model.train()(batch).sum().backward()


@torch.no_grad()
def scores_of(model, loader):
    return torch.cat([model.eval()(batch) for batch in loader])


def never_gathered(model, loader):
    for _ in range(3):
        train(model, loader)
        scores_of(model, loader).mean()


def only_evaluates(model, loader):
    scores_of(model, loader).mean()


def gathered_in_the_loop(model, loader):
    with torch.no_grad():
        assert sum(len(ddpfix.gather(model.eval()(batch))) for batch in loader) == len(loader.dataset)
    train(model, loader)


def gathered_after_two_loops(model, loader):
    ddpfix.gather([scores_of(model, loader), scores_of(model, ddpfix.shard(DataLoader(torch.ones(4, 2))))])
    train(model, loader)


def reduced_by_the_script(model, loader):
    dist.all_reduce(scores_of(model, loader).sum())
    train(model, loader)


def gathered_over_another_group(model, loader):
    group = dist.new_group()
    dist.all_gather_object([None, None], scores_of(model, loader), group)
    train(model, loader)


def evaluates_over_a_whole_loader(model, loader):
    for batch in loader:
        train(model, [batch])
        scores_of(model, DataLoader(torch.ones(4, 2)))


def makes_targets_in_each_step(model, loader):
    for batch in loader:
        train(model, [scores_of(model, [batch])])


def updates_batch_norm(model, loader):
    torch.optim.swa_utils.update_bn(loader, model)
    train(model, loader)


def warnings_of(script, **settings):
    WATCH.has_warned = False
    with own_warnings() as caught:
        torch.manual_seed(0)
        loader = ddpfix.shard(DataLoader(torch.randn(80, 2), 20))
        script(
            ddpfix.prepare(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), strict=True, **settings), loader
        )
        del loader
    return [str(each.message) for each in caught if "ungathered" in str(each.message)]


def test_only_a_script_at_fault_is_told():
    right = [
        gathered_in_the_loop,
        gathered_after_two_loops,
        reduced_by_the_script,
        gathered_over_another_group,
        evaluates_over_a_whole_loader,
        makes_targets_in_each_step,
        updates_batch_norm,
    ]

    def run(rank):
        for script in (never_gathered, only_evaluates):
            (warning,) = warnings_of(script)
            assert "scores, y = ddpfix.gather((model(x), y))" in warning
            assert "model.eval()(batch)" in warning
        assert warnings_of(never_gathered, skip=["ungathered-evaluation"]) == []
        return {script.__name__: warnings_of(script) for script in right}

    assert run_ranks(run) == [{script.__name__: [] for script in right}] * 2


def test_it_is_told_when_the_group_is_destroyed():
    def run(rank):
        kept = []

        def script(model, loader):
            kept.extend([model, loader, scores_of(model, loader)])
            dist.destroy_process_group()

        return len(warnings_of(script))

    assert run_ranks(run) == [1, 1]
