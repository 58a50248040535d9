"""CUDA's rules on which operands may be on another device, and which one an operation writes."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from ..torch_private.modules import PACK_SEQUENCE, PAD_SEQUENCE, is_lazy

# They cross devices by design, or read only the other tensor's shape or type.
_CROSSING = frozenset(
    """
    __deepcopy__ __set__ _has_compatible_shallow_copy_type backward copy_ expand_as grad is_same_size
    is_set_to new new_tensor reshape_as resize_as_ result_type tensor_split to type_as view_as
    """.split()
)
_INDEXING = frozenset({"__getitem__", "__setitem__", "index_put", "index_put_"})
_NO_CPU_SCALARS = frozenset(
    {"cat", "concat", "embedding", "equal", "hstack", "index_select", "stack", "vstack"}
)
_PACKED = frozenset({PACK_SEQUENCE, PAD_SEQUENCE, "gru", "lstm", "rnn_relu", "rnn_tanh"})
_AUGMENTED = frozenset(
    f"__i{name}__" for name in "add and div floordiv lshift mod mul or pow rshift sub truediv xor".split()
)
UPDATE_STATISTICS = frozenset({"batch_norm", "instance_norm"})


def operands_of(args: Iterable[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    found = []
    for value in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)) and type(value) is not torch.Size:
            found += [item for item in value if isinstance(item, torch.Tensor)]
    return found


def with_operands(change: Callable[[torch.Tensor], torch.Tensor], args: Any, kwargs: dict[str, Any]) -> Any:
    changed_args = tuple(_changed(change, value) for value in args)
    return changed_args, {name: _changed(change, value) for name, value in kwargs.items()}


def _changed(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, list | tuple) and any(isinstance(item, torch.Tensor) for item in value):
        return (list if isinstance(value, list) else tuple)(_changed(change, item) for item in value)
    return value


def writes_in_place(name: str) -> bool:
    return (name.endswith("_") and not name.endswith("__")) or name in _AUGMENTED or name == "__setitem__"


def destination_of(name: str, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
    written = kwargs.get("out", args[0] if args and writes_in_place(name) else None)
    return written if isinstance(written, torch.Tensor) else None


def lengths_of(name: str, args: Any) -> torch.Tensor | None:
    """The operand that has to be on the CPU."""
    if name in _PACKED and len(args) > 1 and isinstance(args[1], torch.Tensor):
        return None if args[1].is_floating_point() else args[1]
    return None


def bound_operands(
    name: str, args: Any, operands: list[torch.Tensor], is_on_cpu: Callable[[torch.Tensor], bool]
) -> list[torch.Tensor]:
    """The operands that CUDA requires to be on one device."""
    if name in _CROSSING or name.startswith("_foreach_"):
        return []
    free = [lengths_of(name, args)]
    if name in _INDEXING:
        indices = operands_of(args[1:2], {})
        if not indices and name == "__setitem__":  # a plain copy
            return []
        free += [each for each in indices if is_on_cpu(each)]
    elif name == "ctc_loss":
        free += [each for each in operands[1:] if is_on_cpu(each)]
    if name not in _NO_CPU_SCALARS:
        written = destination_of(name, args, {})
        free += [each for each in operands if each is not written and is_on_cpu(each) and _is_scalar(each)]
    return [each for each in operands if not any(each is other for other in free)]


def _is_scalar(tensor: torch.Tensor) -> bool:
    return not is_lazy(tensor) and tensor.dim() == 0
