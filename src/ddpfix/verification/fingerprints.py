"""A tensor in few numbers, so that every step of every run can be kept, even for a large model."""

import math
from array import array
from collections.abc import Sequence

import torch

Fingerprint = Sequence[float]
Snapshot = dict[str, Fingerprint | None]  # by parameter; None where there is no gradient

_LENGTH = 1021  # a prime, so that the rows of a weight matrix do not line up


def fingerprint(tensor: torch.Tensor | None) -> Fingerprint | None:
    """A small tensor's values, or sums of a large one's with fixed random signs.

    This random projection roughly keeps distances, and a difference in any single value shows in full.
    """
    if tensor is None or torch.nn.parameter.is_lazy(tensor):
        return None
    values = tensor.detach().to_dense()
    values = (torch.view_as_real(values.resolve_conj()) if values.is_complex() else values).flatten()
    if len(values) > _LENGTH:
        values = values.to(torch.promote_types(values.dtype, torch.float32))
        rows, rest = divmod(len(values), _LENGTH)
        bits = torch.empty(rows, device="cpu").random_(2, generator=torch.Generator().manual_seed(0))
        with torch.autocast(values.device.type, enabled=False):
            sums = (2 * bits - 1).to(values) @ values[: rows * _LENGTH].view(rows, _LENGTH)
        sums[:rest] += values[rows * _LENGTH :]
        values = sums
    return array("d", values.double().tolist())


def norm(snapshot: Snapshot) -> float:
    return math.hypot(*(math.hypot(*values) for values in snapshot.values() if values is not None))
