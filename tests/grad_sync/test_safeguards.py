"""Faults that no reducer can repair are named, once, and healthy look-alikes are not."""

import os
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ddpfix

from ..cases.case import WIDTH, TwoLayers
from ..cases.reduction import WithSpare
from ..oracle import assert_same_weights
from ..ranks import launch, run_ranks, succeeded
from ..training import batch, one_device, seeded, stack, train, warned


def only_warning(run, name, **settings):
    """The text of the one warning that each rank gives."""
    outcomes = succeeded(launch(run, **settings))
    for outcome in outcomes:
        assert len(warned(outcome, name)) == 1, outcome.warnings
        assert warned(outcome, "") == warned(outcome, name)
    return warned(outcomes[0], name)[0]


def assert_silent(run, **settings):
    assert [warned(outcome, "") for outcome in succeeded(launch(run, **settings))] == [[], []]


def test_parameters_that_no_rank_trains_are_named():
    text = only_warning(lambda rank: train(ddpfix.prepare(WithSpare()), rank, steps=20), "never-trained")
    assert "spare.bias and spare.weight" in text
    assert "first." not in text


def test_frozen_parameters_are_not():
    def run(rank):
        model = WithSpare()
        model.spare.requires_grad_(False)
        train(ddpfix.prepare(model), rank, steps=20)

    assert_silent(run)


def test_a_safeguard_can_be_skipped_or_made_an_error():
    assert_silent(lambda rank: train(ddpfix.prepare(WithSpare(), skip=("never-trained",)), rank))
    for outcome in launch(lambda rank: train(ddpfix.prepare(WithSpare(), strict=True), rank)):
        assert "never-trained" in outcome.error


@pytest.mark.parametrize(
    ("build", "difference"),
    [
        (
            lambda odd: nn.Linear(WIDTH, 3 + odd),
            f"weight has shape (3, {WIDTH}) on rank 0 but (4, {WIDTH}) on rank 2",
        ),
        (lambda odd: stack(2 + odd), "4.weight exists on rank 2 but not on rank 0"),
        (
            lambda odd: stack().to(torch.float64 if odd else torch.float32),
            "0.weight has dtype torch.float32 on rank 0",
        ),
    ],
    ids=["shape", "layer", "dtype"],
)
@pytest.mark.parametrize("group", [None, True], ids=["no group", "group"])
def test_different_models_are_an_error_on_every_rank(build, difference, group):
    for outcome in launch(lambda rank: train(ddpfix.prepare(build(rank == 2)), rank), ranks=3, group=group):
        assert difference in outcome.error


def test_a_prepare_that_fails_leaves_the_model_as_it_was():
    def run(rank):
        model = stack(2 + rank)
        with pytest.raises(RuntimeError, match="different"):
            ddpfix.prepare(model)
        hooks = [key for each in model.parameters() for key in each._post_accumulate_grad_hooks or ()]
        return (
            type(model) is nn.Sequential,
            [*hooks, *model[0]._forward_pre_hooks],
            train(ddpfix.prepare(seeded(stack)), rank),
        )

    for is_plain, hooks, weights in run_ranks(run, group=True):
        assert (is_plain, hooks) == (True, [])
        assert_same_weights(weights, one_device(seeded(stack), range(2)))


def test_a_layer_added_on_one_rank_only_is_an_error():
    def run(rank):
        model = ddpfix.prepare(stack(2))
        train(model, rank, steps=2)
        if rank == 1:
            model.append(nn.Linear(WIDTH, WIDTH))
        train(model, rank, steps=2)

    for outcome in launch(run):
        assert "4.weight exists on rank 1 but not on rank 0" in outcome.error


@pytest.mark.parametrize(
    ("missing", "steps", "end"),
    [
        (1, 2, lambda: os._exit(1)),
        (2, 2, lambda: time.sleep(5)),
        (0, 2, lambda: None),
        (1, None, lambda: time.sleep(5)),
    ],
    ids=["dies", "stalls", "runs out of batches", "never prepares"],
)
def test_a_missing_rank_is_named_by_the_others(missing, steps, end):
    def run(rank):
        if rank != missing or steps:
            train(ddpfix.prepare(stack(), bucket_cap_mb=1e-6), rank, steps if rank == missing else 5)
        end()

    outcomes = launch(run, ranks=4, group=4, limit=40)
    for outcome in outcomes[:missing] + outcomes[missing + 1 :]:
        assert f"ddpfix: rank {missing} did not reach" in outcome.error
        assert "ddpfix.shard(loader)" in outcome.error
        assert "skipped a bad batch" in outcome.error


def test_a_slow_rank_is_waited_for():
    def run(rank):
        model = ddpfix.prepare(seeded(stack))
        model.register_forward_pre_hook(lambda *_: time.sleep(0.4 * rank))
        return train(model, rank, steps=2)

    for weights in run_ranks(run):
        assert_same_weights(weights, one_device(seeded(stack), range(2), steps=2))


@pytest.mark.parametrize("when", [2, 20])
def test_drift_names_the_first_parameter(when):
    def run(rank):
        model = ddpfix.prepare(stack())
        train(model, rank, steps=when)
        with torch.no_grad():
            model[2].weight[0, 0] += 1e-6 * (rank == 2)
            model[4].bias += rank == 2
        train(model, rank, steps=15)

    assert "2.weight differs between rank 0 and rank 2" in only_warning(run, "weights-drift", ranks=3)


def test_a_codebook_is_named_and_batch_statistics_are_not():
    class Net(TwoLayers):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(WIDTH)
            self.register_buffer("codebook", torch.zeros(WIDTH))
            self.register_buffer("steps", torch.tensor(0))

        def forward(self, x):
            self.codebook.lerp_(x.mean(0), 0.1)
            self.steps += 1
            return super().forward(self.norm(x) - self.codebook)

    def run(rank):
        model = ddpfix.prepare(Net())
        train(model, rank)
        return dict(model.named_buffers())

    assert "Each rank changes codebook in" in only_warning(run, "learned-buffer")
    torch.testing.assert_close(*run_ranks(run))


def test_identical_batches_are_named_in_spite_of_dropout():
    def run(rank):
        torch.manual_seed(rank)
        train(ddpfix.prepare(nn.Sequential(stack(), nn.Dropout())), 0)

    assert "ddpfix.shard" in only_warning(run, "identical-batches")


def test_one_input_with_different_labels_is_not():
    def run(rank):
        model = ddpfix.prepare(stack())
        for index in range(6):
            nn.functional.mse_loss(model(batch(0, 0)), batch(index, rank)).backward()

    assert_silent(run)


def test_a_step_on_gradients_that_stayed_under_no_sync():
    def run(rank):
        model = ddpfix.prepare(stack())
        with model.no_sync():
            train(model, rank)

    assert "optimizer.step()" in only_warning(run, "unexchanged-step")


def test_a_step_on_a_new_head_that_nothing_announced():
    def run(rank):
        model = ddpfix.prepare(TwoLayers().requires_grad_(False))
        model.second = nn.Linear(WIDTH, WIDTH)
        train(nn.Sequential(model.first, model.second), rank, steps=1)

    outcomes = succeeded(launch(run, group=True))
    assert all(not warned(outcome, "") for outcome in outcomes)  # its frozen sibling gave the signal

    def unannounced(rank):
        model = ddpfix.prepare(TwoLayers())
        train(model, rank, steps=1)
        model.second = nn.Linear(WIDTH, WIDTH)
        train(model.second, rank, steps=1)

    assert "second.bias and second.weight" in only_warning(unannounced, "unexchanged-step")


def test_weights_that_were_used_before_the_broadcast():
    def run(rank):
        model = ddpfix.prepare(seeded(TwoLayers, rank))
        (batch(0, rank) @ model.first.weight).square().mean().backward()
        return model.first.weight.detach()

    assert "first.weight" in only_warning(run, "late-broadcast")
    torch.testing.assert_close(*run_ranks(run))


def test_without_gloo_between_hosts_the_models_group_is_used():
    def run(rank):
        if rank == 1:
            os.environ["GLOO_SOCKET_IFNAME"] = "no-such-interface"
        weights = train(ddpfix.prepare(seeded(WithSpare, rank), bucket_cap_mb=1e-6), rank, steps=4)
        assert_same_weights(weights, one_device(seeded(WithSpare), range(2), steps=4))

    assert "GLOO_SOCKET_IFNAME" in only_warning(run, "no-host-group", group=4)


@pytest.mark.parametrize(
    ("env", "named"),
    [
        ({"MASTER_PORT": None}, "MASTER_PORT is not set"),
        ({"WORLD_SIZE": None}, "WORLD_SIZE"),
        ({"RANK": "7"}, "RANK='7'"),
    ],
)
def test_half_a_launcher_is_an_error_only_when_the_group_is_needed(env, named):
    def run(rank):
        model = ddpfix.prepare(stack())
        with torch.no_grad():
            model(batch(0, rank))
        with pytest.raises(RuntimeError, match="torchrun") as raised:
            train(model, rank)
        return str(raised.value), dist.is_initialized()

    for message, has_group in run_ranks(run, env=env):
        assert named in message
        assert not has_group


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"find_unused_params": True}, "Did you mean 'find_unused_parameters'"),
        ({"sync_batchnorm": True}, "Did you mean 'sync_batch_norm'"),
        ({"stratgy": "ddp"}, "Did you mean 'strategy'"),
        ({"process_group": "world"}, "new_group"),
        ({"bucket_cap_mb": "25"}, "bucket_cap_mb must give sizes"),
    ],
)
def test_bad_keywords(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ddpfix.prepare(stack(), **keywords)
