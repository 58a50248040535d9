"""Gathers by shapes and by how scalars were reduced, where there is no trial to learn from."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ...replicas.writes import ABSENT
from ...utils.trees import tensors_in
from ..chunk import ChunkResult
from ..closeness import are_close
from . import ops
from .gatherer import UNKNOWN, Gatherer
from .learned import OP_OF_REDUCTION
from .ops import CannotGather, GatherOp, LeafValues, is_tensor
from .reductions import TracedScalar


class GuessingGatherer(Gatherer):
    """For a call with no verified rules. Where two dimensions could be the batch, `dim` is."""

    def __init__(
        self,
        chunks: Sequence[ChunkResult],
        sizes: Sequence[int],
        overrides: Mapping[str, int | str],
        *,
        dim: int = 0,
    ) -> None:
        super().__init__(chunks, sizes, overrides)
        self._dim = dim

    def leaf(self, parts: LeafValues, path: str, whole: Any, reduction: str | None) -> Any:
        return ops.attempt(self._guess(parts, reduction), parts)

    def _guess(self, parts: LeafValues, reduction: str | None) -> GatherOp:
        values, first = parts.values, parts.values[0]
        # What keeps its shape when it is written, as a weight does, has no batch dimension.
        keeps_shape = is_tensor(parts.old) and all(
            getattr(value, "shape", None) == parts.old.shape for value in values
        )
        if not keeps_shape and (dim := self._batch_dim(values)) is not None:
            return ops.Concatenate(dim)
        is_equal = all(are_close(value, first, 0) for value in values[1:])
        if reduction in OP_OF_REDUCTION and not (is_equal and reduction == "sum"):
            return OP_OF_REDUCTION[reduction]
        is_number = isinstance(first, int | float) and not isinstance(first, bool)
        if not is_number and not is_tensor(first):
            return ops.same if is_equal or parts.old is ABSENT else ops.overlaid
        if type(first) is int and self._counts_samples(values, parts.old):
            return ops.total if self._counts_samples(values, 0) else ops.accumulated
        if is_equal:
            return ops.same
        if is_tensor(first) and first.numel() > 1 and parts.old is ABSENT:
            # Rows that were flattened. If time came first, it is their outer dimension.
            return ops.Interleave(0) if self._dim == 1 else ops.Concatenate(0)
        return (
            ops.mean
            if type(first) is float or (is_tensor(first) and first.is_floating_point())
            else ops.total
        )

    def _counts_samples(self, values: Sequence[Any], old: Any) -> bool:
        gains = [value - (old if type(old) is int else 0) for value in values]
        return (gains == list(self.sizes) or list(values) == list(self.sizes)) and max(self.sizes) > 1

    def _batch_dim(self, values: Sequence[Any]) -> int | None:
        shapes = [value if type(value) is torch.Size else getattr(value, "shape", ()) for value in values]
        dims = [dim for dim, lengths in enumerate(zip(*shapes, strict=False)) if lengths == tuple(self.sizes)]
        return self._dim if self._dim in dims else next(iter(dims), None)

    def sequence(self, values: Sequence[Any], path: str, whole: Any) -> Any:
        is_samples = tuple(map(len, values)) == tuple(self.sizes)
        is_parts = map(_all_have_a_batch_dim, values, self.sizes)
        if (is_samples and not all(is_parts)) or len(set(map(len, values))) > 1:
            return self.concatenated(values)
        return self.by_key(values, path, whole)

    def arithmetic(self, scalars: Sequence[TracedScalar], path: str, whole: Any) -> Any:
        args = [each.arguments[0] for each in scalars]
        is_division = "div" in getattr(scalars[0].function, "__name__", "") and len(args[0]) == 2
        if is_division and type(args[0][1]) is int and getattr(args[0][0], "reduction", None) == "sum":
            parts = self.leaf_values([each.value for each in scalars], ABSENT).on_one_gpu()
            return ops.counted_mean(parts._replace(counts=[each[1] for each in args]))
        try:
            return self.recomputed(scalars, path, whole)
        except CannotGather:
            return UNKNOWN


def _all_have_a_batch_dim(value: Any, size: int) -> bool:
    tensors = list(tensors_in(value))
    return bool(tensors) and all(size in each.shape for each in tensors)
