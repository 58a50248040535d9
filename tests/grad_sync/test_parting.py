"""Ranks never part in silence: each cause is repaired or named, and each remedy gives one device's result.

A script takes a `Run`, and `run.is_fixed` chooses between the fault and the remedy that its warning offers.
"""

import contextlib
import copy
import warnings
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import ddpfix
from ddpfix.comm import digest

from ..cases.case import WIDTH
from ..oracle import assert_same_weights, differing_weights, weights_of
from ..ranks import run_ranks
from ..training import batch, names, seeded, stack

ROWS = 6


@dataclass
class Run:
    ranks: tuple[int, ...]  # whose samples this process gets
    is_fixed: bool = True
    device: str = "cpu"

    def prepare(self, model, **keywords):
        return ddpfix.prepare(model.to(self.device), **keywords) if len(self.ranks) == 1 else model

    def batch(self, index):
        return torch.cat([batch(index, rank, ROWS) for rank in self.ranks]).to(self.device)

    def shared(self, value):
        """The remedy of most warnings."""
        return ddpfix.mean(value) if self.is_fixed else value

    def fit(self, model, steps=4, loss=None, optimizer=None, step=None):
        optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
        for index in range(steps):
            optimizer.zero_grad()
            x = self.batch(index)
            value = loss(x, index) if loss else model(x).square().mean()
            value.backward()
            step(optimizer, x, index) if step else optimizer.step()
        return weights_of(model)


def observed(script, run):
    """The script's result, and ddpfix's warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.manual_seed(0)
        result = script(run)
    return result, [text for each in caught if (text := str(each.message)).startswith("ddpfix")]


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
    codebook_in_an_attribute: ("state-drift", "codes differs"),
    codebook_in_a_buffer: ("learned-buffer", "codes"),
    random_buffer_that_is_not_broadcast: ("state-drift", "codes differs"),
    each_rank_skips_another_batch: ("skipped-batches", "Rank 0 skipped a batch before step 2"),
    each_rank_skips_before_forward: ("skipped-batches", "rank 1 skipped another before step 5"),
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


def accumulating_with_a_static_graph(wrap):
    def script(run):
        model = stack(2) if len(run.ranks) > 1 else wrap(stack(2))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for index in range(9):
            with model.no_sync() if len(run.ranks) == 1 and index % 3 < 2 else contextlib.nullcontext():
                model(run.batch(index)).square().mean().backward()
            if index % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
        return weights_of(model)

    return script


HEALTHY = [
    caches_and_recurrent_state,
    zero_loss_on_each_rank_in_turn,
    unrelated_backward_on_one_rank,
    gathered_loss_with_an_average,
]


def test_these_train_as_on_one_device_with_no_warning():
    for results in run_ranks(lambda rank: [observed(each, Run((rank,))) for each in HEALTHY], group=20):
        for script, (weights, said) in zip(HEALTHY, results, strict=True):
            assert said == [], script
            assert differing_weights(weights, observed(script, Run((0, 1)))[0]) == [], script


def test_a_static_graph_accumulates():
    scripts = [
        accumulating_with_a_static_graph(lambda model: ddpfix.prepare(model, static_graph=True)),
        accumulating_with_a_static_graph(
            lambda model: DistributedDataParallel(ddpfix.prepare(model), static_graph=True)
        ),
    ]
    for results in run_ranks(lambda rank: [observed(each, Run((rank,)))[0] for each in scripts], group=20):
        for weights in results:
            assert_same_weights(weights, observed(scripts[0], Run((0, 1)))[0])


class Centred(nn.Module):
    """Takes its shift from the first batch that it sees."""

    def __init__(self, whole=lambda x: x):
        super().__init__()
        self.shift, self.is_ready, self.whole = nn.Parameter(torch.zeros(WIDTH)), False, whole

    def forward(self, x):
        if not self.is_ready:
            self.shift.data.copy_(-self.whole(x.detach()).mean(0))
            self.is_ready = True
        return x + self.shift


def test_weights_that_forward_initialises_end_equal():
    def at_once(run):
        return run.fit(run.prepare(nn.Sequential(Centred(), nn.LazyLinear(WIDTH), Centred(), stack(1))))

    def before_training(run):
        model = run.prepare(nn.Sequential(Centred(), stack(1)))
        with torch.no_grad():
            model(run.batch(9))
        return run.fit(model)

    def late(run):
        model = run.prepare(nn.Sequential(stack(1), Centred()), skip=("never-trained",))
        return run.fit(model, 20, loss=lambda x, index: model[: 1 + (index > 9)](x).square().mean())

    def from_the_whole_batch(run):
        return run.fit(run.prepare(nn.Sequential(Centred(ddpfix.gather), stack(1))))

    scripts = at_once, before_training, late, from_the_whole_batch
    first, second = run_ranks(lambda rank: [observed(each, Run((rank,))) for each in scripts], group=20)
    for (weights, said), (others, others_said) in zip(first, second, strict=True):
        assert said == others_said == []
        assert_same_weights(weights, others)
    assert_same_weights(first[-1][0], observed(from_the_whole_batch, Run((0, 1)))[0])


def draw_noise(rank):
    noises = [
        lambda x: torch.randn_like(x),
        lambda x: x.new_empty(x.shape).normal_(),
        lambda x: torch.randint(100, (len(x), 1), device=x.device) / 100,
        lambda x: F.dropout(x) * torch.rand(()).item(),
    ]

    def script(run, noise):
        model = run.prepare(stack(1), strict=True)
        if run.is_fixed:
            torch.manual_seed(torch.initial_seed() + ddpfix.rank())
        run.fit(model, loss=lambda x, _: model(x + noise(x)).square().mean())

    return [
        observed(lambda run, noise=noise: script(run, noise), Run((rank,), is_fixed, "cuda"))[1]
        for is_fixed in (False, True)
        for noise in noises
    ], "normal_" in vars(torch.Tensor)


def test_the_same_noise_on_all_ranks_is_named_and_dropout_is_not():
    for said, is_patched in run_ranks(draw_noise, group=True, on_gpus=True):
        assert [len(each) for each in said] == [1, 1, 1, 0, 0, 0, 0, 0]
        assert "identical-noise" in said[0][0]
        assert "torch.randn_like(x)" in said[0][0]
        assert not is_patched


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
        with warnings.catch_warnings(record=True) as caught:
            run.fit(model, 18 + 8, step=step)
        return [str(each.message) for each in caught]

    for (warning,) in run_ranks(run, group=True, on_gpus=True):
        assert "At step 26, 0.bias differs" in warning


class WithPenalty(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = stack(1)

    def forward(self, x, notes):
        output = self.body(x)
        notes["terms"].append(output.square().mean())
        notes["last"] = output.abs().mean()
        return output


def test_what_forward_writes_into_an_argument_survives_the_move_to_a_gpu():
    def script(run, wrap, home):
        def loss(x, index):
            notes = {"terms": [], "scale": torch.ones((), device=home)}
            return model(x.to(home), notes).mean() + sum(notes["terms"]) + notes["last"]

        return run.fit(model := wrap(seeded(WithPenalty)), loss=loss)

    def run(rank):
        torch.cuda.set_device(rank)
        wraps = [
            lambda model: ddpfix.prepare(model.cuda()),
            lambda model: DistributedDataParallel(ddpfix.prepare(model.cuda()), [rank]),
            lambda model: DistributedDataParallel(ddpfix.prepare(model.cuda()), [rank], static_graph=True),
        ]
        return [script(Run((rank,)), wrap, home) for wrap in wraps for home in ("cpu", "cuda")]

    for results in run_ranks(run, group=True, on_gpus=True):
        for weights in results:
            assert_same_weights(weights, script(Run((0, 1)), lambda model: model, "cpu"))


def train_in_a_device_block(rank):
    run = Run((rank,), device="cuda")
    model = run.prepare(stack(1))
    with torch.cuda.device(0):
        _, said = observed(lambda run: run.fit(model), run)
    return said, observed(lambda run: run.fit(run.prepare(stack(1))), run)[1]


def test_a_device_block_is_named():
    _, ((warning,), without_block) = run_ranks(train_in_a_device_block, group=True, on_gpus=True)
    assert "Remove the torch.cuda.device block" in warning
    assert "`with torch.cuda.device(0):`" in warning
    assert without_block == []
