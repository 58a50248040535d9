"""The model's own methods that can run its layers without going through `forward`."""

from collections.abc import Iterator
from inspect import isasyncgenfunction, iscoroutinefunction, isgeneratorfunction
from types import FunctionType

from torch import nn

from ..inspection.bytecode import names_in
from ..torch_private.modules import buffers_of, children_of, parameters_of

_MODULE_API = frozenset(dir(nn.Module))


def computing_methods(model: nn.Module, plain: type) -> Iterator[str]:
    parts = {"forward", *children_of(model), *parameters_of(model), *buffers_of(model)}
    seen = set(_MODULE_API)
    for owner in plain.__mro__:
        for name, member in vars(owner).items():
            if name in seen:
                continue
            seen.add(name)
            if name.startswith("_") or type(member) is not FunctionType or _is_deferred(member):
                continue
            if name == "generate" or not parts.isdisjoint(_names_behind_decorators(member)):
                yield name


def _is_deferred(function: FunctionType) -> bool:
    return isgeneratorfunction(function) or iscoroutinefunction(function) or isasyncgenfunction(function)


def _names_behind_decorators(function: FunctionType) -> frozenset[str]:
    while type(getattr(function, "__wrapped__", None)) is FunctionType:
        function = function.__wrapped__  # type: ignore[attr-defined]
    return names_in(function.__code__)
