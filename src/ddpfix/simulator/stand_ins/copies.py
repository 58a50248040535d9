"""The copies between GPUs on which DataParallel is built."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..patching import MonkeyPatches


def _broadcast(tensor: Tensor, devices: Sequence[int]) -> list[Tensor]:
    return [tensor.to(device) for device in devices]


def _broadcast_coalesced(tensors: Sequence[Tensor], devices: Sequence[int], size: int) -> list[list[Tensor]]:
    if any(tensor.get_device() != devices[0] for tensor in tensors):
        raise RuntimeError("All tensors must be on devices[0]: " + str(devices[0]))
    # The first replica shares the original's memory.
    return [
        list(tensors),
        *([tensor.detach().to(device, copy=True) for tensor in tensors] for device in devices[1:]),
    ]


def _scatter(
    tensor: Tensor, devices: Sequence[int], sizes: Sequence[int] | None, dim: int, streams: Any
) -> list[Tensor]:
    chunks = tensor.chunk(len(devices), dim) if sizes is None else tensor.split(list(sizes), dim)
    return [chunk.to(device) for chunk, device in zip(chunks, devices, strict=False)]


def _gather(tensors: Sequence[Tensor], dim: int, destination: int | None) -> Tensor:
    expected = list(tensors[0].shape)
    for index, tensor in enumerate(tensors):
        if not tensor.is_cuda:
            raise RuntimeError(
                f"Expected all input tensors to be CUDA tensors, but tensor at index {index} has device 'cpu'"
            )
        if tensor.dim() != len(expected):
            raise RuntimeError(
                "Expected all input tensors to have the same number of dimensions, but "
                f"tensor at index {index} has {tensor.dim()} dimensions, (expected {len(expected)})"
            )
        expected[dim] = tensor.size(dim)
        if list(tensor.shape) != expected:
            raise RuntimeError(
                f"Input tensor at index {index} has invalid shape {list(tensor.shape)}, "
                f"but expected {expected}"
            )
    device = "cpu" if destination == -1 else "cuda" if destination is None else f"cuda:{destination}"
    # As in torch, each part goes straight to its place, so the destination needs room for the result only.
    sizes = [tensor.size(dim) for tensor in tensors]
    expected[dim] = sum(sizes)
    result = torch.empty(expected, dtype=tensors[0].dtype, device=device)
    for position, tensor in enumerate(tensors):
        result.narrow(dim, sum(sizes[:position]), sizes[position]).copy_(tensor)
    return result


def install(patches: MonkeyPatches) -> None:
    for primitive in (_broadcast, _broadcast_coalesced, _scatter, _gather):
        patches.set(torch._C, primitive.__name__, primitive)
    # Without NCCL, torch sums the replicas' gradients with ordinary operations.
    patches.set(torch.cuda.nccl, "is_available", lambda tensors: False)
