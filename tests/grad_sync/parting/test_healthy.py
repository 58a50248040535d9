"""Scripts that look as if the ranks had parted, and that are right."""

import copy
import pickle

import pytest
import torch
from torch import nn

import ddpfix

from ...cases.case import WIDTH
from ...oracle import assert_same_weights, weights_of
from ...ranks import run_ranks
from ...training import names, seeded, stack
from .scripts import ROWS, Holding, Run, observed


class Logging(nn.Module):
    """Holds tensors that differ between ranks, and that do no harm."""

    def __init__(self):
        super().__init__()
        self.body, self.total, self.attention, self.hidden = stack(1), torch.zeros(()), None, None

    def forward(self, x):
        output = self.body(x if self.hidden is None else x + self.hidden)
        self.total = self.total + output.detach().sum()
        self.attention, self.hidden = output.detach().softmax(1), output.detach()
        return output


def caches_and_recurrent_state(run):
    return run.fit(run.prepare(Logging()), 14)


def zero_loss_on_each_rank_in_turn(run):
    def loss(x, index):
        rows = [rank != {1: 0, 2: 1, 4: 0}.get(index) for rank in run.ranks for _ in range(ROWS)]
        output = model(x) if any(rows) or index < 4 else None
        return output[rows].square().sum() / len(x) if any(rows) else torch.zeros((), requires_grad=True) / 2

    def step(optimizer, x, index):
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()

    return run.fit(model := run.prepare(stack(2), bucket_cap_mb=1e-6), 6, loss=loss, step=step)


def unrelated_backward_on_one_rank(run):
    def step(optimizer, x, index):
        optimizer.step()
        if run.ranks == (0,):
            (nn.Parameter(torch.zeros(())) * 2).backward()
            torch.ones((), requires_grad=True).log().backward()
            model(x)

    return run.fit(model := run.prepare(stack(1)), 8, step=step)


def gathered_loss_with_an_average(run):
    def step(optimizer, x, index):
        optimizer.step()
        for kept, current in zip(average.parameters(), model.parameters(), strict=True):
            kept.data.lerp_(current.data, 0.5)
        average(x)

    model = run.prepare(stack(1).append(nn.BatchNorm1d(WIDTH)), sync_batch_norm=True, strict=True)
    average = copy.deepcopy(model).eval()
    run.fit(model, 8, loss=lambda x, _: ddpfix.gather(model(x)).cumsum(0).square().mean(), step=step)
    return weights_of(average)


def metrics_that_give_only_a_dtype_or_a_shape(run):
    def forward(self, x):
        output = self.body(x.to(self.total)) + self.total.new_zeros(WIDTH)
        penalty = torch.zeros_like(self.total) + output.abs()
        self.total = self.total + penalty.detach().mean()
        self.counts += torch.bincount(output.argmax(1), minlength=WIDTH)
        return output + penalty

    model = Holding(forward, total=torch.zeros(()), counts=torch.zeros(WIDTH, dtype=torch.long))
    return run.fit(run.prepare(model), 20)


def metric_that_forward_copies_and_pickles(run):
    def forward(self, x):
        self.total = self.total + x.mean()
        self.log = copy.deepcopy(self.total), pickle.dumps(self.total)
        return self.body(x)

    return run.fit(run.prepare(Holding(forward, total=torch.zeros(()))))


def baseline_decoded_to_varying_lengths(run):
    def loss(x, index):
        for _ in range(3 + ({1: 0, 5: 1}.get(index) in run.ranks)):
            model(x)
        return model(model(x)).square().mean()

    return run.fit(model := run.prepare(stack(1)), 8, loss)


def averaged_updates_with_logging_on_one_rank(run):
    model = run.prepare(stack(1))
    for index in range(10):
        gradients = torch.autograd.grad(model(run.batch(index)).square().mean(), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.data -= 0.1 * ddpfix.mean(gradient)
        if run.ranks == (0,) and index % 3 == 0:
            model(run.batch(0))
    return weights_of(model)


def layers_cloned_from_one_that_stays(run):
    layer = seeded(lambda: stack(1), run.ranks[0])
    return run.fit(run.prepare(nn.Sequential(copy.deepcopy(layer), copy.deepcopy(layer))))


def target_loaded_after_prepare(run):
    model = seeded(stack, run.ranks[0])
    target = copy.deepcopy(model)
    target.load_state_dict(run.prepare(model).state_dict())
    return run.fit(model)


def learning_rate_that_is_a_function(run):
    class Scheduled(torch.optim.Optimizer):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.data -= self.param_groups[0]["lr"]() * parameter.grad

    model = run.prepare(stack(1))
    return run.fit(model, optimizer=Scheduled(model.parameters(), {"lr": lambda: 0.1}))


def adversarial_examples_from_an_optimizer(run):
    def loss(x, index):
        change = torch.zeros_like(x, requires_grad=True)
        attack = torch.optim.SGD([change], lr=0.1, maximize=True)
        for _ in range(4):
            attack.zero_grad()
            model(x + change).square().sum().backward()
            attack.step()
        model.zero_grad()
        return model(x + change.detach()).square().mean()

    return run.fit(model := run.prepare(stack(1)), 3, loss)


def optimizer_in_a_backward_pass_of_one_rank(run):
    from torch.distributed.optim import _apply_optimizer_in_backward

    def loss(x, index):
        parts = zip(run.ranks, x.split(ROWS), strict=True)
        inputs = [branch(part) if rank == 1 else part for rank, part in parts]
        return trunk(torch.cat(inputs)).square().mean()

    branch, trunk = run.prepare(stack(1)), run.prepare(stack(1))
    _apply_optimizer_in_backward(torch.optim.SGD, branch.parameters(), {"lr": 0.1})
    run.fit(trunk, loss=loss)
    return weights_of(branch)


def scripting_while_noise_is_recorded(run):
    model = run.prepare(stack(1))
    weights = run.fit(model, 2, lambda x, _: model(x).square().mean() + torch.rand(()))
    torch.jit.script(noise_like)
    ddpfix.restore(model)
    return weights


def noise_like(x):
    return torch.randn_like(x)


HEALTHY = [
    caches_and_recurrent_state,
    zero_loss_on_each_rank_in_turn,
    unrelated_backward_on_one_rank,
    gathered_loss_with_an_average,
    metrics_that_give_only_a_dtype_or_a_shape,
    metric_that_forward_copies_and_pickles,
    baseline_decoded_to_varying_lengths,
    averaged_updates_with_logging_on_one_rank,
    layers_cloned_from_one_that_stays,
    target_loaded_after_prepare,
    learning_rate_that_is_a_function,
    adversarial_examples_from_an_optimizer,
    optimizer_in_a_backward_pass_of_one_rank,
    scripting_while_noise_is_recorded,
]


@pytest.fixture(scope="module")
def healthy_results():
    return run_ranks(lambda rank: {each.__name__: observed(each, Run((rank,))) for each in HEALTHY}, group=20)


@pytest.mark.parametrize("script", HEALTHY, ids=lambda script: script.__name__)
def test_it_trains_as_on_one_device_with_no_warning(script, healthy_results):
    expected, _ = observed(script, Run((0, 1)))
    for weights, said in (each[script.__name__] for each in healthy_results):
        assert said == []
        assert_same_weights(weights, expected)


def test_weights_that_each_rank_perturbs_and_restores_have_not_parted():
    """SAM, with the first of its two passes under `no_sync`. A lasting change is still found."""

    def script(run, parts_at):
        def loss(x, index):
            with model.no_sync():
                model(x).square().mean().backward()
            for parameter in model.parameters():
                saved[parameter] = parameter.data.clone()
                parameter.data += 0.05 * parameter.grad
            model.zero_grad()
            return model(x).square().mean()

        def step(optimizer, x, index):
            for parameter, value in saved.items():
                parameter.data = value + run.ranks[0] * (index == parts_at)
            optimizer.step()

        model, saved = run.prepare(stack(1)), {}
        run.fit(model, 20, loss, step=step)
        return names(ddpfix.report(model))

    def both(rank):
        return [observed(lambda run, at=at: script(run, at), Run((rank,)))[0] for at in (None, 11)]

    for restored, parted in run_ranks(both, group=20):
        assert restored.isdisjoint({"weights-drift", "initialised-in-forward"})
        assert "weights-drift" in parted
