"""Samples that `shard` repeats count once, or get a warning."""

import pytest
import torch
from torch.utils.data import DataLoader

import ddpfix

from ..ranks import launch, succeeded
from ..script.training import quietly, source_of


def split(count, batch_size):
    return ddpfix.shard(DataLoader(torch.arange(1.0, count + 1), batch_size), split_batches=True)


def token_mean(batch):
    """As if each sample had 50 tokens."""
    return ddpfix.mean(batch.mean().item(), weight=50 * len(batch))


@pytest.mark.parametrize("split_batches", [True, False])
def test_each_sample_counts_once(split_batches):
    def run(rank):
        for count in (1, 2, 7, 9, 10, 13, 14):
            data = [(number, str(number)) for number in range(count)]
            loader = ddpfix.shard(DataLoader(data, 4, shuffle=True), split_batches=split_batches)
            in_loop, names, own, pending, in_pairs = [], [], [], [], []
            for step, batch in enumerate(loader, 1):
                numbers, texts = ddpfix.gather(batch)
                in_loop += numbers.tolist()
                names += texts
                own.append(batch[0])
                pending += batch[0].tolist()
                if step % 2 == 0 or step == len(loader):
                    in_pairs += ddpfix.gather(pending)
                    pending = []
            after_loop = ddpfix.gather(torch.cat(own)).tolist()
            as_list = torch.cat(ddpfix.gather(own)).tolist()
            for seen in (in_loop, map(int, names), in_pairs, after_loop, as_list):
                assert sorted(seen) == list(range(count))
            if count > 10:  # a value of each rank's own is not taken for the last batch
                assert ddpfix.gather(torch.tensor([rank])).tolist() == [0, 1, 2]

    quietly(run, ranks=3)


def test_repeats_that_cannot_be_left_out_are_told_once():
    def run(rank):
        loader = ddpfix.shard(DataLoader(torch.arange(7.0), 4))
        for _ in range(2):
            for batch in loader:
                ddpfix.mean(batch.mean(), weight=len(batch))
        return [ddpfix.gather(batch).mean().item() for batch in loader]

    for outcome in succeeded(launch(run)):
        (warning,) = outcome.warnings
        assert "repeated-samples" in warning
        assert outcome.value == [3]


def test_a_validation_inside_the_training_loop():
    def run(rank=0):
        results, validation = [], split(4, 2)
        for batch in split(5, 2):  # the last has one sample
            if batch[0] > 2:
                for each in validation:
                    results.append(token_mean(each))
            results.append(ddpfix.mean(batch.mean().item(), weight=50 * len(batch)))
        return results

    assert quietly(run) == [run()] * 2


def test_loaders_that_are_read_together():
    def run(rank=0):
        alike = [token_mean(b) for _, b in zip(split(3, 2), split(5, 4), strict=True)]
        rows = [ddpfix.gather(b).tolist() for _, b in zip(split(3, 2), split(8, 4), strict=True)]
        # Only one of these two ends in a repeat, and nothing shows which the value comes from.
        unlike = [
            ddpfix.mean(b.mean().item(), weight=7) for b, _ in zip(split(8, 4), split(3, 2), strict=True)
        ]
        for _ in split(3, 2):
            own = torch.cat(list(split(4, 2)))
            nested = ddpfix.mean(own.mean().item())
        return alike, rows, unlike, nested

    for outcome in succeeded(launch(run)):
        assert outcome.value == run()
        zipped, nested = (source_of(each, __file__) + each for each in outcome.warnings)
        assert ["weight=7" in zipped, "nested = " in nested, "several loaders" in nested] == [True] * 3


def test_a_total_that_is_gathered_after_the_loop_is_told():
    def run(rank):
        arrays = [batch.numpy() for batch in split(9, 4)]
        ddpfix.gather(arrays)
        count = sum(len(batch) for batch in split(7, 2))
        ddpfix.gather(torch.tensor(count))
        ddpfix.gather(torch.tensor(sum(len(batch) for batch in split(8, 2))))  # it has no repeats
        for batch in split(7, 2):
            ddpfix.gather(batch)
        ddpfix.gather(torch.get_rng_state()[None])

    for outcome in succeeded(launch(run)):
        of_arrays, of_count = (source_of(each, __file__) for each in outcome.warnings)
        assert "gather(arrays)" in of_arrays
        assert "tensor(count)" in of_count
