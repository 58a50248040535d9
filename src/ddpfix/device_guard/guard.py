"""The mode that decides, from the devices of an operation's operands, which of them to move."""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..replicas.tensor_copies import TensorCopies
from ..reporting.locations import is_torch_or_stdlib
from ..stack import CallStack, Frame
from ..torch_private.dynamo import is_under_compile
from ..torch_private.frames import called_module
from ..torch_private.modules import PACK_SEQUENCE, version_of
from ..utils.devices import is_capturing
from ..utils.trees import map_tensors
from .operands import (
    UPDATE_STATISTICS,
    bound_operands,
    destination_of,
    lengths_of,
    operands_of,
    with_operands,
)
from .recomputation import hold_during_recomputation
from .suspension import suspended_in

_CPU = torch.device("cpu")
_SAME_ON_EVERY_DEVICE = frozenset({"dtype", "ndim", "requires_grad", "shape"})
_NEED_THE_CPU = frozenset({"__array__", "numpy"})


@dataclass(frozen=True)
class Mismatch:
    """An operation that would fail, or would use the wrong weights, on the call's device."""

    class Cause(enum.Enum):
        """What is wrong with the operation."""

        OTHER_DEVICE = enum.auto()  # an operand is on another device
        NAMED_GPU = enum.auto()  # the code names another GPU
        NEEDS_CPU = enum.auto()  # an operand is on the call's GPU, and has to be on the CPU
        ORIGINAL_WEIGHT = enum.auto()  # in a replica, an operand is one of the model's own tensors

    cause: Cause
    device: torch.device  # where the operand is, or the GPU that was named
    stack: CallStack = field(default_factory=CallStack)
    is_on_device: Callable[[torch.Tensor], bool] | None = None  # for devices that are only emulated

    def is_stray(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor is where the operand is, and that is the fault."""
        if self.cause is not Mismatch.Cause.OTHER_DEVICE:
            return False
        return self.is_on_device(tensor) if self.is_on_device else tensor.device == self.device


_Cause = Mismatch.Cause
# It reports a mismatch, and answers whether the guard may repair it.
MismatchHandler = Callable[[Mismatch], bool]


class DeviceGuard(TorchFunctionMode):
    """Brings the operands of each operation to the device of one call.

    It changes only operations that would otherwise raise or reach the original's weights, and only when
    its handler agrees. An in-place write always ends up in the tensor that the user holds.
    """

    def __init__(
        self,
        device: torch.device,
        copies: TensorCopies,
        on_mismatch: MismatchHandler,
        substitutes: Mapping[int, Any],
        *,
        owns_one_gpu: bool,
    ) -> None:
        super().__init__()
        self._device, self._copies, self._on_mismatch = device, copies, on_mismatch
        self._substitutes = substitutes  # a replica's tensors, by the id of the model's
        self._owns_one_gpu = owns_one_gpu  # else the script may name another GPU on purpose
        self._has_written_off_device = self._has_asked_for_the_cpu = False

    def run(self, function: Callable[[], Any], unguarded: Sequence[nn.Module] = ()) -> Any:
        with self, suspended_in(unguarded, [self], self._device):
            result = function()
        # An accumulator that forward made without a device stays on the CPU, and may be what it returns.
        if self._has_written_off_device and not self._has_asked_for_the_cpu:
            return map_tensors(lambda tensor: tensor.to(self._device), result)
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_under_compile():  # a graph break at each operation would undo the compiler's work
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name == "__get__" and getattr(func.__self__, "__name__", "") in _SAME_ON_EVERY_DEVICE:
            return func(*args, **kwargs)
        operands = operands_of(args, kwargs)
        if self._substitutes and any(id(each) in self._substitutes for each in operands):
            args, kwargs = with_operands(self._substitute, args, kwargs)
            operands = operands_of(args, kwargs)
        if self._owns_one_gpu and (name in ("to", "cuda") or "device" in kwargs):
            args, kwargs = self._with_own_gpu(name, args, kwargs)
        self._has_asked_for_the_cpu |= name == "cpu"
        if len(operands) > 1:
            first = operands[0].device
            if any(each.device != first for each in operands[1:]) or name == PACK_SEQUENCE:
                return self._across_devices(func, name, args, kwargs, operands)
        elif name in _NEED_THE_CPU and args[0].is_cuda and self._may_move(args[0]):
            args = (args[0].cpu(), *args[1:])
        return func(*args, **kwargs)

    def _may_repair(self, cause: Mismatch.Cause, device: torch.device) -> bool:
        mismatch = Mismatch(cause, device)
        if not self._on_mismatch(mismatch):
            return False
        hold_during_recomputation(self, mismatch.stack)
        return True

    def _may_move(self, tensor: torch.Tensor) -> bool:
        if is_capturing():  # a copy would wait for the GPU, and a replay would not repeat it
            return False
        is_here = tensor.device == self._device
        return self._may_repair(_Cause.NEEDS_CPU if is_here else _Cause.OTHER_DEVICE, tensor.device)

    def _substitute(self, tensor: torch.Tensor) -> torch.Tensor:
        copy = self._substitutes.get(id(tensor), tensor)
        is_original = copy is not tensor
        return copy if is_original and self._may_repair(_Cause.ORIGINAL_WEIGHT, tensor.device) else tensor

    def _with_own_gpu(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._is_hard_coded(kwargs.get("device")):
            return args, {**kwargs, "device": self._device}
        if name in ("to", "cuda") and len(args) > 1 and self._is_hard_coded(args[1]):
            return (args[0], self._device, *args[2:]), kwargs
        return args, kwargs

    def _is_hard_coded(self, named: Any) -> bool:
        if type(named) not in (int, str, torch.device) or named == self._device:
            return False
        device = torch.device("cuda", named) if type(named) is int else torch.device(named)
        is_another = device.type == "cuda" and device.index not in (None, self._device.index)
        return is_another and self._may_repair(_Cause.NAMED_GPU, device)

    def _across_devices(
        self, func: Any, name: str, args: Any, kwargs: Any, operands: list[torch.Tensor]
    ) -> Any:
        bound = bound_operands(name, args, operands, lambda tensor: tensor.device == _CPU)
        moved: dict[int, torch.Tensor] = {}
        strays = []
        if len({each.device for each in bound}) > 1:
            written = destination_of(name, args, kwargs)
            # An in-place write has to reach the tensor that the user holds, so the others go to it.
            target = self._device if written is None else written.device
            culprit = next(each for each in bound if each.device != self._device)
            if culprit.device.type in ("cpu", "cuda") and self._may_move(culprit):
                strays = [each for each in bound if each.device != target]
                moved = {id(each): self._copies.copy(each, target) for each in strays}
                self._has_written_off_device |= target != self._device
        lengths = lengths_of(name, args)
        if lengths is not None and lengths.is_cuda and self._may_move(lengths):
            moved[id(lengths)] = lengths.cpu()
        versions = [version_of(moved[id(each)]) for each in strays]
        args, kwargs = with_operands(lambda tensor: moved.get(id(tensor), tensor), args, kwargs)
        result = func(*args, **kwargs)
        for stray, version in zip(strays, versions, strict=True):
            is_statistic = name in UPDATE_STATISTICS and not stray.requires_grad
            if is_statistic or version_of(moved[id(stray)]) != version:
                stray.detach().copy_(moved[id(stray)].detach())
        return result


def running_module(root: nn.Module | None, stack: CallStack, start: Frame | None = None) -> str | None:
    """The path of the innermost module of `root` that is running under a guard. None outside the model.

    The frames that `start` has called are left out.
    """
    frames = stack.inside(DeviceGuard.run.__code__)
    if root is None or frames is None:
        return None
    if start is not None:
        frames = frames[frames.index(start) :] if start in frames else []
    paths = {id(module): path for path, module in root.named_modules()}
    torch_layer = None  # named only if none of the user's own modules is running
    for frame in frames:
        if not is_torch_or_stdlib(frame.code.co_filename):
            if (path := paths.get(id(frame.first_argument()))) is not None:
                return path
        elif torch_layer is None:
            torch_layer = paths.get(id(called_module(frame)))
    return torch_layer
