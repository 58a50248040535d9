"""The gradient of a result that all ranks share.

[Note: Gradients without a collective]
Every rank computes the same loss from the result of `gather` or `mean`, so every rank has the whole result's
gradient and needs nothing from the others. Each passes on its own part of it, multiplied by the number of
ranks. The average that DDP then takes is the sum of the parts, which is the one-device gradient. A term of
the loss that uses a parameter directly is the same on all ranks, so its average is right as well.
"""

from collections.abc import Callable
from typing import Any

import torch

from ..torch_private.reducer import is_full_backward

OwnGradient = Callable[[torch.Tensor], torch.Tensor | None]


def with_gradient(
    compute: Callable[[], torch.Tensor], own: torch.Tensor, own_gradient: OwnGradient, ranks: int
) -> torch.Tensor:
    """The result of `compute`, with a graph that leads to `own`. See [Note: Gradients without a collective].

    `own_gradient` takes the result's gradient, and gives that of `own`, or None if it had no part in it.
    """
    if not own.requires_grad:  # only another rank's part does, and the script will call backward on all
        own = own.detach().requires_grad_()
    return _SharedResult.apply(own, compute, own_gradient, ranks)


class _SharedResult(torch.autograd.Function):
    """Makes the result inside forward, since autograd forbids in-place changes to an input passed through."""

    @staticmethod
    def forward(
        ctx: Any,
        own: torch.Tensor,
        compute: Callable[[], torch.Tensor],
        own_gradient: OwnGradient,
        ranks: int,
    ) -> torch.Tensor:
        ctx.own_gradient, ctx.ranks = own_gradient, ranks
        return compute()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, None, None, None]:
        own = ctx.own_gradient(gradient)
        # A gradient penalty uses the value of `autograd.grad(create_graph=True)`, which nothing averages.
        is_averaged = is_full_backward() or not torch.is_grad_enabled()
        return own * ctx.ranks if own is not None and is_averaged else own, None, None, None
