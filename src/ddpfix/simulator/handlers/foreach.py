"""`torch._foreach_*`, whose lists may span devices as long as each row stays on one."""

from typing import Any

from ..machine import machine
from ..tags import first_gpu_and_others, place_of, tag, tensors_in
from . import rules
from .signature import Args, Func, Kwargs


class RowByRow:
    """A `_foreach_` operation. Row i is item i of each list: it is checked alone, and places result i."""

    def __init__(self, name: str) -> None:
        self.name = name.removeprefix("_foreach_")

    def __call__(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        gpu, others = first_gpu_and_others(tensors_in((*args, *kwargs.values())))
        if gpu is not None:
            machine.check_usable()
        if gpu is None or not others:
            return tag(func(*args, **kwargs), gpu)
        columns = [arg for arg in args if isinstance(arg, list | tuple)]
        # A tensor with dimensions holds one scalar for each row, and is read on the host.
        shared = [
            t for t in tensors_in(arg for arg in args if not isinstance(arg, list | tuple)) if not t.dim()
        ]
        rows = [tensors_in(row) + shared for row in zip(*columns, strict=False)]
        if self.name != "copy_":
            for row in rows:
                rules.check_mixed_operands(self.name, row, {})
        results = func(*args, **kwargs)
        if not self.name.endswith("_"):
            for result, row in zip(results, rows, strict=True):
                tag(result, next(filter(None, map(place_of, row)), None))
        return results
