"""Kernels that take integers on CUDA and not on the CPU."""

from typing import Any

from ..tags import place_of, tag
from .operation import Operation
from .signature import Args, Func, Kwargs, OpHandler


class Histogram(Operation):
    """`histc`. Integers on a GPU are counted as doubles, and the counts get the input's dtype."""

    def __call__(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        gpu = place_of(args[0]) if args else None
        if gpu is None or args[0].is_floating_point():
            return super().__call__(func, args, kwargs)
        return tag(func(args[0].double(), *args[1:], **kwargs).to(args[0].dtype), gpu)


HANDLERS: dict[str, OpHandler] = {"histc": Histogram("histc")}
