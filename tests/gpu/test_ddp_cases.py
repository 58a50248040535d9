"""Every sample case that lists DDP, on two GPUs, beside what stock DDP does with it."""

import re

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import ddpfix

from ..cases import CASES
from ..conftest import gpus, is_simulated
from ..oracle import assert_same_weights, differing_weights, reference_weights, trained_weights
from ..ranks import launch, run_ranks

RIGHT, WRONG = "the weights of one device", "other weights, and no error"
MISMATCHED_COLLECTIVES = r"status -6|op\.preamble\.length"  # gloo aborts or raises. NCCL may do anything.
# Stock DDP means the usual recipe: the rank's GPU made current, the model moved, and device_ids.
CASES_BY_STOCK_RESULT = {
    RIGHT: [
        "healthy",
        "parameter_used_outside_forward",
        "two_tasks_then_one_backward",
        "two_views_through_batch_norm",
        "work_that_belongs_on_cpu",
        "batch_in_dataclass",
        "result_in_dataclass",
        "loss_term_left_on_module",
    ],
    WRONG: [
        "two_backward_passes_of_one_forward",
        "unfrozen_after_wrapping",
        "cast_after_wrapping",
        "children_called_directly",
        "buffers_registered_in_another_order",
    ],
    MISMATCHED_COLLECTIVES: [
        "cache_buffer_sized_by_input",
        "validation_on_first_rank_only",
    ],
    "Expected to have finished reduction": [
        "bert_pooler_left_out",
        "branch_differs_between_ranks",
        "branch_first_skipped_late",
        "branch_first_taken_late",
        "output_left_out_of_loss",
        "used_outside_forward_and_dynamic",
        "reentrant_checkpoint_and_unused",
        "used_only_in_unsynced_micro_step",
        "frozen_after_wrapping",
        "gradient_penalty_alone",
    ],
    "Expected all tensors to be on the same device": [
        "unregistered_frozen_module",
        "tensor_attribute_on_cpu",
        "tensors_in_containers_on_first_gpu",
        "factory_without_device",
        "hard_coded_device_in_forward",
        "device_remembered_in_constructor",
        "global_and_numpy_tensors",
        "stray_on_rare_branch",
        "model_and_batch_sent_to_first_gpu",
    ],
    "Expected to mark a variable ready only once": ["reentrant_checkpoint_of_shared_layer"],
    "'lengths' argument should be a 1D CPU int64 tensor": ["packed_sequences"],
    "has no attribute 'loss'": ["training_through_own_method"],
    "Missing key": ["checkpoint_from_single_gpu"],
}


def prepared_run(rank, name):
    models = []
    weights = trained_weights(CASES[name], lambda model: models.append(model) or ddpfix.prepare(model), rank)
    return weights, {str(parameter.device) for parameter in models[0].parameters()}


def stock_run(rank, name):
    torch.cuda.set_device(rank)
    return trained_weights(CASES[name], lambda model: DistributedDataParallel(model.cuda(), [rank]), rank)


def stock_result(name, reference):
    outcomes = launch(stock_run, name, on_gpus=True, group=True, until_error=True)
    if errors := [each.error for each in outcomes if each.error]:
        return "\n".join(errors)
    return WRONG if any(differing_weights(each.value, reference) for each in outcomes) else RIGHT


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if "ddp" in case.engines])
def test_case(name):
    with gpus(2):
        reference = reference_weights(CASES[name], ranks=2)
        is_on_gloo = is_simulated()
    for rank, (weights, devices) in enumerate(run_ranks(prepared_run, name, on_gpus=True)):
        assert_same_weights(weights, reference)
        assert devices == {f"cuda:{rank}"}
    (expected,) = (result for result, names in CASES_BY_STOCK_RESULT.items() if name in names)
    if expected != MISMATCHED_COLLECTIVES or is_on_gloo:
        assert re.search(expected, stock_result(name, reference))
