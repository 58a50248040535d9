"""Builds replicas in the shape that `torch.nn.parallel.replicate` gives them.

torch's own function spends most of its time in `Module.__setattr__`, and works on GPUs only.
"""

import copy
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import nn

from ..torch_private.modules import (
    FORMER_PARAMETERS,
    IS_REPLICA,
    REPLICATE,
    broadcast,
    buffers_of,
    children_of,
    is_lazy,
    parameters_of,
)
from ..utils.subclassing import set_class


def replicas_of(model: nn.Module, devices: Sequence[torch.device]) -> list[nn.Module]:
    """One for each GPU, with a graph to the model's weights. The first shares their memory."""
    modules = list(model.modules())
    if any(isinstance(module, torch.jit.ScriptModule) for module in modules):
        return nn.parallel.replicate(model, list(devices))
    tensors = _tensors_of(modules)
    weights = [each for each in tensors if each.requires_grad]
    # Forward may have put a CPU tensor in a buffer's place. It stays there, as on one device.
    on_cpu = [each for table in map(buffers_of, modules) for each in table.values() if _is_on_cpu(each)]
    others = [each for each in tensors if not each.requires_grad and not _is_on_cpu(each)]
    copies = zip(
        broadcast(weights, devices, detach=False), broadcast(others, devices, detach=True), strict=True
    )
    keys = list(map(id, chain(weights, others, on_cpu)))
    return [
        _tree(modules, dict(zip(keys, chain(*own, map(torch.clone, on_cpu)), strict=True))) for own in copies
    ]


def isolated_copy(
    model: nn.Module, device: torch.device, stand_ins: Mapping[int, torch.Tensor], *, as_parameters: bool
) -> nn.Module:
    """For a trial or a diagnosis: on any device, sharing no memory and no graph with the model.

    With `as_parameters` its weights are true Parameters, as the model's are and a replica's are not.
    """
    modules, tensors = list(model.modules()), {}
    for original in _tensors_of(modules):
        source = stand_ins.get(id(original), original)
        if is_lazy(source):
            own = copy.deepcopy(source)
        else:
            own = source.detach().to(device if source.is_cuda else source.device, copy=True)
        is_wrapped = as_parameters and type(original) is nn.Parameter
        tensors[id(original)] = nn.Parameter(own, original.requires_grad) if is_wrapped else own
    return _tree(modules, tensors)


def _is_on_cpu(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and not tensor.is_cuda


def _tensors_of(modules: list[nn.Module]) -> list[torch.Tensor]:
    tables = chain(map(parameters_of, modules), map(buffers_of, modules))
    return list({id(each): each for table in tables for each in table.values() if each is not None}.values())


def _tree(modules: list[nn.Module], tensors: Mapping[int, torch.Tensor]) -> nn.Module:
    twins = {id(module): _shell(module) for module in modules}
    for module in modules:
        twin = twins[id(module)]
        former = vars(twin)[FORMER_PARAMETERS] = {}
        listens = type(twin).__setattr__ is not nn.Module.__setattr__  # RNN layers and TorchScript do
        for name, child in children_of(module).items():
            if child is not None:
                _set(twin, children_of(twin), name, twins[id(child)], listens)
        for name, tensor in parameters_of(module).items():
            if tensor is not None:
                former[name] = tensors[id(tensor)]
                _set(twin, vars(twin), name, former[name], listens)
            elif not isinstance(twin, torch.jit.ScriptModule):
                parameters_of(twin)[name] = None
        for name, tensor in buffers_of(module).items():
            if tensor is not None:
                _set(twin, buffers_of(twin), name, tensors[id(tensor)], listens)
    return twins[id(modules[0])]


def _set(twin: nn.Module, table: Any, name: str, value: Any, listens: bool) -> None:
    if listens:
        setattr(twin, name, value)
    else:
        table[name] = value


def _shell(module: nn.Module) -> nn.Module:
    kind = module.__class__  # the plain one, of a prepared model
    has_own_way = getattr(kind, REPLICATE) is not getattr(nn.Module, REPLICATE)
    if has_own_way and not isinstance(module, nn.modules.lazy.LazyModuleMixin):  # which would refuse
        twin = getattr(kind, REPLICATE)(module)
        if type(twin) is type(module):
            set_class(twin, kind)
        return twin
    twin = kind.__new__(kind)
    held = vars(twin)
    held.update(
        vars(module), _parameters={}, _buffers=buffers_of(module).copy(), _modules=children_of(module).copy()
    )
    held[IS_REPLICA] = True
    return twin
