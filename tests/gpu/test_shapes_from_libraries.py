"""Shapes of code from other libraries, each of which once went wrong. `sweeps/` runs the originals."""

import copy
import os

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import get_device_states, set_device_states

import ddpfix

from ..conftest import gpus
from ..oracle import assert_same_weights, differing_weights, fit, plain_sgd, weights_of
from ..ranks import run_ranks
from .parity import assert_same, model_of, split_right, train, whole_with_warning
from .work import gpus_at_work


def batch(step):
    return torch.randn(6, 4, generator=torch.Generator().manual_seed(step)).cuda()


def trained(model, loss=lambda model, x: model(x).square().mean()):
    def step(model, index, rank):
        loss(model, batch(index)).backward()

    return weights_of(fit(model, step, steps=3, optimizer=plain_sgd(model)))


def assert_splits_rightly(build):
    """Returns the prepared model."""
    torch.manual_seed(0)
    plain = build().cuda()
    start, reference = weights_of(plain), trained(plain)
    assert differing_weights(start, reference) == list(reference)
    torch.manual_seed(0)
    model = ddpfix.prepare(build().cuda())
    with gpus_at_work() as working:
        assert_same_weights(trained(model), reference)
    assert {0, 1} <= working()
    assert all(finding.patched for finding in ddpfix.report(model).findings)
    return model


class RunsAgainInBackward(torch.autograd.Function):
    """As an adjoint solver does: only the weights that it is handed get a gradient."""

    @staticmethod
    def forward(context, layer, x, *weights):
        context.layer, context.x, context.weights = layer, x, weights
        return layer(x)

    @staticmethod
    def backward(context, gradient):
        with torch.enable_grad():
            x = context.x.detach().requires_grad_()
            return None, *torch.autograd.grad(context.layer(x), (x, *context.weights), gradient)


class KnowsStockReplicas(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        if getattr(self.second, "_is_replica", False):
            weights = [each for each in vars(self.second).values() if torch.is_tensor(each)]
        else:
            weights = list(self.second.parameters())
        return RunsAgainInBackward.apply(self.second, self.first(x), *weights)


def test_code_that_looks_for_a_replicas_weights_finds_them(two_gpus):
    assert_splits_rightly(KnowsStockReplicas)


class ReplacesItsFlag(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("has_run", torch.tensor(0.0))

    def forward(self, x):
        if not self.has_run:
            self.has_run = torch.tensor(1.0)  # on the CPU
        return super().forward(x)


def test_buffer_replaced_by_a_cpu_tensor(two_gpus):
    model = assert_splits_rightly(lambda: nn.Sequential(ReplacesItsFlag()))
    assert model[0].has_run == 1


class DropsWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.layer.raw_weight = self.layer.weight
        del self.layer.weight

    def forward(self, x):
        self.layer.weight = functional.dropout(self.layer.raw_weight, 0.5)
        return self.layer(x)


def test_weight_dropout_is_split(two_gpus):
    model = ddpfix.prepare(DropsWeights().cuda())
    start = weights_of(model)
    with gpus_at_work() as working:
        end = trained(model)
    assert {0, 1} <= working()
    assert differing_weights(end, start) == list(start)
    assert all(finding.patched for finding in ddpfix.report(model).findings)


class TrainsThroughAMethod(nn.Linear):
    def loss(self, x):
        return functional.linear(x, self.weight, self.bias).square().mean()


def test_method_that_leaves_gpus_idle_is_mentioned(two_gpus):
    plain = TrainsThroughAMethod(4, 4).cuda()
    model = ddpfix.prepare(copy.deepcopy(plain))
    assert_same_weights(*(trained(each, lambda model, x: model.loss(x)) for each in (model, plain)))
    assert any(note.startswith("loss() runs on the first GPU") for note in ddpfix.report(model).notes)


def test_worker_process_without_a_group_gets_no_false_findings():
    def work(rank):
        with gpus(2):
            model = assert_splits_rightly(lambda: nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
            return ddpfix.report(model).findings

    no_launcher = dict.fromkeys(
        ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID"]
    )
    with gpus(2):  # skips here, where there is no way to have two
        visible = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES")}
    assert run_ranks(work, ranks=1, env=no_launcher | visible) == [()]


class FreezesItsWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        output = self.second(self.first(x))
        self.second.weight.detach_()
        return output + self.second(x)


def test_weight_that_forward_detaches_in_place_stays_frozen(two_gpus):
    plain = FreezesItsWeight().cuda()
    model = ddpfix.prepare(copy.deepcopy(plain))
    with gpus_at_work() as working:
        assert_same_weights(trained(model), trained(plain))
    assert not model.second.weight.requires_grad
    assert {0, 1} <= working()


class DrawsAgainInBackward(torch.autograd.Function):
    """As a reversible layer does: it saves the generator's state, and keeps no activations."""

    @staticmethod
    def forward(context, layer, x):
        layer.devices, layer.states = get_device_states(x)
        context.layer, context.x = layer, x
        return layer.noisy(x)

    @staticmethod
    def backward(context, gradient):
        layer, x = context.layer, context.x.detach().requires_grad_()
        with torch.enable_grad(), torch.random.fork_rng(layer.devices):
            set_device_states(layer.devices, layer.states, device_type="cuda")
            output = layer.noisy(x)
        return None, *torch.autograd.grad(output, x, gradient)


class Reversible(nn.Module):
    def __init__(self, noise):
        super().__init__()
        self.first = nn.Linear(4, 4)
        self.noise, self.devices, self.states = noise, None, None

    def noisy(self, x):
        return x * (1 + self.noise * torch.randn(4, device=x.device))

    def forward(self, x):
        return DrawsAgainInBackward.apply(self, self.first(x))


def test_layer_that_saves_its_generators_state_is_split(two_gpus):
    assert_splits_rightly(lambda: Reversible(noise=0))


def test_layer_that_saves_its_generators_state_draws_the_same_noise_in_backward(two_gpus):
    model = ddpfix.prepare(Reversible(noise=1).cuda())
    with gpus_at_work() as working:
        output = model(batch(0))
    output.sum().backward()
    noise = output / model.first(batch(0))
    torch.testing.assert_close(model.first.bias.grad, noise.sum(0))
    assert {0, 1} <= working()


def test_layer_that_forward_converts_to_its_own_dtype_is_split(two_gpus):
    split_right(model_of(lambda net, x: net.second(net.first.to(torch.float32)(x))))


def test_detector_that_samples_each_images_anchors_is_split_without_a_warning(two_gpus):
    def forward(net, x):
        return torch.stack([scores[torch.randperm(8, device=x.device)[:3]] for scores in net.first(x)])

    run = train(model_of(forward), wrap=ddpfix.prepare)
    assert (run.warnings, run.gpus) == ([], {0, 1})


def test_samples_that_a_permutation_pairs_run_whole(two_gpus):
    whole_with_warning(model_of(lambda net, x: net.first(x + x[torch.randperm(len(x), device=x.device)])))


def test_padding_that_first_differs_between_the_chunks_in_a_later_batch_is_noticed(two_gpus):
    def forward(net, images):
        width = max(image.shape[2] for image in images)
        padded = torch.stack([functional.pad(image, (0, width - image.shape[2])) for image in images])
        return net.first(padded.prod(1).mT).tanh().mean(1)

    def loss(model, index):
        widths = (4, 4, 4, 4 + 4 * index)
        return (
            model([torch.linspace(0, 1, 24 * width).view(3, 8, -1).cuda() for width in widths])
            .square()
            .mean()
        )

    run = train(model_of(forward), loss, ddpfix.prepare)
    assert_same(run, train(model_of(forward), loss))
    assert run.gpus == {0, 1} and "runs-whole" in run.findings


def test_a_draw_for_each_sample_does_not_hide_padding_that_only_the_gradients_show(two_gpus):
    """torchvision's detectors draw a size for each image, and pad all to the largest."""

    def forward(net, images):
        widths = [image.shape[1] + int(torch.empty(1).uniform_(0, 1)) for image in images]
        padded = torch.stack([functional.pad(each, (0, max(widths) - each.shape[1])) for each in images])
        features = net.first(padded.mT).tanh().mean()
        return 100 + features / 1000

    def loss(model, index):
        return 1000 * model([torch.linspace(0, 1, 8 * width).view(8, -1).cuda() for width in (2, 2, 6, 6)])

    whole_with_warning(model_of(forward), loss)


def test_custom_operator_with_a_backward_in_python_is_split(two_gpus):
    """torchvision registers `roi_align` in this way."""

    @torch.library.custom_op("ddpfix_tests::scale", mutates_args=())
    def scale(x: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
        return x * factors

    scale.register_autograd(
        lambda ctx, gradient: (gradient * ctx.saved_tensors[0], None),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
    )
    split_right(model_of(lambda net, x: net.second(scale(net.first(x), x))))
