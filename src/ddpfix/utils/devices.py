"""Moves a call's inputs to a device, or a model together with the state of its optimizers."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from .instances import instances_of
from .trees import map_tensors, tensors_in

Inputs = TypeVar("Inputs")


def device_of(model: nn.Module) -> torch.device | None:
    """Where the model's first parameter or buffer is. None if it has neither."""
    for tensors in (model.parameters(), model.buffers()):
        for tensor in tensors:
            return tensor.device
    return None


def is_capturing() -> bool:
    """Whether a CUDA graph is recording this thread's work. Asking does not start CUDA."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def input_filter(inputs: object) -> Callable[[torch.Tensor], bool]:
    """Tells which tensors among `inputs` go to the model's GPU.

    Beside tensors on a GPU, those on the CPU are there on purpose, as sequence lengths are, and stay.
    """
    has_gpu_tensor = any(tensor.is_cuda for tensor in tensors_in(inputs))
    return lambda tensor: tensor.is_cuda or not has_gpu_tensor


def move_inputs(inputs: Inputs, device: torch.device) -> Inputs:
    should_move = input_filter(inputs)
    return map_tensors(lambda tensor: tensor.to(device) if should_move(tensor) else tensor, inputs)


def move_model(model: nn.Module, device: torch.device) -> None:
    """Like `model.to(device)`, but an optimizer that already holds state keeps working."""
    origins = {id(parameter): parameter.device for parameter in model.parameters()}
    # A first call under inference_mode would leave weights that can never be trained.
    with torch.inference_mode(False):
        nn.Module.to(model, device)
        if any(origin != device for origin in origins.values()):
            for optimizer in instances_of(Optimizer):
                _move_state(optimizer, origins)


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
