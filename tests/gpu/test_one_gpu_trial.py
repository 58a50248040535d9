"""The trial and a split step with both replicas on one GPU, whose kernels round by the size of the batch."""

import contextlib
import warnings

import pytest
import torch
from torch import nn

import ddpfix
from ddpfix.engines.placement import LocalPlacement

from ..conftest import gpus
from .waiting import graphed, on_side_stream

pytestmark = pytest.mark.one_gpu

ROWS, LENGTH, WIDTH = 10, 16, 64
# Of the distance between two gradients, as a share of their length. Losing one sample gives about 0.3.
TOLERANCES = {"float32": 1e-4, "tf32": 1e-2, "autocast": 6e-2, "bfloat16": 6e-2}


@pytest.fixture(autouse=True)
def two_replicas_on_one_gpu(monkeypatch):
    """`device_ids` refuses to name a GPU twice. torch's Broadcast takes that, and copies without NCCL."""
    monkeypatch.setattr(LocalPlacement, "_gpus", lambda self, home: [home, home])
    with gpus(1):
        yield


class Convolutions(nn.Sequential):
    def __init__(self):
        super().__init__(
            *(nn.Unflatten(2, (8, 8)), nn.Conv2d(LENGTH, 32, 3, padding=1), nn.GroupNorm(4, 32), nn.GELU()),
            *(nn.Conv2d(32, LENGTH, 3, padding=1, groups=4), nn.Flatten(2)),
        )


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(WIDTH, WIDTH // 2, num_layers=2, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.lstm(x)[0]


def attention():
    return nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0.0, activation="gelu", batch_first=True)


class Head(nn.Linear):
    pass


class MixesSamples(nn.Module):
    def forward(self, x):
        return x + x.roll(1, 0)


@contextlib.contextmanager
def computing_in(precision):
    if precision != "float32" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip(f"this GPU has no {precision} kernels")
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before, is_tf32 = (matmul.allow_tf32, cudnn.allow_tf32), precision == "tf32"
    matmul.allow_tf32 = cudnn.allow_tf32 = is_tf32
    try:
        yield
        assert (matmul.allow_tf32, cudnn.allow_tf32) == (is_tf32, is_tf32)
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before


def two_steps(layers, precision, wrap):
    """The gradients, ddpfix's warnings, and the number of samples that each real replica got."""
    torch.manual_seed(0)
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    model = nn.Sequential(*(build() for build in layers), Head(WIDTH, WIDTH)).to("cuda", dtype)
    chunks, gradients = [], []

    def record(module, args):
        # A trial's weights are leaves, and so are the model's own.
        if isinstance(module, Head) and module.weight.grad_fn is not None:
            chunks.append(len(args[0]))

    hook = nn.modules.module.register_module_forward_pre_hook(record)
    with hook, warnings.catch_warnings(record=True) as caught, computing_in(precision):
        warnings.simplefilter("always")
        model = wrap(model)
        for x, target in torch.randn(2, 2, ROWS, LENGTH, WIDTH).to("cuda", dtype):
            model.zero_grad()
            with torch.autocast("cuda", torch.bfloat16, enabled=precision == "autocast"):
                output = model(x)
            (output.float() * target).mean().backward()
            gradients += [each.grad.float().flatten() for each in model.parameters()]
    return (
        torch.cat(gradients),
        [str(each.message) for each in caught if "ddpfix:" in str(each.message)],
        chunks,
    )


def prepared(layers, precision):
    gradients, caught, chunks = two_steps(layers, precision, ddpfix.prepare)
    expected, _, _ = two_steps(layers, precision, lambda model: model)
    assert ((gradients - expected).norm() / expected.norm()).item() < TOLERANCES[precision]
    return caught, chunks


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("body", [Convolutions, Recurrent, attention])
def test_rounding_does_not_stop_a_split(body, precision):
    assert prepared([body], precision) == ([], [ROWS // 2] * 4)


@pytest.mark.parametrize("precision", TOLERANCES)
def test_rounding_does_not_hide_a_model_that_mixes_samples(precision):
    (warning,), chunks = prepared([Convolutions, MixesSamples, attention], precision)
    assert "runs-whole" in warning
    assert chunks == []


def test_a_call_that_a_graph_captures_runs_whole():
    torch.manual_seed(0)
    x, results = torch.randn(ROWS, LENGTH, WIDTH).cuda(), []
    plain = Convolutions().cuda()
    model = ddpfix.prepare(nn.Sequential(plain))
    with torch.no_grad():
        with on_side_stream():
            expected = plain(x)
        with pytest.warns(UserWarning, match="CUDA graph is being captured"):
            graphed(lambda: results.append(model(x)))()
    torch.testing.assert_close(results, [expected])
