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
_LISTING_ATTRIBUTES = frozenset({"__dict__", "vars"})


def unread_attributes(graph: ModelGraph) -> dict[int, frozenset[str]]:
    """Their names, by the id of the module or helper object that has them.

    Bytecode cannot prove that forward leaves them alone. See [Note: Withheld attributes].
    """
    codes = [reached.function.__code__ for reached in graph.code if is_users(reached.function)]
    named = set().union(*map(names_in, codes)) - _only_appended_to(codes)
    named.update(graph.dynamic_names, MODULE_TABLES, *map(strings_in, codes))
    if not named.isdisjoint(_LISTING_ATTRIBUTES):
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
            )
            if names and (names := names - library_names(class_of(holder))):
                found[id(holder)] = names
    return found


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
