"""Checks indices and values on the host, before code that no trial has passed sends them to a kernel.

A chunk of a graph, or of a batch with in-batch labels, holds indices that are out of range for it.
On a GPU that is a device-side assert, after which nothing in the process works.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..device_guard.operands import operands_of
from ..torch_private.modules import is_transformed
from ..torch_private.operators import ASYNC_ASSERT

_SUBSCRIPTS = ("__getitem__", "__setitem__", "index", "index_put")
_ALONG_A_DIM = ("gather", "index_add", "index_copy", "index_fill", "index_reduce", "index_select", "scatter")
_LOSSES = ("cross_entropy", "nll_loss", "multi_margin_loss")
_MAX_TUPLE_LIKE = 32  # torch reads a shorter list as a tuple, if it holds more than numbers

Given = Callable[[int, str], Any]  # an argument, by its position and its keyword


def check_operands(name: str, args: Any, kwargs: dict[str, Any]) -> None:
    """Raise where a CUDA kernel would assert."""

    def given(position: int, keyword: str) -> Any:
        return args[position] if position < len(args) else kwargs.get(keyword)

    first = given(0, "input")
    if not isinstance(first, torch.Tensor):
        return
    name = name.partition(".")[0]  # `torch.ops` adds the overload
    if name == "bernoulli_":  # its first operand is only written
        return
    name = name if name.endswith("__") else name.removesuffix("_")
    if name not in _CHECKED and not name.startswith(_ALONG_A_DIM):
        return
    operands = operands_of(args, kwargs)
    if not any(each.is_cuda for each in operands) or is_transformed():
        return
    if any(each.is_nested or each.is_meta or each.layout is not torch.strided for each in operands):
        return
    for index, lowest, length in _ranges(name, first, given):
        if _is_index(index) and index.numel():
            low, high = int(index.min()), int(index.max())
            if low < lowest or high >= length:
                raise IndexError(
                    f"index {high if high >= length else low} is out of range for length {length}"
                )
    if name in _VALUES and not _VALUES[name][0](first, given):
        raise RuntimeError(f"{name} needs {_VALUES[name][1]}")


def _is_index(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in (torch.int32, torch.int64)


def _ranges(name: str, first: torch.Tensor, given: Given) -> Iterator[tuple[Any, int, int]]:
    """Each index, with the lowest value that it may hold and the length that it indexes."""
    shape = first.shape or (1,)
    if name in _SUBSCRIPTS:
        yield from _subscripts(first.shape, given(1, "indices"))
    elif name.startswith(_ALONG_A_DIM) and type(dim := given(1, "dim")) is int:
        yield given(2, "index"), -shape[dim] if "fill" in name else 0, shape[dim]
    elif name == "take_along_dim":
        length = first.numel() if given(2, "dim") is None else shape[given(2, "dim")]
        yield given(1, "indices"), -length, length
    elif name in ("take", "put"):
        yield given(1, "index"), -first.numel(), first.numel()
    elif name in ("embedding", "embedding_bag"):
        index, weight = (first, given(1, "weight")) if _is_index(first) else (given(1, "indices"), first)
        yield index, 0, len(weight)
        if name == "embedding_bag":
            yield given(2, "offsets"), 0, index.numel() + 1
    elif name == "one_hot":
        classes = given(1, "num_classes")
        yield first, 0, torch.iinfo(torch.int64).max if classes in (None, -1) else int(classes)
    elif name in _LOSSES and _is_index(target := given(1, "target")):
        yield _labelled(target, given), 0, shape[min(1, len(shape) - 1)]
    elif name == "linear_cross_entropy" and _is_index(target := given(2, "target")):
        yield _labelled(target, given), 0, len(given(1, "linear_weight"))
    elif name == "multilabel_margin_loss":
        yield given(1, "target"), -1, shape[-1]
    elif name == "sparse_coo_tensor" and first.dim() == 2:
        yield from ((row, 0, length) for row, length in zip(first, given(2, "size") or (), strict=False))


def _labelled(target: torch.Tensor, given: Given) -> torch.Tensor:
    ignored = given(4, "ignore_index")
    return target[target != (-100 if ignored is None else ignored)]


def _subscripts(shape: torch.Size, key: Any) -> Iterator[tuple[Any, int, int]]:
    is_tuple_like = (
        type(key) is list and len(key) < _MAX_TUPLE_LIKE and not all(isinstance(each, int) for each in key)
    )
    is_tuple_like = is_tuple_like and not all(hasattr(each, "astype") and not each.ndim for each in key)
    parts = [_as_tensor(each) for each in (key if isinstance(key, tuple) or is_tuple_like else (key,))]
    widths = list(map(_dims_taken_by, parts))
    dim = 0
    for part, width in zip(parts, widths, strict=True):
        if _is_index(part) and dim < len(shape):
            yield part, -shape[dim], shape[dim]
        dim += len(shape) - sum(widths) if part is Ellipsis else width


def _as_tensor(part: Any) -> Any:
    """torch turns a list, a range or an array in a subscript into a tensor, and sends that to the kernel."""
    if isinstance(part, torch.Tensor) or not hasattr(part, "__len__"):
        return part
    values = torch.tensor(part.tolist() if hasattr(part, "tolist") else part, device="cpu")
    return (
        values if values.dtype is torch.bool or str(getattr(part, "dtype", "")) == "uint8" else values.long()
    )


def _dims_taken_by(part: Any) -> int:
    if part is None or part is Ellipsis or type(part) is bool:
        return 0
    is_mask = isinstance(part, torch.Tensor) and not _is_index(part)
    return part.dim() if is_mask else 1


def _are_probabilities(*values: torch.Tensor) -> bool:
    return all(bool(((each >= 0) & (each <= 1)).all()) for each in values)


def _can_be_sampled(weights: torch.Tensor, given: Given) -> bool:
    return bool(((weights >= 0) & weights.isfinite()).all() and (weights.sum(-1) > 0).all())


def _has_enough_source(first: torch.Tensor, given: Given) -> bool:
    mask = torch.broadcast_tensors(given(1, "mask"), first)[0]
    return int(mask.sum()) <= given(2, "source").numel()


def _repeats_fit(first: torch.Tensor, given: Given) -> bool:
    repeats, dim, size = given(1, "repeats"), given(2, "dim"), given(3, "output_size")
    repeats = first if repeats is None else repeats
    if not isinstance(repeats, torch.Tensor):
        return True
    length = first.numel() if dim is None else first.shape[dim]
    total = int(repeats.sum()) * (length if repeats.numel() == 1 else 1)
    return bool((repeats >= 0).all()) and (size is None or size == total)


# By function: a test of its arguments, and what that asks for.
_VALUES: dict[str, tuple[Callable[[torch.Tensor, Given], bool], str]] = {
    ASYNC_ASSERT: (lambda first, given: bool(first), "a true condition"),
    "bernoulli": (
        lambda first, given: given(1, "p") is not None or _are_probabilities(first),
        "values from 0 to 1",
    ),
    "binary_cross_entropy": (
        lambda first, given: _are_probabilities(first, given(1, "target")),
        "values from 0 to 1",
    ),
    "masked_scatter": (_has_enough_source, "as many values as its mask selects"),
    "multinomial": (_can_be_sampled, "finite weights that are not negative and not all zero"),
    "poisson": (lambda first, given: bool((first >= 0).all()), "rates that are not negative"),
    "repeat_interleave": (_repeats_fit, "counts that are not negative and add up to output_size"),
}
_CHECKED = {*_SUBSCRIPTS, *_LOSSES, *_VALUES}.union(
    """
    embedding embedding_bag linear_cross_entropy multilabel_margin_loss one_hot put sparse_coo_tensor take
    take_along_dim
    """.split()
)
