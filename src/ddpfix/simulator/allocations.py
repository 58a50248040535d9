"""Charges the tensors that never pass through a torch function to their GPU's budget."""

from typing import Any

import torch
from torch._C import DisableTorchFunction
from torch.utils._python_dispatch import TorchDispatchMode

from .gradients import place_of_edge
from .machine import machine
from .memory import Budget, budget_of
from .tags import storage_of, tensors_in


class Allocations(TorchDispatchMode):
    """Sees each kernel's results. It is on only where a budget is set, and it changes no tag."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with DisableTorchFunction():
            result = func(*args, **kwargs)
            operands = [storage_of(each) for each in tensors_in((*args, *kwargs.values()))]
            if (budget := _budget_for(func, args, operands, result)) is not None:
                for storage in map(storage_of, tensors_in((result,))):
                    # An operand that is returned may have been resized.
                    if budget_of(storage) is budget or not any(storage is each for each in operands):
                        budget.charge(storage)
        return result


def _budget_for(func: Any, args: Any, operands: list[Any], result: Any) -> Budget | None:
    """None on the CPU, and for a copy between devices, which is charged when it gets its tag."""
    if machine.thread.operation is not None:
        return machine.thread.operation[0].budget
    node = torch._C._current_autograd_node()
    if node is None or not machine.is_mode_on():
        return None
    if func is torch.ops.aten._to_copy.default and result.dtype == args[0].dtype:
        return None
    if operands:
        return next(filter(None, map(budget_of, operands)), None)
    gpu = place_of_edge(node)
    return None if gpu is None else gpu.budget
