"""The sample cases on one simulated device, and under stock DataParallel."""

import pytest
import torch
from torch import nn

from ddpfix import simulate

from ..cases import CASES
from ..oracle import fit_case

SAME_DEVICE = "Expected all tensors to be on the same device"


def train(name, wrap):
    return nn.utils.parameters_to_vector(fit_case(CASES[name], wrap).parameters()).detach()


def on_one_gpu(model):
    return model.cuda()


def in_data_parallel(model):
    return nn.DataParallel(model.cuda())


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].home == "cuda"])
def test_a_case_trains_on_one_gpu(name):
    with simulate(1):
        weights = train(name, on_one_gpu)
        assert weights.is_cuda and weights.isfinite().all()


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].home == "cpu"])
def test_a_case_written_for_the_cpu_trains_there_and_fails_on_a_gpu(name):
    assert train(name, lambda model: model).isfinite().all()
    with simulate(1), pytest.raises(RuntimeError, match=SAME_DEVICE):
        train(name, on_one_gpu)


@pytest.mark.parametrize("name", ["healthy", "legacy_bert_masked_lm", "packed_sequences"])
def test_a_simulated_gpu_computes_what_the_cpu_does(name):
    with simulate(1):
        simulated = train(name, on_one_gpu)
    torch.testing.assert_close(simulated, train(name, lambda model: model))


@pytest.mark.parametrize(
    "name, error, message",
    [
        ("legacy_bert_masked_lm", StopIteration, "Caught StopIteration in replica 0 on device 0"),
        ("submodule_through_global", RuntimeError, f"(?s)in replica 1 on device 1.*{SAME_DEVICE}"),
        ("lambda_over_self", RuntimeError, SAME_DEVICE),
        ("hard_coded_device_in_forward", RuntimeError, SAME_DEVICE),
        ("batch_in_dataclass", RuntimeError, SAME_DEVICE),
        ("packed_sequences", RuntimeError, "'lengths' argument should be a 1D CPU int64 tensor"),
    ],
)
def test_data_parallel_raises(name, error, message):
    with simulate(2), pytest.raises(error, match=message):
        train(name, in_data_parallel)


@pytest.mark.parametrize(
    "name, is_right",
    [
        ("healthy", True),
        ("work_that_belongs_on_cpu", True),
        ("reentrant_checkpoint_of_shared_layer", True),
        ("penalty_over_parameters", False),
        ("counter_advanced_in_forward", False),
        ("time_major_input", False),
        ("unused_parameter_gets_no_gradient", False),
    ],
)
def test_data_parallel_is_right_or_silently_wrong(name, is_right):
    with simulate(2):
        assert torch.allclose(train(name, in_data_parallel), train(name, on_one_gpu), atol=1e-5) == is_right


def test_data_parallel_refuses_a_model_that_is_not_on_its_first_gpu():
    with (
        simulate(2),
        pytest.raises(RuntimeError, match=r"on device cuda:0 .* found one of them on device: cpu"),
    ):
        train("healthy", nn.DataParallel)
