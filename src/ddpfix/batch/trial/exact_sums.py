"""Takes the batch size out of a kernel's rounding, so that a trial never needs a looser tolerance.

A GPU picks the order of a sum by the operands' shapes. A deep model amplifies the difference, and a near-tie
turns it into another choice. A sum that is computed in float64 and rounded once is the same in any order.
"""

from collections.abc import Callable
from typing import Any

import torch

from ...device_guard.operands import with_operands
from ...torch_private.modules import is_transformed
from ...utils.trees import tensors_in
from ..errors import ends_use_of_gpus

_NAMES = """
    linear bilinear matmul __matmul__ __rmatmul__ mm bmm mv dot addmm addmv addbmm baddbmm einsum tensordot
    _grouped_mm grouped_mm cdist conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    scaled_dot_product_attention multi_head_attention_forward
    lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
    layer_norm group_norm rms_norm normalize softmax log_softmax logsumexp
    sum mean var std var_mean std_mean norm linalg_norm linalg_vector_norm cumsum
"""
_SUMS = frozenset(_NAMES.split())
_WIDER = (torch.float64, torch.float32)  # some kernels lack the first, and it may not fit


def make_exact(func: Callable[..., Any], args: Any, kwargs: dict[str, Any], result: Any) -> None:
    """Overwrite the values of an operation's result. Its dtype and its graph stay as they are."""
    if getattr(func, "__name__", "") not in _SUMS or kwargs.get("out") is not None:
        return
    outputs = list(tensors_in(result))
    if is_transformed() or not all(map(_is_plain, outputs)):
        return
    for dtype in _WIDER:
        if all(each.element_size() < dtype.itemsize for each in outputs):
            try:
                with torch.no_grad(), torch.autocast("cuda", enabled=False):
                    exact = tensors_in(_computed_in(dtype, func, args, kwargs))
                    for output, values in zip(outputs, exact, strict=True):
                        output.data.copy_(values)
                return
            except RuntimeError as error:
                if ends_use_of_gpus(error):
                    raise


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and tensor.is_cuda and tensor.is_floating_point()


def _computed_in(dtype: torch.dtype, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = with_operands(
        lambda each: each.to(dtype) if each.is_floating_point() else each, args, kwargs
    )
    kwargs = {key: dtype if isinstance(value, torch.dtype) else value for key, value in kwargs.items()}
    return func(*args, **kwargs)
