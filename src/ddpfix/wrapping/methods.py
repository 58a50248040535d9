"""The model's own methods that can run its layers without going through `forward`."""

from collections.abc import Iterator
from inspect import isasyncgenfunction, iscoroutinefunction, isgeneratorfunction
from types import FunctionType

from torch import nn

from ..inspection.bytecode import names_in
from ..torch_private.modules import buffers_of, children_of, parameters_of

_MODULE_API = frozenset(dir(nn.Module))


def computing_methods(model: nn.Module, plain: type) -> Iterator[str]:
    members = {name: member for owner in reversed(plain.__mro__) for name, member in vars(owner).items()}
    mentions = {
        name: _names_behind_decorators(member)
        for name, member in members.items()
        if type(member) is FunctionType and name not in _MODULE_API
    }
    computing = {"forward", *children_of(model), *parameters_of(model), *buffers_of(model)}
    while found := {name for name, names in mentions.items() if not computing.isdisjoint(names)} - computing:
        computing |= found
    for name in mentions:
        if (
            (name in computing or name == "generate")
            and not name.startswith("_")
            and not _is_deferred(members[name])
        ):
            yield name
    if members["forward"] is nn.Module.forward and members["__call__"] is not nn.Module.__call__:
        yield "__call__"


def _is_deferred(function: FunctionType) -> bool:
    return isgeneratorfunction(function) or iscoroutinefunction(function) or isasyncgenfunction(function)


def _names_behind_decorators(function: FunctionType) -> frozenset[str]:
    while type(getattr(function, "__wrapped__", None)) is FunctionType:
        function = function.__wrapped__  # type: ignore[attr-defined]
    return names_in(function.__code__)
