"""On the CPU, tells which tensors would have stayed there if the model were on a GPU."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..device_guard.guard import Mismatch, MismatchHandler, running_module
from ..device_guard.operands import bound_operands, operands_of, with_operands
from ..stack import CallStack

_CPU = torch.device("cpu")
_HOST, _GPU = "host", "gpu"
_EITHER = "either"  # it was sent to "cpu", as `"cuda" if available else "cpu"` does here


class EmulatedPlacement(TorchFunctionMode):
    """Tracks where each tensor would be on a machine with a GPU, and reports operations that mix devices.

    Whatever names a GPU gets the CPU, so that code written for GPUs runs on a laptop.
    """

    def __init__(self, model: nn.Module, on_mismatch: MismatchHandler) -> None:
        super().__init__()
        self._model, self._on_mismatch = model, on_mismatch
        self._sides: dict[int, str] = {}  # by the address of the storage, so that views follow

    def leave_on_host(self, held: Iterable[Any]) -> None:
        for tensor in held:
            self._mark(tensor, _HOST)

    def place(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._mark(tensor, _GPU)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name in ("cpu", "cuda"):
            if any(type(each) is int for each in args[1:]):
                self._report(torch.device("cuda", args[1]), is_named=True)
            return self._mark(args[0].to(_CPU, copy=True), _HOST if name == "cpu" else _GPU)
        side = None
        if kwargs.get("device") is not None:
            side, kwargs["device"] = self._side_named(kwargs["device"]), _CPU
        elif name == "to" and len(args) > 1 and type(args[1]) in (int, str, torch.device):
            side, args = self._side_named(args[1]), (args[0], _CPU, *args[2:])
        if name != "__get__":
            args, kwargs = with_operands(lambda each: each.cpu() if each.is_cuda else each, args, kwargs)
        operands = operands_of(args, kwargs)
        if name in ("to", "type_as") and len(operands) == 2:
            side = self._side(operands[1])
        elif name == "type":  # its argument may name the input's device
            side = _EITHER
        bound = bound_operands(name, args, operands, lambda each: self._side(each) == _HOST)
        if {_HOST, _GPU} <= set(map(self._side, bound)):
            self._report(_CPU)
        result = func(*args, **kwargs)
        if side is not None and operands and result is operands[0] and side != self._side(result):
            result = result.clone()
        if made := [each for each in operands_of([result], {}) if not _shares_storage(each, operands)]:
            side = side or self._side_of_result(name, bound or operands[:1])
            for tensor in made:
                self._mark(tensor, side)
        return result

    def _side_named(self, device: Any) -> str:
        if type(device) is int or (
            torch.device(device).type == "cuda" and torch.device(device).index is not None
        ):
            self._report(
                torch.device("cuda", device) if type(device) is int else torch.device(device), is_named=True
            )
        return _EITHER if device == "cpu" else _GPU

    def _side_of_result(self, name: str, operands: list[torch.Tensor]) -> str:
        if not operands:
            return _GPU if running_module(self._model, CallStack()) is None else _HOST
        sides = set(map(self._side, operands))
        return next(side for side in (_GPU, _EITHER, _HOST) if side in sides)

    def _report(self, device: torch.device, is_named: bool = False) -> None:
        cause = Mismatch.Cause.NAMED_GPU if is_named else Mismatch.Cause.OTHER_DEVICE
        mismatch = Mismatch(cause, device, is_on_device=lambda tensor: self._side(tensor) == _HOST)
        if running_module(self._model, mismatch.stack) is not None:
            self._on_mismatch(mismatch)

    def _side(self, tensor: torch.Tensor) -> str:
        address = _address(tensor)
        if address is not None and address not in self._sides and not tensor.untyped_storage().resizable():
            return _HOST  # from_numpy passes no mode
        return self._sides.get(address or 0, _GPU)

    def _mark(self, tensor: torch.Tensor, side: str) -> torch.Tensor:
        if address := _address(tensor):
            self._sides[address] = side
        return tensor


def _address(tensor: torch.Tensor) -> int | None:
    try:
        return tensor.untyped_storage().data_ptr()
    except (RuntimeError, NotImplementedError, ValueError):  # sparse, lazy and vmapped tensors have none
        return None


def _shares_storage(tensor: torch.Tensor, operands: list[torch.Tensor]) -> bool:
    return _address(tensor) in map(_address, operands)
