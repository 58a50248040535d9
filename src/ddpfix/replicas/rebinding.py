"""Copies the objects that a `CopyPlan` names, with their references redirected to the replica."""

import functools
import weakref
from collections import OrderedDict, defaultdict, deque
from types import CellType, FunctionType, MethodType
from typing import Any

from ..inspection.edges import Edges, contents_of
from ..inspection.graph import CLASS_KEY, class_of
from ..inspection.kinds import Kind
from ..torch_private.modules import COMPILED_CALL
from ..utils.subclassing import set_class, without_finalizer
from ..utils.trees import attributes_of, rebuilt
from .classes import REBOUND, ReplicaClasses
from .replica import Replica
from .writes import Namespace

# These exist before their contents do, which is how cycles close.
_FILLED_LATER = (Kind.MODULE, Kind.OBJECT, Kind.DICT, Kind.LIST, Kind.SET, Kind.CELL, Kind.FUNCTION)


class Rebinding:
    """Makes one replica's copies. It never writes to an original.

    Mutable objects are first copied shallowly and then filled in, so that cycles close. Immutable ones are
    built on demand, and only if something inside them changed.
    """

    def __init__(self, replica: Replica, classes: ReplicaClasses) -> None:
        self._replica, self._classes = replica, classes
        self._nodes, self._objects = replica.plan.nodes, replica.objects
        self._wanted = replica.plan.redirected
        self._made: dict[int, Any] = {}
        self._namespaces: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}

    def run(self) -> None:
        replica = self._replica
        for _, _, replica_module in replica.modules:
            without_finalizer(replica_module)
        later = [index for index in replica.plan.copied if self._nodes[index].kind in _FILLED_LATER]
        copies = {}
        for index in later:
            if self._nodes[index].is_registered:
                copies[index] = replica.copies[id(self._objects[index])]
            elif self._nodes[index].kind is not Kind.FUNCTION:
                copies[index] = self._made[index] = _shallow_copy(
                    self._objects[index], self._nodes[index].kind
                )
        for index in later:
            if index not in copies:
                copies[index] = self._made[index] = self._function(index)
        for index in later:
            self._fill(index, copies[index])
        self._withhold()
        for index, copy in self._made.items():
            original, kind = self._objects[index], self._nodes[index].kind
            if copy is not original and kind is not Kind.CLASS:
                replica.tracker.originals[id(copy)] = original
                replica.tracker.kept.append(copy)  # a weak reference may be all that leads to it
                if kind in _FILLED_LATER and kind is not Kind.FUNCTION:
                    replica.tracker.add_holder(replica.plan.labels[index], original, copy)
        for space, copy in self._namespaces.values():
            if names := replica.plan.assigned_globals.get(id(space)):
                replica.tracker.add_holder("global", Namespace(space, names), Namespace(copy, names))

    def _withhold(self) -> None:
        """See [Note: Withheld attributes]."""
        replica, plan = self._replica, self._replica.plan
        appended: dict[int, list[Any]] = {}  # by the id of the model's list, which two modules may share
        for index, names in plan.withheld.items():
            holder = self._made[index] if index in self._made else replica.copies[id(self._objects[index])]
            for name, value in [item for item in vars(holder).items() if item[0] in names]:
                # Of the withheld attributes, the code names only those that it appends to.
                is_log = name in plan.read_names and type(value) in (list, deque)
                if is_log and id(value) not in appended and id(value) not in map(id, self._objects):
                    label = f"{plan.labels[index]}.{name}".lstrip(".")
                    replica.tracker.add_holder(label, value, appended.setdefault(id(value), []))
                stand_in = replica.withheld.withhold(holder, name, appended.get(id(value)))
                replica.tracker.originals[id(stand_in)] = value
                replica.tracker.kept.append(stand_in)

    def _copy_of(self, index: int) -> Any:
        original, node = self._objects[index], self._nodes[index]
        if node.is_registered or node.kind in (Kind.TENSOR, Kind.DEVICE, Kind.ARRAY, Kind.GENERATOR):
            return self._replica.substitutes.get(id(original), original)
        if index not in self._wanted:
            return original
        if index not in self._made:
            self._made[index] = _immutable(original, node.kind, self._changed(index))
        return self._made[index]

    def _changed(self, index: int) -> Edges:
        changed = {}
        for key, child in self._nodes[index].edges.items():
            is_class = self._nodes[child].kind is Kind.CLASS
            if child in self._wanted and key[0] != "child" and (key == CLASS_KEY or not is_class):
                copy = self._copy_of(child)
                if copy is not self._objects[child]:
                    changed[key] = copy
        return changed

    def _function(self, index: int) -> FunctionType:
        function, edges = self._objects[index], self._nodes[index].edges
        code, space = function.__code__, function.__globals__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        closure = tuple(self._made.get(edges.get(("cell", name), -1), cell) for name, cell in cells)
        if self._replica.plan.assigned_globals.get(id(space)) or any(key[0] == "global" for key in edges):
            if id(space) not in self._namespaces:
                self._namespaces[id(space)] = space, dict(space)
            space = self._namespaces[id(space)][1]
        copy = FunctionType(code, space, function.__name__, function.__defaults__, closure)
        copy.__kwdefaults__, copy.__qualname__ = function.__kwdefaults__, function.__qualname__
        copy.__dict__ = function.__dict__
        return copy

    def _fill(self, index: int, copy: Any) -> None:
        original, kind = self._objects[index], self._nodes[index].kind
        changed = self._changed(index)
        if not changed:
            return
        if (members := changed.pop(CLASS_KEY, None)) and hasattr(copy, "__dict__"):
            set_class(copy, self._classes.of(class_of(original), members))
            changed["attribute", REBOUND] = members
        if kind is Kind.FUNCTION:
            _fill_function(copy, changed)
        elif kind is Kind.CELL:
            copy.cell_contents = changed["contents", None]
        elif kind is Kind.DICT:
            pairs = enumerate(list(dict.items(original)))
            _refill(copy, [(changed.get(("key", i), k), changed.get(("item", i), v)) for i, (k, v) in pairs])
        elif kind in (Kind.LIST, Kind.SET):
            _refill(copy, [changed.get(("item", i), item) for i, item in enumerate(original)])
        else:
            for (_, name), value in changed.items():
                _set_attribute(copy, name, value)
        # Every cycle passes through a module, a cell or a namespace.
        if kind is Kind.MODULE:
            self._replica.cycle_breakers.append(
                functools.partial(_forget, vars(copy), [name for _, name in changed])
            )
        elif kind is Kind.CELL:
            self._replica.cycle_breakers.append(functools.partial(setattr, copy, "cell_contents", None))
        elif kind is Kind.FUNCTION and copy.__globals__ is not original.__globals__:
            self._replica.cycle_breakers.append(copy.__globals__.clear)
        elif kind is Kind.OBJECT and hasattr(copy, "__dict__"):
            self._replica.cycle_breakers.append(
                functools.partial(_forget, vars(copy), [name for _, name in changed])
            )


def _forget(attributes: dict[str, Any], names: list[str]) -> None:
    for name in names:
        attributes.pop(name, None)


def _shallow_copy(original: Any, kind: Kind) -> Any:
    """A shallow copy, made without running the class's own code."""
    if kind is Kind.CELL:
        return CellType(*contents_of(original).values())
    if type(original) in (dict, OrderedDict, defaultdict, list, deque, set):
        return original.copy()
    plain = class_of(original)
    copy = _base_of(original).__new__(plain) if kind not in (Kind.MODULE, Kind.OBJECT) else _blank(plain)
    without_finalizer(copy)
    if kind not in (Kind.MODULE, Kind.OBJECT):
        _refill(copy, list(dict.items(original) if kind is Kind.DICT else original))
    if isinstance(original, defaultdict):
        copy.default_factory = original.default_factory
    if getattr(original, "__dict__", None) is original:
        object.__setattr__(copy, "__dict__", copy)
        return copy
    for name, value in attributes_of(original).items():
        if name != COMPILED_CALL:  # it is bound to the original
            _set_attribute(copy, name, value)
    return copy


def _blank(plain: Any) -> Any:
    try:
        return object.__new__(plain)
    except TypeError:  # SimpleNamespace has an allocator of its own
        return plain.__new__(plain)


def _set_attribute(holder: Any, name: str, value: Any) -> None:
    slot = getattr(type(holder), name, None)
    if type(slot).__name__ == "member_descriptor":
        slot.__set__(holder, value)  # type: ignore[union-attr]
    else:
        object.__getattribute__(holder, "__dict__")[name] = value


def _base_of(container: Any) -> Any:
    return next(base for base in (OrderedDict, dict, list, deque, set) if isinstance(container, base))


def _refill(container: Any, items: list[Any]) -> None:
    base = _base_of(container)
    base.clear(container)
    if isinstance(container, dict):
        for key, value in items:
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, items)


def _fill_function(copy: FunctionType, changed: Edges) -> None:
    defaults, keywords = list(copy.__defaults__ or ()), dict(copy.__kwdefaults__ or {})
    places: dict[str, Any] = {
        "default": defaults,
        "keyword": keywords,
        "global": copy.__globals__,
        "cell": {},
    }
    for (how, name), value in changed.items():
        places[how][name] = value
    copy.__defaults__, copy.__kwdefaults__ = tuple(defaults) or None, keywords or None


def _immutable(original: Any, kind: Kind, changed: Edges) -> Any:
    if not changed:
        return original
    if kind is Kind.CLASS:
        return {member: value for (_, member), value in changed.items()}
    if kind is Kind.TUPLE:
        items = {index: changed.get(("item", index), item) for index, item in enumerate(original)}
        return rebuilt(original, items) if isinstance(original, tuple) else frozenset(items.values())
    if kind is Kind.WEAK:
        return (weakref.proxy if type(original) in weakref.ProxyTypes else weakref.ref)(
            changed["referent", None]
        )
    function: Any = changed.get(("function", None))
    if kind is Kind.METHOD:
        owner = changed.get(("self", None), original.__self__)
        if isinstance(original, MethodType):
            return MethodType(function or original.__func__, owner)
        return getattr(owner, original.__name__)
    if kind is Kind.PARTIAL:
        args = [changed.get(("item", index), item) for index, item in enumerate(original.args)]
        keywords = {name: changed.get(("keyword", name), item) for name, item in original.keywords.items()}
        partial = functools.partial(original.func if function is None else function, *args, **keywords)
        vars(partial).update(vars(original))
        return partial
    return original.getter(function) if isinstance(original, property) else type(original)(function)
