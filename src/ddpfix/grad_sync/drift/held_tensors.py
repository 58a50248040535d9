"""The tensors that a model holds beside its parameters, and whether its gradients depend on them."""

import weakref
from collections.abc import Iterator, Mapping
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import nn

from ...comm.collectives import is_readable
from ...torch_private.modules import buffers_of
from ...torch_private.reducer import keeps_batch_statistics, without_subclass_dispatch
from ...utils.compiling import uncompiled
from ...utils.trees import label, parts_of, tensors_in

_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_MAX_CONTAINER_LENGTH = 16  # a longer list is a log, and not a part of the model
_MAX_DEPTH = 4  # far enough to find the detach() of a straight-through estimator
_OVERWRITES = frozenset({"copy_", "fill_", "normal_", "uniform_", "zero_"})


class HeldTensors:
    """Where one model keeps buffers and plain tensors. It holds neither, since forward may replace them.

    Batch statistics are left out: they differ between ranks under stock DDP too.
    """

    def __init__(self, root: nn.Module) -> None:
        self._places: list[tuple[str, weakref.ref[nn.Module], str]] = []
        for path, module in root.named_modules():
            if not keeps_batch_statistics(module):
                attributes = vars(module)
                keys = [
                    key
                    for key in attributes.keys() - _MODULE_ATTRIBUTES
                    if attributes[key] is None
                    or issubclass(type(attributes[key]), torch.Tensor | list | dict)
                ]
                for key in (*buffers_of(module).keys(), *keys):
                    self._places.append((f"{path}.{key}".lstrip("."), weakref.ref(module), key))
        self._places.sort(key=itemgetter(0))  # ranks may register them in different orders

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, reference, key in self._places:
            if (module := reference()) is None:
                continue
            if key in buffers_of(module):
                if (buffer := buffers_of(module)[key]) is not None and _is_state(buffer):
                    yield name, buffer
            elif (value := vars(module).get(key)) is not None:
                is_short = type(value) in (list, dict) and len(value) <= _MAX_CONTAINER_LENGTH
                parts = (
                    {label(key): part for key, part in (parts_of(value) or {}).items()}
                    if is_short
                    else {"": value}
                )
                for suffix, part in parts.items():
                    if _is_state(part) and part.is_floating_point():
                        yield name + suffix, part


def _is_state(value: Any) -> bool:
    return type(value) is torch.Tensor and value.grad_fn is None and is_readable(value)


class _Followed(NamedTuple):
    """A tensor that was computed from some of the traced ones."""

    tensor: torch.Tensor
    sources: frozenset[str]
    depth: int  # how many differentiable operations in a row led to it


class DependencyTrace:
    """Follows some tensors through one forward, to learn which of them its gradients depend on.

    A cache or a running total may differ between ranks and do no harm. To tell those from a codebook, the
    tensors and whatever is computed from them get a subclass, until `stop`.
    """

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self.used: set[str] = set()
        self._followed: dict[int, _Followed] = {}
        dispatch = uncompiled(self._dispatch)
        self._subclass = type("Tensor", (torch.Tensor,), {"__torch_function__": classmethod(dispatch)})
        for name, tensor in tensors.items():
            self._follow(tensor, frozenset([name]), 0)

    def stop(self) -> None:
        for each in self._followed.values():
            each.tensor.__class__ = torch.Tensor
        self._followed = {}

    def _follow(self, tensor: torch.Tensor, sources: frozenset[str], depth: int) -> None:
        if depth <= _MAX_DEPTH and type(tensor) in (torch.Tensor, self._subclass):
            self._followed[id(tensor)] = _Followed(tensor, sources, depth)
            tensor.__class__ = self._subclass

    def _dispatch(self, cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_subclass_dispatch():
            result = function(*args, **(kwargs or {}))
            read = args[1:] if getattr(function, "__name__", "") in _OVERWRITES else args
            followed = [
                each for tensor in tensors_in((read, kwargs)) if (each := self._followed.get(id(tensor)))
            ]
            sources = frozenset().union(*(each.sources for each in followed))
            depth = min((each.depth for each in followed), default=0) + 1
            for tensor in tensors_in(result):
                self._follow(tensor, sources, 0 if tensor.grad_fn is None else depth)
                if tensor.grad_fn is not None:
                    tensor.grad_fn.register_prehook(partial(self._on_gradient, sources))
        return result

    def _on_gradient(self, sources: frozenset[str], gradients: object) -> None:
        self.used |= sources
