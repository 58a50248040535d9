"""State that forward can reach and that replicas get no copy of, so that a trial must put it back.

That is NumPy arrays, random generators, very long lists, what a callback holds, and the attributes
of the user's own classes and Python modules.
"""

import copy
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from ..inspection.bytecode import decoded
from ..inspection.edges import contents_of
from ..inspection.graph import ModelGraph, class_of
from ..inspection.kinds import Kind, is_library_class, is_users, kind_of
from ..inspection.reach import Reached, variables_of
from ..reporting.locations import is_installed, is_torch_or_stdlib
from ..torch_private.modules import children_of
from ..utils.random_state import is_generator, saved_state
from ..utils.trees import attributes_of, is_plain_entry

_MAX_SAVED_BYTES = 2**26

# Puts one thing back, and says whether replicas would have been wrong to share it.
Restore = Callable[[], bool]


class SharedObject(NamedTuple):
    """Something that forward's code names, and that may have to be put back."""

    name: str
    holder: Any
    attribute: str | None = None  # of a class or a Python module, which forward assigns
    is_read: bool = True  # False for a counter that forward only advances


class SharedState:
    """A snapshot, taken before a trial, that `restore` can put back any number of times."""

    def __init__(self, graph: ModelGraph, copied: Iterable[int], callbacks: Iterable[Any] = ()) -> None:
        has_copies = {id(graph.objects[index]) for index in copied}
        found = [each for reached in graph.code if is_users(reached.function) for each in _named_by(reached)]
        found += [
            SharedObject("what a callback holds", held) for each in callbacks for held in _held_by(each)
        ]
        places = {
            (id(each.holder), each.attribute): each
            for each in found
            if id(each.holder) not in has_copies or each.attribute
        }
        self._restores = [(each.name, restore) for each in places.values() if (restore := _saved(each))]

    def restore(self) -> str | None:
        """The name of something that was written, and that replicas could not share."""
        return next(iter([name for name, restore in self._restores if restore()]), None)


def _named_by(reached: Reached) -> Iterator[SharedObject]:
    code, known = decoded(reached.function.__code__), variables_of(reached)
    stored = {each.stored_attribute for each in code.statements}
    for load in code.loads:
        value = known.get(load.chain[0])
        yield SharedObject(load.chain[0], value)
        for depth, name in enumerate(load.chain[1:], 2):
            value = _attribute(value, name)
            yield SharedObject(".".join(load.chain[:depth]), value)
    spaces = [each for each in known.values() if _is_users_namespace(each)]
    spaces += [] if reached.instance is None else [class_of(reached.instance)]
    for space in spaces:
        for name in stored & vars(space).keys():
            is_read = any(name in each.names and each.stored_attribute != name for each in code.statements)
            yield SharedObject(f"{space.__name__}.{name}", space, name, is_read)


def _attribute(value: Any, name: str) -> Any:
    if _is_users_namespace(value):
        return vars(value).get(name)
    kind = kind_of(value)
    if kind is Kind.MODULE and name in children_of(value):
        return children_of(value)[name]
    return attributes_of(value).get(name) if kind in (Kind.MODULE, Kind.OBJECT) else None


def _is_users_namespace(value: Any) -> bool:
    if type(value) is ModuleType:
        file = vars(value).get("__file__")
        if file is None:  # a notebook's own, or one that the script made
            return value.__name__ == "__main__" or value.__name__ not in sys.modules
        return not is_torch_or_stdlib(file) and not is_installed(file)
    return issubclass(type(value), type) and not is_library_class(value)


def _held_by(callback: Any) -> Iterator[Any]:
    if type(callback) is FunctionType:
        held = [value for cell in callback.__closure__ or () for value in contents_of(cell).values()]
        held += [callback.__globals__.get(name) for name in callback.__code__.co_names]
    else:
        held = [getattr(callback, "__self__", None)]
    for value in held:
        yield value
        if kind_of(value) is Kind.OBJECT:
            yield from attributes_of(value).values()


def _saved(found: SharedObject) -> Restore | None:
    holder = found.holder
    if found.attribute is not None:
        return _saved_attribute(holder, found.attribute, found.is_read)
    if type(holder) in (list, dict, set):
        return _saved_container(holder)
    if type(holder).__name__ == "ndarray" and holder.flags.writeable and holder.nbytes <= _MAX_SAVED_BYTES:
        return _saved_array(holder)
    return _saved_generator(holder) if is_generator(holder) else None


def _saved_attribute(space: Any, name: str, is_read: bool) -> Restore:
    before = vars(space)[name]

    def restore() -> bool:
        now = vars(space).get(name)
        if now is not before:
            setattr(space, name, before)
        return now is not before and (is_read or not is_plain_entry(now))

    return restore


def _saved_container(container: Any) -> Restore:
    before = copy.copy(container)

    def restore() -> bool:
        now, old = (list(each.values() if type(each) is dict else each) for each in (container, before))
        known = set(map(id, old))
        added = [each for each in now if id(each) not in known]
        if added or len(now) != len(old):
            container.clear()
            (container.extend if type(container) is list else container.update)(before)
        return not is_plain_entry(added)

    return restore


def _saved_array(array: Any) -> Restore:
    before = array.copy()

    def restore() -> bool:
        is_written = array.tobytes() != before.tobytes()
        if is_written:
            array[...] = before
        return is_written

    return restore


def _saved_generator(generator: Any) -> Restore:
    put_back = saved_state(generator)

    def restore() -> bool:
        put_back()
        return False

    return restore
