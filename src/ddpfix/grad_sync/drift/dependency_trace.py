"""Learns which of a model's plain tensors its gradients depend on."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from ...utils.compiling import uncompiled
from ...utils.trees import tensors_in

_MAX_DEPTH = 4  # far enough to find the detach() of a straight-through estimator
# These take no values from their first argument, and neither do `new_*` and `*_like`.
_OVERWRITES = frozenset({"copy_", "fill_", "new", "normal_", "uniform_", "zero_"})


class _Followed(NamedTuple):
    """A tensor that was computed from some of the traced ones."""

    tensor: torch.Tensor
    sources: frozenset[str]
    depth: int  # how many differentiable operations in a row led to it


class DependencyTrace:
    """Follows some tensors through one forward.

    A cache or a running total may differ between ranks and do no harm. To tell those from a codebook, the
    tensors and whatever is computed from them get a subclass, until `stop`.
    """

    def __init__(self, tensors: Mapping[str, torch.Tensor], inputs: object) -> None:
        self._used: set[str] = set()
        batch_sizes = {size for each in tensors_in(inputs) for size in _leading_sizes(each)}
        self._per_sample = {name for name, each in tensors.items() if batch_sizes & {*_leading_sizes(each)}}
        self._followed: dict[int, _Followed] = {}
        dispatch = uncompiled(self._dispatch)
        self._subclass = type("Tensor", (torch.Tensor,), {"__torch_function__": classmethod(dispatch)})
        for name, tensor in tensors.items():
            self._follow(tensor, frozenset([name]), 0)

    def stop(self) -> None:
        for each in self._followed.values():
            each.tensor.__class__ = torch.Tensor
        self._followed = {}

    def used(self, changed: Collection[str]) -> set[str]:
        """After backward. One that has `changed` and has a row for each sample is recurrent state."""
        return self._used - self._per_sample.intersection(changed)

    def _follow(self, tensor: torch.Tensor, sources: frozenset[str], depth: int) -> None:
        if sources and depth <= _MAX_DEPTH and type(tensor) in (torch.Tensor, self._subclass):
            self._followed[id(tensor)] = _Followed(tensor, sources, depth)
            tensor.__class__ = self._subclass

    def _dispatch(self, cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The function gets plain tensors: a subclass would change how they are copied and pickled.
        given = self._followed_in((args, kwargs))
        for each in given:
            each.tensor.__class__ = torch.Tensor
        try:
            result = function(*args, **(kwargs or {}))
            read = self._followed_in((_arguments_read(getattr(function, "__name__", ""), args), kwargs))
            sources = frozenset().union(*(each.sources for each in read))
            depth = min((each.depth for each in read), default=0) + 1
            for tensor in tensors_in(result) if read else ():
                node = tensor.grad_fn
                if node is not None:
                    node.register_prehook(partial(self._on_gradient, sources))
                self._follow(tensor, sources, 0 if node is None else depth)
            return result
        finally:
            for each in given:
                each.tensor.__class__ = self._subclass

    def _followed_in(self, arguments: object) -> list[_Followed]:
        return [each for tensor in tensors_in(arguments) if (each := self._followed.get(id(tensor)))]

    def _on_gradient(self, sources: frozenset[str], gradients: object) -> None:
        self._used |= sources


def _arguments_read(function: str, args: Sequence[Any]) -> Sequence[Any]:
    """Without those that give only a shape, a dtype or a device."""
    if function in _OVERWRITES or function.startswith("new_") or function.endswith("_like"):
        return args[1:]
    return args[:1] if function == "to" or function.endswith("_as") else args


def _leading_sizes(tensor: torch.Tensor) -> Sequence[int]:
    """Those that may be the batch size. The last dimension holds features, unless it holds token ids."""
    if tensor.is_nested:
        return ()
    return tensor.shape[: 1 if tensor.is_floating_point() and tensor.ndim < 3 else 2]
