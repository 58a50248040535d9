"""The mode that decides, from the devices of an operation's operands, which of them to move."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..replicas.tensor_copies import TensorCopies
from ..torch_private.modules import version_of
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

# Told what was astray (a tensor, or a hard-coded device) and where. It answers whether to repair it.
Witness = Callable[[Any, torch.device], bool]


class DeviceGuard(TorchFunctionMode):
    def __init__(
        self,
        device: torch.device,
        copies: TensorCopies,
        witness: Witness,
        substitutes: Mapping[int, Any] | None = None,
        *,
        owns_one_gpu: bool,
    ) -> None:
        super().__init__()
        self._device, self._copies, self._witness = device, copies, witness
        self._substitutes = substitutes or {}
        self._owns_one_gpu = owns_one_gpu  # else the script may name another one on purpose
        self._has_spilled = self._has_asked_for_the_cpu = False

    def run(
        self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], quiet: Sequence[nn.Module] = ()
    ) -> Any:
        with self, suspended_in(quiet, [self], self._device):
            result = function(*args, **kwargs)
        if (
            self._has_spilled and not self._has_asked_for_the_cpu
        ):  # an accumulator that was made without a device, and then returned
            return map_tensors(lambda tensor: tensor.to(self._device), result)
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():  # a graph break at each operation would undo the compiler's work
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
            if any(each.device != first for each in operands[1:]) or name == "_pack_padded_sequence":
                return self._across_devices(func, name, args, kwargs, operands)
        elif name in _NEED_THE_CPU and args[0].is_cuda and self._repairs(args[0], args[0].device):
            args = (args[0].cpu(), *args[1:])
        return func(*args, **kwargs)

    def _repairs(self, stray: Any, device: torch.device) -> bool:
        if not self._witness(stray, device):
            return False
        hold_during_recomputation(self)
        return True

    def _substitute(self, tensor: torch.Tensor) -> torch.Tensor:
        copy = self._substitutes.get(id(tensor), tensor)
        return copy if copy is not tensor and self._repairs(tensor, tensor.device) else tensor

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
        return is_another and self._repairs(device, device)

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
            if culprit.device.type in ("cpu", "cuda") and self._repairs(culprit, culprit.device):
                strays = [each for each in bound if each.device != target]
                moved = {id(each): self._copies.copy(each, target) for each in strays}
                self._has_spilled |= target != self._device
        lengths = lengths_of(name, args)
        if lengths is not None and lengths.is_cuda and self._repairs(lengths, lengths.device):
            moved[id(lengths)] = lengths.cpu()
        versions = [version_of(moved[id(each)]) for each in strays]
        args, kwargs = with_operands(lambda tensor: moved.get(id(tensor), tensor), args, kwargs)
        result = func(*args, **kwargs)
        for stray, version in zip(strays, versions, strict=True):
            is_statistic = name in UPDATE_STATISTICS and not stray.requires_grad
            if is_statistic or version_of(moved[id(stray)]) != version:
                stray.detach().copy_(moved[id(stray)].detach())
        return result
