"""Finds what a model holds and its code never reads, such as a history of losses."""

from functools import cache
from types import CodeType

from torch import nn

from .bytecode import decoded, names_in, strings_in
from .edges import MODULE_TABLES
from .graph import ModelGraph, class_of
from .kinds import Kind, is_library_class, is_users
from .reach import layers_of

_HOLDING_MANY = (Kind.DICT, Kind.LIST, Kind.SET, Kind.TUPLE, Kind.OBJECT)
_DATA = frozenset({*_HOLDING_MANY, Kind.TENSOR, Kind.ARRAY, Kind.DEVICE, Kind.CLASS})
_MIN_ITEMS = 32  # fewer cost too little to risk a second run of forward
# Code with these lists the attributes, or holds a lock that it would not release if forward ended early.
_PREVENTING = frozenset({"__dict__", "vars", "dir", "getmembers", "acquire"})


def unread_attributes(graph: ModelGraph) -> dict[int, frozenset[str]]:
    """Their names, by the id of the module or helper object that has them.

    Bytecode cannot prove that forward leaves them alone. See [Note: Withheld attributes].
    """
    codes = [reached.function.__code__ for reached in graph.code if is_users(reached.function)]
    named = set().union(*map(names_in, codes)) - _only_appended_to(codes)
    named.update(graph.dynamic_names, MODULE_TABLES, *map(strings_in, codes))
    if not named.isdisjoint(_PREVENTING):
        return {}
    found, library_names = {}, cache(_library_names)
    for node, holder in zip(graph.nodes, graph.objects, strict=True):
        if node.kind is Kind.MODULE or (node.kind is Kind.OBJECT and _is_helper(type(holder))):
            names = frozenset(
                name
                for (how, name), child in node.edges.items()
                if how == "attribute"
                and graph.nodes[child].kind in _HOLDING_MANY
                and name not in named
                and name in vars(holder)
                and _is_large_data(graph, child)
            )
            if names and (names := names - library_names(class_of(holder))):
                found[id(holder)] = names
    return found


def _is_large_data(graph: ModelGraph, start: int) -> bool:
    """Whether it holds many items, and no module or function that a replica would need its own copy of."""
    pending, seen, items = [start], {start}, 0
    while pending:
        index = pending.pop()
        node, value = graph.nodes[index], graph.objects[index]
        if node.kind not in _DATA or node.is_registered or (node.kind is Kind.OBJECT and callable(value)):
            return False
        if node.kind in _HOLDING_MANY:
            items += len(node.edges) if node.kind is Kind.OBJECT else len(value)
            pending += [child for child in node.edges.values() if child not in seen]
            seen.update(node.edges.values())
    return items >= _MIN_ITEMS


def _only_appended_to(codes: list[CodeType]) -> set[str]:
    """The attributes that the code mentions in no other way than `self.history.append`."""
    appended: set[str] = set()
    others: set[str | None] = set()
    for code in map(decoded, codes):
        others.update(statement.stored_attribute for statement in code.statements)
        for chain, _, is_called in code.loads:
            is_append = is_called and len(chain) > 2 and chain[-1] == "append"
            appended.update(chain[-2:-1] if is_append else ())
            others.update(chain[1:-2] if is_append else chain[1:])
    return appended - others


def _is_helper(kind: type) -> bool:
    is_namespace = kind.__module__ in ("argparse", "types")
    return bool(kind.__dictoffset__) and (is_namespace or not is_library_class(kind))


def _library_names(kind: type) -> set[str]:
    """A library's code is followed only in part, so every attribute that its classes name counts as read."""
    tables = [vars(base) for base in kind.__mro__ if base is not nn.Module and is_library_class(base)]
    functions = (each for table in tables for member in list(table.values()) for each in layers_of(member))
    return set().union(*tables, *(names_in(function.__code__) for function in functions))
