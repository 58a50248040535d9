"""What makes two calls the same kind of call, so that one plan serves both."""

from collections.abc import Container, Hashable, Iterator
from enum import EnumMeta
from typing import Any, NamedTuple

from ..inspection.kinds import Kind
from ..replicas.plan import LocatedModel
from ..utils.trees import attributes_of
from .scatter import Scatter

_MAX_SETTINGS_IN_A_DICT = 64
_SETTING_TYPES = frozenset({bool, int, float, str})


class CallSignature(NamedTuple):
    """The key of a plan. It holds no tensor and no part of the model."""

    structure: Hashable  # of the arguments and of the model, with their booleans and torch's modes
    values: tuple[Hashable, ...]  # their numbers and names, which may choose a branch or be new on every call
    choices: (
        Hashable  # the part of those that earns a trial: no counters, and of a float only whether it is 0
    )


def signature_of(
    scatter: Scatter, located: LocatedModel, modes: Hashable, counters: Container[str]
) -> CallSignature:
    """`counters` names the attributes that forward itself writes."""
    switches, settings, counts = [], list(scatter.constants), []
    for name, value in _settings(located):
        if type(value) is bool:
            switches.append(value)
        elif name not in counters:
            settings.append(value)
        elif name in located.plan.read_names:
            counts.append(value)
    structure = scatter.structure, located.plan.signature, tuple(switches), modes
    choices = tuple([value == 0 if type(value) is float else value for value in settings])
    return CallSignature(structure, (*settings, *counts), choices)


def _settings(located: LocatedModel) -> Iterator[tuple[Any, Any]]:
    """The plain values in the modules, in the objects that they hold, and in the globals that code names."""
    plan, objects = located
    for index, (node, held) in enumerate(zip(plan.nodes, objects, strict=True)):
        if node.kind is Kind.MODULE:
            items = vars(held).items()
        elif node.kind is Kind.OBJECT:
            items = attributes_of(held).items()
        elif node.kind is Kind.DICT and len(held) <= _MAX_SETTINGS_IN_A_DICT:
            items = {name: value for name, value in dict.items(held) if type(value) is bool}.items()
        elif index in plan.named_globals:
            items = {name: held.__globals__.get(name) for name in plan.named_globals[index]}.items()
        else:
            continue
        yield from [
            item for item in items if type(item[1]) in _SETTING_TYPES or type(type(item[1])) is EnumMeta
        ]
