"""The arithmetic of batch norm, cut in two where the parts of a batch have to meet.

Each part takes its `moments`. They are `combined`, and each part is `normalised` with the result. All three
can be differentiated any number of times, and keep only the input for backward, as torch's own kernel does.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..utils.devices import is_capturing


class NormArguments(NamedTuple):
    """One call, with the names and defaults of `F.batch_norm`."""

    input: Tensor
    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5


class WholeBatch(NamedTuple):
    """What is known of all parts together."""

    moments: Tensor
    values: int  # for each channel
    copies: Tensor | int = 1  # how many times each of those is counted


def values_per_channel(values: Tensor) -> int:
    return values.shape[0] * values.shape[2:].numel()


def moments(values: Tensor) -> Tensor:
    """Each channel's mean and biased variance, as two rows of float32 or wider. Zeros for no values."""
    return _Moments.apply(values)


def combined(parts: Tensor, counts: Sequence[int]) -> Tensor:
    """The moments of the whole, from the stacked moments of its parts.

    It adds up distances from the mean, since a mean of squares loses a variance that is small beside it.
    """
    total = max(sum(counts), 1)
    if is_capturing():  # each replay would copy from host memory that has been freed
        shares = torch.stack([parts.new_full((1,), count / total) for count in counts])
    else:
        shares = torch.tensor([[count / total] for count in counts], dtype=parts.dtype)
        shares = shares.to(parts.device, non_blocking=True)
    means, variances = parts.unbind(1)
    mean = (shares * means).sum(0)
    return torch.stack([mean, (shares * (variances + (means - mean).square())).sum(0)])


def normalised(call: NormArguments, whole: WholeBatch) -> Tensor:
    """The call's result as a part of `whole`. It updates the running statistics too."""
    count = whole.values
    if count == 1:
        raise ValueError(
            f"Expected more than 1 value per channel when training, got input size {call.input.shape}, "
            "and there are no others in the whole batch"
        )
    mean, variance = whole.moments.unbind()
    if count:
        _update(call.running_mean, mean.detach(), call.momentum)
        _update(call.running_var, variance.detach() * count / (count - whole.copies), call.momentum)
    scale = (variance + call.eps).rsqrt()
    scale = scale if call.weight is None else scale * call.weight
    bias = torch.zeros_like(scale) if call.bias is None else call.bias.to(scale.dtype)
    return _Normalise.apply(call.input, mean, scale, bias)


def _update(running: Tensor | None, value: Tensor, momentum: float) -> None:
    if running is not None:
        # Like torch's kernel, this keeps the version, which an earlier call's graph may check.
        running.data.copy_(running.data.to(value.dtype) * (1 - momentum) + value * momentum)


class _Moments(torch.autograd.Function):
    """`var_mean` that keeps no float32 copy of a half-precision input, and takes an empty one."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        wide = values.to(torch.promote_types(values.dtype, torch.float32))
        if values.numel():
            mean = wide.mean(_other_dims(values))
            variance = (wide - _per_channel(mean, values)).square_().mean(_other_dims(values))
            result = torch.stack([mean, variance])
        else:
            result = wide.new_zeros(2, values.shape[1])
        ctx.save_for_backward(values, result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        values, result = ctx.saved_tensors
        of_mean, of_variance = (gradient / max(values_per_channel(values), 1)).unbind()
        centred = values - _per_channel(result[0], values)
        through_both = torch.addcmul(
            _per_channel(of_mean, values), centred, _per_channel(2 * of_variance, values)
        )
        return through_both.to(values.dtype)


class _Normalise(torch.autograd.Function):
    """`(values - mean) * scale + bias` for each channel, without keeping the difference for backward."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, mean: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(values, mean, scale)
        result = values - _per_channel(mean, values)
        return result.mul_(_per_channel(scale, values)).add_(_per_channel(bias, values)).to(values.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor, Tensor]:
        values, mean, scale = ctx.saved_tensors
        of_bias = gradient.sum(_other_dims(values), dtype=scale.dtype)
        of_scale = (gradient * (values - _per_channel(mean, values))).sum(_other_dims(values))
        of_values = None
        if ctx.needs_input_grad[0]:
            of_values = (gradient * _per_channel(scale, values)).to(values.dtype)
        return of_values, -of_bias * scale, of_scale, of_bias


def _other_dims(values: Tensor) -> list[int]:
    return [0, *range(2, values.dim())]


def _per_channel(row: Tensor, values: Tensor) -> Tensor:
    return row.reshape(len(row), *[1] * (values.dim() - 2))
