"""Keeps `torch.compile` from compiling ddpfix's functions as frames of their own.

[Note: Frames under torch.compile]

After a graph break, dynamo compiles each function that is called as a new frame, and gives up on a function
after eight versions. ddpfix's functions serve every layer and every model: a mode sees each operation, and
all prepared models share one route to forward. They would reach that limit where the user's code does not.

So dynamo skips all of them, and starts again at the user's forward. It can still inline them into a function
of the user's. In a skipped frame `torch.compiler.is_compiling()` is false, so ask `is_under_compile()`.
"""

import functools
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType

from ..inspection.bytecode import nested
from ..inspection.reach import layers_of
from ..torch_private.dynamo import skip_frames_of


@functools.cache
def skip_own_frames() -> None:
    """Call it before the first model is wrapped. All that a call runs has been imported by then."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("ddpfix.")]
    for function in {function for module in modules for function in _functions_in(module)}:
        if str(function.__globals__.get("__name__")).startswith("ddpfix."):
            for code in nested(function.__code__):
                skip_frames_of(code)


def _functions_in(module: ModuleType) -> Iterator[FunctionType]:
    for value in list(vars(module).values()):
        is_own_class = issubclass(type(value), type) and value.__module__ == module.__name__
        for member in vars(value).values() if is_own_class else [value]:
            yield from layers_of(member)
