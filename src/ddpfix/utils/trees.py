"""Nested arguments and results: take them apart, and put them together with the same types."""

import contextlib
import copy
import enum
from collections import UserDict, UserList, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping
from types import MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

# The types that hold no tensor and need no copy.
ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, slice, torch.dtype, torch.device, torch.Size}
)
HEAP_TYPE = 1 << 9  # the flag of a class that is written in Python
_IMMUTABLE_TYPE = 1 << 8  # the heap types of C extensions have this one too
_MAX_DEPTH = 32


class Attribute(NamedTuple):
    """The key of a part that is reached with a dot, not with brackets."""

    name: str


def label(key: object) -> str:
    """How a key reads in a path."""
    return f".{key.name}" if isinstance(key, Attribute) else f"[{key!r}]"


def parts_of(value: Any) -> dict[Any, Any] | None:
    """The direct parts of a container or a record, by key. None for a leaf."""
    kind = type(value)
    if kind in ATOMS or isinstance(value, torch.Tensor):
        return None
    if isinstance(value, list | tuple | deque | UserList):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, SimpleNamespace) or _is_record(value):
        return {Attribute(name): part for name, part in attributes_of(value).items()}
    return None


def _is_record(value: object) -> bool:
    is_special = isinstance(value, nn.Module | ModuleType | enum.Enum | type)
    return not is_special and is_plain_class(type(value))


def is_plain_class(kind: type) -> bool:
    """Whether a copy of an instance's attributes is a full copy: it has no finaliser, and no state in C."""
    is_all_python = kind is not object and all(
        base.__flags__ & (HEAP_TYPE | _IMMUTABLE_TYPE) == HEAP_TYPE for base in kind.__mro__[:-1]
    )
    has_attributes = kind.__dictoffset__ or hasattr(kind, "__slots__")
    return (
        bool(is_all_python and has_attributes)
        and kind.__new__ is object.__new__
        and not hasattr(kind, "__del__")
    )


def attributes_of(value: object) -> dict[str, Any]:
    """An object's own attributes, including those in slots. No `__getattr__` is run."""
    try:
        attributes = dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        attributes = {}
    for base in type(value).__mro__:
        if vars(base).get("__slots__"):
            for name, slot in vars(base).items():
                if type(slot) is MemberDescriptorType:
                    with contextlib.suppress(AttributeError):
                        attributes[name] = slot.__get__(value)
    return attributes


def rebuilt(template: Any, parts: Mapping[Any, Any]) -> Any:
    """A new object like `template` that holds `parts`, as `parts_of` gives them."""
    kind: Any = type(template)
    if isinstance(template, tuple):
        if hasattr(kind, "_fields"):  # a named tuple: skip its __new__, which a subclass may have changed
            return tuple.__new__(kind, parts.values())
        return kind(parts.values())
    if kind is list:
        return list(parts.values())
    if isinstance(template, list | deque | UserList):
        sequence = copy.copy(template)
        sequence.clear()
        sequence.extend(parts.values())
        return sequence
    if kind is dict:
        return dict(parts)
    if isinstance(template, Mapping):
        return _rebuilt_mapping(template, parts)
    record = kind.__new__(kind)
    for key, part in parts.items():
        if type(getattr(kind, key.name, None)) is not MemberDescriptorType:
            vars(record)[key.name] = part
        else:
            object.__setattr__(record, key.name, part)
    return record


def _rebuilt_mapping(template: Any, parts: Mapping[Any, Any]) -> Any:
    if not isinstance(template, MutableMapping):
        return type(template)(dict(parts))  # type: ignore[call-arg]
    mapping = copy.copy(template)
    if not isinstance(template, dict | UserDict):
        # The items live in some attribute, which a shallow copy still shares with the template.
        for name, held in list(getattr(mapping, "__dict__", {}).items()):
            if isinstance(held, dict | list):
                vars(mapping)[name] = copy.copy(held)
    for key, part in parts.items():
        mapping[key] = part
    return mapping


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    """Every tensor in a nested value, in order."""
    pending, seen = [(value, 0)], {}
    while pending:
        item, depth = pending.pop()
        if isinstance(item, torch.Tensor):
            yield item
        elif type(item) not in ATOMS and id(item) not in seen and depth < _MAX_DEPTH:
            seen[id(item)] = item
            pending += [(part, depth + 1) for part in reversed((parts_of(item) or {}).values())]


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """`value` with each tensor changed. Whatever holds no changed tensor stays the same object."""
    return _mapped(change, value, {}, 0)


def _mapped(
    change: Callable[[torch.Tensor], torch.Tensor], value: Any, done: dict[int, tuple[Any, Any]], depth: int
) -> Any:
    if type(value) in ATOMS or depth > _MAX_DEPTH:
        return value
    if id(value) in done:
        return done[id(value)][1]
    done[id(value)] = value, value
    result = value
    if isinstance(value, torch.Tensor):
        result = change(value)
    elif parts := parts_of(value):
        changed = {key: _mapped(change, part, done, depth + 1) for key, part in parts.items()}
        if isinstance(value, PackedSequence):
            changed[1] = value.batch_sizes  # torch wants these on the CPU
        if any(changed[key] is not part for key, part in parts.items()):
            result = rebuilt(value, changed)
    done[id(value)] = value, result
    return result


def plain_value(value: Any) -> Hashable:
    """A number, a string or an enum member, with NumPy's scalars as Python's. None for anything else."""
    kind = type(value)
    if kind in (bool, int, float, str) or issubclass(kind, enum.Enum):
        return value
    return value.item() if kind.__module__ == "numpy" and getattr(value, "shape", None) == () else None


def is_plain_entry(value: Any) -> bool:
    """Whether it holds only integers, strings, devices and the like, in plain containers, and no float."""
    if isinstance(value, dict):
        value = list(value.values())
    if type(value) in (list, tuple):
        return all(map(is_plain_entry, value))
    return type(value) in ATOMS and type(value) is not float
