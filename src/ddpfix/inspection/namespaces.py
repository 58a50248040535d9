"""The user's classes and Python modules that forward can reach. A replica cannot have copies of these."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

from ..torch_private.modules import children_of
from ..utils.trees import attributes_of
from .bytecode import decoded
from .graph import ModelGraph
from .kinds import Kind, is_library_class, is_users, kind_of
from .ownership import is_users_module
from .reach import Reached, variables_of


def namespaces_of(graph: ModelGraph) -> list[Any]:
    """Each once, and with the objects that code reaches through them, as in `settings.current.scale`."""
    # Any function may get at the class of a module or a helper, through `type()`.
    classes = (held for node, held in zip(graph.nodes, graph.objects, strict=True) if node.kind is Kind.CLASS)
    spaces = [base for kind in classes for base in kind.__mro__ if _is_users_namespace(base)]
    spaces += [space for reached in graph.code if is_users(reached.function) for space in _named_by(reached)]
    return list({id(space): space for space in spaces}.values())


def _named_by(reached: Reached) -> Iterator[Any]:
    known = variables_of(reached)
    for load in decoded(reached.function.__code__).loads:
        value, is_behind_namespace = known.get(load.chain[0]), False
        for name in (*load.chain[1:], ""):
            is_object = kind_of(value) is Kind.OBJECT and hasattr(value, "__dict__")
            if _is_users_namespace(value) or (is_behind_namespace and is_object):
                is_behind_namespace = True
                yield value
            value = _attribute(value, name)


def _attribute(value: Any, name: str) -> Any:
    if _is_users_namespace(value):
        return vars(value).get(name)
    kind = kind_of(value)
    if kind is Kind.MODULE and name in children_of(value):
        return children_of(value)[name]
    return attributes_of(value).get(name) if kind in (Kind.MODULE, Kind.OBJECT) else None


def _is_users_namespace(value: Any) -> bool:
    if type(value) is ModuleType:
        return is_users_module(value)
    return issubclass(type(value), type) and not is_library_class(value)
