"""A split call on GPUs that run out of memory, assert, round by batch size and capture graphs.

These need the simulator's budgets and its way to start afresh after an assert, so they never use real GPUs.
"""

import contextlib
import copy
import functools
import gc
import os
import traceback
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import ddpfix
from ddpfix.batch.trial import exact_sums
from ddpfix.simulator import batch_dependent_rounding, count_work, why_unavailable

from ..conftest import is_simulated
from .parity import Net, assert_same, batch, model_of, split_right, train, whole_with_warning


@pytest.fixture(autouse=True)
def _needs_the_simulator():
    if reason := why_unavailable():
        pytest.skip(reason)
    if is_simulated():
        pytest.skip("starts a simulation of its own, and one is running")


@contextlib.contextmanager
def limited(memory, gpus=2):
    """With the collector off, so that only what is freed at once is free."""
    gc.disable()
    try:
        with ddpfix.simulate(gpus, memory):
            yield
    finally:
        gc.enable()


class Words(nn.Module):
    """Its results take more room than all else."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(2000, 4), nn.Linear(4, 2000)

    def forward(self, ids):
        logits = self.head(self.embed(ids))
        return functional.cross_entropy(logits.flatten(0, 1), ids.flatten()), logits


def deep():
    return nn.Sequential(*(nn.Linear(128, 128) for _ in range(8)))


def words(model):
    return model(torch.arange(256).view(8, 32).cuda())[0].mean()


def squares(model):
    return model(batch(0, 4, 128)).square().mean()


def in_stocks_memory(build, run, wrap=ddpfix.prepare):
    """What `run` gives under stock DataParallel, and under ddpfix on GPUs a tenth larger than that needed."""
    with limited("1GB"):
        torch.manual_seed(0)
        expected = run(nn.DataParallel(build().cuda()))
        peak = torch.cuda.max_memory_allocated(0)
    with limited(int(1.1 * peak)), count_work() as work:
        torch.manual_seed(0)
        torch.testing.assert_close(run(wrap(build().cuda())), expected)
    assert work["cuda:1"]


@pytest.mark.parametrize("build, loss", [(Words, words), (deep, squares)])
def test_training_is_verified_in_the_memory_that_stock_needs(build, loss, recwarn):
    def run(model):
        loss(model).backward()
        return [each.grad.cpu() for each in model.parameters()]

    in_stocks_memory(build, run)
    assert not [each for each in recwarn if "ddpfix" in str(each.message)]


@pytest.mark.parametrize(
    "build, shape", [(deep, (4, 128)), (lambda: nn.Linear(4, 2000), (256, 4))], ids=["weights", "results"]
)
@pytest.mark.filterwarnings("ignore:ddpfix.*unchecked-split")
def test_inference_fits_where_stock_does(build, shape):
    run = torch.no_grad()(lambda model: model(batch(0, *shape)).cpu())
    in_stocks_memory(build, run)
    in_stocks_memory(build, run, lambda model: nn.DataParallel(ddpfix.prepare(model)))


def raises_on_a_chunk(net, x):
    hidden = net.first(x)
    try:
        return hidden.view(6, 8)
    except RuntimeError as error:
        raise ValueError("not six") from error


@pytest.mark.parametrize("forward", [Net.forward, raises_on_a_chunk, lambda net, x: net.first(x).cumsum(0)])
@pytest.mark.filterwarnings("ignore:ddpfix")
def test_a_trial_leaves_nothing_allocated(forward):
    with limited("1MB"):
        model, x = ddpfix.prepare(model_of(forward)().cuda()), batch(0)
        before = torch.cuda.memory_allocated(0)
        model(x)
        assert (torch.cuda.memory_allocated(0), torch.cuda.memory_allocated(1)) == (before, 0)


@pytest.mark.filterwarnings("ignore:ddpfix")
def test_no_budget_that_holds_the_plain_model_makes_a_call_raise():
    with limited("1MB"):
        Net().cuda()(batch(0, 32, 8))
        needed = torch.cuda.max_memory_allocated(0)
    for memory in range(needed, 3 * needed, needed // 6):
        with limited(memory):
            model, x = ddpfix.prepare(Net().cuda()), batch(0, 32, 8)
            before = torch.cuda.memory_allocated(0)
            assert model(x).shape == (32, 8)
            assert (torch.cuda.memory_allocated(0), torch.cuda.memory_allocated(1)) == (before, 0)


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "CUDA error: out of memory",
    ],
)
def test_a_librarys_own_error_counts_as_out_of_memory(message):
    def forward(net, x):
        if len(x) > 3:
            raise RuntimeError(message)
        return Net.forward(net, x)

    with ddpfix.simulate():
        run = train(model_of(forward), wrap=ddpfix.prepare)
        assert_same(run, train(Net))
    assert ["did not fit" in each for each in run.warnings] == [True]


def fill(gpu, left):
    return torch.empty(torch.cuda.mem_get_info(gpu)[0] - left, dtype=torch.uint8, device=gpu)


@pytest.mark.parametrize("left", [0, 700], ids=["no room for weights", "none for activations"])
@pytest.mark.parametrize("from_step", [0, 2])
def test_a_full_gpu_makes_calls_run_whole_and_the_remedy_works(left, from_step):
    held = []

    def loss(model, index):
        if index == from_step and not held:
            held.append(fill(2, left))
        return model(batch(index)).square().mean()

    with limited("1MB", gpus=3):
        warning = whole_with_warning(Net, loss, steps=4)
        assert "out of memory on cuda:2" in warning
        assert "device_ids=[0, 1]" in warning
        assert split_right(Net, loss, device_ids=[0, 1]).gpus == {0, 1}


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, ValueError])
@pytest.mark.parametrize("norm", [nn.BatchNorm1d, functools.partial(nn.BatchNorm1d, momentum=None)])
@pytest.mark.filterwarnings("ignore:ddpfix")
def test_a_split_that_fails_on_a_later_call_updates_running_statistics_once(norm, error):
    class Fails(nn.Module):
        def forward(self, x):
            if x.device.index == 1 and os.environ.get("FAILS"):
                raise error
            return x

    with ddpfix.simulate():
        model = ddpfix.prepare(nn.Sequential(norm(8), Fails()).cuda())
        for step in range(3):
            model(batch(step))
        expected = copy.deepcopy(model[0])
        expected(batch(3))
        with mock.patch.dict(os.environ, FAILS="1"):
            model(batch(3))
        torch.testing.assert_close(model[0].state_dict(), expected.state_dict())


@pytest.mark.filterwarnings("ignore:ddpfix.*unchecked-split")
def test_a_batch_that_fits_nowhere_raises_and_a_smaller_one_is_split():
    def forward(net, x):
        return net.first(x.repeat(1, 1000)[:, :8])

    with limited("1MB"):
        model = ddpfix.prepare(model_of(forward)().cuda())
        model(batch(0))
        with pytest.raises(torch.OutOfMemoryError):
            model(batch(0, 200, 8))
        with count_work() as work:
            model(batch(0))
    assert work == {"cuda:0": 1, "cuda:1": 1}


WHOLE_BATCH_ONLY = {
    "indices on the cpu": lambda x, order: x + x[order],
    "a list": lambda x, order: x + x[[0, 5]].sum(0),
    "lists in a tuple": lambda x, order: x + x[(0, 5), [1, 2]].sum(),
    "an array": lambda x, order: x + x[np.array([5, 0])].sum(0),
    "a range": lambda x, order: x + x[range(6)].sum(0),
    "assignment": lambda x, order: x.clone().index_put_((order,), x),
    "an operator": lambda x, order: torch.ops.aten.index.Tensor(x, [order.to(x.device)]),
    "masked_scatter": lambda x, order: x.masked_scatter((order < 3).to(x.device)[:, None], x[::2]),
    "probabilities": lambda x, order: functional.binary_cross_entropy(
        x.sigmoid(), x.detach() * 0 + 6 / len(x)
    ),
    "weights to sample by": lambda x, order: x + 0 * torch.multinomial(x.new_full((2,), len(x) - 3), 1)[0],
    "chances": lambda x, order: x * torch.bernoulli(x.detach() * 0 + 6 / len(x)),
    "repeats": lambda x, order: x.repeat_interleave(order.to(x.device), 0, output_size=15),
}


@pytest.mark.parametrize("name", WHOLE_BATCH_ONLY)
def test_the_trial_sends_no_bad_index_or_value_to_a_kernel(name):
    model = model_of(lambda net, x, order: WHOLE_BATCH_ONLY[name](net.first(x), order))
    with ddpfix.simulate():
        whole_with_warning(model, lambda model, step: model(batch(step), torch.arange(6).flip(0)).sum(), 1)


def test_nor_does_a_branch_that_no_trial_has_seen():
    model = model_of(lambda net, x, step: net.first(x[[5, 4, 3, 2, 1, 0]] if step == 11 else x))
    with ddpfix.simulate():
        whole_with_warning(model, lambda model, step: model(batch(step), step).square().sum(), 12)


def test_a_kernel_that_cannot_be_checked_is_named_with_a_remedy():
    model = model_of(
        lambda net, x: net.first(
            functional.max_unpool1d(x[:, :1], x[:, :1].long() * 0 + 5, len(x))[:, :1] + x
        )
    )
    with ddpfix.simulate(), pytest.raises(RuntimeError, match='strategy="none"'):
        train(model, wrap=ddpfix.prepare)
    with ddpfix.simulate():
        assert_same(train(model, wrap=lambda model: ddpfix.prepare(model, strategy="none")), train(model))


@pytest.mark.parametrize("good_calls", [0, 1])
def test_the_scripts_own_assert_has_its_line_and_starts_no_trial(good_calls, capsys):
    class Loud(Words):
        def forward(self, ids):
            print(len(ids), end="")
            return super().forward(ids)

    with ddpfix.simulate():
        model, ids = ddpfix.prepare(Loud().cuda()), torch.tensor([[0], [1], [2], [2000]]).cuda()
        for _ in range(good_calls):
            model(ids % 2000)
        capsys.readouterr()
        with pytest.raises(torch.AcceleratorError, match=r"self.embed\(ids\)") as caught:
            model(ids)
    assert "super().forward(ids)" in "".join(traceback.format_tb(caught.tb))
    assert not good_calls or capsys.readouterr().out == "22"


class Experts(nn.Module):
    def __init__(self, choose):
        super().__init__()
        self.choose, self.router = choose, nn.Linear(16, 8)
        self.experts = nn.Parameter(torch.randn(8, 16))

    def forward(self, x):
        scores = self.router(x)
        return scores, self.choose(scores, self.experts)


def by_top_two(scores, experts):
    weights, chosen = scores.flatten(0, 1).float().softmax(-1).topk(2)
    return (weights[..., None] * experts[chosen]).sum(1).unflatten(0, scores.shape[:2])


CHOICES = {
    "argmax": lambda scores, experts: scores.argmax(-1),
    "max": lambda scores, experts: experts[scores.max(dim=2, keepdim=True).indices],
    "topk": by_top_two,
    "time first": lambda scores, experts: by_top_two(scores.transpose(0, 1), experts).transpose(0, 1),
    "sort": lambda scores, experts: scores.argsort(descending=True),
    "a threshold": lambda scores, experts: scores > 0.45,
    "a cast": lambda scores, experts: (4 * scores).long(),
    "two tensors": lambda scores, experts: scores > scores.roll(1, -1),
    "round": lambda scores, experts: (4 * scores).round(),
}


def findings_with_rounding(build, *shape, dtype=torch.bfloat16):
    with ddpfix.simulate(), batch_dependent_rounding():
        torch.manual_seed(0)
        model = ddpfix.prepare(build().to("cuda", dtype))
        model(batch(0, *shape).to(dtype))
        return [each.name for each in ddpfix.report(model).findings if not each.patched]


@pytest.mark.parametrize("name", CHOICES)
def test_a_near_tie_does_not_stop_the_split(name):
    assert findings_with_rounding(lambda: Experts(CHOICES[name]), 6, 200, 16) == []


@pytest.mark.parametrize(
    "choose",
    [
        lambda scores, experts: scores.argsort(0),
        lambda scores, experts: (scores - scores.mean(0)).argmax(-1),
        lambda scores, experts: (scores.float() + 100) > (scores.float() + 100).median(),
        lambda scores, experts: (scores / scores.amax(0)) > 0.5,
    ],
)
@pytest.mark.filterwarnings("ignore:ddpfix")
def test_a_choice_that_depends_on_the_batch_still_does(choose):
    assert findings_with_rounding(lambda: Experts(choose), 40, 16) == ["runs-whole"]


class Amplifying(nn.Sequential):
    def __init__(self, depth, mix):
        super().__init__(*(each for _ in range(depth) for each in (nn.Linear(32, 32), nn.Tanh())))
        self.mix = mix
        for layer in list(self)[::2]:
            nn.init.orthogonal_(layer.weight, gain=2)

    def forward(self, x):
        return super().forward(x + self.mix * x.roll(1, 0))


@pytest.mark.parametrize("dtype, depth", [(torch.bfloat16, 10), (torch.float32, 32)])
@pytest.mark.filterwarnings("ignore:ddpfix")
def test_a_model_that_amplifies_rounding_is_split_unless_it_mixes_samples(dtype, depth):
    assert findings_with_rounding(lambda: Amplifying(depth, 0), 64, 32, dtype=dtype) == []
    assert findings_with_rounding(lambda: Amplifying(depth, 0.2), 64, 32, dtype=dtype) == ["runs-whole"]


class AfterLayers(nn.Module):
    def __init__(self, depth, end):
        super().__init__()
        self.body, self.side, self.end = Amplifying(depth, 0), nn.Linear(32, 32), end

    def forward(self, x):
        return self.end(self.body(x), self.side(x))


@pytest.mark.parametrize(
    "end",
    [
        lambda deep, side, weak: deep + weak * deep.roll(1, 0),
        lambda deep, side, weak: (deep, side * (1 + 2 * weak * (len(side) == 64))),
    ],
    ids=["after the deep layers", "beside them"],
)
@pytest.mark.parametrize("dtype, depth, weak", [(torch.bfloat16, 10, 0.1), (torch.float32, 32, 1e-3)])
@pytest.mark.filterwarnings("ignore:ddpfix")
def test_amplified_rounding_hides_no_weak_dependence_on_the_batch(dtype, depth, weak, end):
    def build():
        return AfterLayers(depth, functools.partial(end, weak=weak))

    assert findings_with_rounding(build, 64, 32, dtype=dtype) == ["runs-whole"]


def centred_and_masked(scores):
    return (scores - scores.mean(0)).masked_fill(torch.arange(32, device=scores.device) < 4, -1000)


@pytest.mark.parametrize(
    "end",
    [
        lambda _, scores: scores > scores.float().quantile(0.9).item(),
        lambda _, scores: (scores - scores.mean(0)).topk(2).indices,
        lambda _, scores: centred_and_masked(scores).max(-1).indices,
        lambda _, scores: centred_and_masked(scores),
    ],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.filterwarnings("ignore:ddpfix")
def test_neither_a_near_tie_nor_a_mask_hides_a_statistic_of_the_batch(dtype, end):
    assert findings_with_rounding(lambda: AfterLayers(1, end), 64, 32, dtype=dtype) == ["runs-whole"]


@pytest.mark.parametrize("name", ["argmax", "topk", "time first", "a threshold"])
def test_a_near_tie_behind_a_kernel_without_wider_dtypes_does_not_stop_the_split(name, monkeypatch):
    monkeypatch.setattr(exact_sums, "_WIDER", ())
    assert findings_with_rounding(lambda: Experts(CHOICES[name]), 6, 200, 16) == []


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_in_tf32_are_split(layer):
    found = findings_with_rounding(lambda: layer(8, 16, 2, batch_first=True), 6, 50, 8, dtype=torch.float32)
    assert found == []


@pytest.fixture
def capture(monkeypatch):
    """A function that makes the rest of the test look like the capture of a CUDA graph."""
    with ddpfix.simulate(), monkeypatch.context() as patches:
        yield lambda: patches.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)


@pytest.mark.parametrize("is_warmed_up", [False, True])
def test_a_captured_call_runs_once_and_whole(is_warmed_up, capture, capsys):
    model = model_of(lambda net, x: print(len(x), end="") or net.first(x))()
    model = ddpfix.prepare(model.cuda(), strict=True)
    if is_warmed_up:
        model(batch(0))
    capsys.readouterr()
    capture()
    with pytest.warns(UserWarning, match="CUDA graph"):
        model(batch(0))
    assert capsys.readouterr().out == "6"


def test_the_scripts_own_data_parallel_gets_no_trial_under_capture(capture, capsys):
    model = ddpfix.prepare(model_of(lambda net, x: print(len(x), end="") or net.first(x))().cuda())
    capture()
    nn.DataParallel(model)(batch(0))
    assert capsys.readouterr().out == "33"


def test_no_stray_is_copied_under_capture(capture):
    model = ddpfix.prepare(model_of(lambda net, x: net.first(x + torch.ones(8)))().cuda(), device_ids=[0])
    model(batch(0))
    capture()
    with pytest.raises(RuntimeError, match="same device"):
        model(batch(0))
