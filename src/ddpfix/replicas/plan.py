"""Which of the objects that a model holds each replica needs its own copy of."""

import weakref
from collections import defaultdict
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from torch import nn

from ..inspection.bytecode import decoded, names_in
from ..inspection.edges import edges_of
from ..inspection.graph import CLASS_KEY, ModelGraph, Node, class_of, name_of
from ..inspection.kinds import Kind, is_library_class, is_users
from ..inspection.namespaces import namespaces_of
from ..torch_private.modules import is_compiled

_CODE = (Kind.FUNCTION, Kind.MODULE)
_CONTAINERS = (Kind.DICT, Kind.LIST, Kind.TUPLE, Kind.SET, Kind.CELL)
_MUTABLE = (Kind.MODULE, Kind.OBJECT, Kind.DICT, Kind.LIST, Kind.SET)
_MAX_COPIED_ITEMS = 100_000
_SMALL = 64
_CHANGING = frozenset(
    "add append appendleft at clear copyto extend fill insert pop remove setdefault update".split()
)


class CopyPlan:
    """Made from one inspection, and reused for as long as `locate` finds the model's structure unchanged.

    It holds the shape of the graph and none of its objects, so it keeps no model or tensor alive.
    """

    def __init__(self, graph: ModelGraph, *, copies_shared_state: bool = False) -> None:
        """`copies_shared_state` is for a trial. Real replicas share what is large and only read."""
        self.nodes, self.dynamic_names = graph.nodes, graph.dynamic_names
        self.withheld = {index: node.withheld for index, node in enumerate(self.nodes) if node.withheld}
        self._shapes = [_shape(value, node) for value, node in zip(graph.objects, self.nodes, strict=True)]
        self.assigned_globals = _assigned_globals(graph)
        shared = graph.used_holders(Kind.ARRAY, Kind.DICT, Kind.LIST, Kind.SET) if copies_shared_state else ()
        self.generators = {
            f"{graph.label(index)}#{index}": index for index in graph.used_holders(Kind.GENERATOR)
        }
        self.copied = _leading_to(self.nodes, self._seeds(graph) | set(shared))
        self.labels = {index: _label(graph, index) for index in self.copied}
        # A registered module is torch's to copy. It needs more only where it holds something else.
        self.copied = [index for index in self.copied if not self._is_plain_module(index, self.labels)]
        self.redirected = frozenset(self.labels)
        modules = {index for index, node in enumerate(self.nodes) if node.kind is Kind.MODULE}
        self.has_cycles = any(
            child in modules and key[0] != "child" for node in self.nodes for key, child in node.edges.items()
        )
        # The first replica shares the model's weights, and a write through `.data` advances no version.
        self.compared_names = set(_names_written_in_place(graph))
        self.read_names = {*_names_read(graph), *graph.dynamic_names}
        self.read_containers = [
            index for index in graph.used_holders(*_CONTAINERS) if self._is_read(graph, index)
        ]
        self.read_in_namespaces = [
            (weakref.ref(space), name)
            for space in namespaces_of(graph)
            if type(space).__weakrefoffset__
            for name in sorted(self.read_names & vars(space).keys())
            if not callable(vars(space)[name])
        ]
        self.named_globals = {
            index: sorted(decoded(value.__code__).globals)
            for index, (node, value) in enumerate(zip(self.nodes, graph.objects, strict=True))
            if node.kind is Kind.FUNCTION and is_users(value)
        }
        self.is_compiled = any(
            is_compiled(value)
            for value, node in zip(graph.objects, self.nodes, strict=True)
            if node.kind in _CODE
        )
        self.signature = hash(
            frozenset(
                (node.kind, graph.label(index), _code_of(graph, index))
                for index, node in enumerate(self.nodes)
            )
        )

    def locate(self, model: nn.Module) -> list[Any] | None:
        """The objects that stand at the plan's nodes now. None where the plan is stale."""
        objects: list[Any] = [None] * len(self.nodes)
        objects[0] = model
        for index, node in enumerate(self.nodes):
            value = objects[index]
            if _shape(value, node) is not self._shapes[index]:
                return None
            edges = _current_edges(value, node)
            if edges.keys() != node.edges.keys():
                return None
            for key, child in node.edges.items():
                if objects[child] is None:
                    objects[child] = edges[key]
                elif objects[child] is not edges[key]:
                    return None
        return objects if len(set(map(id, objects))) == len(objects) else None

    def _is_read(self, graph: ModelGraph, index: int) -> bool:
        """Whether the user's code names the innermost attribute or variable that leads to the node."""
        names = [name for step in graph.ancestry(index) if (name := name_of(self.nodes[step].key))]
        return bool(names) and names[-1] in self.read_names

    def _is_plain_module(self, index: int, copied: Container[int]) -> bool:
        node = self.nodes[index]
        return node.parent < 0 and not any(
            key[0] != "child" and child in copied for key, child in node.edges.items()
        )

    def _seeds(self, graph: ModelGraph) -> set[int]:
        seeds, changed = set(self.generators.values()), set(changed_names(graph))
        for index, (node, value) in enumerate(zip(self.nodes, graph.objects, strict=True)):
            if node.kind in (Kind.MODULE, Kind.TENSOR, Kind.DEVICE) or _may_be_written(graph, index, changed):
                seeds.add(index)
            elif node.kind is Kind.FUNCTION and is_users(value):
                code = decoded(value.__code__)
                seeds.update(node.edges.get(("cell", name), index) for name in code.assigned)
                if not code.globals.isdisjoint(self.assigned_globals.get(id(value.__globals__), ())):
                    seeds.add(index)
        return seeds


class LocatedModel(NamedTuple):
    """A copy plan, and the objects that stand at its nodes now. It holds the model, so it lasts one call."""

    plan: CopyPlan
    objects: list[Any]

    @property
    def model(self) -> nn.Module:
        return self.objects[0]

    def inspected_again(self) -> ModelGraph:
        """A new graph that leaves out what the plan does."""
        withheld = {id(self.objects[index]): names for index, names in self.plan.withheld.items()}
        return ModelGraph(self.model, withheld=withheld, dynamic_names=self.plan.dynamic_names)

    def generators(self) -> dict[str, Any]:
        """The random number generators that forward can reach, each under a name of its own."""
        return {name: self.objects[index] for name, index in self.plan.generators.items()}


def _may_be_written(graph: ModelGraph, index: int, changed: Container[str | None]) -> bool:
    node, value = graph.nodes[index], graph.objects[index]
    if node.kind is Kind.OBJECT:
        return not type(value).__module__.startswith("torch.")
    if node.kind not in _MUTABLE:
        return False
    return len(value) <= _SMALL or (
        len(value) <= _MAX_COPIED_ITEMS and (name_of(node.key) in changed or _is_in_a_library(graph, node))
    )


def _is_in_a_library(graph: ModelGraph, node: Node) -> bool:
    return (
        graph.is_used(node.key)
        and is_library_class(type(graph.objects[node.parent]))
        and node.key[0] == "attribute"
    )


def changed_names(graph: ModelGraph) -> Iterator[str]:
    """The names in the statements that may change a container or an array. Most large ones are only read."""
    yield from graph.dynamic_names
    for function in (reached.function for reached in graph.code if is_users(reached.function)):
        for statement in decoded(function.__code__).statements:
            if statement.receiver or "out" in statement.strings or not _CHANGING.isdisjoint(statement.names):
                yield from statement.names


def _names_written_in_place(graph: ModelGraph) -> Iterator[str]:
    for function in (reached.function for reached in graph.code):
        if "data" in names_in(function.__code__) or is_users(function):
            for statement in decoded(function.__code__).statements:
                names = (*statement.names, statement.stored_attribute or "")
                if any(name == "data" or (name.endswith("_") and not name.endswith("__")) for name in names):
                    yield from statement.names


def _names_read(graph: ModelGraph) -> Iterator[str]:
    """Without a counter that is only advanced, and that therefore chooses no branch."""
    for function in (reached.function for reached in graph.code if is_users(reached.function)):
        for statement in decoded(function.__code__).statements:
            yield from (name for name in statement.names if name != statement.stored_attribute)


def _code_of(graph: ModelGraph, index: int) -> object:
    """What tells one function or class from another that is put in its place."""
    kind, value = graph.nodes[index].kind, graph.objects[index]
    return value.__code__ if kind is Kind.FUNCTION else type(value).__qualname__


def _assigned_globals(graph: ModelGraph) -> dict[int, set[str]]:
    """For each namespace, the names that reachable code assigns after `global`."""
    assigned: dict[int, set[str]] = defaultdict(set)
    for function in (reached.function for reached in graph.code if is_users(reached.function)):
        code = decoded(function.__code__)
        assigned[id(function.__globals__)] |= code.assigned & code.globals
    return dict(assigned)


def _leading_to(nodes: list[Node], seeds: set[int]) -> list[int]:
    holders = defaultdict(list)
    for index, node in enumerate(nodes):
        for key, child in node.edges.items():
            if nodes[child].kind is not Kind.CLASS or key == CLASS_KEY:  # a class as a value stays itself
                holders[child].append(index)
    found, pending = set(seeds), list(seeds)
    while pending:
        new = set(holders[pending.pop()]) - found
        found |= new
        pending += new
    return sorted(found)


def _shape(value: Any, node: Node) -> object:
    if node.kind is Kind.FUNCTION:
        return getattr(value, "__code__", None)
    return value if node.kind is Kind.CLASS else type(value)


def _current_edges(value: Any, node: Node) -> dict[Any, Any]:
    if node.kind is Kind.CLASS:
        return {key: vars(key[1][0]).get(key[1][1]) for key in node.edges}
    if not node.is_expanded:
        return {}
    edges = edges_of(value, node.kind, node.is_registered, node.withheld)
    if CLASS_KEY in node.edges:
        edges[CLASS_KEY] = class_of(value)
    return edges


def _label(graph: ModelGraph, index: int) -> str:
    """Unlike the graph's own label, it tells the items of one container apart."""
    keys = (graph.nodes[step].key for step in graph.ancestry(index))
    steps = (
        f"[{key[1]}]" if key[0] == "item" else f".{name}" if (name := name_of(key)) else "" for key in keys
    )
    return (graph.nodes[index].module + "".join(steps)).lstrip(".")
