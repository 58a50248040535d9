"""`mean`: a weighted mean over the ranks."""

import math
import numbers
from typing import Any, TypeVar

import torch

from ..epochs.record import spans_for
from ..epochs.repeats import Repeats
from ..utils.compiling import uncompiled
from .own_part import with_gradient
from .peers import Peers, is_alone
from .rules import advise
from .transfer import Transfer

Value = TypeVar("Value", torch.Tensor, float)

_NO_WEIGHT = 1.0  # told by its identity from a count of one sample


@uncompiled
def mean(value: Value, *, weight: float | torch.Tensor = _NO_WEIGHT) -> Value:
    """The weighted mean of a tensor or a number over the ranks. Call it on every rank.

    As a loss, it gives the model the one-device gradient. With one process, the result is `value` itself.

    Args:
        value: this rank's own mean, such as its loss or its accuracy.
        weight: how many samples or tokens that is the mean of. A rank with weight 0 adds nothing, even if
            its value is NaN. Nor does a rank whose batch holds only samples that `shard` repeated.
    """
    if not isinstance(value, torch.Tensor | numbers.Real):
        raise TypeError(f"ddpfix.mean takes a tensor or a number, but `value` is a {type(value).__name__}.")
    if not isinstance(weight, numbers.Real) and not (
        isinstance(weight, torch.Tensor) and weight.numel() == 1
    ):
        raise TypeError(f"ddpfix.mean: `weight` takes one number, such as mask.sum(), not {weight!r}.")
    if is_alone():
        return value
    peers = Peers("mean")
    tensors, number = ([value], None) if isinstance(value, torch.Tensor) else ([], float(value))
    own_weight = float(weight.detach() if isinstance(weight, torch.Tensor) else weight)
    transfer = Transfer(
        peers, tensors, (number, own_weight, weight is not _NO_WEIGHT, peers.line_id, spans_for(peers.where))
    )
    by_rank, weights, are_counts, line_ids, spans = zip(*transfer.headers, strict=True)
    _check(peers, transfer, weights)
    shares = _shares(Repeats(spans, peers.where, advise).weights_to_keep(weights, all(are_counts)))
    if not isinstance(value, torch.Tensor):
        return sum(by_rank[rank] * share for rank, share in shares.items())

    parts = [part for (part,) in transfer.receive()]
    dtype = value.dtype if value.is_floating_point() or value.is_complex() else torch.get_default_dtype()

    def compute() -> torch.Tensor:
        # In rank order and on every rank, so that all get the same bits.
        total = value.new_zeros(value.shape, dtype=torch.promote_types(dtype, torch.float32))
        for rank, share in shares.items():
            total.add_(parts[rank].to(total), alpha=share)
        return total.to(dtype)

    if not any(spec.requires_grad for (spec,) in transfer.specs):
        return compute()
    # No gradient, and not a zero: the backward of 0 / 0 would turn a zero into NaN.
    share = shares.get(peers.rank)
    return with_gradient(peers, line_ids, compute, value, lambda whole: whole * share if share else None)


def _check(peers: Peers, transfer: Transfer[Any], weights: tuple[float, ...]) -> None:
    kinds = [
        f"a {each[0].dtype} tensor of shape {each[0].shape}" if each else "a number"
        for each in transfer.specs
    ]
    for rank, (kind, weight) in enumerate(zip(kinds, weights, strict=True)):
        if kind != kinds[0]:
            raise RuntimeError(
                f"ddpfix: the ranks gave different values to {peers.where}: {kinds[0]} on rank 0, and {kind} "
                f"on rank {rank}. Pass the same kind on every rank, or use ddpfix.gather to join samples."
            )
        if not 0 <= weight < math.inf:
            raise ValueError(f"{peers.where}: `weight` has to be 0 or more, but is {weight} on rank {rank}.")


def _shares(weights: dict[int, float]) -> dict[int, float]:
    """By rank, without those that add nothing. If none has weight, each has what one device would have."""
    total = math.fsum(weights.values())
    if not total:
        return dict.fromkeys(weights, 1 / len(weights))
    return {rank: weight / total for rank, weight in weights.items() if weight}
