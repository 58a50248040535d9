"""Follows the tensors that a loss computes from one sample alone, as in a loop over the batch."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

_SPLITS = frozenset({"unbind", "split", "chunk"})


class SingleSamples:
    """Knows, of each tensor that is alive, the one row of the batch that it comes from, if there is one."""

    def __init__(self, samples: int, is_over_batch: Callable[[torch.Tensor], bool]) -> None:
        """`is_over_batch` tells the numbers that were reduced from the whole batch."""
        self._samples, self._is_over_batch = samples, is_over_batch
        self._rows: dict[int, tuple[weakref.ref[torch.Tensor], int]] = {}

    def row_of(self, value: object) -> int | None:
        tensor, row = self._rows.get(id(value), (None, None))
        return row if tensor is not None and tensor() is value else None

    def follow(self, name: str, args: Any, kwargs: Any, operands: list[torch.Tensor], result: Any) -> None:
        rows = {self.row_of(each) for each in operands} - {None} if self._rows else set()
        results = result if isinstance(result, tuple) else (result,)
        if len(rows) == 1 and not any(map(self._mixes, operands)):
            self._mark(results, [*rows] * len(results))
        elif rows:
            for each in results:  # it may have been written in place
                self._rows.pop(id(each), None)
        elif name == "__getitem__" and self._is_batch(args[0]):
            index = args[1][0] if type(args[1]) is tuple and args[1] else args[1]
            if type(index) is int:
                self._mark(results, [index % self._samples])
            elif type(index) is slice and self._samples > 1 and len(range(self._samples)[index]) == 1:
                self._mark(results, range(self._samples)[index])
        elif name in _SPLITS and args and self._is_batch(args[0]) and len(results) == self._samples:
            dim = args[1 if name == "unbind" else 2 :] or (kwargs.get("dim", 0),)
            if dim[0] == 0:
                self._mark(results, range(self._samples))

    def _mark(self, results: Iterable[Any], rows: Iterable[Any]) -> None:
        for each, row in zip(results, rows, strict=True):
            if isinstance(each, torch.Tensor):
                self._rows[id(each)] = weakref.ref(each), row

    def _is_batch(self, tensor: torch.Tensor) -> bool:
        return tensor.dim() > 1 and len(tensor) == self._samples and not isinstance(tensor, nn.Parameter)

    def _mixes(self, operand: torch.Tensor) -> bool:
        """A layer counts too: what it is given may be indexed by something else, as an RNN's `hidden[-1]`."""
        if self.row_of(operand) is not None:
            return False
        is_layer = isinstance(operand, nn.Parameter) and operand.dim() > 1
        return is_layer or self._is_batch(operand) or self._is_over_batch(operand)
