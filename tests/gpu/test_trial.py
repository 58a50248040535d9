"""Wrong splits that equal results would hide, and state that a trial must not touch."""

import random
import threading
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import ddpfix

from .parity import Net, assert_same, batch, model_of, plain_loss, split_right, train, whole_with_warning

pytestmark = pytest.mark.usefixtures("two_gpus")


def test_time_major_model_that_returns_only_its_loss():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.out = nn.LSTM(8, 8), nn.Linear(8, 500)

        def forward(self, x, target):
            return functional.cross_entropy(self.out(self.rnn(x)[0]).flatten(0, 1), target.flatten())

    def loss(model, index):
        return model(batch(index, 100, 4, 8) / 10, torch.arange(400).view(100, 4).cuda())

    assert "`x` split along dim 1" in str(ddpfix.report(split_right(Model, loss, steps=1).model))


def test_mean_does_not_average_a_difference_away():
    whole_with_warning(model_of(lambda net, x: (100 + 0.02 * net.first(x).cumsum(0).sin()).mean() + 1e4))


def test_deep_batch_norm_network_keeps_its_samples_apart():
    class Model(nn.Sequential):
        def forward(self, x):
            features = super().forward(x)
            return (1 + torch.cdist(features, features).amax(1)).mean()

    layers = (lambda: nn.Linear(8, 8), lambda: nn.BatchNorm1d(8), nn.ReLU)
    whole_with_warning(lambda: Model(*(make() for _ in range(20) for make in layers)), steps=1)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, index: x[index],
        lambda x, index: x[None, ..., index, :][0],
        lambda x, index: x.index_select(0, index),
        lambda x, index: x.scatter_add(0, index[:, None].expand_as(x), x),
        lambda x, index: functional.embedding(index, x),
        lambda x, index: functional.cross_entropy(x @ x.T, index, reduction="none"),
    ],
)
def test_index_out_of_range_for_a_chunk_reaches_no_kernel(use):
    model = model_of(lambda net, x, index: use(net.first(x), index))
    warning = whole_with_warning(
        model, lambda model, step: model(batch(step), torch.arange(6).flip(0).cuda()).sum()
    )
    assert "index 5 is out of range for length 3" in warning


class WithAuxiliaryLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, loss):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.new_ones(())


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def test_backward_of_its_own_is_compared_too():
    split_right(model_of(lambda net, x: net.second(Reversed.apply(net.first(x)))))
    model = model_of(lambda net, x: WithAuxiliaryLoss.apply(net.first(x), net.second(x).square().mean()))
    assert "backward" in whole_with_warning(model)


def test_script_that_takes_the_gradient_of_a_returned_feature():
    def loss(model, index):
        scores, hidden = model(batch(index))
        return torch.autograd.grad(scores.square().sum(), hidden, create_graph=True)[0].square().mean()

    split_right(model_of(lambda net, x: (net.second(hidden := net.first(x)), hidden)), loss)


def test_forward_that_turns_on_gradients_for_its_input():
    def loss(model, index):
        x = batch(index)
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean()

    split_right(model_of(lambda net, x: Net.forward(net, x.requires_grad_())), loss)


def test_switch_in_a_settings_object():
    def loss(model, index):
        model.settings = SimpleNamespace(is_centred=index == 2)
        return plain_loss(model, index)

    whole_with_warning(model_of(lambda net, x: net.first(x - x.mean(0) * net.settings.is_centred)), loss)


def test_branch_that_opens_later_is_found_by_a_later_trial():
    model = ddpfix.prepare(model_of(lambda net, x, share: net.first(x - share * x.mean(0)))().cuda())
    model(batch(0), torch.tensor(0.0))
    with pytest.warns(UserWarning, match="runs-whole"):
        for _ in range(15):
            model(batch(0), torch.tensor(1.0))


def test_count_that_python_clamps():
    def forward(net, x, is_counted):
        return (net.first(x)[:, 0] * is_counted).sum() / max(int(is_counted.sum()), 1)

    def loss(model, index):
        return model(batch(index), (torch.arange(6) < (5 if index < 2 else 2)).cuda())

    assert_same(train(model_of(forward), loss, ddpfix.prepare), train(model_of(forward), loss))


def test_one_coin_for_the_whole_batch():
    def build():
        random.seed(0)
        return model_of(lambda net, x: (net.first if random.random() < torch.rand(()) else net.second)(x))()

    assert_same(train(build, wrap=ddpfix.prepare, steps=6), train(build, steps=6))


def test_table_of_counts():
    def forward(net, x):
        net.counts.update(x.argmax(1).tolist())
        return net.first(x)

    def build():
        model = model_of(forward)()
        model.counts = Counter()
        return model

    split_right(build, lambda model, index: (plain_loss(model, index), sorted(model.counts.items())), steps=5)


def test_state_that_replicas_would_share():
    class Registry:
        losses = []

    def forward(net, x):
        net.usage += 1
        Registry.losses.append(net.second(x).mean())
        return net.first(x)

    def build():
        model = model_of(forward)()
        model.usage = np.zeros(2)
        return model

    def loss(model, index):
        return plain_loss(model, index) + Registry.losses.pop(), len(Registry.losses), model.usage.tolist()

    whole_with_warning(build, loss)


def test_views_of_one_tensor():
    def forward(net, x):
        net.row.add_(1)
        return net.first(x + net.table.sum(0))

    def build():
        model = model_of(forward)()
        model.table = torch.zeros(2, 8).cuda()
        model.row = model.table[0]
        return model

    whole_with_warning(build)


def test_callback_is_called_once():
    def loss(model, index):
        seen = []
        return model(batch(index), seen.append).sum(), seen

    whole_with_warning(model_of(lambda net, x, callback: callback(net.first(x)) or net.second(x)), loss)


def test_thread_local_setting():
    settings = threading.local()
    settings.scale = 2.0
    whole_with_warning(model_of(lambda net, x: net.first(x) * getattr(settings, "scale", 1.0)))


def test_users_own_error_about_the_batch_size():
    class ShapeError(Exception):
        pass

    def forward(net, x):
        if len(x) % 2:
            raise ShapeError
        return net.first(x)

    whole_with_warning(model_of(forward))


def test_tags_on_parameters_and_values_of_torchs_own_types():
    def build():
        model = model_of(lambda net, x: net.first(x) * getattr(net.first.weight, "gain", 1))()
        model.first.weight.gain, model.layout, model.function = 3, torch.channels_last, np.exp
        return model

    split_right(build)
    assert_same(train(build, wrap=lambda model: nn.DataParallel(ddpfix.prepare(model))), train(build))


def test_inside_torchs_cache_of_parametrizations():
    def loss(model, index):
        with parametrize.cached():
            return plain_loss(model, index)

    def build():
        return nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))

    assert_same(train(build, loss, ddpfix.prepare), train(build, loss))


def test_checkpoint_around_the_whole_model_replays_its_dropout():
    model, x = ddpfix.prepare(nn.Sequential(nn.Dropout(), nn.PReLU()).cuda()), batch(0).abs().requires_grad_()
    kept = checkpoint(model, x, use_reentrant=True)
    kept.sum().backward()
    assert torch.equal(x.grad != 0, kept != 0)
