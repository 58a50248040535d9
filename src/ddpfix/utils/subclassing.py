"""Subclasses that pass for their base, and that an existing instance can be switched to."""

from typing import Any

from .trees import HEAP_TYPE

set_class = object.__dict__["__class__"].__set__


def hidden_subclass(plain: type, bases: tuple[type, ...], namespace: dict[str, Any]) -> type:
    """A subclass of `bases` with `plain`'s name, hidden from registries that `__init_subclass__` keeps."""
    identity = {
        "__module__": plain.__module__,
        "__qualname__": plain.__qualname__,
        "__doc__": plain.__doc__,
        # `super(self.__class__, self)` and tables keyed by class expect the plain one.
        "__class__": property(lambda self: plain, set_class),
    }
    return type.__new__(type(bases[0]), plain.__name__, (_silencer(plain), *bases), {**identity, **namespace})


def _silencer(plain: Any) -> type:
    # Python switches an instance's class only where both got their `__dict__` on top of the same base.
    base = plain
    while base.__dictoffset__ and base.__base__ is not None and base.__flags__ & HEAP_TYPE:
        base = base.__base__
    namespace = {
        "__init_subclass__": lambda cls, **kwargs: None,
        "__orig_bases__": (),
    }  # the last for Generic
    silencer = type(base)("Silencer", (base,), namespace)
    del silencer.__orig_bases__
    return silencer
