"""Which GPU a tensor is on.

The tag sits on the storage, so views, `.data`, `detach()` and `Parameter` follow with no help.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction, _functorch

from .machine import Gpu, Place

_TAG = "_simulated_gpu"
_untyped_storage = Tensor.untyped_storage


def storage_of(tensor: Tensor) -> Any:
    """The object that carries the tag. Call it with torch functions disabled."""
    try:
        return _untyped_storage(tensor)
    except (NotImplementedError, RuntimeError):
        pass
    if _functorch.is_functorch_wrapped_tensor(tensor):
        return storage_of(_functorch.get_unwrapped(tensor))
    if tensor.layout == torch.sparse_coo:
        return storage_of(tensor._values())
    if tensor.layout in (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc):
        return storage_of(tensor.detach().values())
    return tensor


def place_of_storage(storage: Any) -> Place:
    gpu = getattr(storage, _TAG, None)
    return gpu if gpu is not None and gpu.present else None


def tag_storage(storage: Any, place: Place) -> None:
    if place is not None and place.budget is not None:
        place.budget.charge(storage)
    setattr(storage, _TAG, place)


def place_of(tensor: Tensor) -> Place:
    with DisableTorchFunction():
        return place_of_storage(storage_of(tensor))


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


def first_gpu_and_others(operands: list[Tensor]) -> tuple[Place, list[Tensor]]:
    """The first GPU among the operands, and the operands that are not on it."""
    first, others = None, []
    with DisableTorchFunction():
        for operand in operands:
            place = place_of_storage(storage_of(operand))
            if place is None:
                others.append(operand)
            elif first is None:
                first = place
            elif place is not first:
                others.append(operand)
    return first, others


def tag(result: Any, gpu: Gpu | None, *, except_aliases_of: Iterable[Tensor] = ()) -> Any:
    """Put the tensors in `result` on `gpu`, unless they are on a GPU already, and return it."""
    if gpu is None:
        return result
    with DisableTorchFunction():
        foreign = [storage_of(operand) for operand in except_aliases_of] if except_aliases_of else ()
        for tensor in (result,) if isinstance(result, Tensor) else tensors_in((result,)):
            storage = storage_of(tensor)
            if place_of_storage(storage) is None and not (foreign and any(s is storage for s in foreign)):
                tag_storage(storage, gpu)
    return result


def type_name(tensor: Tensor) -> str:
    """What `tensor.type()` says, such as "torch.cuda.FloatTensor"."""
    with DisableTorchFunction():
        name = tensor.type()
    return name if place_of(tensor) is None else name.replace("torch.", "torch.cuda.", 1)
