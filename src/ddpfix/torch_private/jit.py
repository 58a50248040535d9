"""TorchScript's table of the functions that it knows as operators."""

import contextlib
from collections.abc import Iterable, Iterator

import torch


@contextlib.contextmanager
def scripted_as(pairs: Iterable[tuple[object, object]]) -> Iterator[None]:
    """Each pair is a wrapper and a function of torch's. TorchScript takes the first for the second."""
    get_table = getattr(getattr(torch.jit, "_builtins", None), "_get_builtin_table", dict)
    table: dict[int, str] = get_table()
    added = {id(wrapper): table[id(function)] for wrapper, function in pairs if id(function) in table}
    table.update(added)
    try:
        yield
    finally:
        for key in added:
            del table[key]
