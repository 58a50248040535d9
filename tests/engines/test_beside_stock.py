"""Scripts that are right with stock DDP stay right with the line."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ddpfix

from ..cases.case import WIDTH
from ..oracle import assert_same_weights, differing_weights, plain_sgd, weights_of
from ..ranks import launch, succeeded
from ..training import batch, one_device, seeded, stack, train, warned

WITH_WRAPPER = [
    lambda model: ddpfix.prepare(DistributedDataParallel(model)),
    lambda model: DistributedDataParallel(ddpfix.prepare(model)),
]


def quietly(run, **settings):
    """What each rank returned, with no warning of ddpfix's."""
    outcomes = succeeded(launch(run, **settings))
    assert not [text for outcome in outcomes for text in warned(outcome, "")]
    return [outcome.value for outcome in outcomes]


def test_join_leaves_no_gradient_for_the_next_epoch():
    def two_epochs(model, ranks, to_none):
        optimizer = plain_sgd(model)
        for epoch in range(2):
            with model.join():
                for index in range(2 + 2 * max(ranks)):
                    for rank in (rank for rank in ranks if index < 2 + 2 * rank):
                        (model(batch(4 * epoch + index, rank)).square().mean() / len(ranks)).backward()
                    optimizer.step()
                    optimizer.zero_grad(set_to_none=to_none)
        return weights_of(model)

    def run(rank):
        wraps = ddpfix.prepare, lambda model: ddpfix.prepare(model, gradient_as_bucket_view=True)
        return [
            two_epochs(wrap(seeded(stack)), [rank], to_none)
            for wrap in (*wraps, WITH_WRAPPER[0])
            for to_none in (True, False)
        ]

    expected = two_epochs(ddpfix.prepare(seeded(stack)), [0, 1], True)
    for results in quietly(run, group=True):
        for weights in results:
            assert_same_weights(weights, expected)


def test_a_copy_of_a_wrappers_module_is_private_until_it_is_prepared():
    def run(rank):
        private, shared = [], []
        for wrap in WITH_WRAPPER:
            wrapper = wrap(seeded(stack))
            for copied in (copy.deepcopy(wrapper.module), copy.deepcopy(copy.deepcopy(wrapper.module))):
                private.append(train(copied, rank, steps=3 + rank))
            shared.append(train(ddpfix.prepare(copy.deepcopy(wrapper.module)), rank))
            shared.append(train(copy.deepcopy(wrapper), rank))
        return private, shared

    for rank, (private, shared) in enumerate(quietly(run, group=True)):
        for weights in private:
            assert_same_weights(weights, one_device(seeded(stack), [rank], steps=3 + rank))
        for weights in shared:
            assert_same_weights(weights, one_device(seeded(stack), range(2)))


def test_the_first_call_may_be_an_evaluation_on_one_rank():
    def run(rank):
        results = []
        for wrap in WITH_WRAPPER:
            for evaluate in (lambda model, x: model.eval()(x), lambda model, x: model.module(x)):
                model = wrap(seeded(stack, rank))
                if rank == len(results) % 2:
                    evaluate(model, batch(9, 0))
                dist.barrier()
                results.append(train(model.train(), rank))
        return results

    for results in quietly(run, group=20):
        for weights in results:
            assert_same_weights(weights, one_device(seeded(stack), range(2)))


def test_what_replicate_ignores_stays_on_its_rank():
    def run(rank):
        from torch.distributed._composable.replicate import replicate

        def replicated(model):
            return replicate(model, ignored_modules=[model[2]])

        def called_first(model):
            replicated(model)
            with torch.no_grad():
                model(batch(0, 0))
            return ddpfix.prepare(model)

        wraps = [
            replicated,
            lambda model: ddpfix.prepare(replicated(model)),
            lambda model: replicated(ddpfix.prepare(model)),
            called_first,
        ]
        return [train(wrap(seeded(stack)), rank) for wrap in wraps]

    first, second = quietly(run, group=True)
    assert differing_weights(first[0], second[0]) == ["2.weight", "2.bias"]
    for stock, *ours in (first, second):
        for weights in ours:
            assert_same_weights(weights, stock)


@pytest.mark.parametrize("trains_first", [True, False])
def test_a_model_that_is_loaded_whole_has_to_be_prepared_again(trains_first):
    def run(rank, after_loading):
        model, file = ddpfix.prepare(seeded(stack), strict=True), io.BytesIO()
        train(model, rank, steps=2 * trains_first)
        torch.save(model if trains_first else seeded(stack), file)
        assert b"ddpfix" not in file.getvalue()
        model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        return train(after_loading(model), rank)

    for outcome in succeeded(launch(run, lambda model: model, group=True)):
        (warning,) = warned(outcome, "")
        assert "model = ddpfix.prepare(torch.load(" in warning
    reference = seeded(stack)
    one_device(reference, range(2), steps=2 * trains_first)
    expected = one_device(reference, range(2))
    for remedy in (ddpfix.prepare, DistributedDataParallel):
        for weights in quietly(lambda rank, remedy=remedy: run(rank, remedy), group=True):
            assert_same_weights(weights, expected)


class SparseMixer(nn.Module):
    def __init__(self, layout, multiply):
        super().__init__()
        matrix = torch.randn(WIDTH, WIDTH).relu().to_sparse(layout=layout)
        self.body, self.mix, self.multiply = stack(1), nn.Parameter(matrix), multiply

    def forward(self, x):
        return self.body(self.multiply(self.mix, x.T).T)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_parameters_train():
    kinds = [
        (torch.sparse_coo, torch.sparse.mm),
        (torch.sparse_coo, lambda mix, x: mix.to_dense() @ x),
        (torch.sparse_csr, torch.sparse.mm),
    ]

    def trained(kind, wrap, ranks):
        model = wrap(seeded(lambda: SparseMixer(*kind), ranks[0]))
        for index in range(3):
            model.zero_grad()
            model(torch.cat([batch(index, rank) for rank in ranks])).square().mean().backward()
            plain_sgd(model).step()
        return {name: each.detach().to_dense() for name, each in model.named_parameters()}

    expected = [trained(kind, lambda model: model, [0, 1]) for kind in kinds]
    for results in quietly(lambda rank: [trained(kind, ddpfix.prepare, [rank]) for kind in kinds]):
        torch.testing.assert_close(results, expected)
