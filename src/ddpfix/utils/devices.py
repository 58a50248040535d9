"""Moves a model to another device, together with the state of optimizers that were made for it."""

import gc

import torch
from torch import nn
from torch.optim import Optimizer

from .trees import map_tensors


def device_of(model: nn.Module) -> torch.device | None:
    """Where the model's first parameter or buffer is. None if it has neither."""
    for tensors in (model.parameters(), model.buffers()):
        for tensor in tensors:
            return tensor.device
    return None


def move_model(model: nn.Module, device: torch.device) -> None:
    """Like `model.to(device)`, but an optimizer that already holds state keeps working."""
    origins = {id(parameter): parameter.device for parameter in model.parameters()}
    # A first call under inference_mode would leave weights that can never be trained.
    with torch.inference_mode(False):
        nn.Module.to(model, device)
        if any(origin != device for origin in origins.values()):
            for optimizer in _optimizers():
                _move_state(optimizer, origins)


def _optimizers() -> list[Optimizer]:
    # Nothing leads from a parameter to its optimizer, but every instance refers to its class.
    classes = [Optimizer]
    for kind in classes:
        classes += kind.__subclasses__()
    return [found for found in gc.get_referrers(*classes) if issubclass(type(found), Optimizer)]


def _move_state(optimizer: Optimizer, origins: dict[int, torch.device]) -> None:
    for group in vars(optimizer).get("param_groups", ()):
        step_follows = bool(group.get("capturable") or group.get("fused"))
        for parameter in group["params"]:
            state = vars(optimizer).get("state", {}).get(parameter)
            if id(parameter) in origins and isinstance(state, dict):
                for key, value in state.items():
                    if key != "step" or step_follows:  # torch counts steps on the CPU otherwise
                        state[key] = _moved(value, origins[id(parameter)], parameter.device)


def _moved(value: object, origin: torch.device, device: torch.device) -> object:
    return map_tensors(lambda tensor: tensor.to(device) if tensor.device == origin else tensor, value)
