"""Every sample case that lists DDP, on two GPUs, beside what stock DDP does with it."""

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import ddpfix

from ..cases import CASES
from ..conftest import gpus
from ..oracle import assert_same_weights, differing_weights, reference_weights, trained_weights
from ..ranks import launch, run_ranks

# Stock DDP means the usual recipe: the rank's GPU made current, the model moved, and device_ids.
RIGHT_UNDER_STOCK_DDP = {
    "healthy",
    "parameter_used_outside_forward",
    "two_tasks_then_one_backward",
    "two_views_through_batch_norm",
    "work_that_belongs_on_cpu",
    "batch_in_dataclass",
    "result_in_dataclass",
    "loss_term_left_on_module",
}


def prepared_run(rank, name):
    models = []
    weights = trained_weights(CASES[name], lambda model: models.append(model) or ddpfix.prepare(model), rank)
    return weights, {str(parameter.device) for parameter in models[0].parameters()}


def stock_run(rank, name):
    torch.cuda.set_device(rank)
    return trained_weights(CASES[name], lambda model: DistributedDataParallel(model.cuda(), [rank]), rank)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if "ddp" in case.engines])
def test_case(name):
    with gpus(2):
        reference = reference_weights(CASES[name], ranks=2)
    for rank, (weights, devices) in enumerate(run_ranks(prepared_run, name, on_gpus=True)):
        assert_same_weights(weights, reference)
        assert devices == {f"cuda:{rank}"}
    stock = launch(stock_run, name, on_gpus=True, group=30 if name in RIGHT_UNDER_STOCK_DDP else 5)
    is_right = all(not each.error and not differing_weights(each.value, reference) for each in stock)
    assert is_right == (name in RIGHT_UNDER_STOCK_DDP)
