"""A tensor in few numbers, so that every step of every run can be kept, even for a large model."""

import math
from array import array
from collections.abc import Sequence

import torch

Fingerprint = Sequence[float]
Snapshot = dict[str, Fingerprint | None]  # by parameter; None where there is no gradient

_LENGTH = 1024


def fingerprint(tensor: torch.Tensor | None) -> Fingerprint | None:
    """A small tensor's values, or sums of a large one's with fixed random signs.

    This random projection roughly keeps distances, and a difference in any single value shows in full.
    """
    if tensor is None or torch.nn.parameter.is_lazy(tensor):
        return None
    values = tensor.detach().cpu().to_dense()
    values = (torch.view_as_real(values.resolve_conj()) if values.is_complex() else values).flatten()
    if len(values) > _LENGTH:
        values = values.to(torch.promote_types(values.dtype, torch.float32))
        rows = torch.nn.functional.pad(values, (0, -len(values) % _LENGTH)).view(-1, _LENGTH)
        bits = torch.empty_like(rows, dtype=torch.bool).random_(generator=torch.Generator().manual_seed(0))
        values = torch.where(bits, rows, -rows).sum(0)
    return array("d", values.double().tolist())


def norm(snapshot: Snapshot) -> float:
    return math.hypot(*(math.hypot(*values) for values in snapshot.values() if values is not None))
