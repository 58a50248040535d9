"""Kernels that take integers on CUDA and not on the CPU."""

from typing import Any

from ..tags import place_of, tag
from .operation import Operation
from .signature import Args, Handler, Kwargs


class Histogram(Operation):
    def __call__(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        gpu = place_of(args[0]) if args else None
        if gpu is None or args[0].is_floating_point():
            return super().__call__(func, args, kwargs)
        return tag(func(args[0].double(), *args[1:], **kwargs).to(args[0].dtype), gpu)


HANDLERS: dict[str, Handler] = {"histc": Histogram("histc")}
