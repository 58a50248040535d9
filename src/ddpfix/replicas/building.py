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
    BUFFERS,
    CHILDREN,
    FORMER_PARAMETERS,
    IS_REPLICA,
    PARAMETERS,
    REPLICATE,
    broadcast,
    buffers_of,
    children_of,
    is_lazy,
    parameters_of,
)
from ..utils.subclassing import set_class

Gradients = tuple[torch.Tensor | None, ...]


def replicas_of(modules: list[nn.Module], devices: Sequence[torch.device]) -> list[nn.Module]:
    """One of `modules[0]` for each GPU, with a graph to its weights. The first shares their memory."""
    if any(issubclass(kind, torch.jit.ScriptModule) for kind in set(map(type, modules))):
        return nn.parallel.replicate(modules[0], list(devices))
    # Forward may have put a CPU tensor in a buffer's place. It stays there, as on one device.
    on_cpu = [each for table in map(buffers_of, modules) for each in table.values() if _is_on_cpu(each)]
    weights: list[torch.Tensor] = []
    others: list[torch.Tensor] = []
    for tensor in _tensors_of(modules):
        if tensor.requires_grad:
            weights.append(tensor)
        elif tensor.is_cuda:
            others.append(tensor)
    copies = zip(
        broadcast(weights, devices, detach=False), broadcast(others, devices, detach=True), strict=True
    )
    keys = list(map(id, chain(weights, others, on_cpu)))
    return [
        _tree(modules, dict(zip(keys, chain(*own, map(torch.clone, on_cpu)), strict=True))) for own in copies
    ]


def isolated_copy(
    model: nn.Module, device: torch.device, initial_values: Mapping[int, torch.Tensor], *, as_parameters: bool
) -> nn.Module:
    """For a trial or a diagnosis: on any device, sharing no memory and no graph with the model.

    With `as_parameters` its weights are true Parameters, as the model's are and a replica's are not.
    """
    modules, tensors = list(model.modules()), {}
    for original in _tensors_of(modules):
        source = initial_values.get(id(original), original)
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
    copies = {id(module): _bare_copy(module) for module in modules}
    for module in modules:
        replica_module = copies[id(module)]
        former = vars(replica_module)[FORMER_PARAMETERS] = {}
        has_own_setattr = (
            type(replica_module).__setattr__ is not nn.Module.__setattr__
        )  # RNN layers and TorchScript do
        for name, child in children_of(module).items():
            if child is not None:
                _set(replica_module, children_of(replica_module), name, copies[id(child)], has_own_setattr)
        for name, tensor in parameters_of(module).items():
            if tensor is not None:
                former[name] = tensors[id(tensor)]
                _set(replica_module, vars(replica_module), name, former[name], has_own_setattr)
            elif not isinstance(replica_module, torch.jit.ScriptModule):
                parameters_of(replica_module)[name] = None
        for name, tensor in buffers_of(module).items():
            if tensor is not None:
                _set(replica_module, buffers_of(replica_module), name, tensors[id(tensor)], has_own_setattr)
    return copies[id(modules[0])]


def _set(
    replica_module: nn.Module, table: dict[str, Any], name: str, value: object, has_own_setattr: bool
) -> None:
    if has_own_setattr:
        setattr(replica_module, name, value)
    else:
        table[name] = value


def _bare_copy(module: nn.Module) -> nn.Module:
    kind = module.__class__  # the plain one, of a prepared model
    has_own_way = getattr(kind, REPLICATE) is not getattr(nn.Module, REPLICATE)
    if has_own_way and not isinstance(module, nn.modules.lazy.LazyModuleMixin):  # a lazy one refuses
        replica_module = getattr(kind, REPLICATE)(module)
        if type(replica_module) is type(module):
            set_class(replica_module, kind)
        return replica_module
    replica_module = kind.__new__(kind)
    held = vars(replica_module)
    held.update(vars(module))
    held[PARAMETERS], held[BUFFERS] = {}, buffers_of(module).copy()
    held[CHILDREN], held[IS_REPLICA] = children_of(module).copy(), True
    return replica_module


def keep_unused_gradients_none(root: nn.Module, replica_count: int) -> None:
    """torch's Broadcast gives zeros to a parameter that no replica used, and weight decay then shrinks it."""
    copies = (each for module in root.modules() for each in vars(module)[FORMER_PARAMETERS].values())
    node = next((each.grad_fn for each in copies if each.grad_fn is not None), None)

    def without_zeros(to_weights: Gradients, from_replicas: Gradients) -> Gradients | None:
        size = len(from_replicas) // replica_count
        is_used = [any(each is not None for each in from_replicas[index::size]) for index in range(size)]
        if all(is_used) or len(to_weights) != size:
            return None
        return tuple(gradient if used else None for gradient, used in zip(to_weights, is_used, strict=True))

    if node is not None:
        node.register_hook(without_zeros)
