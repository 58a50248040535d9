"""`torch.autocast("cuda")`, whose casts differ from the CPU's. The lists follow ATen/autocast_mode.h."""

from typing import Any

import torch
from torch import Tensor

from ..machine import Gpu
from ..tags import place_of, tag, tensors_in
from .signature import Args, Func, Kwargs

_LOWER_PRECISION = """
    _convolution convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d
    prelu addmm addmv addr matmul __matmul__ linalg_matmul einsum mm mv linalg_vecdot linear addbmm baddbmm
    bmm chain_matmul linalg_multi_dot lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
    scaled_dot_product_attention
"""
_FLOAT32 = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow __pow__ softplus
    layer_norm native_layer_norm rms_norm group_norm frobenius_norm nuclear_norm cosine_similarity
    poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d nll_loss_nd cross_entropy_loss
    hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss
    multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss
    binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp upsample_nearest1d upsample_nearest2d
    upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    upsample_linear1d upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d
    _upsample_bicubic2d_aa
"""
_FLOAT32_UNLESS_TOLD = """
    prod softmax log_softmax cumprod cumsum linalg_vector_norm linalg_matrix_norm linalg_norm sum norm
"""
_WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"
_CUDNN_RECURRENT = "lstm gru rnn_tanh rnn_relu"

_LISTS = (_LOWER_PRECISION, _FLOAT32, _FLOAT32_UNLESS_TOLD, _WIDEST, _CUDNN_RECURRENT)
_LIST_OF = {name: names for names in _LISTS for name in names.split()}


def run(name: str, gpu: Gpu, func: Func, args: Args, kwargs: Kwargs) -> Any:
    if torch.is_autocast_enabled("cuda") and kwargs.get("out") is None:
        dtype = _dtype_for(name, [*args, *kwargs.values()])
        if dtype is not None:
            args = [_cast(arg, dtype, gpu) for arg in args]
            kwargs = {key: _cast(value, dtype, gpu) for key, value in kwargs.items()}
    # These are CPU tensors underneath, so the CPU's autocast must be off while the kernel runs.
    on_cpu_too = torch.is_autocast_enabled("cpu")
    torch.set_autocast_enabled("cpu", False)
    try:
        return func(*args, **kwargs)
    finally:
        torch.set_autocast_enabled("cpu", on_cpu_too)


def _dtype_for(name: str, arguments: list[Any]) -> torch.dtype | None:
    if name == "binary_cross_entropy":
        raise RuntimeError(
            "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast."
        )
    listed = _LIST_OF.get(name)
    if listed is _LOWER_PRECISION:
        return torch.get_autocast_dtype("cuda")
    if listed is _CUDNN_RECURRENT:
        return torch.float16
    if listed is _FLOAT32:
        return torch.float32
    if listed is _FLOAT32_UNLESS_TOLD and not any(isinstance(value, torch.dtype) for value in arguments):
        return torch.float32
    if listed is _WIDEST and any(tensor.dtype == torch.float32 for tensor in tensors_in(arguments)):
        return torch.float32
    return None


def _cast(value: Any, dtype: torch.dtype, gpu: Gpu) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_cast(item, dtype, gpu) for item in value)
    is_eligible = isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64
    return tag(value.to(dtype), gpu) if is_eligible and place_of(value) is gpu else value
