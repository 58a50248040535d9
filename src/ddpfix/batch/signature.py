"""What makes two calls the same kind of call, so that one plan serves both."""

import threading
from collections.abc import Container, Hashable, Iterator
from enum import EnumMeta
from itertools import chain, compress
from typing import Any, NamedTuple

from ..inspection.edges import contents_of
from ..inspection.kinds import Kind
from ..replicas.plan import LocatedModel
from ..utils.trees import attributes_of, plain_value
from .scatter import Scatter

_MAX_ITEMS = 64
_SETTING_TYPES = frozenset({bool, int, float, str})
_REENTRANT_LOCK = type(threading.RLock())
_NAMED_TYPES = _SETTING_TYPES | {_REENTRANT_LOCK}


class CallSignature(NamedTuple):
    """The key of a plan. It holds no tensor and no part of the model."""

    # The types and ranks of the arguments, the model's graph, their booleans, and torch's modes.
    structure: Hashable
    # Their numbers, names and lengths. Any of these may choose a branch, or be new on every call.
    values: tuple[Hashable, ...]
    # The values for which a change is worth a trial at once: named settings, and whether a float is 0 or 1.
    choices: Hashable


def signature_of(
    scatter: Scatter, located: LocatedModel, modes: Hashable, counters: Container[str]
) -> CallSignature:
    """`counters` names the attributes that forward itself writes."""
    switches, settings, details = [], list(scatter.constants), [*scatter.details, *_unnamed_values(located)]
    for name, value in _named_values(located):
        if type(value) is bool:
            switches.append(value)
        elif type(value) is _REENTRANT_LOCK:
            switches.append(_is_held(value))
        elif name not in counters:
            settings.append(value)
        elif name in located.plan.read_names:
            details.append(value)
    structure = scatter.structure, located.plan.signature, tuple(switches), modes
    choices = tuple([(value == 0, value == 1) if type(value) is float else value for value in settings])
    return CallSignature(structure, (*settings, *details), choices)


def held_lock(located: LocatedModel) -> str | None:
    """The name of a reentrant lock that forward can reach and this thread holds. Replicas would block."""
    locks = ((name, value) for name, value in _named_values(located) if type(value) is _REENTRANT_LOCK)
    return next((name for name, lock in locks if _is_held(lock)), None)


def _is_held(lock: Any) -> bool:
    return lock._is_owned()


def _named_values(located: LocatedModel) -> Iterator[tuple[Any, Any]]:
    """The plain values in the modules, in the objects that they hold, and in the globals that code names."""
    plan, objects = located
    tables: list[dict[Any, Any]] = []
    for index, (node, held) in enumerate(zip(plan.nodes, objects, strict=True)):
        if node.kind is Kind.MODULE:
            tables.append(vars(held))
        elif node.kind is Kind.OBJECT:
            tables.append(attributes_of(held))
        elif node.kind is Kind.DICT and len(held) <= _MAX_ITEMS:
            tables.append({name: value for name, value in dict.items(held) if type(value) is bool})
        elif index in plan.named_globals:
            tables.append({name: held.__globals__.get(name) for name in plan.named_globals[index]})
    # Each module has some twenty attributes, which are too many for a loop in Python.
    values = list(chain.from_iterable(map(dict.values, tables)))
    kinds = list(map(type, values))
    named = {kind for kind in set(kinds) if kind in _NAMED_TYPES or type(kind) is EnumMeta}
    return compress(zip(chain.from_iterable(tables), values, strict=False), map(named.__contains__, kinds))


def _unnamed_values(located: LocatedModel) -> Iterator[Hashable]:
    """The plain values in small containers, closures, classes and Python modules that forward reads."""
    plan, objects = located
    for index in plan.read_containers:
        kind, held = plan.nodes[index].kind, objects[index]
        held = contents_of(held) if kind is Kind.CELL else held
        if len(held) <= _MAX_ITEMS:
            yield tuple(map(plain_value, list(dict.values(held) if isinstance(held, dict) else held)))
    for space, name in plan.read_in_namespaces:
        yield plain_value(getattr(space(), "__dict__", {}).get(name))
