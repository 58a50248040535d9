"""Subclasses that pass for their base, and that an existing instance can be switched to.

[Note: Hidden subclasses]
To change what one instance does and leave its class alone, the instance gets a subclass of that class. Its
own code then sees the subclass in `type(self)`, so two things make the subclass act as the plain class:

- Its metaclass passes whatever is done to it on to the plain class.
- It defines nothing itself, and comes after the plain class in its own method resolution order. The
  overrides are in a mixin, which comes before both. `super(type(self), self)` thus starts where
  `super(Net, self)` does.

      (an empty class, overrides, Net, hidden subclass, *the bases of Net)

`is` cannot be overridden. `__mro__` stays true, since torch.compile's guards index it, and so does `__dict__`
while torch.compile reads it. `inspection/identity.py` finds the methods that could notice.
"""

import abc
import copy
import copyreg
import ctypes
import functools
import inspect
import weakref
from collections.abc import Mapping
from typing import Any, TypeVar

from ..torch_private.modules import is_dynamo_asking

Instance = TypeVar("Instance")
Namespace = Mapping[str, Any]

set_class = object.__dict__["__class__"].__set__

# By the id of the plain class, which the value keeps alive.
_WITHOUT_FINALIZER: "weakref.WeakValueDictionary[int, type]" = weakref.WeakValueDictionary()


class _NoRegistration:
    """Follows a hidden subclass in its resolution order, so that no `__init_subclass__` hears of it."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        pass


class HiddenClass(type):
    """The metaclass of hidden subclasses. See [Note: Hidden subclasses].

    Access to ordinary attributes uses no global name: see `exiting.py`.
    """

    def __new__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any], **kwargs: Any) -> Any:
        """A class that is derived from a hidden subclass is derived from the plain class instead."""
        return type(name, tuple(map(plain_of, bases)), namespace, **kwargs)

    def mro(cls) -> list[type]:
        plain = type.__dict__["__base__"].__get__(cls)
        mixins = type.__dict__["__dict__"].__get__(cls)["_ddpfix_mixins"]
        # torch.compile looks in the class's own `__dict__` for what it found in the first of these.
        order = [mixins[None]]
        for owner in plain.__mro__:
            order += [mixins[owner], owner] if owner in mixins else [owner]
            order += [cls, _NoRegistration] if owner is plain else []
        return order

    def __getattribute__(cls, name: str) -> Any:
        if name == "__mro__" or (name == "__dict__" and is_dynamo_asking()):
            return type.__getattribute__(cls, name)
        plain = type.__getattribute__(cls, "__base__")
        if name == "__subclasses__":  # without this one, or a walk over all subclasses would never end
            return lambda: [each for each in plain.__subclasses__() if not isinstance(each, HiddenClass)]
        if name == "__signature__":  # `inspect` would read that of `__call__` below
            return inspect.signature(plain)
        return getattr(plain, name)

    def __setattr__(cls, name: str, value: Any) -> None:
        setattr(type.__getattribute__(cls, "__base__"), name, value)

    def __delattr__(cls, name: str) -> None:
        delattr(type.__getattribute__(cls, "__base__"), name)

    def __hash__(cls) -> int:
        return hash(type.__getattribute__(cls, "__base__"))

    def __eq__(cls, other: object) -> bool:
        return other is cls or other == type.__getattribute__(cls, "__base__")

    def __dir__(cls) -> list[str]:
        return dir(plain_of(cls))

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        return plain_of(cls)(*args, **kwargs)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, type.__getattribute__(cls, "__base__"))

    def __subclasscheck__(cls, subclass: type) -> bool:
        # Not `issubclass`: an abstract base class asks each of its subclasses, and this is one.
        return type.__subclasscheck__(type.__getattribute__(cls, "__base__"), subclass)


def plain_of(kind: type) -> type:
    """The class that `kind` passes for."""
    return type.__getattribute__(kind, "__base__") if isinstance(kind, HiddenClass) else kind


def class_member(kind: type, name: str) -> Any:
    """What a class or one of its bases holds under the name, with no descriptor applied."""
    for owner in kind.__mro__:
        if name in owner.__dict__:
            return owner.__dict__[name]
    raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")


def bound_member(instance: object, name: str, kind: type | None = None) -> Any:
    """The method that the instance has from `kind`, or from its class, whatever its `__dict__` holds."""
    kind = type(instance) if kind is None else kind
    member = class_member(kind, name)
    return member.__get__(instance, kind) if hasattr(type(member), "__get__") else member


def override_of(kind: type, name: str) -> Any:
    """What a hidden subclass was given under the name. None for another name, or another class."""
    return (
        vars(type.__getattribute__(kind, "__mro__")[1]).get(name) if isinstance(kind, HiddenClass) else None
    )


def hidden_subclass(plain: type, overrides: Mapping[type, Namespace]) -> type:
    """`overrides` maps `plain`, or a base of it, to the members that are found before that class's own."""
    names = {"__module__": plain.__module__, "__qualname__": plain.__qualname__, "__doc__": plain.__doc__}
    first = {"__class__": property(lambda self: plain, set_class), **overrides.get(plain, {})}
    mixins = {
        owner: _new_class(type, (owner or plain).__name__, object, {**names, **members})
        for owner, members in [(None, {}), *{**overrides, plain: first}.items()]
    }
    return _new_class(_metaclass_for(type(plain)), plain.__name__, plain, {**names, "_ddpfix_mixins": mixins})


def without_finalizer(instance: Instance) -> Instance:
    """Keep `__del__` from running for a shallow copy: it would close files, or remove hooks, of the original.

    CPython finalizes an object only once, so this does it now, under a class whose `__del__` does nothing.
    """
    kind = type(instance)
    if hasattr(kind, "__del__"):
        plain = plain_of(kind)
        if (silent := _WITHOUT_FINALIZER.get(id(plain))) is None:
            silent = hidden_subclass(plain, {plain: {"__del__": lambda self: None}})
            _WITHOUT_FINALIZER[id(plain)] = silent
        set_class(instance, silent)
        ctypes.pythonapi.PyObject_CallFinalizer(ctypes.py_object(instance))
        set_class(instance, kind)
    return instance


def _new_class(metaclass: type[type], name: str, base: type, namespace: Namespace) -> type:
    """It has the memory layout of `base`, and no code of the user's metaclass has run for it."""
    kind = type.__new__(metaclass, name, (base,), {**namespace, "__slots__": ()})
    type.__delattr__(kind, "__slots__")
    return kind


@functools.cache
def _metaclass_for(plain_metaclass: type) -> type[type]:
    # With ABCMeta, `class Derived(type(model), ABC)` has no metaclass conflict.
    base = abc.ABCMeta if plain_metaclass is type else plain_metaclass
    metaclass = type(plain_metaclass.__name__, (HiddenClass, base), {})
    copyreg.pickle(metaclass, lambda kind: (copy.copy, (plain_of(kind),)))  # a class is its own copy
    return metaclass
