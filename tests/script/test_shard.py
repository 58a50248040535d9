import random

import numpy as np
import pytest
import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    Sampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

import ddpfix

from ..ranks import run_ranks

SAMPLES = list(range(22))


class ByLength(Sampler):
    """Whole batches of its own, in an order from three sources of randomness."""

    def __init__(self):
        self.rng = np.random.default_rng()

    def __len__(self):
        return 6

    def __iter__(self):
        batches = [SAMPLES[start : start + 4] for start in range(0, 22, 4)]
        for shuffle in (random.shuffle, np.random.shuffle, self.rng.shuffle):
            shuffle(batches)
        return iter(batches)


LOADERS = {
    "in order": lambda: DataLoader(SAMPLES, batch_size=3),
    "shuffled": lambda: DataLoader(SAMPLES, batch_size=3, shuffle=True),
    "own generator": lambda: DataLoader(
        SAMPLES, 3, True, generator=torch.Generator().manual_seed(torch.initial_seed())
    ),
    "subset": lambda: DataLoader(SAMPLES * 2, batch_size=3, sampler=SubsetRandomSampler(SAMPLES)),
    "weighted": lambda: DataLoader(
        SAMPLES, 3, sampler=WeightedRandomSampler([1] * 22, 22, replacement=False)
    ),
    "own batches": lambda: DataLoader(SAMPLES, batch_sampler=ByLength()),
    "no batches": lambda: DataLoader(SAMPLES, batch_size=None, shuffle=True),
    "distributed": lambda: DataLoader(SAMPLES, batch_size=3, sampler=DistributedSampler(SAMPLES)),
    "workers": lambda: DataLoader(
        SAMPLES, 3, True, num_workers=1, persistent_workers=True, multiprocessing_context="fork"
    ),
}


def samples_of(loader):
    batches = [torch.as_tensor(each).view(-1).tolist() for each in loader]
    assert len(batches) == len(loader)
    return [sample for each in batches for sample in each]


@pytest.mark.parametrize("name", LOADERS)
def test_the_ranks_cover_the_data_in_as_many_batches(name):
    def run(rank):
        torch.manual_seed(rank)
        loader = ddpfix.shard(LOADERS[name]())
        assert ddpfix.shard(loader) is loader
        return len(loader), samples_of(loader), samples_of(loader)

    lengths, *epochs = zip(*run_ranks(run, ranks=3, group=name == "distributed"), strict=True)
    assert len(set(lengths)) == 1
    for shares in epochs:
        seen = [sample for share in shares for sample in share]
        assert set(seen) == set(SAMPLES)
        assert len(seen) < len(SAMPLES) + 3
    assert (epochs[0] == epochs[1]) == (name == "in order")


def test_drop_last_repeats_nothing_and_the_original_is_untouched():
    def run(rank):
        original = DataLoader(SAMPLES, batch_size=3, shuffle=True, drop_last=True, collate_fn=sorted)
        loader, state = ddpfix.shard(original), random.getstate()
        return list(loader), len(original), random.getstate() == state

    shares, lengths, is_state_kept = zip(*run_ranks(run, ranks=3), strict=True)
    assert len({sample for share in shares for each in share for sample in each}) == 3 * 2 * 3
    assert (lengths, all(is_state_kept)) == ((7, 7, 7), True)


@pytest.mark.parametrize("name", ["shuffled", "distributed"])
def test_set_epoch_resumes(name):
    def run(rank):
        loader = ddpfix.shard(LOADERS[name]())
        epochs = [samples_of(loader) for _ in range(4)]
        loader.sampler.set_epoch(1)
        return [samples_of(loader), samples_of(loader)] == epochs[1:3]

    assert all(run_ranks(run, group=True))


def test_one_rank_gets_the_loader_itself():
    loader = LOADERS["shuffled"]()
    assert ddpfix.shard(loader) is loader


def test_what_cannot_be_split_gets_an_error_with_a_remedy():
    def run(rank):
        with pytest.raises(ValueError, match=r"batch_size=None.*leave split_batches out"):
            ddpfix.shard(LOADERS["no batches"](), split_batches=True)
        with pytest.raises(ValueError, match=r"DistributedSampler.*shuffle=True"):
            sampler = DistributedSampler(SAMPLES, num_replicas=2, rank=rank)
            ddpfix.shard(DataLoader(SAMPLES, 4, sampler=sampler), split_batches=True)
        return torch.distributed.is_initialized()

    assert run_ranks(run) == [False, False]
    with pytest.raises(TypeError, match="takes a torch DataLoader"):
        ddpfix.shard(SAMPLES)
    with pytest.raises(TypeError, match="True or False"):
        ddpfix.shard(DataLoader(SAMPLES), split_batches="no")
