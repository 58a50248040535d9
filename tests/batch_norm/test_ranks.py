"""`sync_batch_norm=True` on ranks. The oracle is the plain model with the whole batch."""

import contextlib
import copy
import io
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ddpfix

from ..ranks import launch, run_ranks, succeeded
from .models import (
    CHANNELS,
    CHECKPOINTS,
    SHAPES,
    Functional,
    Shape,
    around,
    assert_same_state,
    batch,
    norm_1d,
    squares,
    trained,
)

synced = partial(ddpfix.prepare, sync_batch_norm=True)


def through_children(model, x):
    return model.last(model.norm(model.first(x).tanh())).square().sum()


def accumulated(model, x):
    with getattr(model, "no_sync", contextlib.nullcontext)():
        squares(model, x.sin()).mul(0.1 * (dist.get_world_size() if dist.is_initialized() else 1)).backward()
    return squares(model, x)


def deep():
    layers = [each for _ in range(4) for each in (nn.Linear(CHANNELS, CHANNELS), norm_1d(), nn.Tanh())]
    return nn.Sequential(*layers)


def operator(self, h):
    return torch.batch_norm(h, None, None, None, None, True, 0.1, 1e-5, False)


ON_RANKS = {
    **SHAPES,
    **CHECKPOINTS,
    "operator": Shape(lambda: around(nn.Identity(), operator)),
    "children": Shape(lambda: around(norm_1d()), through_children),
    "functional child": Shape(lambda: around(Functional()), through_children),
    "no_sync": Shape(lambda: around(norm_1d()), accumulated),
    "lazy": Shape(lambda: nn.Sequential(nn.Linear(CHANNELS, 3), nn.Tanh(), nn.LazyBatchNorm1d())),
}
SLICES = [(4, 2, 1), (0, 6, 1)]


@pytest.fixture(scope="module")
def outcomes():
    def train(rank):
        return {
            (name, sizes): trained(shape, synced, sizes, rank)
            for name, shape in ON_RANKS.items()
            for sizes in SLICES
        }

    return succeeded(launch(train, ranks=3))


@pytest.mark.parametrize("sizes", SLICES, ids=str)
@pytest.mark.parametrize("name", ON_RANKS)
def test_ranks_reach_the_one_device_state(outcomes, name, sizes):
    for outcome in outcomes:
        assert_same_state(outcome.value[name, sizes], trained(ON_RANKS[name]))


def test_nothing_warns(outcomes):
    assert [text for outcome in outcomes for text in outcome.warnings if "ddpfix" in text] == []


WRAPS = {
    "wrapped after": lambda model: DistributedDataParallel(synced(model)),
    "wrapped before": lambda model: synced(DistributedDataParallel(model)),
    "small buckets": partial(synced, bucket_cap_mb=1e-5),
    "stock DDP": partial(synced, skip=("supervised-reduction",), bucket_cap_mb=1e-5),
    "compiled": lambda model: torch.compile(synced(model), backend="aot_eager"),
    "compiled children": lambda model: (
        [each.compile(backend="aot_eager") for each in model] and synced(model)
    ),
}


@pytest.mark.parametrize("on_gpus", [False, True])
def test_wrappers_buckets_and_compilers(on_gpus):
    wraps = {name: wrap for name, wrap in WRAPS.items() if not (on_gpus and "compiled" in name)}

    def train(rank):
        device = f"cuda:{rank}" if on_gpus else "cpu"
        return {name: trained(Shape(deep), wrap, (5, 2), rank, device) for name, wrap in wraps.items()}

    for states in run_ranks(train, group=True, on_gpus=on_gpus):
        for state in states.values():
            assert_same_state(state, trained(Shape(deep)))


@pytest.mark.long
def test_what_the_compiler_would_trace_past():
    names = ["the model itself", "functional", "helper, reentrant", "helper, non-reentrant"]

    def train(rank):
        return [trained(ON_RANKS[name], WRAPS["compiled"], (5, 2), rank) for name in names]

    for states in run_ranks(train, limit=300):
        assert_same_state(states, [trained(ON_RANKS[name]) for name in names])


def test_without_the_option_ranks_differ_from_one_device():
    state, _ = run_ranks(lambda rank: trained(SHAPES["1d"], ddpfix.prepare, (4, 3), rank))
    with pytest.raises(AssertionError):
        assert_same_state(state, trained(SHAPES["1d"]), tolerance=1e-3)


def hook_tables(model):
    tables = [each for module in model.modules() for name, each in vars(module).items() if "hooks" in name]
    return [
        (dict(table), vars(table)) for table in tables if isinstance(table, dict) and (table or vars(table))
    ]


def test_files_copies_and_restore_are_plain_and_eval_needs_no_other_rank():
    def train(rank):
        model = synced(deep())
        squares(model, batch(rank, 3)).backward()
        assert type(model[1]) is nn.BatchNorm1d and model.state_dict().keys() == deep().state_dict().keys()
        with pytest.raises(ValueError, match="expected 2D or 3D"):
            model[1](torch.ones(3))
        assert not torch.overrides._get_current_function_mode_stack()
        if rank == 0:
            torch.save(model, file := io.BytesIO())
            assert b"ddpfix" not in file.getvalue()
            assert not hook_tables(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
            x = batch(0, 5)
            assert torch.equal(copy.deepcopy(model).eval()(x), model.eval()(x))
            assert not hook_tables(ddpfix.restore(model))
            model.train()(x)
        dist.barrier()

    run_ranks(train, group=20)


def test_a_copy_in_train_mode_takes_the_whole_batch_too():
    def run(wrap, x):
        torch.manual_seed(0)
        with torch.no_grad():
            return copy.deepcopy(wrap(deep()))(x)

    parts = run_ranks(lambda rank: run(synced, batch(0, 6).chunk(2)[rank]))
    assert_same_state(torch.cat(parts), run(lambda model: model, batch(0, 6)))


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.left, self.right = nn.Linear(CHANNELS, CHANNELS), norm_1d(), norm_1d()

    def forward(self, x, *names):
        return [h := self.stem(x), *(getattr(self, name)(h) for name in names)]


MISTAKES = {
    "skipped": lambda model, x, rank: sum(model(x, *["left"][rank:])).sum().backward(),
    "another layer": lambda model, x, rank: model(x, ["left", "right"][rank]),
    "left out of the loss": lambda model, x, rank: model(x, "left")[1 - rank].sum().backward(),
    "another call": lambda model, x, rank: model(x, "left", "left")[1 + rank].sum().backward(),
    "alone in train mode": lambda model, x, rank: torch.set_grad_enabled(rank == 1) and model(x, "left"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_ranks_at_different_layers_get_an_error_that_names_one(mistake):
    def train(rank):
        model = synced(Branches())
        sum(model(batch(rank, 3), "left", "right")).sum().backward()
        MISTAKES[mistake](model, batch(rank, 3), rank)

    first, second = launch(train, group=30)
    assert "batch norm `left`" in first.error and "rank 1" in first.error
    assert second.error


def test_a_layer_in_torchscript_is_named():
    def train(rank):
        synced(around(torch.jit.script(norm_1d())))

    for outcome in succeeded(launch(train)):
        (warning,) = [text for text in outcome.warnings if text.startswith("ddpfix")]
        assert "unsynced-batch-norm  norm" in warning


def test_torch_func_gets_an_error():
    def train(rank):
        model = synced(around(norm_1d(track_running_stats=False)))
        squares(model, batch(rank, 3)).backward()
        torch.func.grad(lambda x: model.norm(x).sum())(batch(0, 3))

    for outcome in launch(train):
        assert "under torch.func" in outcome.error


def test_one_value_in_the_whole_batch_raises_as_on_one_device():
    for outcome in launch(lambda rank: synced(deep())(batch(0, rank))):
        assert outcome.error.startswith("ValueError: Expected more than 1 value per channel")
