"""Which code a call can reach, judged by the names that the code reached so far mentions."""

from collections import defaultdict
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from ..reporting.locations import is_torch_or_stdlib
from ..torch_private.modules import children_of
from ..utils.trees import attributes_of
from .bytecode import decoded, names_in, strings_in
from .edges import contents_of
from .kinds import Kind, is_library_class, is_torch_or_stdlib_class, is_users, kind_of
from .ownership import is_users_file

# `x.dtype` and `x.to` must not make the model's own `dtype` and `to` reachable.
_AMBIGUOUS = frozenset(name for kind in (torch.Tensor, nn.Module, dict, list, set, str) for name in dir(kind))
_IMPLICIT = frozenset(
    {"__call__", "__getattr__", "__getitem__", "__iter__", "__len__", "__enter__", "__exit__"}
)
_HELPER_DEPTH = 2


class Reached(NamedTuple):
    """A function that a call of the model may run."""

    function: Any  # a FunctionType, which mypy would take for a method here
    module: str  # the path of the first module that runs it
    instance: Any  # its first argument, where that is known


class ClassMember(NamedTuple):
    """A method or other attribute of the class `owner`, with the instance through which it was found."""

    instance: Any
    module: str
    owner: type
    name: str


class ReachableCode:
    """Finds the functions that a call may run, from the names in the functions found so far.

    A class member is reachable once reachable code mentions its name, and waits in `_waiting` until then. A
    name that tensors or containers have too, such as `to`, proves nothing, so that member needs a load from
    the very object that has it. `names` and `code` only grow.
    """

    def __init__(self, entry: str) -> None:
        self.names: set[str] = set()
        self.code: list[Reached] = []
        self.members: list[ClassMember] = []  # newly reached: `ModelGraph` pops them from here
        self._entries = _IMPLICIT | {"forward", entry}
        self._seen: set[int] = set()
        self._waiting: dict[str, list[ClassMember]] = defaultdict(list)
        self._ambiguous: list[ClassMember] = []
        self._mention({"forward", entry})

    def add_class(self, kind: type, instance: Any, module: str) -> None:
        is_module = isinstance(instance, nn.Module)
        for owner in kind.__mro__:
            if is_torch_or_stdlib_class(owner):
                forward = vars(owner).get("forward")
                if type(forward) is FunctionType:  # it may call a method that a subclass overrides
                    self._mention(names_in(forward.__code__))
                continue
            is_library = is_library_class(owner)
            for name, value in vars(owner).items():
                member = ClassMember(instance, module, owner, name)
                if name in self._entries and (not is_library or name in ("__call__", "forward")):
                    self.members.append(member)
                elif name.startswith("__") or (is_library and not is_module):
                    continue
                elif name in _AMBIGUOUS:
                    if not is_library or isinstance(value, property):
                        self._ambiguous.append(member)
                elif name in self.names:
                    self.members.append(member)
                else:
                    self._waiting[name].append(member)

    def add_function(self, function: FunctionType, module: str, instance: Any = None, depth: int = 0) -> None:
        code = function.__code__
        if id(function) in self._seen or is_torch_or_stdlib(code.co_filename):
            return
        self._seen.add(id(function))
        self.code.append(Reached(function, module, instance))
        if depth == 0:
            looks_up_by_name = is_users(function) and "getattr" in names_in(code)
            self._mention(names_in(code) | (strings_in(code) if looks_up_by_name else frozenset()))
        if depth < _HELPER_DEPTH:
            for helper in _helpers_of(function):
                self.add_function(helper, module, None, 0 if is_users(helper) else depth + 1)

    def resolve_ambiguous(self) -> None:
        """Reach the members that are loaded from the very object that has them."""
        candidates = [member for member in self._ambiguous if member.name in self.names]
        wanted = {member.name for member in candidates}
        loaded = {
            (type(owner), name)
            for reached in self.code
            if not wanted.isdisjoint(names_in(reached.function.__code__))
            for owner, name in _loads_from_objects(reached)
        }
        for member in candidates:
            if (type(member.instance), member.name) in loaded:
                self._ambiguous = [other for other in self._ambiguous if other is not member]
                self.members.append(member)

    def _mention(self, names: frozenset[str] | set[str]) -> None:
        for name in names - self.names:
            self.members += self._waiting.pop(name, ())
        self.names |= names


def layers_of(function: Any) -> list[FunctionType]:
    """A function or a property, and the functions that its decorators hide."""
    found: list[FunctionType] = []
    pending = [function]
    while pending:
        item = pending.pop()
        if kind_of(item) is Kind.DESCRIPTOR:
            pending.append(item.fget if isinstance(item, property) else item.__func__)
        elif type(item) is FunctionType and item not in found:
            found.append(item)
            pending += [part for cell in item.__closure__ or () for part in contents_of(cell).values()]
    return found


def _helpers_of(function: FunctionType) -> Iterator[FunctionType]:
    """The functions that it names as globals, or as attributes of the user's own Python modules."""
    space, names = function.__globals__, names_in(function.__code__)
    for name in sorted(names & space.keys()):
        value = space[name]
        if type(value) is FunctionType:
            yield from layers_of(value)
        elif type(value) is ModuleType:
            file = vars(value).get("__file__")
            if file and is_users_file(file):
                yield from (
                    part for key in sorted(names) if type(part := vars(value).get(key)) is FunctionType
                )


def variables_of(reached: Reached) -> dict[str, Any]:
    """The values that the function's code can name, as far as they are known before it runs."""
    function, code = reached.function, reached.function.__code__
    known = {name: function.__globals__[name] for name in names_in(code) & function.__globals__.keys()}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        known.update((name, value) for value in contents_of(cell).values())
    if reached.instance is not None and code.co_argcount:
        known[code.co_varnames[0]] = reached.instance
    return known


def _loads_from_objects(reached: Reached) -> Iterator[tuple[Any, str]]:
    known = variables_of(reached)
    for load in decoded(reached.function.__code__).loads:
        value: Any = known.get(load.chain[0])
        for name in load.chain[1:]:
            kind = kind_of(value)
            if kind not in (Kind.MODULE, Kind.OBJECT):
                break
            yield value, name
            children = children_of(value) if kind is Kind.MODULE else {}
            value = children[name] if name in children else attributes_of(value).get(name)
