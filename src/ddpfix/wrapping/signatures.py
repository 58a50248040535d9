"""Makes a function that has another's parameters, in its code object too, and passes its calls on.

`functools.wraps` satisfies `inspect.signature` only. Scripts also choose which keys of a batch to pass from
`getfullargspec(model.forward)` or `model.forward.__code__`, which would show `(*args, **kwargs)`.
"""

import functools
import inspect
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from ..torch_private.dynamo import skip_frames_of

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Target = Callable[[tuple[Any, ...], dict[str, Any]], Any]


def function_calling(target: Target) -> FunctionType:
    """It calls `target(args, kwargs)` with a value for each parameter that `copy_signature` gives it."""
    return _factory((lambda: None).__code__)(target)


def copy_signature(source: FunctionType, made: FunctionType) -> None:
    """Change a result of `function_calling` in place."""
    made.__code__ = _factory(source.__code__)(print).__code__
    made.__defaults__, made.__kwdefaults__ = source.__defaults__, source.__kwdefaults__
    made.__dict__ = {}
    functools.update_wrapper(made, source)


def without_defaults(function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """The same call without the arguments that have their default value. Other optional ones get their name.

    A default is no part of the batch, and a replica's copy of the function may have another.
    """
    code, defaults = function.__code__, function.__defaults__
    if keyword_defaults := function.__kwdefaults__:
        kwargs = {
            name: value
            for name, value in kwargs.items()
            if name not in keyword_defaults or value is not keyword_defaults[name]
        }
    if defaults and len(args) == code.co_argcount:
        first = max(len(args) - len(defaults), code.co_posonlyargcount, 1)
        named = {
            code.co_varnames[index]: args[index]
            for index in range(first, len(args))
            if args[index] is not defaults[index - len(args)]
        }
        args, kwargs = args[:first], named | kwargs
    return args, kwargs


@functools.lru_cache(1024)
def _factory(code: CodeType) -> Callable[[Target], FunctionType]:
    names = iter(code.co_varnames)
    positional = [next(names) for _ in range(code.co_argcount)]
    keywords = [next(names) for _ in range(code.co_kwonlyargcount)]
    more_positional = [f"*{next(names)}"] if code.co_flags & inspect.CO_VARARGS else []
    more_keywords = [f"**{next(names)}"] if code.co_flags & inspect.CO_VARKEYWORDS else []
    local_names = [name for name in names if name.isidentifier()]

    parameters = [*positional, *(more_positional or (["*"] if keywords else [])), *keywords, *more_keywords]
    if code.co_posonlyargcount:
        parameters.insert(code.co_posonlyargcount, "/")
    args = "".join(f"{name}, " for name in positional + more_positional)
    kwargs = ", ".join([f"{name!r}: {name}" for name in keywords] + more_keywords)
    name = code.co_name if code.co_name.isidentifier() else "method"
    source = (
        "def make(_ddpfix_target):\n"
        f" def {name}({', '.join(parameters)}):\n"
        f"  return _ddpfix_target(({args}), {{{kwargs}}})\n"
        f"  {' = '.join([*local_names, 'None'])}\n"  # never runs, and puts them in `co_varnames`
        f" return {name}"
    )
    made: dict[str, Any] = {}
    # Frames are told from the user's by their file and their globals.
    exec(compile(source, "<ddpfix generated>", "exec"), globals(), made)
    skip_frames_of(made["make"](print).__code__)  # see [Note: Frames under torch.compile]
    return made["make"]
