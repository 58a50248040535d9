"""The arithmetic of batch norm in parts, against torch's kernel with the whole batch."""

import pytest
import torch
import torch.nn.functional as F

from ddpfix.batch_norm.functional import (
    NormArguments,
    WholeBatch,
    combined,
    moments,
    normalised,
    values_per_channel,
)


def in_parts(x, weight=None, bias=None, running=(None, None), sizes=(3, 0, 1, 2)):
    parts = x.split(sizes)
    counts = [values_per_channel(part) for part in parts]
    whole = combined(torch.stack([moments(part) for part in parts]), counts)
    calls = [NormArguments(part, None, None, weight, bias) for part in parts[1:]]
    calls.insert(0, NormArguments(parts[0], *running, weight, bias))
    return torch.cat([normalised(call, WholeBatch(whole, sum(counts))) for call in calls])


def test_first_and_second_derivatives():
    torch.manual_seed(0)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(6, 2, 3), 2, 2]]
    assert torch.autograd.gradcheck(in_parts, inputs)
    assert torch.autograd.gradgradcheck(in_parts, inputs)


def test_a_small_variance_beside_a_large_mean():
    torch.manual_seed(0)
    x = torch.randn(6, 2, 50) + 10_000
    running = torch.zeros(2), torch.zeros(2)
    expected = F.batch_norm(x.double(), None, None, training=True)
    torch.testing.assert_close(in_parts(x, running=running).double(), expected, rtol=0, atol=5e-3)
    torch.testing.assert_close(running[1], 0.1 * x.double().var((0, 2)).float(), rtol=1e-3, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_sums_in_float32_and_keeps_only_its_input(dtype):
    torch.manual_seed(0)
    x = (torch.randn(6, 2, 40, 40) * 300).to(dtype, memory_format=torch.channels_last).requires_grad_()
    weight, saved = torch.ones(2, dtype=dtype, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        result = in_parts(x, weight, sizes=(4, 2))
    expected = F.batch_norm(x.float(), None, None, weight.float(), training=True).to(dtype)
    torch.testing.assert_close(result, expected)
    assert result.is_contiguous(memory_format=torch.channels_last)
    memory = {each.untyped_storage().data_ptr() for each in saved if each.numel() > 100}
    assert memory == {x.untyped_storage().data_ptr()}
    gradient = torch.randn_like(result)
    for ours, theirs in zip(
        *(torch.autograd.grad(y, (x, weight), gradient) for y in (result, expected)), strict=True
    ):
        assert (ours - theirs).abs().max() <= 2 * torch.finfo(dtype).eps * theirs.abs().max()
