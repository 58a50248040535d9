"""Private torch names, and stock DDP for when supervision is off."""

import gc
import weakref
from operator import attrgetter

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import ddpfix
from ddpfix.torch_private import reducer

from ..cases.reduction import WithSpare
from ..oracle import assert_same_weights, weights_of
from ..ranks import launch, run_ranks, succeeded
from ..training import batch, one_device, seeded, stack, train, warned


@pytest.mark.parametrize("name", reducer.REQUIRED_NAMES + reducer.OPTIONAL_NAMES)
def test_the_private_name_exists(name):
    assert reducer.missing_names([name]) == []


def test_the_private_attributes_of_a_wrapper_exist():
    def run(rank):
        wrapper = DistributedDataParallel(stack())
        before = reducer.collectives_so_far(wrapper.process_group)
        train(wrapper, rank, steps=1)
        return (
            reducer.feature_tied_to_own_reducer(wrapper),
            reducer.is_joining(wrapper),
            hasattr(wrapper, reducer.JOIN_CONFIG),
            reducer.timeout_of(wrapper.process_group).total_seconds(),
            reducer.collectives_so_far(wrapper.process_group) > before,
        )

    assert run_ranks(run, group=41) == [(None, False, True, 41, True)] * 2


def assert_falls_back(wrap, reason, **settings):
    def run(rank):
        return train(wrap(seeded(WithSpare, rank)), rank)

    for outcome in succeeded(launch(run, **settings)):
        assert_same_weights(outcome.value, one_device(seeded(WithSpare), range(2)))
        (warning,) = warned(outcome, "unsupervised-ddp")
        assert reason in warning
        assert "neither repaired nor reported" in warning


@pytest.mark.parametrize("group", [None, True], ids=["no group", "group"])
@pytest.mark.parametrize(
    "name",
    ["distributed.Reducer._autograd_hook", "_C._will_engine_execute_node", "_C._current_autograd_node"],
)
def test_with_a_private_name_removed(name, group):
    def wrap(model):
        owner, _, attribute = name.rpartition(".")
        delattr(attrgetter(owner)(torch), attribute)
        return ddpfix.prepare(model)

    assert_falls_back(wrap, f"torch.{name}", group=group)


def test_with_supervision_skipped():
    assert_falls_back(
        lambda model: ddpfix.prepare(model, skip=("supervised-reduction",)), "'find_unused_parameters': True"
    )


def test_with_static_graph():
    assert_falls_back(lambda model: ddpfix.prepare(model, static_graph=True), "static_graph=True")


def test_with_somebody_elses_static_graph():
    assert_falls_back(
        lambda model: DistributedDataParallel(ddpfix.prepare(model), static_graph=True),
        "static_graph=True",
        group=True,
    )


def test_no_sync_join_and_deletion_still_work():
    def run(rank):
        gc.disable()
        model = ddpfix.prepare(seeded(stack), skip=("supervised-reduction",))
        with model.join():
            train(model, rank, steps=2 + rank)
        weights = weights_of(model)
        model.zero_grad()
        with model.no_sync():
            model(batch(0, rank)).sum().backward()
        gradient, watched = model[0].bias.grad.tolist(), weakref.ref(model)
        del model
        return weights, gradient, watched() is None

    first, second = run_ranks(run)
    assert_same_weights(first[0], second[0])
    assert first[1] != second[1]
    assert first[2]


@pytest.mark.parametrize("skip", [(), ("supervised-reduction",)], ids=["supervised", "stock"])
def test_prepare_broadcasts_the_weights_if_there_is_a_group(skip):
    """A script may copy or evaluate the model before the first step, when stock DDP does not exist yet."""

    def run(rank):
        return weights_of(ddpfix.prepare(seeded(stack, rank), skip=skip))

    for outcome in succeeded(launch(run, group=True)):
        assert_same_weights(outcome.value, weights_of(seeded(stack, 0)))
