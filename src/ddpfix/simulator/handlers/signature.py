"""The shape of a handler."""

from collections.abc import Callable, Sequence
from typing import Any

Args = Sequence[Any]
Kwargs = dict[str, Any]
Handler = Callable[[Any, Args, Kwargs], Any]


def pass_through(func: Any, args: Args, kwargs: Kwargs) -> Any:
    return func(*args, **kwargs)


def argument(args: Args, kwargs: Kwargs, position: int, name: str) -> Any:
    return args[position] if position < len(args) else kwargs.get(name)
