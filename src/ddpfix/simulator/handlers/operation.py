"""An ordinary operation: check the operands, run it as a GPU would, tag the results."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import asserts, rounding
from ..machine import CPU, Gpu, machine
from ..stand_ins.generators import draws_random_numbers, run_with_generator_of
from ..tags import first_gpu_and_others, place_of, tag, tensors_in
from . import autocast, rules
from .moves import move
from .signature import Args, Func, Kwargs


class Operation:
    """The default handler, and the base of most others.

    Operands must be on one device, apart from what `rules` allows. Results get that device's tag, and an
    operand that is elsewhere never does, even through a view.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_random = draws_random_numbers(name)

    def __call__(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        if kwargs and kwargs.get("device") is not None:
            return self.run_on_named_device(func, args, kwargs)
        gpu, others = first_gpu_and_others(tensors_in((*args, *kwargs.values()) if kwargs else args))
        if gpu is None or not others:
            return self.run(gpu, func, args, kwargs)
        if rules.follows_first_argument(self.name) and args and isinstance(args[0], Tensor):
            return self.run(place_of(args[0]), func, args, kwargs, others)
        if any(other.is_meta for other in others):
            return func(*args, **kwargs)
        rules.check_mixed_operands(self.name, args, kwargs)
        # A CPU scalar gets its gradient on the CPU, in a storage that no GPU tensor shares.
        args = [move(arg, gpu) if _is_trained_cpu_scalar(arg) else arg for arg in args]
        return self.run(gpu, func, args, kwargs, others)

    def run_on_named_device(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        gpu = machine.place_named(kwargs["device"])
        return self.run(gpu, func, args, kwargs if gpu is None else {**kwargs, "device": CPU})

    def run(
        self, gpu: Gpu | None, func: Func, args: Args, kwargs: Kwargs, others: Sequence[Tensor] = ()
    ) -> Any:
        """Run on `gpu`, or on the CPU. `others` are the operands that rightly stay elsewhere."""
        if self.is_random:
            func = run_with_generator_of(gpu, func)
        if gpu is None:
            return func(*args, **kwargs)
        if machine.failure is not None:
            machine.check_usable()
        thread = machine.thread
        outer, thread.operation = thread.operation, (gpu, others)
        try:
            if torch._C._is_any_autocast_enabled():
                result = autocast.run(self.name, gpu, func, args, kwargs)
            else:
                result = func(*args, **kwargs)
        except (IndexError, RuntimeError) as error:
            if asserts.is_device_side(self.name, args, error):
                asserts.trigger(error)
            raise
        finally:
            thread.operation = outer
        if machine.rounds_by_batch:
            rounding.perturb(self.name, result)
        return tag(result, gpu, except_aliases_of=others)


def _is_trained_cpu_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and value.dim() == 0 and place_of(value) is None
