"""The kinds of object that can hold a reference to a part of the model, and who wrote them."""

import enum
import functools
import re
import sys
import weakref
from collections import deque
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from ..integrations import INTEGRATIONS
from ..reporting.locations import is_torch_or_stdlib
from ..torch_private.operators import COMPILER_PACKAGE, OPERATORS_MODULE
from ..utils.random_state import is_generator_class
from ..utils.trees import ATOMS, HEAP_TYPE, is_plain_class
from .ownership import file_of, is_users_file

GPU_NAME = re.compile(r"cuda:\d+")
PLAIN_VALUES = ATOMS - {torch.device, str}
# Objects from these modules may hold the model, but forward does not compute through them, and
# copying a trainer or an optimizer would do harm.
_IGNORED_MODULES = (
    "ddpfix.",
    COMPILER_PACKAGE,
    OPERATORS_MODULE,
    "torch.distributed",
    "torch.optim",
    "torch.utils.data",
    "torch.utils.tensorboard",
    *(prefix for integration in INTEGRATIONS for prefix in integration.shared_modules),
)
_STANDARD_MIXINS = ("abc", "collections.abc", "contextlib", "typing")
_STANDARD_RECORDS = (
    "argparse.Namespace",
    "collections.UserDict",
    "collections.UserList",
    "types.SimpleNamespace",
)


class Kind(enum.Enum):
    """How an object can hold other objects, which decides how it is inspected and how it is copied.

    TENSOR and DEVICE hold nothing. They have a kind because a replica may need them on its own GPU.
    """

    MODULE = enum.auto()
    OBJECT = enum.auto()
    CLASS = enum.auto()
    DICT = enum.auto()
    LIST = enum.auto()
    SET = enum.auto()
    TUPLE = enum.auto()
    FUNCTION = enum.auto()
    CELL = enum.auto()
    METHOD = enum.auto()
    PARTIAL = enum.auto()
    DESCRIPTOR = enum.auto()
    WEAK = enum.auto()
    TENSOR = enum.auto()
    DEVICE = enum.auto()
    ARRAY = enum.auto()
    GENERATOR = enum.auto()  # of random numbers


_BY_BASE: tuple[tuple[type | tuple[type, ...], Kind | None], ...] = (
    (torch.Tensor, Kind.TENSOR),
    (torch.jit.ScriptModule, None),
    (nn.Module, Kind.MODULE),
    (dict, Kind.DICT),
    ((list, deque), Kind.LIST),
    (set, Kind.SET),
    ((tuple, frozenset), Kind.TUPLE),
    (FunctionType, Kind.FUNCTION),
    (CellType, Kind.CELL),
    ((MethodType, BuiltinMethodType), Kind.METHOD),
    (functools.partial, Kind.PARTIAL),
    ((property, staticmethod, classmethod), Kind.DESCRIPTOR),
    ((weakref.ref, *weakref.ProxyTypes), Kind.WEAK),
    (type, Kind.CLASS),
    ((ModuleType, enum.Enum), None),
)
# Weak, since a class can hold a model through its methods' closures.
_known: weakref.WeakKeyDictionary[type, Kind | None] = weakref.WeakKeyDictionary()


def kind_of(value: Any) -> Kind | None:
    """The kind of a value, or None if it holds nothing that a replica needs its own copy of."""
    kind = type(value)
    if kind in PLAIN_VALUES:
        return None
    if kind is str:
        return Kind.DEVICE if value.startswith("cuda:") and GPU_NAME.fullmatch(value) else None
    if kind is torch.device:
        return Kind.DEVICE if value.type == "cuda" else None
    try:
        found = _known[kind]
    except KeyError:
        found = _known[kind] = _classify(kind)
    if found is Kind.CLASS and is_library_class(value):
        return None
    if found is Kind.METHOD and isinstance(value.__self__, ModuleType | type | None):
        return None
    if found is Kind.FUNCTION and str(value.__globals__.get("__name__")).startswith("ddpfix."):
        return None
    return found


def _classify(kind: type) -> Kind | None:
    for bases, found in _BY_BASE:
        if issubclass(kind, bases):
            return found
    if is_generator_class(kind):
        return Kind.GENERATOR
    for base in kind.__mro__[:-1]:
        home = str(base.__module__)
        if (home, base.__name__) == ("numpy", "ndarray"):
            return Kind.ARRAY
        if f"{home}.{base.__name__}" in _STANDARD_RECORDS:
            return Kind.OBJECT
        is_standard = home.partition(".")[0] in sys.stdlib_module_names and is_torch_or_stdlib_class(base)
        if home.startswith(_IGNORED_MODULES) or (is_standard and home not in _STANDARD_MIXINS):
            return None
    return Kind.OBJECT if is_plain_class(kind) else None


def is_torch_or_stdlib_class(kind: type) -> bool:
    """Whether the class is torch's, Python's or ours."""
    is_built_in = kind.__module__ != "builtins" and kind.__module__ in sys.builtin_module_names
    return not kind.__flags__ & HEAP_TYPE or is_built_in or is_torch_or_stdlib(file_of(kind))


def is_library_class(kind: type) -> bool:
    return is_torch_or_stdlib_class(kind) or not is_users_file(file_of(kind))


def is_users(function: FunctionType) -> bool:
    """Whether the function is from the user's own files, and not from Python or an installed package."""
    return is_users_file(function.__code__.co_filename)
