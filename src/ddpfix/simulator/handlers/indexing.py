"""Indices and lengths, which may or must be on the CPU."""

from typing import Any

import torch
from torch import Tensor

from ..machine import name_of
from ..tags import place_of, tag, tensors_in
from . import rules
from .moves import as_source_for
from .operation import Operation
from .signature import Args, Func, Kwargs, OpHandler, argument


def _check_indices(tensor: Tensor, index: Any) -> list[Tensor]:
    """Return the index tensors that are not on the tensor's device."""
    home = place_of(tensor)
    elsewhere = [part for part in tensors_in([index]) if place_of(part) is not home]
    if any(place_of(part) is not None and not _is_read_as_integer(part) for part in elsewhere):
        raise RuntimeError(
            f"indices should be either on cpu or on the same device as the indexed tensor ({name_of(home)})"
        )
    return elsewhere


def _is_read_as_integer(index: Tensor) -> bool:
    return index.dim() == 0 and index.dtype not in (torch.bool, torch.uint8)


def _selects_a_view(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return not any(
        not _is_read_as_integer(part) if isinstance(part, Tensor) else hasattr(part, "__len__")
        for part in parts
    )


def _check_values(tensor: Tensor, values: Any) -> None:
    if isinstance(values, Tensor) and values.dim() > 0 and place_of(values) is not place_of(tensor):
        raise RuntimeError(rules.two_devices_message([tensor, values]))


class GetItem(Operation):
    """`tensor[index]`. Indices may be on the CPU or with the tensor, and the result is with the tensor."""

    def __call__(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        return self.run(place_of(args[0]), func, args, kwargs, _check_indices(args[0], args[1]))


class SetItem(Operation):
    """`tensor[index] = values`. Unless the index selects a view, only a scalar may cross devices."""

    def __call__(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        tensor, index, values = args
        elsewhere = _check_indices(tensor, index)
        # Assigning to a view is a copy_, which crosses devices.
        if not _selects_a_view(index):
            _check_values(tensor, values)
        return self.run(place_of(tensor), func, (tensor, index, as_source_for(tensor, values)), {}, elsewhere)


class IndexPut(Operation):
    """`index_put`. Indices may be on the CPU, and values other than a scalar must be with the tensor."""

    def __call__(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        tensor, values = args[0], argument(args, kwargs, 2, "values")
        elsewhere = _check_indices(tensor, argument(args, kwargs, 1, "indices"))
        _check_values(tensor, values)
        if place_of(values) is not place_of(tensor):
            elsewhere.append(values)
        return self.run(place_of(tensor), func, args, kwargs, elsewhere)


class WithLengths(Operation):
    """Packing and padding of sequences. The lengths, in and out, must be on the CPU."""

    def __call__(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        data, lengths = args[:2]
        if gpu := place_of(lengths):
            raise RuntimeError(
                f"'lengths' argument should be a 1D CPU int64 tensor, "
                f"but got {lengths.dim()}D {gpu} Long tensor"
            )
        data_out, lengths_out = func(*args, **kwargs)
        return tag(data_out, place_of(data)), lengths_out


HANDLERS: dict[str, OpHandler] = {
    "__getitem__": GetItem("__getitem__"),
    "__setitem__": SetItem("__setitem__"),
    **{name: IndexPut(name) for name in ("index_put", "index_put_")},
    **{name: WithLengths(name) for name in ("_pack_padded_sequence", "_pad_packed_sequence")},
}
