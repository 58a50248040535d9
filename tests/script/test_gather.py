"""What `gather` and `mean` return, and their errors."""

import math
import re
import time
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import ddpfix

from ..ranks import launch, run_ranks, succeeded
from .training import quietly, source_of

Pair = namedtuple("Pair", "left right")
DTYPES = (torch.bool, torch.uint8, torch.int16, torch.bfloat16, torch.float64, torch.complex128)


@dataclass
class Record:
    ids: torch.Tensor


def test_one_process_does_the_plain_thing():
    value = {"scores": torch.ones(2)}
    assert ddpfix.gather(value) is value
    assert ddpfix.mean(value["scores"], weight=3) is value["scores"]
    assert (ddpfix.mean(2), ddpfix.rank(), dist.is_initialized()) == (2, 0, False)
    for call in (
        lambda: ddpfix.mean([1.0]),
        lambda: ddpfix.mean(1.0, weight=torch.ones(2)),
        lambda: ddpfix.gather(value, pad_value="0"),
    ):
        with pytest.raises(TypeError, match="takes"):
            call()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_values(device):
    def run(rank):
        rows = torch.arange(rank, device=device) + 10 * rank  # rank 0 has none
        parts = {"a": Pair(rows, [rows, Record(rows)]), "names": [f"r{rank}"] * rank, "task": "same", 3: None}
        whole = ddpfix.gather(dict(reversed(parts.items())) if rank == 1 else parts)
        pair = whole["a"]
        assert [each.tolist() for each in (pair.left, pair.right[0], pair.right[1].ids)] == [[10, 20, 21]] * 3
        assert pair.left.device == rows.device
        assert (whole["names"], whole["task"], whole[3]) == (["r1", "r2", "r2"], "same", None)

        for size in (1, 5000):  # within the host message, and after it
            tensors = [torch.full((size, 3), rank, dtype=dtype, device=device).T for dtype in DTYPES]
            *gathered, on_host = ddpfix.gather([*tensors, torch.tensor(rank)])
            for dtype, each in zip(DTYPES, gathered, strict=True):
                expected = torch.arange(3).repeat_interleave(3).to(dtype)[:, None].expand(9, size)
                assert torch.equal(each.cpu(), expected)
            assert (on_host.tolist(), on_host.is_cpu) == ([0, 1, 2], True)

        with torch.inference_mode():
            padded = ddpfix.gather(torch.ones(1, rank + 1, device=device), pad_value=-1)
        assert padded.tolist() == [[1, -1, -1], [1, 1, -1], [1, 1, 1]]
        assert ddpfix.gather(torch.ones(1, 2, device=device) if rank else torch.empty(0)).shape == (2, 2)
        assert ddpfix.gather(np.arange(rank)[::-1]).tolist() == [0, 1, 0]
        assert ddpfix.gather((str(rank),)) == ("0", "1", "2")

        assert ddpfix.mean(rank) == pytest.approx(1)
        assert ddpfix.mean([math.nan, 1, 5][rank], weight=[0, 3, 1][rank]) == 2
        assert ddpfix.mean(torch.tensor([rank, 3], device=device)).tolist() == pytest.approx([1, 3])
        assert ddpfix.mean(0.0, weight=0) == 0

    quietly(run, ranks=3, on_gpus=device == "cuda", group=device == "cuda")


def test_padding_gets_no_gradient():
    def run(rank):
        own = torch.ones(1, rank + 1, requires_grad=True)
        (ddpfix.gather(own, pad_value=0) * torch.tensor([[1, 2], [3, 4]])).sum().backward()
        return (own.grad / 2).tolist()

    assert run_ranks(run) == [[[1]], [[3, 4]]]


def test_a_difference_is_named_on_every_rank():
    ones = torch.ones(2, 3)
    cases = [
        (({"a": ones}, {"a": ones, "b": ones}), "value['b'] is missing on rank 0, and a tensor on rank 1"),
        (((ones, None), (ones, ones)), "value[1] is a plain value on rank 0, and a tensor on rank 1"),
        (([ones], [ones, ones]), "a sequence of 1 on rank 0, and a sequence of 2 on rank 1"),
        ((ones, ones.double()), "torch.float32 on rank 0, and torch.float64 on rank 1"),
        ((ones, ones.T), "(2, 3) on rank 0, and (3, 2) on rank 1. Put the samples along dim 0, or pass pad"),
        ((ones, ones[0]), "squeeze()"),
        (({"n": 1}, {"n": 2}), "value['n'] is 1 on rank 0, and 2 on rank 1"),
    ]

    def run(rank):
        for values, text in cases:
            with pytest.raises(RuntimeError, match=re.escape(text)):
                ddpfix.gather(values[rank])
        with pytest.raises(RuntimeError, match=r"shape \(2, 3\) on rank 0, and a number on rank 1"):
            ddpfix.mean([ones, 1.0][rank])
        with pytest.raises(ValueError, match=r"is -1\.0 on rank 1"):
            ddpfix.mean(1.0, weight=-rank)
        with pytest.raises(TypeError, match="to_dense"):
            ddpfix.gather(ones.to_sparse())
        still_works = ddpfix.gather([rank])
        with pytest.raises(RuntimeError, match=r"rank 0: ddpfix\.gather \(.*\n.*rank 1: ddpfix\.mean \("):
            [ddpfix.gather, ddpfix.mean][rank](ones)
        return still_works

    assert run_ranks(run) == [[0, 1]] * 2


@pytest.mark.parametrize("is_first_call", [True, False])
def test_a_rank_that_does_not_come_is_named(is_first_call):
    def run(rank):
        if not is_first_call:
            ddpfix.mean(1)
        if rank == 1:
            return time.sleep(5)
        return ddpfix.gather(torch.ones(1))

    error = launch(run, group=4)[0].error
    assert re.search(r"rank 1 did not reach ddpfix\.gather \(.+:\d+\)", error)


def test_gather_on_one_rank_while_the_other_trains():
    def run(rank):
        model = ddpfix.prepare(nn.Linear(2, 2))
        scores = model(torch.ones(1, 2))
        (scores if rank else ddpfix.gather(scores)).sum().backward()

    for outcome in launch(run, group=30):
        assert re.search(r"rank 0: ddpfix\.gather.*\n.*rank 1: the end of backward", outcome.error)


def test_new_weights_that_only_one_rank_calls():
    def run(rank):
        model = ddpfix.prepare(nn.Sequential(nn.Linear(2, 2)))
        model(torch.ones(1, 2)).sum().backward()
        model.append(nn.Linear(2, 2))
        scores = (model[0] if rank else model)(torch.ones(1, 2))
        ddpfix.gather(scores).sum().backward()
        return model[1].weight.tolist(), model[1].weight.grad.tolist()

    first, second = run_ranks(run, group=30)
    assert first == second


def test_after_the_group_is_destroyed_a_process_is_alone():
    def run(rank):
        together = ddpfix.gather([rank])
        dist.destroy_process_group()
        return together, ddpfix.gather([rank]), ddpfix.rank(), dist.is_initialized()

    assert run_ranks(run) == [([0, 1], [0], 0, False), ([0, 1], [1], 1, False)]


def test_a_list_with_an_item_for_each_sample_is_told():
    def run(rank):
        data = [(torch.ones(number + 3), number) for number in range(4)]
        (batch,) = ddpfix.shard(DataLoader(data, 2, collate_fn=list))
        samples = [sample for sample, _ in batch]
        for _ in ddpfix.shard(DataLoader(range(4), 2)):
            ddpfix.gather((samples[0], samples[0]))  # two columns, as a mask leaves them
            ddpfix.gather([torch.ones(2), torch.ones(2)])
            ddpfix.gather([{"boxes": each} for each in samples])
            with pytest.raises(RuntimeError, match="one item for each sample"):
                ddpfix.gather(samples[rank:])
            return sorted(map(len, ddpfix.gather([each.cpu().numpy() for each in samples])))

    for outcome in succeeded(launch(run)):
        (warning,) = outcome.warnings
        assert "list-of-samples" in warning
        assert '{"boxes": each}' in source_of(warning, __file__)
        assert outcome.value == [3, 4, 5, 6]
