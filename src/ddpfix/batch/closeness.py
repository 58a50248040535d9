"""Whether two results agree to the precision that they were computed in."""

from collections.abc import Sequence
from typing import Any

import torch

from ..utils.trees import parts_of

# Relative to a typical element. Another batch size means other kernels, and so other rounding.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 5e-5, torch.float16: 1e-2, torch.bfloat16: 5e-2}
MASKED = 500  # larger values may stand for minus infinity, as -1e3 does, and must not set the scale
_MAX_DEPTH = 32
_BLOCKS, _MIN_BLOCK = 64, 2**13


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
    source, length = source.detach(), source.numel() // len(source)
    step = 1 + length // 16
    if source.dim() < 3 or source.is_contiguous():
        return source.reshape(len(source), -1)[:, ::step].clone()
    # Flattening these rows would copy all of them.
    positions, indices = torch.arange(0, length, step, device=source.device), []
    for size in reversed(source.shape[1:]):
        indices.append(positions % size)
        positions = positions // size
    key: Any = (slice(None), *reversed(indices))
    return source[key]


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
    first, second = first.detach().to_dense(), second.detach().to_dense()
    pairs = zip(_blocks(first), _blocks(second), strict=True)
    if all(torch.equal(ours, theirs.to(ours.device)) for ours, theirs in pairs):
        return True
    if first.is_complex():
        first, second = torch.view_as_real(first.resolve_conj()), torch.view_as_real(second.resolve_conj())
    if not first.is_floating_point():
        return False
    # A scalar may be what is left of larger terms, so it gets a floor.
    floor = 0.01 if first.numel() == 1 else 1e-4
    atol = tolerance * (2 * _typical_size(second) + floor)
    return all(
        torch.allclose(ours, theirs.to(ours.device), rtol=tolerance, atol=atol, equal_nan=True)
        for ours, theirs in zip(_blocks(first), _blocks(second), strict=True)
    )


def _typical_size(tensor: torch.Tensor) -> float:
    total, count = 0.0, 0
    for block in _blocks(tensor):
        sizes = block.abs().nan_to_num_(MASKED)
        counted = (sizes > 0) & (sizes < MASKED)
        total += float(sizes.masked_fill_(~counted, 0).sum(dtype=torch.float64))
        count += int(counted.count_nonzero())
    return total / max(count, 1)


def _blocks(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Views that cover the tensor. A comparison takes several times the memory of what it compares."""
    blocks, largest = [tensor], max(_MIN_BLOCK, tensor.numel() // _BLOCKS)
    for dim in range(tensor.dim()):
        if blocks[0].numel() > largest:
            length = max(1, tensor.shape[dim] * largest // blocks[0].numel())
            blocks = [part for block in blocks for part in block.split(length, dim)]
    return blocks
