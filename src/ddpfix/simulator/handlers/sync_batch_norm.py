"""The kernels of `nn.SyncBatchNorm`, which torch has for GPUs only."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..tags import place_of
from .operation import Operation
from .signature import Args, Func, Kwargs, OpHandler


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _all_but_channels(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _along_channels(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.dim() - 2))


def batch_norm_stats(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_widened(x), _all_but_channels(x), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(
    x: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    total = _widened(counts).sum()
    shares = counts[:, None] / total
    mean = (shares * means).sum(0)
    variance = (shares * (invstds**-2 - eps + (means - mean) ** 2)).sum(0)
    for running, value in ((running_mean, mean), (running_var, variance * total / (total - 1))):
        if running is not None:
            running.lerp_(value.to(running.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    scale = invstd if weight is None else invstd * weight
    scaled = (x - _along_channels(mean, x)) * _along_channels(scale, x)
    return (scaled if bias is None else scaled + _along_channels(bias, x)).to(x.dtype)


def batch_norm_backward_reduce(
    gradient: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *needed: bool
) -> tuple[Tensor, ...]:
    sum_dy = _widened(gradient).sum(_all_but_channels(x))
    sum_dy_xmu = (gradient * (x - _along_channels(mean, x))).sum(_all_but_channels(x))
    return sum_dy, sum_dy_xmu, sum_dy_xmu * invstd, sum_dy.clone()


def batch_norm_backward_elemt(
    gradient: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    through_mean = _along_channels(sum_dy / total, x)
    through_variance = (x - _along_channels(mean, x)) * _along_channels(invstd**2 * sum_dy_xmu / total, x)
    scale = invstd if weight is None else invstd * weight
    return ((gradient - through_mean - through_variance) * _along_channels(scale, x)).to(x.dtype)


class GpuOnlyKernel(Operation):
    """Runs a Python version of a kernel for GPU tensors. CPU tensors still get torch's own error."""

    def __init__(self, kernel: Callable[..., Any]) -> None:
        super().__init__(kernel.__name__)
        self.kernel = kernel

    def __call__(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        return super().__call__(self.kernel if args and place_of(args[0]) else func, args, kwargs)


_KERNELS: tuple[Callable[..., Any], ...] = (
    batch_norm_stats,
    batch_norm_gather_stats_with_counts,
    batch_norm_elemt,
    batch_norm_backward_reduce,
    batch_norm_backward_elemt,
)

HANDLERS: dict[str, OpHandler] = {kernel.__name__: GpuOnlyKernel(kernel) for kernel in _KERNELS}
