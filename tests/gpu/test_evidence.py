"""A call is split only where the trial has shown that to be right, whatever machine it runs on."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import ddpfix

from ..conftest import gpus
from .parity import Net, assert_same, batch, model_of, plain_loss, split_right, train, whole_with_warning


def test_a_convolution_does_not_loosen_the_tolerance(two_gpus):
    class Model(nn.Conv1d):
        def forward(self, x):
            return super().forward(x) * (1 + 1e-3 * x.std(0).mean() ** 8)

    whole_with_warning(
        lambda: Model(3, 4, 3), lambda model, index: model(batch(index, 4, 3, 8)).square().mean()
    )


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_tf32_is_off_in_the_trial_and_only_there(precision, two_gpus, capsys):
    torch.backends.cudnn.allow_tf32 = True  # the default, which `gpus` turns off on real ones

    def forward(net, x):
        print(len(x), torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision(), end=";")
        return net.first(x)

    torch.set_float32_matmul_precision(precision)
    try:
        model = ddpfix.prepare(model_of(forward)().cuda(), device_ids=[0, 1])
        model(batch(0))
        assert capsys.readouterr().out.startswith("6 False highest;3 False highest;3 False highest;")
        assert (torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()) == (True, precision)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_layer_that_differs_behind_a_loss_that_does_not(two_gpus):
    def forward(net, x):
        hidden = net.first(x + x.mean(0))
        return (1 + 1e-6 * hidden).sum(1).sum() / len(x)

    whole_with_warning(model_of(forward), lambda model, index: 1e6 * model(batch(index)))


class Detector(nn.Module):
    """Pads a list of RGB images to the widest, and has a head that starts small."""

    def __init__(self, shuffles):
        super().__init__()
        self.features, self.head, self.shuffles = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 1, 1), shuffles
        nn.init.normal_(self.head.weight, std=0.003)

    def forward(self, images):
        centre, width = (
            images[0].new_tensor([0.5, 0.4, 0.3])[:, None, None],
            max(each.shape[2] for each in images),
        )
        padded = [functional.pad(image - centre, (0, width - image.shape[2])) for image in images]
        scores = self.head(self.features(torch.stack(padded)).relu()).flatten()
        if self.shuffles:
            scores = scores[torch.randperm(len(scores), device=scores.device)]
        return functional.binary_cross_entropy_with_logits(scores, torch.zeros_like(scores))


@pytest.mark.parametrize("shuffles", [False, True])
@pytest.mark.parametrize("growth", [0, 1])
def test_images_are_split_by_image_or_not_at_all(shuffles, growth):
    def loss(model, index):
        return model([batch(index + each, 3, 8, 8 + growth * each).abs() for each in range(4)])

    with gpus(4):
        (whole_with_warning if growth else split_right)(lambda: Detector(shuffles), loss)


class UnitGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / gradient.norm()


def _frozen_attention(net, x):
    with torch.no_grad():
        tokens = x.view(-1, 2, 4)
        return functional.scaled_dot_product_attention(tokens, tokens, tokens).flatten(1)


BESIDE = {
    "frozen attention": _frozen_attention,
    "dropout in a checkpoint": lambda net, x: checkpoint(
        lambda x: net.second(functional.dropout(x, 1e-9)), x, use_reentrant=False
    ),
    "dropout in a reentrant checkpoint": lambda net, x: checkpoint(
        lambda x: functional.dropout(x, 1e-9), net.second(x), use_reentrant=True
    ),
}


@pytest.mark.parametrize("name", BESIDE)
def test_gradients_are_compared_beside_noise(name, two_gpus):
    model = model_of(lambda net, x: UnitGradient.apply(net.first(BESIDE[name](net, x))))
    assert "backward" in whole_with_warning(model)


def test_gradients_that_cannot_be_compared_are_called_unchecked(two_gpus):
    class NeedsMemory(UnitGradient):
        @staticmethod
        def backward(ctx, gradient):
            if len(gradient) > 3:
                raise torch.cuda.OutOfMemoryError("CUDA out of memory")
            return gradient

    model = model_of(lambda net, x: NeedsMemory.apply(net.first(x)))
    run = train(model, wrap=lambda model: ddpfix.prepare(model, strict=True))
    assert ["could not be compared" in each for each in run.warnings] == [True]
    assert "A trial gave" not in " ".join(ddpfix.report(run.model).notes)


def test_a_gradient_that_is_rescaled_through_detach(two_gpus):
    def scaled(hidden, factor):
        return hidden * factor + (hidden * (1 - factor)).detach()

    split_right(model_of(lambda net, x: scaled(net.first(x), 0.5)))
    assert "backward" in whole_with_warning(model_of(lambda net, x: scaled(net.first(x), 1 / len(x))))


def test_forward_that_reads_a_weights_gradient(two_gpus):
    def forward(net, x):
        return net.first(x) * (1 if net.first.bias.grad is None else 2)

    def loss(model, index):
        plain_loss(model, index).backward()
        return plain_loss(model, index)

    assert ".grad" in whole_with_warning(model_of(forward), loss)


def test_a_table_keyed_by_the_id_of_a_module(two_gpus):
    class Model(Net):
        def __init__(self):
            super().__init__()
            self.gains = {id(self.first): 3.0}

        def forward(self, x):
            return self.first(x) * self.gains.get(id(self.first), 1.0)

    assert "gains" in whole_with_warning(Model)


def test_a_sparse_parameter_trains_on_one_gpu(two_gpus):
    def trained(wrap):
        torch.manual_seed(0)
        model = model_of(lambda net, x: net.first(torch.sparse.mm(net.mix, x.T).T))()
        model.mix = nn.Parameter(torch.eye(8).to_sparse())
        plain_loss(wrap(model.cuda()), 0).backward()
        return model.mix.grad.to_dense()

    with pytest.warns(UserWarning, match="mix is sparse"):
        assert torch.allclose(trained(ddpfix.prepare), trained(lambda model: model))


def test_the_remedy_for_a_call_that_runs_whole(two_gpus):
    model = model_of(lambda net, x: net.first(x).cumsum(0))
    warning = whole_with_warning(model)
    assert "device_ids=[0]" in warning
    assert "split={" not in warning
    run = train(model, wrap=lambda model: ddpfix.prepare(model, device_ids=[0]), steps=10)
    assert_same(run, train(model, steps=10))
    assert run.warnings == []


class Centred(Net):
    """Takes its shift, which is as long as one chunk, from its first batch."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(8))
        self.register_buffer("mean", torch.zeros(8))

    def forward(self, x):
        if not self.mean.any():
            self.shift.data.copy_(x.std(0))
            self.mean = x.median(0).values
        return super().forward(x + self.shift)


def test_a_written_weight_keeps_its_shape_under_the_scripts_own_data_parallel(two_gpus, recwarn):
    model = ddpfix.prepare(Centred().cuda())
    nn.DataParallel(model, [0, 1])(batch(0, 16, 8)).sum().backward()
    assert model.shift.shape == model.mean.shape == (8,)


def test_a_squeezed_chunk_under_the_scripts_own_data_parallel_is_named(two_gpus):
    wrapper = nn.DataParallel(
        ddpfix.prepare(model_of(lambda net, x: net.first(x).squeeze())().cuda()), [0, 1]
    )
    with pytest.warns(UserWarning, match="squeeze"), pytest.raises((RuntimeError, AssertionError)):
        wrapper(batch(0, 3, 8))
