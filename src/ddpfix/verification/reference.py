"""What only the run on one device does."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..utils.random_state import RandomState
from ..utils.trees import tensors_in
from .job import Record

_PERTURBATION = 1e-5


def average_over_ranks(
    model: nn.Module, run_step: Callable[[int, int], None], index: int, ranks: int
) -> None:
    """Leave on `model` the mean of the gradients that each rank's batch gives."""
    totals: dict[str, torch.Tensor] = {}
    for rank in range(ranks):
        # Under DDP each rank has its own copy of a counter, so here too it must advance once in a step.
        rewind = _counters_of(model)
        model.zero_grad()
        run_step(index, rank)
        for name, parameter in model.named_parameters():
            if parameter.grad is not None:
                totals[name] = totals.get(name, 0) + parameter.grad.detach().to_dense() / ranks
        if rank < ranks - 1:
            rewind()
    for name, parameter in model.named_parameters():
        parameter.grad = totals.get(name)


def _counters_of(model: nn.Module) -> Callable[[], None]:
    """A function that puts the model's whole-number attributes and buffers back to what they are now."""
    attributes = {module: dict(vars(module)) for module in model.modules()}
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers() if _is_counter(buffer)}

    def rewind() -> None:
        for module, before in attributes.items():
            for name, value in list(vars(module).items()):
                old = before.get(name, getattr(type(module), name, None))
                if type(value) is int and type(old) is int:
                    vars(module)[name] = old
        for name, buffer in model.named_buffers():
            if name in buffers and _is_counter(buffer):
                buffer.copy_(buffers[name])

    return rewind


def _is_counter(buffer: torch.Tensor) -> bool:
    return (
        buffer.dtype in (torch.int32, torch.int64)
        and not nn.parameter.is_lazy(buffer)
        and buffer.numel() == 1
    )


def perturb(parameters: Iterable[torch.Tensor]) -> None:
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in parameters:
            if parameter.is_floating_point() and not nn.parameter.is_lazy(parameter):
                noise = torch.randn(parameter.shape, generator=generator, device="cpu")
                parameter.mul_(1 + _PERTURBATION * noise.to(parameter.device))


def resync(parameters: Mapping[str, torch.Tensor], file: Path, *, is_reference: bool) -> None:
    """Save the reference's weights, or replace another run's by the saved ones."""
    weights = {name: each.detach() for name, each in parameters.items() if not nn.parameter.is_lazy(each)}
    if is_reference:
        torch.save({name: weight.cpu() for name, weight in weights.items()}, file)
    else:
        for name, weight in torch.load(file, weights_only=True).items():
            weights[name].copy_(weight)


class ReferenceObserver:
    """Records the precision that the model computes in, and whether its forward draws random numbers.

    Its hooks are never removed, so use it only in a process that is thrown away.
    """

    def __init__(self, model: nn.Module, record: Record) -> None:
        self._model, self._record = model, record
        self._devices = [torch.device("cuda")] if torch.cuda.is_available() else []
        self._before_forward = RandomState(self._devices)
        # Global hooks, so that the model itself stays as the user built it.
        nn.modules.module.register_module_forward_pre_hook(self._before)
        nn.modules.module.register_module_forward_hook(self._after)

    def _before(self, module: nn.Module, arguments: Any) -> None:
        if module is self._model:
            self._before_forward = RandomState(self._devices)

    def _after(self, module: nn.Module, arguments: Any, output: Any) -> None:
        if module is self._model and self._before_forward.has_changed():
            self._record.draws_noise = True
        for tensor in tensors_in(output):
            if tensor.is_floating_point() and tensor.requires_grad:
                self._record.epsilon = max(self._record.epsilon, torch.finfo(tensor.dtype).eps)
