"""cuDNN, which every CUDA build of torch has. The CPU's kernels do its work."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.backends.cudnn.rnn
from torch import Tensor

from ..patching import MonkeyPatches

_VERSION = 91002


def _flatten_weights(weights: Sequence[Tensor], *settings: Any) -> Tensor:
    """cuDNN wants a recurrent layer's weights in one block, so they become views of one."""
    block = torch.cat([each.detach().flatten() for each in weights])
    for weight, part in zip(weights, block.split([each.numel() for each in weights]), strict=True):
        weight.data = part.view_as(weight)
    return block


def install(patches: MonkeyPatches) -> None:
    cudnn = torch.backends.cudnn.m  # type: ignore[attr-defined]
    patches.set(torch._C, "_has_cudnn", True)
    patches.set(cudnn, "_init", lambda: True)
    patches.set(cudnn, "__cudnn_version", _VERSION)
    # `cudnn.flags` reads and sets a limit that a CPU build lacks.
    patches.set(torch._C, "_cuda_get_cudnn_benchmark_limit", lambda: 10)
    patches.set(torch._C, "_cuda_set_cudnn_benchmark_limit", lambda limit: None)
    patches.set(torch, "_use_cudnn_rnn_flatten_weight", lambda: True)
    patches.set(torch, "_cudnn_rnn_flatten_weight", _flatten_weights)
    rnn = torch.backends.cudnn.rnn
    patches.set(getattr(rnn, "m", rnn), "get_cudnn_mode", lambda mode: 0)
