"""Keeps a trial away from the state that real replicas would share with the model.

That is NumPy arrays, large containers, what a callback holds, and the attributes of classes and of Python
modules. Other threads may be using any of it, so a trial gets copies wherever a reference can be redirected.
The rest is put back afterwards, and only where forward's bytecode writes it.
"""

import copy
import zlib
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

from ..inspection.bytecode import decoded
from ..inspection.edges import contents_of
from ..inspection.graph import ModelGraph
from ..inspection.kinds import Kind, is_users, kind_of
from ..inspection.namespaces import namespaces_of
from ..utils.random_state import digest, saved_state
from ..utils.trees import attributes_of, is_plain_entry
from .plan import CopyPlan, LocatedModel, changed_names
from .writes import ABSENT, Write

_MAX_COPIED_BYTES = 2**28

# Puts one thing back, and says whether replicas would have been wrong to share it.
Restore = Callable[[], bool]


class _Named(NamedTuple):
    """Something that forward's code names, and that may have to be put back."""

    name: str
    holder: Any
    attribute: str | None = None  # of a class or a Python module, which forward assigns


class SharedState:
    """For one trial. `located` is the model with a plan that copies everything that can be copied."""

    def __init__(self, real: LocatedModel, arguments: Iterable[Any] = ()) -> None:
        graph = real.inspected_again()
        self.located = LocatedModel(CopyPlan(graph, copies_shared_state=True), graph.objects)
        copied = {id(graph.objects[index]) for index in self.located.plan.redirected}
        self._shared = copied - {id(real.objects[index]) for index in real.plan.redirected}
        arrays = [(graph.label(index), graph.objects[index]) for index in graph.used_holders(Kind.ARRAY)]
        self._arrays = [_ArrayCopy.of(name, array) for name, array in arrays if array.flags.writeable]

        named = list(_behind_namespaces(graph))
        callbacks = (each for each in arguments if kind_of(each) in (Kind.FUNCTION, Kind.METHOD))
        named += [_Named("what a callback holds", held) for each in callbacks for held in _held_by(each)]
        places = {(id(each.holder), each.attribute): each for each in named}
        self._restores = [(each.name, restore) for each in places.values() if (restore := _saved(each))]

    def array_copies(self) -> dict[int, Any]:
        """What an isolated replica gets in the place of each array, by the id of the array."""
        return {id(each.original): each.copy for each in self._arrays}

    def written_copy(self, writes: Iterable[Write]) -> str | None:
        """The name of something whose copy a run wrote, and that real replicas would share."""
        names = [write.path for write in writes if id(write.holder) in self._shared]
        names += [each.name for each in self._arrays if each.checksum not in (None, _checksum(each.copy))]
        return next(iter(names), None)

    def restore(self) -> str | None:
        """Put back what has no copy. Returns the name of something written that replicas could not share."""
        return next(iter([name for name, restore in self._restores if restore()]), None)


class _ArrayCopy(NamedTuple):
    """A copy of an array, or for a very large one a view that raises when it is written."""

    name: str
    original: Any
    copy: Any
    checksum: int | None

    @classmethod
    def of(cls, name: str, array: Any) -> "_ArrayCopy":
        if array.nbytes <= _MAX_COPIED_BYTES:
            own = array.copy("K")
            return cls(name, array, own, _checksum(own))
        view = array.view()
        view.flags.writeable = False
        return cls(name, array, view, None)


def _checksum(array: Any) -> int:
    return zlib.crc32(array.tobytes()) if array.flags.writeable else 0


def _behind_namespaces(graph: ModelGraph) -> Iterator[_Named]:
    """What forward may write in a class or a Python module, whose references cannot be redirected."""
    code = [reached for reached in graph.code if is_users(reached.function)]
    statements = [each for reached in code for each in decoded(reached.function.__code__).statements]
    stored = {each.stored_attribute for each in statements if each.stored_attribute}
    stored.update(text for each in statements if "setattr" in each.names for text in each.strings)
    changed = set(changed_names(graph))
    for space in namespaces_of(graph):
        label = getattr(space, "__name__", type(space).__name__)
        yield from (_Named(f"{label}.{name}", space, name) for name in stored)
        for name, value in list(vars(space).items()):
            if name in changed or (name in graph.names and kind_of(value) is Kind.GENERATOR):
                yield _Named(f"{label}.{name}", value)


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


def _saved(named: _Named) -> Restore | None:
    holder, kind = named.holder, kind_of(named.holder)
    if named.attribute is not None:
        return _saved_attribute(holder, named.attribute)
    if type(holder) in (list, dict, set):
        return _saved_container(holder)
    if kind is Kind.ARRAY and holder.flags.writeable:
        return _saved_array(holder)
    return _saved_generator(holder) if kind is Kind.GENERATOR else None


def _saved_attribute(space: Any, name: str) -> Restore:
    before = vars(space).get(name, ABSENT)

    def restore() -> bool:
        is_written = vars(space).get(name, ABSENT) is not before
        if is_written:
            delattr(space, name) if before is ABSENT else setattr(space, name, before)
        return is_written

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
        return not is_plain_entry(added) or len(now) < len(old)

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
    put_back, before = saved_state(generator), digest(generator)

    def restore() -> bool:
        has_drawn = digest(generator) != before
        if has_drawn:
            put_back()
        return has_drawn

    return restore
