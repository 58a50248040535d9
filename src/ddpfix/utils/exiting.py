"""Tells when the interpreter is shutting down.

If something still refers to `__main__` at exit, as dill does, Python sets the globals of every module to None
before it frees the script's objects. What a `__del__` or a weak reference's callback then calls can use no
global name, not even `is_exiting`: it has to hold this function in a closure or an attribute.
"""

import sys
from collections.abc import Callable

import torch


def is_exiting(
    _is_traced: Callable[[], bool] = torch.compiler.is_dynamo_compiling,
    _is_finalizing: Callable[[], bool] = sys.is_finalizing,
) -> bool:
    """False while `atexit` functions run, and true after them."""
    return not _is_traced() and _is_finalizing()  # torch.compile cannot trace the second
