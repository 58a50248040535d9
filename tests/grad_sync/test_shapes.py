"""Other shapes of the faults in the sample cases."""

import copy
import gc
import io
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import ddpfix

from ..cases.case import WIDTH, TwoLayers
from ..oracle import assert_same_weights, fit, plain_sgd, weights_of
from ..ranks import launch, run_ranks, succeeded
from ..training import (
    TINY_BUCKETS,
    assert_trains_right,
    batch,
    names,
    one_device,
    seeded,
    stack,
    train,
    warned,
)

SHAPES = []


def shape(build):
    SHAPES.append(build)
    return build


def plain_step(model, index, rank):
    model(batch(index, rank)).square().mean().backward()


@shape
def experts_chosen_by_the_data():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(WIDTH))

        def forward(self, x):
            return torch.stack([self.experts[row.argmax()](row) for row in x])

    return Net(), plain_step


@shape
def no_gradient_at_all_on_one_rank():
    class Net(TwoLayers):
        def forward(self, x, skip):
            return x * 2 if skip else super().forward(x)

    def step(model, index, rank):
        model(batch(index, rank).requires_grad_(), index % 3 == rank).square().mean().backward()

    return Net(), step


@shape
def sparse_lookup_that_no_module_announces():
    class Net(TwoLayers):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.randn(9, WIDTH))

        def forward(self, x, rows):
            return super().forward(x + nn.functional.embedding(rows, self.table, sparse=True).sum(0))

    def step(model, index, rank):
        model(batch(index, rank), torch.arange((index + rank) % 3) * 2).square().mean().backward()
        assert model.table.grad.is_sparse
        if rank or dist.is_initialized():  # momentum and decay take no sparse gradient
            model.table.grad = model.table.grad.to_dense()

    return Net(), step


@shape
def complex_half_and_empty_parameters():
    class Net(TwoLayers):
        def __init__(self):
            super().__init__()
            self.turn = nn.Parameter(torch.randn(WIDTH, dtype=torch.complex64))
            self.wide = nn.Parameter(torch.tensor(1.0, dtype=torch.float64))
            self.empty = nn.Parameter(torch.zeros(0, dtype=torch.bfloat16))
            self.count = nn.Parameter(torch.tensor([3]), requires_grad=False)
            self.register_buffer("mask", torch.ones(WIDTH, dtype=torch.bool).expand(4, WIDTH))
            self.register_buffer("graph", torch.eye(4).to_sparse())
            self.register_buffer("phase", torch.tensor(1j).conj())

        def forward(self, x):
            x = self.graph @ (x * self.turn * self.phase).imag * self.mask
            return super().forward(x) * self.wide + self.empty.sum()

    return Net(), plain_step


@shape
def channels_last_convolution():
    def step(model, index, rank):
        model(batch(index, rank).view(1, 2, 4, 4)).square().mean().backward()

    return nn.Sequential(nn.Conv2d(2, 3, 2), nn.Conv2d(3, 2, 2)).to(memory_format=torch.channels_last), step


@shape
def checkpoints_inside_checkpoints():
    class Net(TwoLayers):
        def forward(self, x):
            def twice(x):
                return checkpoint(
                    self.second, checkpoint(self.second, x, use_reentrant=True), use_reentrant=True
                )

            return checkpoint(twice, self.first(x), use_reentrant=True)

    return Net(), plain_step


@shape
def whole_model_inside_a_checkpoint():
    def step(model, index, rank):
        x = batch(index, rank).requires_grad_()
        checkpoint(
            model, checkpoint(model, x, use_reentrant=True), use_reentrant=True
        ).square().mean().backward()

    return stack(), step


@shape
def parameters_used_with_no_module_call():
    def step(model, index, rank):
        (batch(index, rank) @ model.first.weight @ model.second.weight).square().mean().backward()

    return TwoLayers(), step


@shape
def backward_for_chosen_inputs():
    def step(model, index, rank):
        model(batch(index, rank)).square().mean().backward(inputs=list(model[2 * (index % 3)].parameters()))

    return stack(), step


@shape
def inner_loop_through_functional_call():
    def step(model, index, rank):
        weights, x = dict(model.named_parameters()), batch(index, rank)
        slopes = torch.autograd.grad(model(x).square().mean(), list(weights.values()), create_graph=True)
        adapted = {
            name: weight - slope / 5 for (name, weight), slope in zip(weights.items(), slopes, strict=True)
        }
        torch.func.functional_call(model, adapted, x.flip(1)).square().mean().backward()

    return stack(), step


@shape
def gradient_masked_by_a_later_hook():
    def step(model, index, rank):
        if index == 2:
            for parameter in model.parameters():
                parameter.register_post_accumulate_grad_hook(mask)
        plain_step(model, index, rank)

    def mask(parameter):
        parameter.grad[0] = 0

    return stack(), step


@shape
def weight_resized_in_place():
    def step(model, index, rank):
        if index == 0 and len(model.second.weight) == WIDTH:
            with torch.no_grad():
                model(batch(0, 0))
            model.second.weight.data = model.second.weight.data.repeat(2, 1)
            model.second.bias.data = model.second.bias.data.repeat(2)
        plain_step(model, index, rank)

    return TwoLayers(), step


@shape
def one_rank_reloads_its_own_weights():
    def step(model, index, rank):
        if index == 3 and rank == 0:
            model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
            model.load_state_dict(dict(kept), assign=True)
        if index == 4 and rank == 1:
            model.double().float()
        plain_step(model, index, rank)

    model = stack()
    kept = list(model.named_parameters())
    return model, step


@shape
def forward_under_no_sync_and_backward_outside():
    def step(model, index, rank):
        for extra in range(rank + 1):
            with getattr(model, "no_sync", torch.enable_grad)():
                loss = model(batch(index, 10 + extra)).square().mean()
            loss.backward()
        plain_step(model, index, rank)

    return stack(), step


@pytest.mark.parametrize("build", SHAPES, ids=lambda build: build.__name__)
@pytest.mark.parametrize("group", [None, True], ids=["no group", "group"])
def test_trains_as_on_one_device(build, group):
    assert_trains_right(build, lambda model: ddpfix.prepare(model, **TINY_BUCKETS), group=group)


def test_weights_resized_after_training_began():
    class Net(TwoLayers):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(1, WIDTH))

        def forward(self, x):
            return self.second(self.first(x) * self.scale.flatten())

    def run(wrap, ranks):
        def step(model, index, rank):
            layer = model.second
            if index == 2 and len(layer.weight) == WIDTH:
                layer.weight.data = layer.weight.data.repeat(2, 1)
                layer.bias.data = layer.bias.data.repeat(2) + ranks[0]  # the first rank's values count
            if index == 4:
                model.scale.data = model.scale.data.reshape(WIDTH, 1)
            plain_step(model, index, rank)

        model = wrap(seeded(Net, 0))
        return weights_of(fit(model, step, ranks=ranks, steps=6, optimizer=plain_sgd(model)))

    for weights in run_ranks(lambda rank: run(ddpfix.prepare, [rank])):
        assert_same_weights(weights, run(lambda model: model, [0, 1]))


def test_parameters_registered_in_another_order():
    def build(rank):
        layers = {"a": seeded(stack, 1), "b": seeded(stack, 2)}
        model = nn.ModuleDict({name: layers[name] for name in sorted(layers, reverse=rank == 1)})
        model.forward = lambda x: layers["b"](layers["a"](x))
        return model

    for weights in run_ranks(lambda rank: train(ddpfix.prepare(build(rank)), rank)):
        assert_same_weights(weights, one_device(build(0), range(2)))


@pytest.mark.parametrize("entry", ["forward", "child"])
@pytest.mark.parametrize("group", ["none", "before", "after"])
def test_weights_are_broadcast_before_the_first_forward(entry, group):
    def run(rank):
        model = ddpfix.prepare(seeded(lambda: nn.Sequential(stack()), rank))
        if group == "after":
            dist.init_process_group("gloo")
        train(model if entry == "forward" else model[0], rank)
        return weights_of(model)

    for weights in run_ranks(run, group=group == "before"):
        assert_same_weights(weights, one_device(seeded(lambda: nn.Sequential(stack())), range(2)))


def test_a_group_made_by_hand_after_prepare_is_found_from_a_child(tmp_path):
    def run(rank, file):
        model = ddpfix.prepare(seeded(lambda: nn.Sequential(stack())))
        dist.init_process_group("gloo", init_method=f"file://{file}", rank=rank, world_size=2)
        return train(model[0], rank)

    no_launcher = dict.fromkeys(
        ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID"]
    )
    for weights in run_ranks(run, tmp_path / "store", env=no_launcher):
        assert_same_weights(weights, one_device(seeded(stack), range(2)))


def test_a_cast_does_not_cut_bucket_views_off():
    def run(rank):
        model = ddpfix.prepare(seeded(stack), gradient_as_bucket_view=True)
        train(model, rank, steps=2)
        return train(model.double().float(), rank, steps=2)

    reference = seeded(stack)
    one_device(reference, range(2), steps=2)
    expected = one_device(reference, range(2), steps=2)
    for weights in run_ranks(run):
        assert_same_weights(weights, expected)


def test_lazy_layers_start_from_the_same_weights():
    def build():
        return nn.Sequential(nn.LazyLinear(5), nn.Tanh(), nn.LazyLinear(3))

    def run(rank):
        return train(ddpfix.prepare(seeded(build, rank)), rank)

    for outcome in succeeded(launch(run, group=True)):
        assert_same_weights(outcome.value, one_device(seeded(build), range(2)))
        assert not warned(outcome, "")


def test_two_prepared_models_that_share_a_weight():
    def build():
        encoder, decoder = stack(), stack()
        decoder[2].weight = encoder[0].weight
        return encoder, decoder

    def run(rank):
        models = [ddpfix.prepare(model, **TINY_BUCKETS) for model in seeded(build, rank)]
        return train(ddpfix.prepare(nn.Sequential(*models, nn.Linear(WIDTH, 1))), rank)

    reference = one_device(nn.Sequential(*seeded(build), nn.Linear(WIDTH, 1)), range(2))
    for weights in run_ranks(run):
        assert_same_weights(weights, reference)


def test_a_backbone_outlives_the_prepared_model_that_first_held_it():
    def run(rank, wrap, fit):
        backbone = seeded(stack)
        pretraining = wrap(nn.Sequential(backbone, stack()))
        fit(pretraining, rank, steps=2)
        tuning = wrap(nn.Sequential(backbone, stack()))
        fit(tuning, rank, steps=2)
        del pretraining
        return fit(tuning, rank, steps=2)

    expected = run(range(2), lambda model: model, one_device)
    for weights in run_ranks(run, ddpfix.prepare, train):
        assert_same_weights(weights, expected)


def test_an_unused_parameter_that_is_dropped_from_the_buckets_can_return():
    class Net(TwoLayers):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x) if self.calls in (1, 20, 21) else self.second(x)

    for weights in run_ranks(lambda rank: train(ddpfix.prepare(seeded(Net)), rank, steps=22)):
        assert_same_weights(weights, one_device(seeded(Net), range(2), steps=22))


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_saved_model_holds_nothing_of_ddpfix(trained, wrapped):
    def run(rank):
        model = nn.Sequential(nn.GRUCell(WIDTH, WIDTH), stack())
        model = ddpfix.prepare(DistributedDataParallel(model) if wrapped else model)
        if trained:
            train(model, rank, steps=2)
        file = io.BytesIO()
        torch.save(model, file, _use_new_zipfile_serialization=False)
        file.seek(0)
        return b"ddpfix" in file.getvalue(), type(torch.load(file, weights_only=False)).__name__

    expected = "DistributedDataParallel" if wrapped else "Sequential"
    assert run_ranks(run, group=True) == [(False, expected)] * 2


def test_deleting_a_trained_model_frees_it_without_the_cycle_collector():
    def run(rank):
        gc.disable()
        model = ddpfix.prepare(stack())
        train(model, rank, steps=3)
        watched = [weakref.ref(model), weakref.ref(model[0].weight), weakref.ref(model[0].weight.grad)]
        del model
        return [each() is None for each in watched]

    assert run_ranks(run) == [[True] * 3] * 2


@pytest.mark.parametrize("trained", [False, True])
def test_restore_leaves_no_hook_and_no_exchange(trained):
    def run(rank):
        from torch.optim.optimizer import _global_optimizer_post_hooks

        model = ddpfix.prepare(seeded(stack))
        if trained:
            train(model, rank, steps=2)
        ddpfix.restore(model)
        hooks = [*_global_optimizer_post_hooks]
        hooks += [key for each in model.parameters() for key in each._post_accumulate_grad_hooks or ()]
        hooks += [
            key
            for each in model.modules()
            for key in (*each._forward_pre_hooks, *vars(each._forward_pre_hooks))
        ]
        return hooks, train(model, rank)["0.bias"].tolist()

    (hooks, first), (_, second) = run_ranks(run)
    assert hooks == []
    assert first != second


def test_training_goes_on_alone_after_the_group_is_destroyed():
    def run(rank):
        model = ddpfix.prepare(seeded(stack))
        train(model, rank, steps=2)
        dist.destroy_process_group()
        return None if rank else (train(model, rank, steps=2), ddpfix.report(model))

    reference = seeded(stack)
    one_device(reference, range(2), steps=2)
    weights, report = run_ranks(run, group=True)[0]
    assert_same_weights(weights, one_device(reference, [0], steps=2))
    assert names(report) == set()
