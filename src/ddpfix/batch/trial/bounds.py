"""Checks indices on the host, before a trial sends them to a kernel.

A chunk of a graph, or of a batch with in-batch labels, holds indices that are out of range for it.
On a GPU that is a device-side assert, after which nothing in the process works.
"""

from collections.abc import Iterator
from typing import Any

import torch

_ALONG_A_DIM = ("gather", "index_add", "index_copy", "index_fill", "index_reduce", "index_select", "scatter")
_LOSSES = ("cross_entropy", "nll_loss")


def check_indices(name: str, args: Any, kwargs: dict[str, Any]) -> None:
    for index, lowest, length in _ranges(name, args, kwargs):
        if _is_index(index) and index.is_cuda and index.numel():
            low, high = int(index.min()), int(index.max())
            if low < lowest or high >= length:
                raise IndexError(
                    f"index {high if high >= length else low} is out of range for length {length}"
                )


def _is_index(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in (torch.int32, torch.int64)


def _ranges(name: str, args: Any, kwargs: dict[str, Any]) -> Iterator[tuple[Any, int, int]]:
    """Each index, with the lowest value that it may hold and the length that it indexes."""

    def given(position: int, keyword: str) -> Any:
        return args[position] if position < len(args) else kwargs.get(keyword)

    first = given(0, "input")
    if not isinstance(first, torch.Tensor) or first.is_nested or not first.dim():
        return
    if name in ("__getitem__", "__setitem__", "index_put", "index_put_"):
        yield from _subscripts(first.shape, given(1, "indices"))
    elif name.startswith(_ALONG_A_DIM) and type(dim := given(1, "dim")) is int:
        yield given(2, "index"), -first.shape[dim] if "fill" in name else 0, first.shape[dim]
    elif name == "take_along_dim" and type(dim := given(2, "dim")) is int:
        yield given(1, "indices"), -first.shape[dim], first.shape[dim]
    elif name in ("take", "put", "put_"):
        yield given(1, "index"), -first.numel(), first.numel()
    elif name in ("embedding", "embedding_bag"):
        index, weight = (first, given(1, "weight")) if _is_index(first) else (given(1, "indices"), first)
        yield index, 0, len(weight)
    elif name == "one_hot" and (classes := given(1, "num_classes")) not in (None, -1):
        yield first, 0, classes
    elif name in _LOSSES and _is_index(target := given(1, "target")):
        yield target[target != kwargs.get("ignore_index", -100)], 0, first.shape[min(1, first.dim() - 1)]


def _subscripts(shape: torch.Size, key: Any) -> Iterator[tuple[Any, int, int]]:
    parts = key if isinstance(key, tuple | list) else (key,)
    widths = list(map(_dims_taken_by, parts))
    dim = 0
    for part, width in zip(parts, widths, strict=True):
        if _is_index(part) and dim < len(shape):
            yield part, -shape[dim], shape[dim]
        dim += len(shape) - sum(widths) if part is Ellipsis else width


def _dims_taken_by(part: Any) -> int:
    if part is None or part is Ellipsis or type(part) is bool:
        return 0
    is_mask = isinstance(part, torch.Tensor) and not _is_index(part)
    return part.dim() if is_mask else 1
