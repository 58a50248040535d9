"""`sync_batch_norm=True` in one process. The oracle is the plain model with the whole batch."""

import gc
import warnings
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.checkpoint import checkpoint

import ddpfix

from ..conftest import gpus
from ..gpu.work import gpus_at_work
from .models import (
    CHANNELS,
    CHECKPOINTS,
    SHAPES,
    Shape,
    around,
    assert_same_state,
    batch,
    norm_1d,
    squares,
    trained,
)

pytestmark = pytest.mark.filterwarnings("error:ddpfix")
synced = partial(ddpfix.prepare, sync_batch_norm=True)
untried = partial(synced, skip=("trial-split",))


@pytest.fixture(autouse=True)
def three_gpus():
    with gpus(3):
        yield


def assert_right(shape, wrap=synced, size=7):
    """Returns the GPUs that worked."""
    with gpus_at_work() as working:
        state = trained(shape, wrap, [size], device="cuda")
    assert_same_state(state, trained(shape, sizes=[size], device="cuda"))
    return working()


def nested(self, h):
    def inner(h):
        return self.norm(h).sin()

    return checkpoint(lambda h: self.norm(checkpoint(inner, h, use_reentrant=False)), h, use_reentrant=False)


SPLIT = {
    **SHAPES,
    **{name: shape for name, shape in CHECKPOINTS.items() if "non-reentrant" in name},
    "nested checkpoints": Shape(lambda: around(norm_1d(), nested)),
}


@pytest.mark.parametrize("name", SPLIT)
def test_replicas_reach_the_one_device_state(name):
    working = assert_right(SPLIT[name], size=5)  # the last of three replicas has one sample
    assert len(working) > 1 or name == "the model itself"  # only children's work is seen


@pytest.mark.parametrize("name", ["1d", "2d", "cumulative", "functional", "layer, non-reentrant"])
@pytest.mark.parametrize(
    "wrap", [untried, lambda model: nn.DataParallel(synced(model))], ids=["untried", "own"]
)
def test_without_a_trial_and_under_the_scripts_own_data_parallel(name, wrap):
    assert len(assert_right(SPLIT[name], wrap, size=5)) > 1


def test_the_note_names_the_option_only_where_it_is_off():
    for wrap, is_named in [(ddpfix.prepare, True), (synced, False)]:
        model = wrap(around(norm_1d()).cuda())
        model(batch(0, 6).cuda())
        assert ("sync_batch_norm=True" in str(ddpfix.report(model))) == is_named


def test_a_reentrant_checkpoint_runs_whole_or_raises():
    shape = CHECKPOINTS["layer, reentrant"]
    with pytest.warns(UserWarning, match="(?s)runs-whole.*batch norm `norm`.*use_reentrant=False"):
        assert_right(shape)
    with pytest.raises(RuntimeError, match=r"batch norm `norm`.*use_reentrant=False"):
        assert_right(shape, untried)


class Routed(nn.Module):
    """Only the samples whose first value is above 9 pass through `rare`."""

    def __init__(self, skips):
        super().__init__()
        self.first, self.always, self.rare, self.skips = (
            nn.Linear(CHANNELS, CHANNELS),
            norm_1d(),
            norm_1d(),
            skips,
        )

    def forward(self, x):
        h, chosen = self.always(self.first(x)), (x[:, 0] > 9).nonzero()[:, 0]
        if (x[:, 1] > 9).any():
            raise KeyError("a bad sample")
        return h if self.skips and not len(chosen) else h.index_add(0, chosen, self.rare(h[chosen]).sin())


def marked(x, rows, column=0):
    x = x.clone()
    x[rows, column] = 10
    return x


def routed(*, skips):
    """Every replica takes the branch in the first call, and only the first replica in the second."""

    def loss(model, x):
        return squares(model, marked(x, slice(None))) + squares(model, marked(x, slice(3)))

    return Shape(partial(Routed, skips), loss)


def test_a_replica_that_skips_a_layer_is_named_and_an_empty_batch_is_right():
    with pytest.raises(RuntimeError, match=r"replica 0 is at batch norm `rare`, but replica \d has returned"):
        assert_right(routed(skips=True), untried)
    with pytest.warns(UserWarning, match="runs-whole"):
        assert_right(routed(skips=True))  # the failed call has left the running statistics as they were
    assert len(assert_right(routed(skips=False))) > 1


def test_replicas_at_different_layers_are_named():
    def body(self, h):
        return self.norm[len(h) % 2](h)

    model = untried(around(nn.Sequential(norm_1d(), norm_1d()), body).cuda(), device_ids=[0, 1])
    with pytest.raises(RuntimeError, match=r"batch norm `norm.1`, but replica 1 is at batch norm `norm.0`"):
        model(batch(0, 5).cuda())


@pytest.mark.parametrize("wrap", [synced, untried, lambda model: nn.DataParallel(synced(model))])
def test_a_replica_that_raises_releases_the_others(wrap):
    model, x = wrap(Routed(skips=False).cuda()), batch(0, 6).cuda()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model(x)
        with pytest.raises(KeyError, match="a bad sample"):
            model(marked(x, 5, column=1))
        assert model(x).shape == x.shape


def test_a_prepared_part_of_the_scripts_data_parallel_warns():
    def wrap(model):
        return nn.DataParallel(nn.Sequential(synced(model)))

    with pytest.warns(UserWarning, match="(?s)unsynced-batch-norm.*prepare the outermost module"):
        trained(SHAPES["1d"], wrap, [6], device="cuda")
    assert_right(SHAPES["1d"], lambda model: synced(nn.Sequential(model)))


def test_no_activation_waits_for_the_garbage_collector():
    model, seen = synced(around(norm_1d()).cuda()), []
    model(batch(0, 6).cuda())
    gc.disable()
    try:
        with register_module_forward_hook(lambda module, args, output: seen.append(weakref.ref(output))):
            squares(model, batch(0, 6).cuda()).backward()
        assert len(seen) > 6 and all(reference() is None for reference in seen)
    finally:
        gc.enable()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(dtype):
    def loss(model, x):
        with torch.autocast("cuda", dtype):
            return squares(model, x)

    def body(self, h):
        result = self.norm(h)
        assert result.dtype == dtype
        return result

    shape = Shape(lambda: around(nn.BatchNorm2d(CHANNELS), body), loss, (3, 3))
    states = [trained(shape, wrap, device="cuda", steps=1) for wrap in (synced, lambda model: model)]
    assert_same_state(*states, tolerance=torch.finfo(dtype).eps)
