"""The tensors that a model holds beside its parameters."""

import weakref
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

import torch
from torch import nn

from ...comm.collectives import is_readable
from ...torch_private.modules import buffers_of
from ...torch_private.reducer import keeps_batch_statistics
from ...utils.trees import label, parts_of

_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_CONTAINERS = (list, tuple, dict)
_MAX_CONTAINER_LENGTH = 16  # a longer list is a log, and not a part of the model


class HeldTensors:
    """Where one model keeps buffers and plain tensors. It holds neither, since forward may replace them.

    Batch statistics are left out: they differ between ranks under stock DDP too.
    """

    def __init__(self, root: nn.Module) -> None:
        modules = {path: each for path, each in root.named_modules() if not keeps_batch_statistics(each)}
        self._modules = list(map(weakref.ref, modules.values()))
        self._attribute_count = self._count_attributes()
        self._places = [
            (f"{path}.{key}".lstrip("."), weakref.ref(module), key)
            for path, module in modules.items()
            for key in (*buffers_of(module).keys(), *vars(module).keys() - _MODULE_ATTRIBUTES)
            if _may_hold_tensors(vars(module).get(key))
        ]
        self._places.sort(key=itemgetter(0))  # ranks may register them in different orders

    def is_outdated(self) -> bool:
        """Whether a module has gained an attribute."""
        return self._count_attributes() != self._attribute_count

    def _count_attributes(self) -> int:
        return sum(len(vars(module)) for each in self._modules if (module := each()) is not None)

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, reference, key in self._places:
            if (module := reference()) is None:
                continue
            value = buffers_of(module)[key] if key in buffers_of(module) else vars(module).get(key)
            if _is_state(value):
                yield name, value
            elif type(value) in _CONTAINERS and len(value) <= _MAX_CONTAINER_LENGTH:  # type: ignore[arg-type]
                parts = (parts_of(value) or {}).items()
                yield from ((name + label(key), part) for key, part in parts if _is_state(part))


def _may_hold_tensors(value: Any) -> bool:
    if type(value) is tuple:  # most hold sizes, as a convolution's do
        return any(issubclass(type(part), torch.Tensor) for part in value[:_MAX_CONTAINER_LENGTH])
    if type(value) in (int, float):  # a running sum often starts as a plain zero
        return value == 0
    return value is None or issubclass(type(value), (torch.Tensor, *_CONTAINERS))


def _is_state(value: Any) -> bool:
    return type(value) is torch.Tensor and value.grad_fn is None and is_readable(value)
