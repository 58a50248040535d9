"""Overrides methods and attributes of one object, and leaves its class alone."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any


class MethodOverride:
    """An instance attribute that calls `around(owner, original, ...)` in the place of a method.

    It holds its owner weakly, so that deleting a Trainer still frees its optimizer at once.
    """

    def __init__(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        self._owner, self._name, self._around = weakref.ref(owner), name, around
        self._previous = vars(owner).get(name)  # the script's own instance attribute
        vars(owner)[name] = self

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        owner = self._owner()
        return self._previous or getattr(type(owner), self._name).__get__(owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(self._owner(), self.__wrapped__, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the owner gets the plain method, and is adapted when it wraps its own model."""
        owner = self._owner()
        if self._previous is not None:
            return functools.partial, (self._previous,)
        return functools.partial, (getattr(type(owner), self._name), owner)

    def is_in_place(self) -> bool:
        """False once the script has assigned a function of its own."""
        owner = self._owner()
        return owner is not None and vars(owner).get(self._name) is self

    def remove(self) -> None:
        owner = self._owner()
        if self.is_in_place():
            del vars(owner)[self._name]
            if self._previous is not None:
                vars(owner)[self._name] = self._previous


@contextlib.contextmanager
def overridden(owner: object, **values: object) -> Iterator[None]:
    """Sets attributes for the length of a block."""
    before = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)
