"""Every DataParallel case ends at the one-device weights."""

import contextlib
import warnings

import pytest
from torch import nn

import ddpfix

from ..cases import CASES
from ..conftest import gpus
from ..oracle import assert_same_weights, differing_weights, reference_weights, trained_weights
from .work import gpus_at_work

DP_CASES = [name for name, case in CASES.items() if "dp" in case.engines]
RUN_WHOLE = {"loss_across_samples"}
ON_ONE_GPU = RUN_WHOLE | {"batch_smaller_than_gpu_count", "training_through_own_method"}
STOCK_IS_RIGHT = {"healthy", "work_that_belongs_on_cpu", "reentrant_checkpoint_of_shared_layer"}
STOCK_IS_A_RACE = {"hook_saving_activations", "cache_filled_by_first_caller"}
MODEL_FAULTS = [name for name in DP_CASES if CASES[name].kind in ("probes", "captures", "strays")]


@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.parametrize("name", DP_CASES)
def test_prepared(name, count):
    with gpus(count):
        reference = reference_weights(CASES[name])
        with warnings.catch_warnings(record=True) as caught, gpus_at_work() as working:
            warnings.simplefilter("always")
            weights = trained_weights(CASES[name], ddpfix.prepare)
    assert_same_weights(weights, reference)
    ours = [str(each.message) for each in caught if str(each.message).startswith("ddpfix")]
    assert len(ours) == (name in RUN_WHOLE), ours
    if name not in ON_ONE_GPU:
        assert {0, 1} <= working()


@pytest.mark.parametrize("name", [name for name in DP_CASES if name not in STOCK_IS_A_RACE])
def test_stock(name, two_gpus):
    reference, is_right = reference_weights(CASES[name]), False
    with contextlib.suppress(RuntimeError, StopIteration, TypeError, AttributeError, IndexError, ValueError):
        weights = trained_weights(CASES[name], lambda model: nn.DataParallel(model.cuda()))
        is_right = not differing_weights(weights, reference)
    assert is_right == (name in STOCK_IS_RIGHT)


@pytest.mark.parametrize("name", [*MODEL_FAULTS, "unused_parameter_gets_no_gradient"])
@pytest.mark.parametrize("order", ["before", "after"])
def test_inside_the_scripts_own_data_parallel(name, order, two_gpus):
    def wrap(model):
        if order == "before":
            return nn.DataParallel(ddpfix.prepare(model.cuda()))
        return ddpfix.prepare(nn.DataParallel(model.cuda()))

    assert_same_weights(trained_weights(CASES[name], wrap), reference_weights(CASES[name]))
