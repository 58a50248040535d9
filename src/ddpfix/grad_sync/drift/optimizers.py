"""The optimizers that step while one model trains."""

import weakref
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from numbers import Real

import torch
from torch import nn

from ...comm.collectives import is_plain
from ...reporting import Location, calling_line
from ...torch_private.reducer import is_shard


@dataclass
class KnownOptimizer:
    """What is looked up once about an optimizer, so that a step costs nothing for each parameter."""

    name: str  # the same on all ranks
    line: Location | None
    group_count: int
    trains_model: bool
    outside: dict[str, torch.Tensor]  # its parameters that no prepared model has
    first_step: int
    last_step: int
    outlasts_model_step: bool = False


class Optimizers:
    """Holds no optimizer alive."""

    def __init__(self, owned: Collection[int]) -> None:
        """`owned`: a live view of the ids of the parameters that prepared models exchange."""
        self._owned = owned
        self._known: weakref.WeakKeyDictionary[torch.optim.Optimizer, KnownOptimizer] = (
            weakref.WeakKeyDictionary()
        )
        self._last_model_step = 0  # when an optimizer of the model's own last stepped

    def record_step(self, optimizer: torch.optim.Optimizer, root: nn.Module, step: int) -> KnownOptimizer:
        known = self._known.get(optimizer)
        if known is None or known.group_count != len(optimizer.param_groups):
            self._known.pop(optimizer, None)
            known = self._known[optimizer] = self._look_up(optimizer, root, step)
        known.last_step = step
        if known.trains_model:
            self._last_model_step = step
        # One that belongs to a batch, as an adversarial example's does, never runs on after the model's step.
        known.outlasts_model_step |= known.first_step < self._last_model_step
        return known

    def outside_parameters(self) -> Iterator[tuple[str, torch.Tensor, Location | None]]:
        """Not those of an optimizer that served one step only, as in the inner loop of meta-learning."""
        for known in list(self._known.values()):
            for name, each in known.outside.items() if known.last_step > known.first_step else ():
                if each.requires_grad and (known.outlasts_model_step or isinstance(each, nn.Parameter)):
                    yield name, each, known.line

    def _look_up(self, optimizer: torch.optim.Optimizer, root: nn.Module, step: int) -> KnownOptimizer:
        kind, own = type(optimizer), set(map(id, root.parameters()))
        earlier = sum(type(each) is kind for each in self._known)
        name = kind.__name__ + (f" number {earlier + 1}" if earlier else "")
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        outside = {
            f"parameter {index} of {name} (shape {tuple(each.shape)})": each
            for index, each in enumerate(parameters)
            if id(each) not in own and id(each) not in self._owned
            if not nn.parameter.is_lazy(each) and is_plain(each) and not is_shard(each)
        }
        trains_model = not own.isdisjoint(map(id, parameters))
        return KnownOptimizer(
            name, calling_line(), len(optimizer.param_groups), trains_model, outside, step, step
        )


def learning_rates(optimizer: torch.optim.Optimizer) -> tuple[float, ...]:
    """Those that are numbers on the host. Others are on a GPU, or a function, or absent."""
    rates = []
    for group in optimizer.param_groups:
        rate = group.get("lr")
        if isinstance(rate, torch.Tensor) and rate.is_cpu and rate.numel() == 1:
            rate = rate.item()
        if isinstance(rate, Real):
            rates.append(float(rate))
    return tuple(rates)
