"""The sample cases that need no GPU, on gloo, beside what stock DDP does with them."""

import importlib.util

import pytest
from torch.nn.parallel import DistributedDataParallel

import ddpfix
from ddpfix.torch_private.reducer import buffer_sync_counts_as_write

from ..cases import CASES
from ..oracle import assert_same_weights, differing_weights, reference_weights, trained_weights
from ..ranks import launch, run_ranks

NAMES = [name for name, case in CASES.items() if case.kind == "reduction" and "ddp" in case.engines]
if importlib.util.find_spec("transformers") is None:
    NAMES.remove("bert_pooler_left_out")

SEARCH = {"find_unused_parameters": True}
STATIC = {"static_graph": True}
NO_BUFFER_SYNC = {"broadcast_buffers": False}
ADVICE = {
    "bert_pooler_left_out": SEARCH,
    "branch_differs_between_ranks": SEARCH,
    "branch_first_skipped_late": SEARCH,
    "branch_first_taken_late": SEARCH,
    "output_left_out_of_loss": SEARCH,
    "parameter_used_outside_forward": {},
    "used_outside_forward_and_dynamic": None,
    "reentrant_checkpoint_and_unused": STATIC,
    "reentrant_checkpoint_of_shared_layer": STATIC,
    "two_views_through_batch_norm": NO_BUFFER_SYNC if buffer_sync_counts_as_write() else {},
    "two_backward_passes_of_one_forward": None,
    "used_only_in_unsynced_micro_step": SEARCH,
    "unfrozen_after_wrapping": None,
    "frozen_after_wrapping": SEARCH,
    "cast_after_wrapping": None,
    "children_called_directly": None,
    "two_tasks_then_one_backward": {},
    "gradient_penalty_alone": None,
    "cache_buffer_sized_by_input": NO_BUFFER_SYNC,
    "buffers_registered_in_another_order": NO_BUFFER_SYNC,
    "validation_on_first_rank_only": NO_BUFFER_SYNC,
    "healthy": {},
}


def slowly(name):
    """Each rank has to import transformers. tests/gpu runs this case in CI."""
    return pytest.param(name, marks=pytest.mark.long) if name.startswith("bert") else name


def prepared_run(rank, name):
    models = []
    weights = trained_weights(CASES[name], lambda model: models.append(model) or ddpfix.prepare(model), rank)
    return weights, ddpfix.report(models[0]).ddp_kwargs


def stock_trains_right(name, keywords):
    def run(rank):
        return trained_weights(CASES[name], lambda model: DistributedDataParallel(model, **keywords), rank)

    reference = reference_weights(CASES[name], ranks=2)
    outcomes = launch(run, group=30 if keywords == ADVICE[name] else 2)
    return all(not each.error and not differing_weights(each.value, reference) for each in outcomes)


@pytest.mark.parametrize("name", [slowly(name) for name in NAMES])
def test_trains_right_and_gives_advice(name):
    reference = reference_weights(CASES[name], ranks=2)
    for weights, advice in run_ranks(prepared_run, name):
        assert_same_weights(weights, reference)
        assert advice == ADVICE[name]


@pytest.mark.parametrize("name", [slowly(name) for name in NAMES if ADVICE[name] is not None])
def test_stock_ddp_trains_right_with_the_advice(name):
    assert stock_trains_right(name, ADVICE[name])


@pytest.mark.parametrize("name", [slowly(name) for name in NAMES if ADVICE[name]])
def test_stock_ddp_fails_without_the_advice(name):
    assert not stock_trains_right(name, {})


@pytest.mark.parametrize("name", [name for name in NAMES if ADVICE[name] is None])
def test_no_flags_will_do(name):
    assert [flags for flags in ({}, SEARCH, STATIC) if stock_trains_right(name, flags)] == []
