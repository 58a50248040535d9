"""Each cause is named once, and its remedy gives one device's result."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import ddpfix
from ddpfix.comm import digest

from ...cases.case import WIDTH
from ...oracle import assert_same_weights, weights_of
from ...ranks import own_warnings, run_ranks
from ...training import batch, names, seeded, stack
from .scripts import Holding, Run, observed


def spike(x, index, at):
    return x.mean() if index == at else torch.zeros(())


def one_rank_skips_a_late_step(run):
    def step(optimizer, x, index):
        if run.shared(torch.tensor(float(index == 69 and 1 in run.ranks))) == 0:
            optimizer.step()

    return run.fit(run.prepare(stack(1)), 77, step=step)


def scheduler_on_each_ranks_metric(run):
    def step(optimizer, x, index):
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 1 + run.shared(spike(x, index, 20)).item()

    return run.fit(run.prepare(stack(1)), 29, step=step)


def gradients_changed_after_backward(run):
    def step(optimizer, x, index):
        model[0].bias.grad += run.shared(x.mean(0)) * (index > 19)
        optimizer.step()

    return run.fit(model := run.prepare(stack(1)), 28, step=step)


def written_between_steps(run):
    def step(optimizer, x, index):
        optimizer.step()
        model[0].bias.data += run.shared(x.mean(0))

    return run.fit(model := run.prepare(stack(1)), step=step)


def written_once(run):
    def step(optimizer, x, index):
        optimizer.step()
        model[0].bias.data += run.shared(spike(x, index, 16))

    return run.fit(model := run.prepare(stack(1)), 25, step=step)


def written_by_forward_late(run):
    def write(module, args):
        calls.append(None)
        module.bias.data += run.shared(args[0].mean(0)) * (len(calls) > 17)

    model, calls = stack(1), []
    model[0].register_forward_pre_hook(write)
    return run.fit(run.prepare(model), 26)


def different_optimizer_state(run):
    model = run.prepare(stack(1))
    decay = 0.1 if run.is_fixed or run.ranks == (0,) else 0.2
    return run.fit(model, optimizer=torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=decay))


def step_in_a_gradient_hook(run):
    from torch.distributed.optim import _apply_optimizer_in_backward

    def update(parameter):
        parameter.data -= 0.1 * parameter.grad
        parameter.grad = None

    model = run.prepare(stack(2))
    if run.is_fixed:
        _apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {"lr": 0.1})
    for parameter in () if run.is_fixed else model.parameters():
        parameter.register_post_accumulate_grad_hook(update)
    for index in range(6):
        model(run.batch(index)).square().mean().backward()
    return weights_of(model)


def embedding_with_max_norm(run):
    def step(optimizer, x, index):
        optimizer.step()
        if run.is_fixed:
            model.weight.data.renorm_(2, 0, 1.0)

    model = run.prepare(nn.Embedding(64, 4, max_norm=None if run.is_fixed else 1.0))
    return run.fit(model, loss=lambda x, _: model((x[:, 0] * 100).long() % 64).square().mean(), step=step)


def line_search(run):
    def closure():
        optimizer.zero_grad()
        loss = (model(run.batch(0).double()) - 0.5).square().mean()
        loss.backward()
        if len(run.ranks) == 1 and "weights-drift" in names(ddpfix.report(model)):
            raise StopIteration
        return run.shared(loss)

    model = run.prepare(stack(1).double())
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
    # Ranks that have parted could evaluate the closure different numbers of times, so stop at the warning.
    with contextlib.suppress(StopIteration):
        for _ in range(2):
            optimizer.step(closure)
    return weights_of(model)


def gradients_from_autograd_grad(run):
    model = run.prepare(stack(1))
    parameters = list(model.parameters())
    optimizer = torch.optim.SGD(parameters, lr=0.1)
    for index in range(8):
        optimizer.zero_grad()
        loss = model(run.batch(index)).square().mean()
        if run.is_fixed and index > 4:
            loss.backward(inputs=parameters)
        else:
            for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
                parameter.grad = run.shared(gradient)
        optimizer.step()
        ddpfix.mean(loss.item())
    return weights_of(model)


def learning_under_no_grad(run):
    model = run.prepare(stack(1))
    with torch.no_grad():
        for index in range(8):
            model[0].bias -= run.shared(model(run.batch(index)).mean(0))
            ddpfix.mean(0)
    return weights_of(model)


def criterion_with_weights(run):
    model, criterion = run.prepare(stack(1)), nn.Linear(WIDTH, 2)
    both = nn.Sequential(model, run.prepare(criterion) if run.is_fixed else criterion)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in both]

    def step(*_):
        for optimizer in optimizers:
            optimizer.step()

    return run.fit(both, step=step)


class Quantizer(nn.Module):
    def __init__(self, shared, is_buffer):
        super().__init__()
        self.body, self.shared = stack(1), shared
        (self.register_buffer if is_buffer else self.__setattr__)("codes", torch.randn(3, WIDTH))

    def forward(self, x):
        z = self.body(x)
        chosen = self.codes[torch.cdist(z.detach(), self.codes).argmin(1)]
        self.codes = 0.8 * self.codes + 0.2 * self.shared(x.mean(0))
        return z + (chosen - z).detach()


def codebook_in_an_attribute(run):
    return run.fit(run.prepare(Quantizer(run.shared, is_buffer=False)))


def codebook_in_a_buffer(run):
    return run.fit(run.prepare(Quantizer(run.shared, is_buffer=True)))


def random_buffer_that_is_not_broadcast(run):
    model = seeded(lambda: Quantizer(lambda _: 0, is_buffer=True), 0 if run.is_fixed else run.ranks[0])
    return run.fit(run.prepare(model, broadcast_buffers=False))


def each_rank_skips_another_batch(run):
    model = run.prepare(stack(1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for index in range(7):
        optimizer.zero_grad()
        loss = model(run.batch(index)).square().mean()
        if run.shared(loss + (torch.nan if {1: 0, 4: 1}.get(index) in run.ranks else 0)).isfinite():
            loss.backward()
            optimizer.step()
    return weights_of(model)


def each_rank_skips_before_forward(run):
    model = run.prepare(stack(1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for ids in ddpfix.shard(DataLoader(range(32), batch_size=4), split_batches=True):
        if run.shared(float(4 in ids or 19 in ids)) == 0:
            optimizer.zero_grad()
            model(batch(0, 0, 32)[ids]).square().mean().backward()
            optimizer.step()
    return weights_of(model)


def average_copied_too_early(run):
    model = seeded(stack, 0 if run.is_fixed else run.ranks[0])
    average = copy.deepcopy(model)
    run.fit(run.prepare(model))
    return weights_of(average)


def random_attribute(run, draw, apply):
    torch.manual_seed(0 if run.is_fixed else run.ranks[0])
    return run.fit(run.prepare(Holding(lambda self, x: apply(self.body(x), self.drawn) * x, drawn=draw())))


def random_permutation(run):
    return random_attribute(run, lambda: torch.randperm(WIDTH), lambda y, order: y[:, order])


def random_features_in_a_tuple(run):
    return random_attribute(run, lambda: (torch.randn(WIDTH, WIDTH),), lambda y, drawn: (y @ drawn[0]).sin())


def centre_replaced_by_the_script(run):
    def step(optimizer, x, index):
        optimizer.step()
        model.centre = 0.9 * model.centre + 0.1 * run.shared(x.mean(0))

    model = run.prepare(Holding(lambda self, x: self.body(x) - self.centre, centre=torch.zeros(WIDTH)))
    return run.fit(model, step=step)


def centre_used_after_a_warm_up(run):
    def forward(self, x):
        self.centre = 0.9 * self.centre + 0.1 * run.shared(x.mean(0))
        return self.body(x) - self.centre if self.calls > 12 else self.body(x)

    return run.fit(run.prepare(Holding(forward, centre=0)), 20)


def attribute_made_late(run):
    def forward(self, x):
        if self.calls == 17:
            self.centre = run.shared(x.mean(0))
        return self.body(x) - getattr(self, "centre", 0)

    return run.fit(run.prepare(Holding(forward)), 25)


def lone_tensor_unfrozen_late(run):
    def loss(x, index):
        return (model(x) * scale.requires_grad_(index > 9)).square().mean()

    def step(optimizer, x, index):
        if index > 9:
            scale.grad = run.shared(scale.grad)
        optimizer.step()

    model, scale = run.prepare(stack(1)), torch.ones(())
    return run.fit(model, 18, loss, torch.optim.SGD([*model.parameters(), scale], lr=0.1), step)


def each_rank_skips_a_batch_that_raised(run):
    def forward(self, x):
        if run.shared(float({2: 0, 5: 1}.get(self.calls) in run.ranks)):
            raise MemoryError
        return self.body(x)

    model = run.prepare(Holding(forward))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for index in range(7):
        with contextlib.suppress(MemoryError):
            optimizer.zero_grad()
            model(run.batch(index)).square().mean().backward()
            optimizer.step()
    return weights_of(model)


FAULTS = {
    one_rank_skips_a_late_step: ("weights-drift", "optimizer SGD, whose step count differs: after step 70"),
    scheduler_on_each_ranks_metric: ("weights-drift", "optimizer SGD, whose learning rate is"),
    gradients_changed_after_backward: ("weights-drift", "changed the gradients after backward"),
    written_between_steps: ("weights-drift", "between backward and the next forward"),
    written_once: ("weights-drift", "parted once, after step 12"),
    written_by_forward_late: ("weights-drift", "parted in forward"),
    different_optimizer_state: ("weights-drift", "its state or settings differ"),
    step_in_a_gradient_hook: ("weights-drift", "parted in backward"),
    embedding_with_max_norm: ("weights-drift", "max_norm"),
    line_search: ("weights-drift", "return ddpfix.mean(loss)"),
    gradients_from_autograd_grad: ("unexchanged-update", "loss.backward(inputs="),
    learning_under_no_grad: ("unexchanged-update", "ddpfix.mean(update)"),
    criterion_with_weights: ("unexchanged-parameter", "parameter 0 of SGD number 2"),
    codebook_in_an_attribute: ("state-drift", "differ in codes"),
    codebook_in_a_buffer: ("learned-buffer", "codes"),
    random_buffer_that_is_not_broadcast: ("state-drift", "differ in codes"),
    each_rank_skips_another_batch: ("skipped-batches", "Rank 0 skipped a batch before step 2"),
    each_rank_skips_before_forward: ("skipped-batches", "rank 1 skipped another before step 5"),
    random_permutation: ("state-drift", "differ in drawn"),
    random_features_in_a_tuple: ("state-drift", "differ in drawn[0]"),
    centre_replaced_by_the_script: ("state-drift", "differ in centre"),
    centre_used_after_a_warm_up: ("state-drift", "differ in centre"),
    attribute_made_late: ("state-drift", "differ in centre"),
    lone_tensor_unfrozen_late: ("unexchanged-parameter", "weight.grad = ddpfix.mean(weight.grad)"),
    each_rank_skips_a_batch_that_raised: ("skipped-batches", "Rank 0 skipped a batch before step 2"),
    average_copied_too_early: ("copied-before-broadcast", "torch.manual_seed(0)"),
}


def run_faults(rank):
    return {
        script.__name__: [observed(script, Run((rank,), is_fixed)) for is_fixed in (False, True)]
        for script in FAULTS
    }


@pytest.fixture(scope="module")
def fault_results():
    return run_ranks(run_faults, group=30)


@pytest.mark.parametrize("script", FAULTS, ids=lambda script: script.__name__)
def test_the_cause_is_named_once_and_its_remedy_works(script, fault_results):
    name, words = FAULTS[script]
    expected, _ = observed(script, Run((0, 1)))
    results = [each[script.__name__] for each in fault_results]
    (warning,) = results[1][0][1]
    assert warning.startswith(f"ddpfix: {name}")
    assert words in warning
    for _, (weights, said) in results:
        assert said == []
        assert_same_weights(weights, expected)


def test_drift_is_found_without_waiting_for_a_gpu_that_is_a_step_behind():
    class Lagging(digest.Digest):
        """As on a GPU: not ready until the step after its own."""

        looks = 0

        def is_ready(self):
            self.looks += 1
            return self.looks > 1

        def value(self):
            assert self.looks != 1
            return super().value()

    def run(rank):
        from ddpfix.grad_sync.drift import detector

        def step(optimizer, x, index):
            optimizer.step()
            model[0].bias.data += rank * (index == 17)

        detector.Digest, run = Lagging, Run((rank,), device="cuda")
        model = run.prepare(stack(1))
        with own_warnings() as caught:
            run.fit(model, 18 + 8, step=step)
        return [str(each.message) for each in caught]

    for (warning,) in run_ranks(run, group=True, on_gpus=True):
        assert "At step 26, 0.bias differs" in warning
