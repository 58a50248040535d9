"""Losses whose count of targets is read from `grad_fn._saved_total_weight`."""

from typing import Any

import torch

from ..tags import place_of, tag
from .operation import Operation
from .signature import Args, Func, Kwargs, OpHandler


class CountingLoss(Operation):
    """Cross-entropy and NLL. The tensors that they save are tagged too, since gathering reads them."""

    def __call__(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        loss = super().__call__(func, args, kwargs)
        node = loss.grad_fn
        # Under a checkpoint, reading a saved tensor recomputes it. There our hooks have tagged it.
        hooked = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
        if not hooked and hasattr(type(node), "_saved_total_weight"):
            tag((node._saved_total_weight, node._saved_self), place_of(loss))
        return loss


HANDLERS: dict[str, OpHandler] = {
    name: CountingLoss(name) for name in ("cross_entropy_loss", "nll_loss", "nll_loss_nd", "nll_loss2d")
}
