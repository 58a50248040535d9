"""`shard` on iterable data sets."""

import random
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import ddpfix

from ..ranks import launch, succeeded
from .training import quietly

WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}


class Shuffled(IterableDataset):
    """Shuffles with the global generator, and splits itself between workers but not between ranks."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __iter__(self):
        worker = get_worker_info()
        own = (
            torch.arange(self.count)[worker.id :: worker.num_workers] if worker else torch.arange(self.count)
        )
        assert worker is None or worker.dataset is self
        yield from own[torch.randperm(len(own))]


class ReadOnce(IterableDataset):
    def __init__(self, count):
        self.samples = iter(range(count))

    def __iter__(self):
        return self.samples


class SplitsItself(IterableDataset):
    def __init__(self, counts):
        self.counts = counts

    def __iter__(self):
        rank = dist.get_rank()
        start = sum(self.counts[:rank])
        own, worker = range(start, start + self.counts[rank]), get_worker_info()
        return iter(own[worker.id :: worker.num_workers] if worker else own)


LOADERS = {
    "shuffled": lambda size: DataLoader(Shuffled(25), size),
    "drop_last": lambda size: DataLoader(Shuffled(29), size, drop_last=True),
    "read once": lambda size: DataLoader(ReadOnce(20), size),
    "empty": lambda size: DataLoader(ReadOnce(0), size),
    "workers": lambda size: DataLoader(Shuffled(25), size, **WORKERS),
    "persistent workers": lambda size: DataLoader(Shuffled(25), size, persistent_workers=True, **WORKERS),
}


def whole_batches(name, size, split_batches, seed=0):
    torch.manual_seed(seed)
    loader = ddpfix.shard(LOADERS[name](size), split_batches=split_batches)
    batches = [ddpfix.gather(batch).tolist() for _ in range(2) for batch in loader]
    return batches, isinstance(loader.dataset, Shuffled) and len(loader)


@pytest.mark.parametrize(("size", "split_batches"), [(6, True), (2, False)])
def test_the_ranks_hold_the_batches_of_one_device(size, split_batches):
    def run(rank):
        return {
            name: whole_batches(name, size, split_batches, rank * ("workers" in name)) for name in LOADERS
        }

    assert quietly(run, ranks=3) == [{name: whole_batches(name, 6, False) for name in LOADERS}] * 3


def test_a_stream_that_splits_itself_is_not_split_again_and_all_ranks_end_together():
    def run(rank):
        for counts in ([8, 8, 8], [11, 5, 8], [0, 9, 1]):
            for split_batches in (False, True):
                for settings in ({}, WORKERS) if counts[0] == 11 else ({},):
                    loader = DataLoader(SplitsItself(counts), 4, **settings)
                    batches = [
                        ddpfix.gather(each) for each in ddpfix.shard(loader, split_batches=split_batches)
                    ]
                    assert sorted(torch.cat(batches).tolist()) == list(range(sum(counts)))
                    assert max(map(len, batches)) <= (4 if split_batches else 12)
        return [len(each) for each in ddpfix.shard(DataLoader(SplitsItself([11, 5, 8]), 2, drop_last=True))]

    assert quietly(run, ranks=3) == [[2, 2]] * 3


def test_samples_of_any_type_show_whether_a_stream_splits_itself():
    class Records(IterableDataset):
        def __init__(self, numbers):
            self.numbers = numbers

        def __iter__(self):
            return (SimpleNamespace(value=torch.tensor(each), tags={"a", "b"}) for each in self.numbers)

    def run(rank):
        for numbers in (range(12), range(rank, 12, 2)):
            loader = DataLoader(
                Records(numbers), 2, collate_fn=lambda batch: [int(each.value) for each in batch]
            )
            assert sorted(each for batch in ddpfix.shard(loader) for each in ddpfix.gather(batch)) == [
                *range(12)
            ]

    quietly(run)


def test_a_stream_of_ready_batches_is_dealt_out():
    def run(rank):
        loader = ddpfix.shard(DataLoader(ReadOnce(5), batch_size=None))
        return [ddpfix.gather([each, each]) for each in loader]

    assert quietly(run) == [[[0, 0, 1, 1], [2, 2, 3, 3], [4, 4]]] * 2


class Buffered(IterableDataset):
    """Draws from Python's generator for each sample."""

    def __iter__(self):
        held = []
        for number in range(20):
            held.append(number)
            if len(held) > 3:
                yield held.pop(random.randrange(len(held)))
        yield from held


class Drawn(IterableDataset):
    """Draws from torch's generator for each sample."""

    def __iter__(self):
        left = list(range(20))
        while left:
            yield left.pop(int(torch.randint(len(left), ())))


def noisy_collate(samples):
    torch.rand(len(samples) * 100)
    return torch.tensor(samples)


def test_the_ranks_read_one_order_whatever_else_they_draw():
    in_a_worker = {**WORKERS, "num_workers": 1, "collate_fn": noisy_collate}

    def run(rank):
        torch.manual_seed(rank)
        random.seed(rank)
        for stream, settings in ((Shuffled(20), {}), (Buffered(), {}), (Drawn(), in_a_worker)):
            loader, orders = ddpfix.shard(DataLoader(stream, 3, **settings), split_batches=True), []
            for _ in range(2):
                orders.append([])
                for batch in loader:
                    torch.rand(len(batch)), random.sample(range(9), len(batch))  # as dropout does
                    orders[-1] += ddpfix.gather(batch).tolist()
                assert sorted(orders[-1]) == list(range(20))
            assert orders[0] != orders[1]
        return torch.rand(1).item()

    assert len(set(quietly(run))) == 2


def test_a_stream_that_splits_itself_may_draw_noise_and_hold_equal_samples():
    class Noisy(SplitsItself):
        def __iter__(self):
            return (each + torch.rand(()) / 2 for each in super().__iter__())

    class FewValues(SplitsItself):
        def __iter__(self):
            return (each % 7 for each in super().__iter__())

    def run(rank):
        torch.manual_seed(rank)
        loaders = (ddpfix.shard(DataLoader(kind([30, 30]), 4)) for kind in (Noisy, FewValues))
        return [sum(len(ddpfix.gather(batch)) for batch in loader) for loader in loaders]

    assert quietly(run) == [[60, 60]] * 2


def test_a_stream_whose_own_generator_differs_between_the_ranks_is_told():
    class Unseeded(IterableDataset):
        def __iter__(self):
            return iter(np.random.default_rng().permutation(100))

    class PartsLater(IterableDataset):
        def __iter__(self):
            random.random()
            yield from range(4)
            yield from range(4 + dist.get_rank(), 40)

    def run(rank):
        list(ddpfix.shard(DataLoader(Unseeded(), 4)))
        list(islice(ddpfix.shard(DataLoader(PartsLater(), 2)), 4))

    first, second = (outcome.warnings for outcome in succeeded(launch(run)))
    assert "have both read 100 of the same samples" in first[0]
    assert ["default_rng(0)" in second[0], "now give different samples" in second[1]] == [True, True]
