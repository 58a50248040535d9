"""Whether two results agree to the precision that they were computed in."""

from collections.abc import Sequence
from typing import Any

import torch

from ..utils.trees import parts_of

# Relative to a typical element. Another batch size means other kernels, and so other rounding.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 5e-5, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_MASKED = 1e4  # larger values stand for minus infinity, and must not set the scale
_MAX_DEPTH = 32


def are_close(first: Any, second: Any, tolerance: float, depth: int = 0) -> bool:
    if first is second:
        return True
    if type(first) is not type(second) and not (_is_tensor(first) and _is_tensor(second)):
        return _is_number(first) and _is_number(second) and _numbers_close(first, second, tolerance)
    if _is_tensor(first):
        return _tensors_close(first, second, tolerance)
    if _is_number(first):
        return _numbers_close(first, second, tolerance)
    if type(first).__name__ == "ndarray":
        if first.dtype.kind != "f" or second.dtype != first.dtype:
            return first.shape == second.shape and bool((first == second).all())
        return _tensors_close(torch.tensor(first.copy()), torch.tensor(second.copy()), tolerance)
    ours, theirs = parts_of(first), parts_of(second)
    if ours is None or theirs is None:
        return (first == second) is True or (type(first).__module__ == "numpy" and bool(first == second))
    return (
        depth < _MAX_DEPTH
        and ours.keys() == theirs.keys()
        and all(are_close(part, theirs[key], tolerance, depth + 1) for key, part in ours.items())
    )


def samples_of(source: torch.Tensor) -> torch.Tensor | None:
    """A few numbers from each row."""
    if not source.dim() or not source.numel() or source.layout is not torch.strided or source.is_complex():
        return None
    rows = source.detach().reshape(len(source), -1)
    return rows[:, :: 1 + rows.shape[1] // 16].clone()


def rows_agree(
    parts: Sequence[torch.Tensor | None], whole: torch.Tensor | None, tolerance: float
) -> bool | None:
    """Whether the chunks' samples are the whole's, in any order. None where they are not its rows at all."""
    found = [each for each in parts if each is not None]
    if (
        whole is None
        or {each.shape[1] for each in found} != {whole.shape[1]}
        or sum(map(len, found)) != len(whole)
    ):
        return None
    rows = torch.cat([each.to(whole.device) for each in found])
    return are_close(rows, whole, tolerance) or are_close(rows.sort(0)[0], whole.sort(0)[0], tolerance)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or type(value).__name__ in ("float16", "float32")


def _numbers_close(first: float, second: float, tolerance: float) -> bool:
    if first == second or (first != first and second != second):
        return True
    is_whole = isinstance(first, int) and isinstance(second, int)
    return not is_whole and bool(abs(first - second) <= tolerance * (2 * abs(second) + 0.01))


def _tensors_close(first: torch.Tensor, second: torch.Tensor, tolerance: float) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype or first.layout != second.layout:
        return False
    first, second = first.detach().to_dense(), second.detach().to(first.device).to_dense()
    if torch.equal(first, second):
        return True
    if first.is_complex():
        first, second = torch.view_as_real(first.resolve_conj()), torch.view_as_real(second.resolve_conj())
    if not first.is_floating_point():
        return False
    sizes = second.abs().nan_to_num_(_MASKED)
    counted = (sizes > 0) & (sizes < _MASKED)
    typical = float(sizes.masked_fill_(~counted, 0).sum(dtype=torch.float64) / counted.sum().clamp(min=1))
    # A scalar may be what is left of larger terms, so it gets a floor.
    floor = 0.01 if first.numel() == 1 else 1e-4
    return torch.allclose(
        first, second, rtol=tolerance, atol=tolerance * (2 * typical + floor), equal_nan=True
    )
