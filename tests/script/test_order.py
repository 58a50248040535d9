"""`shard` follows the order of one device, whatever the sampler and however the ranks were seeded."""

import copy
import pickle
import random
import threading
from itertools import count, islice

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    Sampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    random_split,
)

import ddpfix

from ..ranks import launch, own_warnings, run_ranks, succeeded
from .training import quietly

SAMPLES = list(range(22))
WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}


class Ragged(Sampler):
    """Batches of 1 to 6 samples, each drawn from the global generators only when it is asked for."""

    def __iter__(self):
        for _ in range(6):
            yield torch.randperm(22)[: random.randint(1, 6)].tolist()


class Negated(DataLoader):
    def __iter__(self):
        return (-batch for batch in super().__iter__())


def own_generator():
    return torch.Generator().manual_seed(torch.initial_seed())


LOADERS = {
    "in order": lambda: DataLoader(SAMPLES, 7),
    "shuffled": lambda: DataLoader(SAMPLES, 7, shuffle=True),
    "drop_last": lambda: DataLoader(SAMPLES, 4, shuffle=True, drop_last=True),
    "smaller than the ranks": lambda: DataLoader(SAMPLES, 2, shuffle=True),
    "own generator": lambda: DataLoader(SAMPLES, 5, shuffle=True, generator=own_generator()),
    "replacement": lambda: DataLoader(SAMPLES, 5, sampler=RandomSampler(SAMPLES, True, 99, own_generator())),
    "subset": lambda: DataLoader(SAMPLES, 4, sampler=SubsetRandomSampler(np.arange(3, 20))),
    "weighted": lambda: DataLoader(SAMPLES, 4, sampler=WeightedRandomSampler(range(22), 30)),
    "own batches": lambda: DataLoader(SAMPLES, batch_sampler=Ragged()),
    "indexed by batch": lambda: DataLoader(
        torch.arange(22), None, sampler=BatchSampler(RandomSampler(SAMPLES), 7, False)
    ),
    "subclass": lambda: Negated(SAMPLES, 7, shuffle=True),
    "workers": lambda: DataLoader(SAMPLES, 7, shuffle=True, **WORKERS),
    "persistent workers": lambda: DataLoader(SAMPLES, 7, shuffle=True, persistent_workers=True, **WORKERS),
}


def whole_batches(name, seed):
    """A look at one batch, then two epochs, in a script that draws numbers of its own in between."""
    torch.manual_seed(seed)
    random.seed(seed)
    loader = ddpfix.shard(LOADERS[name](), split_batches=True)
    batches, draws = [ddpfix.gather(next(iter(loader))).tolist()], []
    for _ in range(2):
        for batch in loader:
            batches.append(ddpfix.gather(batch).tolist())
            draws.append((torch.rand(()).item(), random.random()))
    return batches, draws, name == "own batches" or (len(loader), len(loader.sampler), loader.batch_size)


def test_split_batches_are_those_of_one_device():
    by_rank = quietly(lambda rank: {name: whole_batches(name, max(rank - 1, 0)) for name in LOADERS}, ranks=3)
    for name in LOADERS:
        expected = whole_batches(name, 0)
        assert by_rank[0][name] == by_rank[1][name] == expected, name
        assert by_rank[2][name][0] == expected[0], name  # though it has another seed


def test_each_rank_loads_only_its_slice():
    class Counting(list):
        def __getitem__(self, index):
            loaded.append(index)
            return index

    def run(rank):
        return [
            batch.tolist() for batch in ddpfix.shard(DataLoader(Counting(range(9)), 7), split_batches=True)
        ], loaded

    loaded = []
    assert run_ranks(run, ranks=3) == [
        ([[0, 1, 2], [7]], [0, 1, 2, 7]),
        ([[3, 4], [8]], [3, 4, 8]),
        ([[5, 6], [7]], [5, 6, 7]),
    ]


def epoch_of(loader):
    return [batch.tolist() for batch in loader]


@pytest.mark.parametrize("split_batches", [False, True])
def test_shuffling_is_as_on_one_device(split_batches):
    def make(**settings):
        return ddpfix.shard(
            DataLoader(SAMPLES, 4, **(settings or {"shuffle": True})), split_batches=split_batches
        )

    def run(rank):
        torch.manual_seed(0)
        first, second = make(), make()
        assert any(not torch.equal(one, other) for one, other in zip(first, second, strict=True))
        assert epoch_of(make()) != epoch_of(make())

        state, unbroken = torch.get_rng_state(), epoch_of(first)
        resumed = make()
        torch.set_rng_state(state)
        assert epoch_of(resumed) == unbroken
        first.sampler.set_epoch(1)
        assert epoch_of(first) == unbroken

        for sampler in (RandomSampler(SAMPLES, True, 10**10), (index % 22 for index in count())):
            assert len(list(islice(make(sampler=sampler), 3))) == 3

        keys = dist.distributed_c10d._get_default_store().num_keys
        ddpfix.gather([])
        before = keys()
        for _ in range(20):
            epoch_of(first)
        ddpfix.gather([])
        assert keys() < before + 10

        for duplicate in (copy.deepcopy(second), pickle.loads(pickle.dumps(second))):
            assert (duplicate.__class__, len(duplicate)) == (DataLoader, len(second))
            assert ddpfix.shard(duplicate) is duplicate

    quietly(run)


def test_set_epoch_gives_the_same_order_in_a_new_process():
    def run(rank, start):
        torch.manual_seed(0)
        loader, epochs = ddpfix.shard(DataLoader(SAMPLES, 4, shuffle=True)), []
        for epoch in range(start, 3):
            loader.sampler.set_epoch(epoch)
            epochs.append(epoch_of(loader))
            torch.rand(1)
        return epochs

    unbroken, resumed = run_ranks(run, 0)[1], run_ranks(run, 2)[1]
    assert unbroken[1] != unbroken[2] == resumed[0]


def test_no_shared_generator_is_rewound():
    class DrawsInAThread(Sampler):
        def __init__(self):
            self.drawn = []

        def __iter__(self):
            thread = threading.Thread(
                target=lambda: self.drawn.append((random.random(), torch.rand(()).item()))
            )
            thread.start()
            thread.join()
            return iter(SAMPLES)

    def run(rank=0):
        torch.manual_seed(0)
        random.seed(0)
        sampler = DrawsInAThread()
        loader = ddpfix.shard(DataLoader(SAMPLES, 4, sampler=sampler))
        for _ in range(3):
            epoch_of(loader)
        return sampler.drawn, random.random(), torch.rand(()).item()

    assert run_ranks(run) == [run()] * 2


def test_an_order_larger_than_the_store_takes_at_once():
    def run(rank):
        names = [f"{index:0200}" for index in range(70_000)]
        random.Random(rank).shuffle(names)
        loader = DataLoader(dict.fromkeys(names, 0), 10_000, sampler=names, collate_fn=len)
        return list(ddpfix.shard(loader))

    assert quietly(run) == [[10_000, 10_000, 10_000, 5000]] * 2


def test_iterating_on_one_rank_alone():
    def run(rank):
        loader = ddpfix.shard(DataLoader(SAMPLES, 4, shuffle=True), split_batches=True)
        if rank == 0:
            next(iter(loader))
        with pytest.raises(RuntimeError, match=r"iteration 2 .* iteration 1.*use the original loader"):
            for batch in loader:
                ddpfix.gather(batch)
        loader = ddpfix.shard(DataLoader(SAMPLES, 4, shuffle=True))
        if rank == 1:
            with pytest.raises(RuntimeError, match="rank 0 did not reach this iteration"):
                next(iter(loader))

    run_ranks(run, group=3)


def test_a_loader_that_keeps_an_iterator_of_its_own_gets_an_error():
    class Endless(DataLoader):
        def __init__(self, *args):
            super().__init__(*args)
            self.batches = super().__iter__()

        def __iter__(self):
            return self.batches

    for outcome in launch(lambda rank: next(iter(ddpfix.shard(Endless(SAMPLES, 4))))):
        assert "cannot split Endless" in outcome.error


class Files(torch.utils.data.Dataset):
    def __init__(self, names, rank):
        self.names, self.log = names, f"rank{rank}.log"

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        raise AssertionError("shard loads no sample")


def shuffled(seed):
    return random.Random(seed).sample(range(40), 40)


DIFFERENT = {
    "dataset.indices": lambda seed: DataLoader(Subset(range(40), shuffled(seed)[10:])),
    "dataset.datasets[1].indices": lambda seed: DataLoader(
        TensorDataset(torch.ones(2))
        + random_split(range(40), [30, 10], torch.Generator().manual_seed(seed))[0]
    ),
    "dataset.names": lambda seed: DataLoader(
        Files([f"{each}.png" for each in shuffled(seed)], dist.get_rank())
    ),
    "dataset.tensors[0]": lambda seed: DataLoader(TensorDataset(torch.tensor(shuffled(seed)))),
    "sampler.indices": lambda seed: DataLoader(
        range(40), sampler=SubsetRandomSampler(np.array(shuffled(seed)[:9]))
    ),
    "is 20 on rank 0 and 21 on rank 1": lambda seed: DataLoader(range(20 + seed), shuffle=True),
}


def test_data_sets_that_differ_are_told():
    def run(rank):
        for name, make in DIFFERENT.items():
            ddpfix.shard(make(0))
            with own_warnings() as caught:
                # Each warning comes once for a line, so each loader gets a line of its own.
                loader = eval(
                    compile("shard(made)", name, "eval"), {"shard": ddpfix.shard, "made": make(rank)}
                )
            assert "datasets-differ" in str(caught[0].message)
            assert name in str(caught[0].message)
        assert len(list(loader)) == 10 + rank
        with pytest.raises(RuntimeError, match=r"cannot split the batches.*20 on rank 0 and 21"):
            ddpfix.shard(make(rank), split_batches=True)
        with pytest.raises(RuntimeError, match=r"batch_size=4, and rank 1 has .*batch_size=5"):
            ddpfix.shard(DataLoader(SAMPLES, 4 + rank), split_batches=True)

    assert [outcome.warnings for outcome in succeeded(launch(run, group=True))] == [[], []]


@pytest.mark.parametrize("split_batches", [True, False])
def test_the_samplers_attributes_can_be_read_and_set(split_batches):
    def run(rank):
        sampler = torch.utils.data.WeightedRandomSampler(torch.ones(6), 12)
        loader = ddpfix.shard(DataLoader(range(6), 4, sampler=sampler), split_batches=split_batches)
        assert (loader.batch_sampler.batch_size, loader.sampler.weights.sum()) == (4, 6)
        loader.sampler.weights = torch.eye(6, dtype=torch.float64)[5]
        loader.sampler.num_samples, loader.batch_sampler.batch_size = 7, 6 if split_batches else 3
        return [ddpfix.gather(batch).tolist() for batch in loader]

    assert quietly(run) == [[[5] * 6, [5]]] * 2
