"""The operations that can turn the replicas' values of one leaf into the one-device value."""

import functools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ...replicas.writes import ABSENT
from ...torch_private.modules import gather_along
from ..closeness import are_close
from ..errors import ends_use_of_gpus, is_out_of_memory

_ROUNDING = 2e-6
CHANGES = "it changes when the call is split"


class CannotGather(Exception):
    """No rule gives the one-device value at `path`. Nothing has been written to the model."""

    def __init__(self, reason: str, path: str = "") -> None:
        super().__init__(reason)
        self.reason, self.path = reason, path


class LeafValues(NamedTuple):
    """One leaf's value in each replica, in the order of the chunks."""

    values: Sequence[Any]  # `attempt` brings the tensors to one GPU
    sizes: Sequence[int]  # of the chunks
    old: Any = ABSENT  # where forward wrote: the value before
    gpu: torch.device | None = None  # where the result belongs
    counts: Sequence[Any] | None = None  # where the values are means: what each is a mean over

    def on_one_gpu(self) -> "LeafValues":
        values = self.values
        return self._replace(
            values=[each.to(self.gpu) if self.gpu and _is_on_gpu(each) else each for each in values]
        )


GatherOp = Callable[[LeafValues], Any]


def is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


def _is_on_gpu(value: Any) -> bool:
    return is_tensor(value) and value.is_cuda


def _numeric(values: Sequence[Any]) -> Sequence[Any]:
    if all(map(is_tensor, values)):
        if len({(value.shape, value.dtype) for value in values}) == 1:
            return values
    elif all(isinstance(value, int | float) or hasattr(value, "astype") for value in values):
        return values
    raise CannotGather("the replicas' values differ in type or shape")


def same(parts: LeafValues) -> Any:
    first = parts.values[0]
    if not all(are_close(value, first, _ROUNDING) for value in parts.values[1:]):
        raise CannotGather("it differs between the replicas")
    # Equal losses may still have different gradients.
    return mean(parts) if is_tensor(first) and first.requires_grad and first.numel() == 1 else first


def first(parts: LeafValues) -> Any:
    return parts.values[0]


def total(parts: LeafValues) -> Any:
    return functools.reduce(operator.add, _numeric(parts.values))


def mean(parts: LeafValues) -> Any:
    """The mean over samples."""
    values, batch = _numeric(parts.values), sum(parts.sizes)
    return sum(value * (size / batch) for value, size in zip(values, parts.sizes, strict=True))


def counted_mean(parts: LeafValues) -> Any:
    """The mean over whatever the reduction counted. A chunk with nothing to count, NaN, is dropped."""
    if parts.counts is None:
        raise CannotGather("it is not a mean this time")
    values = torch.stack(list(_numeric(parts.values)))
    wide = torch.promote_types(values.dtype, torch.float32)
    counts = torch.stack([_as_count(count, values.device, wide) for count in parts.counts])
    counts = counts.reshape(-1, *[1] * (values.dim() - 1))
    return (torch.where(counts > 0, values, 0) * (counts / counts.sum())).sum(0).to(values.dtype)


def _as_count(count: Any, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    return (
        count.detach().to(device, dtype)
        if is_tensor(count)
        else torch.full((), count, device=device, dtype=dtype)
    )


def largest(parts: LeafValues) -> Any:
    values = _numeric(parts.values)
    return functools.reduce(torch.maximum, values) if is_tensor(values[0]) else max(values)


def smallest(parts: LeafValues) -> Any:
    values = _numeric(parts.values)
    return functools.reduce(torch.minimum, values) if is_tensor(values[0]) else min(values)


def root_sum_of_squares(parts: LeafValues) -> Any:
    if not is_tensor(parts.values[0]):
        raise CannotGather("it is not a tensor")
    return torch.linalg.vector_norm(torch.stack(list(_numeric(parts.values))), dim=0)


def accumulated(parts: LeafValues) -> Any:
    """Each replica added its own share to the old value."""
    if parts.old is ABSENT and all(type(value) is int or value is parts.old for value in parts.values):
        # A new key in a table of counts.
        return sum(value for value in parts.values if value is not parts.old)
    if parts.old is ABSENT or parts.old is None:
        raise CannotGather("it had no value before")
    old = parts.old.to(parts.values[0].device) if is_tensor(parts.old) else parts.old
    return functools.reduce(lambda sum_, value: sum_ + (value - old), _numeric(parts.values))


def overlaid(parts: LeafValues) -> Any:
    """Each replica wrote its own elements, or only some replicas wrote."""
    if is_tensor(parts.old) and all(map(is_tensor, parts.values)):
        *values, old = _numeric([*parts.values, parts.old.to(parts.values[0].device)])
        return functools.reduce(lambda result, value: torch.where(value != old, value, result), values)
    written = [value for value in parts.values if value is not parts.old]
    if len(written) in (0, len(parts.values)):
        raise CannotGather("every replica wrote it")
    return same(parts._replace(values=written, sizes=[1] * len(written)))


@dataclass(frozen=True)
class Concatenate:
    """Concatenates tensors, arrays or shapes along the batch dimension."""

    dim: int
    fill: Any = None  # what pads the other dimensions to the longest, where they differ

    def __call__(self, parts: LeafValues) -> Any:
        values = list(parts.values)
        if all(type(value) is torch.Size for value in values):
            return self(parts._replace(values=[torch.empty(shape, device="meta") for shape in values])).shape
        if all(type(value).__name__ == "ndarray" for value in values):
            return sys.modules["numpy"].concatenate(values, self.dim)
        if not all(map(is_tensor, values)):
            raise CannotGather("it is not a tensor in every replica")
        return torch.cat(values if self.fill is None else self._padded(values), self.dim)

    def paired(self, parts: LeafValues, whole: torch.Tensor) -> list[tuple[Any, Any]]:
        """Each part with its view of `whole`. Empty if their lengths do not add up."""
        lengths = [each.shape[self.dim] for each in parts.values]
        if sum(lengths) != whole.shape[self.dim]:
            return []
        return list(zip(whole.split(lengths, self.dim), parts.values, strict=True))

    def _padded(self, values: list[torch.Tensor]) -> list[torch.Tensor]:
        longest = [max(lengths) for lengths in zip(*(value.shape for value in values), strict=True)]
        padded = []
        for value in values:
            missing = [
                0 if dim == self.dim else longest[dim] - length for dim, length in enumerate(value.shape)
            ]
            pads = [pad for count in reversed(missing) for pad in (0, count)]
            padded.append(torch.nn.functional.pad(value, pads, value=self.fill) if any(pads) else value)
        return padded


@dataclass(frozen=True)
class UnsqueezeAndConcatenate:
    """For a result whose batch dimension `squeeze()` removed in the chunks that hold one sample."""

    dim: int

    def __call__(self, parts: LeafValues) -> Any:
        chunks = zip(parts.values, parts.sizes, strict=True)
        return torch.cat(
            [value.unsqueeze(self.dim) if size == 1 else value for value, size in chunks], self.dim
        )


@dataclass(frozen=True)
class Interleave:
    """For (time, batch) flattened into one dimension: each step's rows from every replica, step by step."""

    dim: int

    def __call__(self, parts: LeafValues) -> Any:
        chunks = zip(parts.values, parts.sizes, strict=True)
        steps = [value.unflatten(self.dim, (-1, size)) for value, size in chunks]
        return torch.cat(steps, self.dim + 1).flatten(self.dim, self.dim + 1)

    def paired(self, parts: LeafValues, whole: torch.Tensor) -> list[tuple[Any, Any]]:
        """As in `Concatenate`."""
        steps, rest = divmod(whole.shape[self.dim], sum(parts.sizes))
        if rest or [each.shape[self.dim] for each in parts.values] != [steps * size for size in parts.sizes]:
            return []
        views = whole.unflatten(self.dim, (steps, -1)).split(list(parts.sizes), self.dim + 1)
        return [
            (view, part.unflatten(self.dim, (steps, -1)))
            for view, part in zip(views, parts.values, strict=True)
        ]


CONCATENATIONS = (Concatenate, UnsqueezeAndConcatenate, Interleave)


def are_plain(values: Sequence[Any], dim: int) -> bool:
    """Whether these are dense GPU tensors that differ only in their length along `dim`."""
    if not all(type(each) is torch.Tensor and each.is_cuda and not each.is_nested for each in values):
        return False
    if not all(each.layout is torch.strided and 0 <= dim < each.dim() for each in values):
        return False
    return len({(each.shape[:dim], each.shape[dim + 1 :], each.dtype) for each in values}) == 1


def attempt(op: GatherOp, parts: LeafValues) -> Any:
    try:
        if parts.gpu is not None and isinstance(op, Concatenate) and are_plain(parts.values, op.dim):
            return gather_along(parts.values, op.dim, parts.gpu)  # it needs room for the result only
        return op(parts.on_one_gpu())
    except (RuntimeError, TypeError, ValueError, IndexError, AttributeError) as error:
        if is_out_of_memory(error) or ends_use_of_gpus(error):
            raise
        raise CannotGather(f"the replicas' values do not fit together ({error})") from None


def candidates(parts: LeafValues, whole: Any) -> Iterator[GatherOp]:
    """The operations that could give a value of the whole's shape."""
    shapes: list[Any] = [
        value if type(value) is torch.Size else getattr(value, "shape", None)
        for value in (whole, *parts.values)
    ]
    if None in shapes or len(set(shapes)) == 1:
        yield from (same, mean, total, accumulated, largest, smallest, root_sum_of_squares, overlaid)
        return
    for dim in range(len(shapes[0])):
        adds_up = sum(sum(shape[dim : dim + 1]) for shape in shapes[1:]) == shapes[0][dim]
        if adds_up:
            yield Concatenate(dim)
        if adds_up and is_tensor(whole) and whole.shape[dim] > sum(parts.sizes):
            yield Interleave(dim)
        if is_tensor(whole) and 1 in parts.sizes:
            yield UnsqueezeAndConcatenate(dim)
        if adds_up and is_tensor(whole) and (fill := _fill_of(parts.values, whole, dim)) is not None:
            yield Concatenate(dim, fill)


def _fill_of(values: Sequence[torch.Tensor], whole: torch.Tensor, dim: int) -> Any:
    """The padding value: what the whole batch's result holds past the end of a shorter chunk's."""
    start = 0
    for value in values:
        if value.dim() != whole.dim() or start + value.shape[dim] > whole.shape[dim]:
            return None
        for other in range(value.dim()):
            if (
                other != dim
                and value.shape[dim]
                and value.shape[other] < whole.shape[other]
                and whole.numel()
            ):
                corner = [start if each == dim else -1 if each == other else 0 for each in range(value.dim())]
                return whole[tuple(corner)].item()
        start += value.shape[dim]
    return None
