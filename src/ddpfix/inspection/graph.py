"""Walks from a model to everything that its forward can reach: objects by reference, code by name."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from types import FunctionType
from typing import Any

from torch import nn

from ..reporting import Location
from ..reporting.locations import is_torch_or_stdlib
from ..torch_private.modules import FORWARD_HOOK_TABLES, buffers_of, parameters_of
from .bytecode import decoded, names_in
from .edges import MAX_ITEMS, Key, computes, edges_of
from .kinds import Kind, is_library_class, is_users, kind_of
from .ownership import claim_packages_of
from .reach import ClassMember, ReachableCode, Reached, layers_of

_MAX_DEPTH = 50
_MAX_OBJECTS = 20_000  # in addition to ten for each module
CLASS_KEY: Key = ("class", None)
_SIZED = (Kind.DICT, Kind.LIST, Kind.SET, Kind.TUPLE)


@dataclass(slots=True)
class Node:
    """One object's place in the graph. It does not hold the object, so a plan keeps nothing alive."""

    kind: Kind
    module: str  # the path of the registered module from which it was first reached
    parent: int  # the index of the node from which it was first reached, or -1 for a registered module
    key: Key  # of the edge from the parent
    depth: int = 0
    is_registered: bool = False  # one of the model's modules, parameters or buffers
    is_expanded: bool = False  # False for a class, and where a limit ended the walk
    withheld: frozenset[str] = frozenset()  # the attributes that the walk was told to leave out
    edges: dict[Key, int] = field(default_factory=dict)


class ModelGraph:
    """Every object that a model's forward may reach, and the references between them.

    `objects[i]` is the object that `nodes[i]` describes. The registered modules come first, with the model at
    index 0. Building the graph changes no object. Where a limit on size or depth ends the walk, `limits` gets
    a sentence that says so.
    """

    def __init__(
        self,
        model: nn.Module,
        entry: str = "forward",
        *,
        withheld: Mapping[int, frozenset[str]] | None = None,
        dynamic_names: frozenset[str] = frozenset(),
    ) -> None:
        """`withheld` has attributes to leave out, by the id of their holder.

        `dynamic_names` has the attributes that forward was seen to use, although its code does not name them.
        """
        claim_packages_of(map(class_of, model.modules()))
        self.model, self.dynamic_names, self._withheld = model, dynamic_names, withheld or {}
        self.objects: list[Any] = []
        self.nodes: list[Node] = []
        self.limits: dict[str, None] = {}
        self._reach = ReachableCode(entry)
        self._indices: dict[int, int] = {}
        self._pending: deque[int] = deque()
        self._paths = {id(module): path for path, module in model.named_modules()}
        self.tensor_paths: dict[int, str] = {}
        for path, module in model.named_modules():
            if kind_of(module):
                self._add(module, Kind.MODULE, -1, ("child", path))
            for name, tensor in chain(parameters_of(module).items(), buffers_of(module).items()):
                self.tensor_paths.setdefault(id(tensor), f"{path}.{name}".lstrip("."))
        self._max_objects = _MAX_OBJECTS + 10 * len(self.nodes)
        self._walk()

    @property
    def code(self) -> list[Reached]:
        return self._reach.code

    @property
    def names(self) -> set[str]:
        """Every name that the reachable code mentions."""
        return self._reach.names

    def _walk(self) -> None:
        reach = self._reach
        while self._pending or reach.members:
            while self._pending:
                self._expand(self._pending.popleft())
            while reach.members:
                self._add_member(reach.members.pop())
            if not self._pending:
                reach.resolve_ambiguous()

    def _add(self, value: Any, kind: Kind, parent: int, key: Key) -> int:
        index = self._indices.get(id(value))
        if index is None:
            index = self._indices[id(value)] = len(self.nodes)
            if id(value) in self._paths:
                node = Node(kind, self._paths[id(value)], -1, key, is_registered=True)
            else:
                above = self.nodes[parent]
                node = Node(kind, above.module, parent, key, above.depth + 1, id(value) in self.tensor_paths)
            self.objects.append(value)
            self.nodes.append(node)
            self._pending.append(index)
        return index

    def _expand(self, index: int) -> None:
        node, value = self.nodes[index], self.objects[index]
        if node.kind is Kind.CLASS:
            instance = self.objects[node.parent] if node.key == CLASS_KEY else None
            return self._reach.add_class(value, instance, node.module)
        if node.kind in _SIZED and len(value) > MAX_ITEMS:
            return self._stop(index, f"holds more than {MAX_ITEMS:,} items")
        if node.depth >= _MAX_DEPTH:
            return self._stop(index, f"is nested more than {_MAX_DEPTH} deep")
        if not node.is_registered and len(self.nodes) > self._max_objects:
            return self._stop(index, f"leads to more than {_MAX_OBJECTS:,} objects")
        node.is_expanded, node.withheld = True, self._withheld.get(id(value), frozenset())
        for key, part in edges_of(value, node.kind, node.is_registered, node.withheld).items():
            node.edges[key] = self._add(part, kind_of(part) or Kind.OBJECT, index, key)
        if node.kind is Kind.FUNCTION:
            self._reach.add_function(value, node.module, self._first_argument(node))
        elif node.kind in (Kind.MODULE, Kind.OBJECT):
            node.edges[CLASS_KEY] = self._add(class_of(value), Kind.CLASS, index, CLASS_KEY)

    def _first_argument(self, node: Node) -> Any:
        holder = self.objects[node.parent]
        return holder.__self__ if self.nodes[node.parent].kind is Kind.METHOD else None

    def _add_member(self, member: ClassMember) -> None:
        value = vars(member.owner)[member.name]
        layers = layers_of(value)
        for function in layers:
            self._reach.add_function(function, member.module, member.instance)
        kind = kind_of(value)
        if kind is None or member.instance is None:
            return
        # A library's methods are many, and hardly any holds a part of this model.
        if not (computes(value) or self._may_hold_model_parts(member, layers)):
            return
        index, key = self._indices[id(class_of(member.instance))], ("member", (member.owner, member.name))
        self.nodes[index].edges[key] = self._add(value, kind, index, key)

    @staticmethod
    def _may_hold_model_parts(member: ClassMember, layers: list[FunctionType]) -> bool:
        if not layers:
            return not is_library_class(member.owner)
        return any(is_users(function) or _holds_module_or_tensor(function) for function in layers)

    def _stop(self, index: int, reason: str) -> None:
        if len(self.limits) < 10:
            top = next(self.ancestry(index))
            self.limits[f"Inspection stopped at {self.label(top)}, which {reason}."] = None

    def ancestry(self, index: int) -> Iterator[int]:
        """The nodes from just below a registered module down to this one."""
        line = []
        while self.nodes[index].parent >= 0:
            line.append(index)
            index = self.nodes[index].parent
        return reversed(line)

    def label(self, index: int) -> str:
        """A path for people: the module, then the attributes and variables that lead to the node."""
        node = self.nodes[index]
        names = [name for step in self.ancestry(index) if (name := name_of(self.nodes[step].key))]
        return ".".join(part for part in (node.module, *names) if part) or "the model"

    def is_used(self, key: Key) -> bool:
        """Whether reachable code may follow an edge with this key."""
        how, name = key
        is_named = name in self.names or name in self.dynamic_names
        return how != "attribute" or is_named or name in FORWARD_HOOK_TABLES

    def used_holders(self, *kinds: Kind) -> Iterator[int]:
        """The unregistered nodes of these kinds that reachable code may get at."""
        for index, node in enumerate(self.nodes):
            keys = (self.nodes[step].key for step in self.ancestry(index))
            if node.kind in kinds and not node.is_registered and all(map(self.is_used, keys)):
                yield index

    def line_using(self, index: int, key: Key) -> Location | None:
        """The line that follows this edge of this node, or else the nearest edge that leads to it."""
        while index >= 0:
            node, holder = self.nodes[index], self.objects[index]
            function = getattr(holder, "__func__", None) if node.kind is Kind.METHOD else holder
            if type(function) is FunctionType:
                line = self.line_loading(_variable_name(function, key), node.module, function)
            else:
                line = self.line_loading(name, node.module) if (name := name_of(key)) else None
            if line:
                return line
            index, key = node.parent, node.key
        return None

    def line_storing(self, name: str) -> Location | None:
        codes = (reached.function.__code__ for reached in self.code)
        statements = (each for code in codes if name in names_in(code) for each in decoded(code).statements)
        return next((each.location for each in statements if each.stored_attribute == name), None)

    def line_loading(self, name: str, module: str, within: FunctionType | None = None) -> Location | None:
        """A line that loads the name, in the given function or else preferably in the module's own code."""
        near = [reached for reached in self.code if name in names_in(reached.function.__code__)]
        near.sort(key=lambda reached: reached.module != module)
        for function in [within] if within else (reached.function for reached in near):
            if not is_torch_or_stdlib(function.__code__.co_filename):
                for load in decoded(function.__code__).loads:
                    if name in load.chain:
                        return load.location
        return None


def class_of(value: Any) -> type:
    """The class as the user wrote it: a prepared model answers `__class__` with that."""
    return value.__class__ if isinstance(value, nn.Module) else type(value)


def name_of(key: Key) -> str | None:
    how, name = key
    if how == "member":
        return name[1]
    return name if how in ("attribute", "cell", "global", "keyword") else None


def _variable_name(function: FunctionType, key: Key) -> str:
    (how, name), code = key, function.__code__
    if how == "self":
        return code.co_varnames[0] if code.co_argcount else ""
    if how == "default":
        return code.co_varnames[code.co_argcount - len(function.__defaults__ or ()) + name]
    return str(name)


def _holds_module_or_tensor(function: FunctionType) -> bool:
    for key, part in edges_of(function, Kind.FUNCTION).items():
        if any(map(computes, edges_of(part, Kind.CELL).values() if key[0] == "cell" else [part])):
            return True
    return False
