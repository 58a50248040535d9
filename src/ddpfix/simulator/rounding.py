"""Rounding that depends on the batch size, for tests.

cuBLAS and cuDNN choose a kernel by the shapes, so one sample gets slightly different numbers in batches of
different sizes. This scales each column of a result by a factor near 1 that depends on the result's size.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._C import DisableTorchFunction

from .machine import CPU, machine
from .tags import tensors_in

_PRODUCTS = """
    linear bilinear matmul __matmul__ __rmatmul__ mm bmm mv addmm addmv addbmm baddbmm einsum tensordot
    _grouped_mm scaled_dot_product_attention lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
"""
_CONVOLUTIONS = "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"
# By function: the operator whose setting allows TF32.
_SETTINGS = {
    **dict.fromkeys(_PRODUCTS.split(), "matmul"),
    **dict.fromkeys(_CONVOLUTIONS.split(), "conv"),
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), "rnn"),
}
# The largest relative error. Half a unit in the last place where the result is rounded from a wider sum, and
# a few units where the sum itself is rounded at each term.
_ERRORS = {torch.bfloat16: 2**-8, torch.float16: 2**-11, torch.float32: 2**-21, torch.float64: 2**-50}
_TF32_ERROR = 2**-11


@contextmanager
def batch_dependent_rounding() -> Iterator[None]:
    """Make products, convolutions, attention and recurrent layers round by batch size, in every thread."""
    if not machine.gpus:
        raise RuntimeError("batch_dependent_rounding() works only inside `with ddpfix.simulate():`.")
    before, machine.rounds_by_batch = machine.rounds_by_batch, True
    try:
        yield
    finally:
        machine.rounds_by_batch = before


def perturb(name: str, result: Any) -> None:
    """In place, and unseen by autograd, so that the graph is the kernel's own."""
    if name not in _SETTINGS or torch._C._are_functorch_transforms_active():
        return
    is_tf32 = torch._C._get_fp32_precision_getter("cuda", _SETTINGS[name]) == "tf32"
    with DisableTorchFunction():
        for tensor in tensors_in((result,)):
            is_dense = tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_meta
            if is_dense and tensor.dtype in _ERRORS and tensor.dim():
                error = _TF32_ERROR if is_tf32 and tensor.dtype is torch.float32 else _ERRORS[tensor.dtype]
                columns = torch.arange(1, tensor.shape[-1] + 1, dtype=torch.float64, device=CPU)
                tensor.data.mul_(1 + error * (columns * tensor.numel()).sin())
