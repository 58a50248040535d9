"""Lists what an object holds directly."""

import weakref
from collections.abc import Collection, Iterable
from types import CellType, FunctionType
from typing import Any

import torch
from torch import nn

from ..reporting.locations import is_torch_or_stdlib
from ..torch_private.modules import (
    CHILDREN,
    FORWARD_HOOK_TABLES,
    RNN_CACHES,
    TENSOR_TABLES,
    children_of,
    is_compiled_wrapper,
)
from ..utils.trees import ATOMS, attributes_of
from .bytecode import decoded, names_in
from .kinds import PLAIN_VALUES, Kind, kind_of
from .ownership import is_users_file

MAX_ITEMS = 2000
_MAX_CONSTANTS = 64
# The attributes that every module has are skipped. Children and forward hooks get edges of their own,
# and torch replicates the parameters and buffers.
MODULE_TABLES = frozenset(vars(nn.Module())) | RNN_CACHES

# How an edge is held ("attribute", "item", "cell"...), and under which name.
Key = tuple[str, Any]
Edges = dict[Key, Any]


def edges_of(value: Any, kind: Kind, is_registered: bool = False, without: Collection[str] = ()) -> Edges:
    """What `value` holds, without plain values and without the attributes named in `without`."""
    if without:
        edges = edges_of(value, kind, is_registered).items()
        return {key: part for key, part in edges if key[0] != "attribute" or key[1] not in without}
    if kind is Kind.MODULE:
        return _module_edges(value, is_registered)
    pairs: list[tuple[Key, Any]] = []
    if kind is Kind.DICT and len(value) <= MAX_ITEMS:
        # By position, since a key may be a tensor, which has no plain `==`.
        pairs += _items(dict.values(value))
        pairs += [(("key", index), key) for index, key in enumerate(dict.keys(value))]
    elif kind in (Kind.LIST, Kind.TUPLE, Kind.SET) and len(value) <= MAX_ITEMS:
        pairs += _items(value)
    elif kind is Kind.OBJECT:
        pairs += [(("attribute", name), part) for name, part in attributes_of(value).items()]
    elif kind is Kind.FUNCTION:
        pairs += _function_edges(value)
    elif kind is Kind.CELL:
        pairs += [(("contents", None), part) for part in contents_of(value).values()]
    elif kind is Kind.METHOD:
        pairs += [(("self", None), value.__self__), (("function", None), getattr(value, "__func__", None))]
    elif kind is Kind.PARTIAL:
        pairs += [(("function", None), value.func), *_items(value.args)]
        pairs += [(("keyword", name), part) for name, part in value.keywords.items()]
    elif kind is Kind.DESCRIPTOR:
        pairs.append((("function", None), value.fget if isinstance(value, property) else value.__func__))
    elif kind is Kind.WEAK:
        pairs.append((("referent", None), _referent(value)))
    return {key: part for key, part in pairs if kind_of(part)}


def _module_edges(module: nn.Module, is_registered: bool) -> Edges:
    held = {} if is_compiled_wrapper(module) else module.__dict__
    edges: Edges = {
        ("attribute", name): value
        for name, value in held.items()
        if name not in MODULE_TABLES and type(value) not in PLAIN_VALUES and kind_of(value)
    }
    tables: tuple[str, ...] = FORWARD_HOOK_TABLES
    if is_registered:
        for name, child in children_of(module).items():
            if child is not None and not isinstance(child, torch.jit.ScriptModule):
                edges["child", name] = child
    else:  # torch does not replicate it, so its tables are containers like any other
        tables += (CHILDREN, *TENSOR_TABLES, *sorted(RNN_CACHES))
    for name in tables:
        if held.get(name):
            edges["attribute", name] = held[name]
    return edges


def _items(values: Iterable[Any]) -> list[tuple[Key, Any]]:
    """The edges to a container's items. Long tables of plain values, and long runs of tensors, get none."""
    items = [(("item", index), part) for index, part in enumerate(values)]
    if len(items) > _MAX_CONSTANTS and all(_is_plain_row(part) for _, part in items[:: len(items) // 8]):
        return []
    if sum(_is_data(part) for _, part in items) > _MAX_CONSTANTS:  # likely a log of results
        return [(key, part) for key, part in items if not _is_data(part)]
    return items


def _is_data(value: object) -> bool:
    return type(value) is torch.Tensor or kind_of(value) is Kind.ARRAY


def _is_plain_row(value: Any) -> bool:
    return type(value) in (list, tuple) and bool(value) and all(type(each) in ATOMS for each in value)


def _function_edges(function: FunctionType) -> list[tuple[Key, Any]]:
    code, space = function.__code__, function.__globals__
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    pairs: list[tuple[Key, Any]] = [(("cell", name), cell) for name, cell in cells if name != "__class__"]
    if is_torch_or_stdlib(code.co_filename):
        return pairs
    pairs += [(("default", index), part) for index, part in enumerate(function.__defaults__ or ())]
    pairs += [(("keyword", name), part) for name, part in (function.__kwdefaults__ or {}).items()]
    if is_users_file(code.co_filename):
        return pairs + [(("global", name), space[name]) for name in decoded(code).globals if name in space]
    # Of a library's globals only modules and tensors count. Its registries and caches must not be copied.
    named = ((name, space[name]) for name in names_in(code) if name in space)
    return pairs + [(("global", name), part) for name, part in named if computes(part)]


def computes(value: Any) -> bool:
    """Whether the value is a module or a tensor."""
    return kind_of(value) in (Kind.MODULE, Kind.TENSOR)


def contents_of(cell: CellType) -> dict[None, Any]:
    """A closure cell's value under the key None, or nothing for an empty cell."""
    try:
        return {None: cell.cell_contents}
    except ValueError:
        return {}


def _referent(reference: Any) -> Any:
    if type(reference) not in weakref.ProxyTypes:
        return reference()
    try:
        return reference.__repr__.__self__
    except (ReferenceError, AttributeError):
        return None
