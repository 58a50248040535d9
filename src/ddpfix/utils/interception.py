"""Lets one thread handle the calls to some functions of modules or classes, and leaves the others alone."""

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

# Given the module, the function's name, and the arguments, it returns the call's result.
CallHandler = Callable[[ModuleType, str, tuple[Any, ...], dict[str, Any]], Any]

_thread = threading.local()
_lock = threading.Lock()
_users: Counter[tuple[ModuleType, str]] = Counter()
_originals: dict[tuple[ModuleType, str], Callable[..., Any]] = {}
_inherited: set[tuple[ModuleType, str]] = set()  # methods that a class has from its base


@contextlib.contextmanager
def intercepting(functions: Sequence[tuple[ModuleType, str]], handler: CallHandler) -> Iterator[None]:
    """The modules hold wrappers while any thread is in such a block, and their own functions after."""
    with _lock:
        for place in functions:
            _users[place] += 1
            if _users[place] == 1:
                _originals[place] = getattr(*place)
                if place[1] not in vars(place[0]):
                    _inherited.add(place)
                wrapper = functools.partial(_call, place, _originals[place])
                setattr(*place, _as_method(wrapper) if isinstance(place[0], type) else wrapper)
    outer, _thread.handling = getattr(_thread, "handling", None), (frozenset(functions), handler)
    try:
        yield
    finally:
        _thread.handling = outer
        with _lock:
            for place in functions:
                _users[place] -= 1
                if not _users[place]:
                    setattr(*place, _originals.pop(place))
                    if place in _inherited:
                        _inherited.remove(place)
                        delattr(*place)


def original(module: ModuleType, name: str) -> Any:
    """The module's own function, whether or not it is intercepted now."""
    with _lock:
        return _originals.get((module, name)) or getattr(module, name)


def _as_method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(*args, **kwargs)


def _call(place: tuple[ModuleType, str], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    places, handler = getattr(_thread, "handling", None) or ((), None)
    return handler(*place, args, kwargs) if handler and place in places else function(*args, **kwargs)
