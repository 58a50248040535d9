"""A replica for a trial or a diagnosis: on any device, and with no graph to the model."""

import copy
from collections.abc import Iterator

import torch
from torch import nn

from ..subclassing import set_class
from ..torch_private.modules import (
    FORMER_PARAMETERS,
    REPLICATE,
    buffers_of,
    children_of,
    is_lazy,
    parameters_of,
)


def throwaway_of(model: nn.Module, device: torch.device, stand_ins: dict[int, torch.Tensor]) -> nn.Module:
    """Shaped like one of `torch.nn.parallel.replicate`, which works on GPUs only."""
    modules = {id(module): _replica_of(module) for module in model.modules()}
    tensors: dict[int, torch.Tensor] = {}

    def own(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in tensors:
            source = stand_ins.get(id(tensor), tensor)
            tensors[id(tensor)] = (
                copy.deepcopy(source) if is_lazy(source) else source.detach().to(device, copy=True)
            )
        return tensors[id(tensor)]

    for module in model.modules():
        twin = modules[id(module)]
        vars(twin)[FORMER_PARAMETERS] = {}
        for name, child in children_of(module).items():
            children_of(twin)[name] = None if child is None else modules[id(child)]
        for name, tensor in parameters_of(module).items():
            if tensor is None:
                parameters_of(twin)[name] = None
            else:
                vars(twin)[FORMER_PARAMETERS][name] = own(tensor)
                setattr(twin, name, own(tensor))  # RNN layers listen to this
        for name, tensor in buffers_of(module).items():
            buffers_of(twin)[name] = None if tensor is None else own(tensor)
    return modules[id(model)]


def _replica_of(module: nn.Module) -> nn.Module:
    is_waiting = isinstance(module, nn.modules.lazy.LazyModuleMixin)  # it would refuse
    replica = getattr(nn.Module if is_waiting else type(module), REPLICATE)(module)
    set_class(replica, module.__class__)
    return replica


def stand_ins_for_zeros(model: nn.Module) -> Iterator[tuple[int, torch.Tensor]]:
    """A layer that starts at zero would hide what feeds it, and any split would pass."""
    for count, weight in enumerate(model.parameters(), 1):
        if weight.requires_grad and weight.is_floating_point() and not weight.any():
            steps = torch.arange(weight.numel(), device=weight.device) % 1009 + count
            yield id(weight), (0.1 * steps.square().float().sin()).reshape(weight.shape).to(weight.dtype)
