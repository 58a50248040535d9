"""The gradient of a result that all ranks share.

[Note: Gradients without a collective]
Usually every rank computes the same loss from the result of `gather` or `mean`. Every rank then has the whole
result's gradient, and needs nothing from the others. Each passes on its own part of it, multiplied by the
number of ranks. The average that DDP takes is then the sum of the parts, which is the one-device gradient. A
term of the loss that uses a parameter directly is the same on all ranks, so its average is right as well.

That product stands for the sum of the ranks' gradients, which is right for any losses. They differ where each
rank compares its own rows with everybody's, for instance. So backward compares the ranks' gradients at the
first calls from each line, and ever more rarely after. A line where they have differed takes the real sum.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch

from ..grad_sync.process_state import PROCESS
from ..torch_private.reducer import is_full_backward
from .peers import Peers, is_alone
from .transfer import Transfer

OwnGradient = Callable[[torch.Tensor], torch.Tensor | None]

_TOLERANCE = 1e-4  # of the gradient's norm. Some GPU kernels do not give the same bits twice.


@dataclass
class _CallSite:
    """What is known of one kind of call. It changes alike on all ranks."""

    passes: int = 0  # of backward, with a gradient that was finite and not zero
    needs_sum: bool = False

    @property
    def is_check_due(self) -> bool:
        return self.passes & (self.passes - 1) == 0


_SITES: dict[Hashable, _CallSite] = {}


def with_gradient(
    peers: Peers,
    site: Hashable,
    compute: Callable[[], torch.Tensor],
    own: torch.Tensor,
    own_gradient: OwnGradient,
) -> torch.Tensor:
    """The result of `compute`, with a graph that leads to `own`. See [Note: Gradients without a collective].

    `site` stands for the kind of call, and is the same on all ranks. `own_gradient` takes the result's
    gradient, and gives that of `own`, or None if it had no part in the result.
    """
    if not own.requires_grad:  # only another rank's part does, and the script will call backward on all
        own = own.detach().requires_grad_()
    backward = _Backward(peers.name, peers.size, _SITES.setdefault(site, _CallSite()), own_gradient)
    return _SharedResult.apply(own, compute, backward)


@dataclass
class _Backward:
    """The backward of one result. It holds no group, since a graph may outlive that."""

    function: str
    ranks: int
    site: _CallSite
    own_gradient: OwnGradient

    def __call__(self, gradient: torch.Tensor) -> torch.Tensor | None:
        # A gradient penalty uses the value of `autograd.grad(create_graph=True)`, which nothing averages.
        if (torch.is_grad_enabled() and not is_full_backward()) or is_alone():
            return self.own_gradient(gradient)
        site = self.site
        if site.is_check_due and not site.needs_sum:
            self._compare(gradient)
        else:
            site.passes += 1
        if site.needs_sum:
            return self.own_gradient(self._sum(gradient))
        own = self.own_gradient(gradient)
        return None if own is None else own * self.ranks

    def _compare(self, gradient: torch.Tensor) -> None:
        flat = (torch.view_as_real(gradient.resolve_conj()) if gradient.is_complex() else gradient).detach()
        flat = flat.reshape(-1).float()
        # The norm alone would not show that the ranks' gradients lie in different rows.
        pattern = torch.arange(len(flat), device=flat.device, dtype=torch.float32).sin_()
        own = torch.stack([flat.norm(), pattern.mul_(flat).sum()]).tolist()
        by_rank = self._peers().all_gather(own, "a summary of the gradient")
        norm = max(each[0] for each in by_rank)
        if norm and all(math.isfinite(number) for each in by_rank for number in each):
            self.site.passes += 1
            self.site.needs_sum = any(math.dist(each, by_rank[0]) > _TOLERANCE * norm for each in by_rank)

    def _sum(self, gradient: torch.Tensor) -> torch.Tensor:
        peers, total = self._peers(), gradient
        for rank, (other,) in enumerate(Transfer(peers, [gradient], None).receive()):
            if rank != peers.rank:
                total = total + other.to(gradient.device)
        return total

    def _peers(self) -> Peers:
        return Peers(f"{self.function}'s backward")


class _SharedResult(torch.autograd.Function):
    """Makes the result inside forward, since autograd forbids in-place changes to an input passed through."""

    @staticmethod
    def forward(
        ctx: Any, own: torch.Tensor, compute: Callable[[], torch.Tensor], backward: _Backward
    ) -> torch.Tensor:
        ctx.own_backward = backward
        return compute()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, None, None]:
        if (own := ctx.own_backward(gradient)) is None:
            PROCESS.on_no_gradient(ctx)
        return own, None, None
