"""The shape of a handler."""

from collections.abc import Callable, Sequence
from typing import Any

Func = Callable[..., Any]  # the torch function that was called
Args = Sequence[Any]
Kwargs = dict[str, Any]
OpHandler = Callable[[Func, Args, Kwargs], Any]


def pass_through(func: Func, args: Args, kwargs: Kwargs) -> Any:
    return func(*args, **kwargs)


def argument(args: Args, kwargs: Kwargs, position: int, name: str) -> Any:
    return args[position] if position < len(args) else kwargs.get(name)
