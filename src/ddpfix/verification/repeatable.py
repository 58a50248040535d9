"""Takes away what rightly differs between one device and several, so that what is left is a fault.

The model stays in training mode, because its faults may lie in branches that only training takes.
It replaces torch's functions, since a function mode would be off in replicas' threads and in recomputation.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..reporting.locations import stack
from ..torch_private.operators import FUNCTIONAL_OPERATORS, native_tensor_method, register_script_operator

_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_EMPTY_FORMS = {"rand": "empty", "randn": "empty", "rand_like": "empty_like", "randn_like": "empty_like"}
_FILLS = ("normal_", "uniform_", "exponential_")

_TorchFunction = Callable[..., Any]


def _replace(owner: object, name: str, replacement: Callable[..., Any]) -> None:
    """`replacement` gets the original as its first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def replaced(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    setattr(owner, name, replaced)
    if owner is torch:
        register_script_operator(replaced, name)


class Repeatable:
    """Turns off dropout and batch statistics, and can make noise independent of how the batch is split.

    It adds what it turned off to `turned_off`. The functions that it replaces are never restored, so make one
    only in a process that is thrown away.
    """

    def __init__(self, turned_off: set[str], *, fixes_noise: bool) -> None:
        self._turned_off = turned_off
        self._seed = self._rank = 0
        self._has_begun = False
        self._thread = threading.local()
        for name in (*_DROPOUTS, *(f"{name}_" for name in _DROPOUTS)):
            _replace(FUNCTIONAL_OPERATORS, name, self._without_dropout)
            _replace(torch, name, self._without_dropout)
        _replace(nn.functional, "scaled_dot_product_attention", self._attention)
        _replace(torch, "batch_norm", self._batch_norm)
        _replace(torch.Tensor, "backward", self._backward)
        if fixes_noise:
            for name, empty in _EMPTY_FORMS.items():
                _replace(torch, name, functools.partial(self._draw, name, empty))
            for name in (*_FILLS, "bernoulli_"):
                _replace(torch.Tensor, name, self._fill)

    def adjust(self, model: nn.Module) -> None:
        """Change the layers that do not call the replaced functions: RNNs and SyncBatchNorm."""
        for module in model.modules():
            if isinstance(module, nn.RNNBase) and module.dropout:
                module.dropout = 0.0
                self._turned_off.add("dropout")
            elif isinstance(module, nn.SyncBatchNorm):
                module.eval()
                self._turned_off.add("batch statistics")

    def begin(self, index: int, rank: int) -> None:
        self._seed, self._rank = 1000 * index + rank, rank
        self._has_begun = True

    def _without_dropout(
        self, dropout: _TorchFunction, input: torch.Tensor, p: float, train: bool
    ) -> torch.Tensor:
        if train and p:
            self._turned_off.add("dropout")
        return dropout(input, p, False)

    def _attention(self, attention: _TorchFunction, *args: Any, **kwargs: Any) -> torch.Tensor:
        if kwargs.pop("dropout_p", 0) or any(args[4:5]):
            self._turned_off.add("dropout")
        return attention(*args[:4], *([0.0, *args[5:]] if args[4:] else []), **kwargs)

    def _batch_norm(
        self,
        normalize: _TorchFunction,
        input: torch.Tensor,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        mean: torch.Tensor | None,
        var: torch.Tensor | None,
        training: bool,
        *rest: Any,
    ) -> torch.Tensor:
        if training:
            self._turned_off.add("batch statistics")
        if mean is None:
            like = input if weight is None else weight
            mean, var = like.new_zeros(input.shape[1]), like.new_ones(input.shape[1])
        return normalize(input, weight, bias, mean, var, False, *rest)

    def _backward(self, backward: _TorchFunction, loss: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        """Scale each rank's loss differently, so that a missed all-reduce shows even with equal batches."""
        if not self._rank or getattr(self._thread, "in_backward", False):  # a mode calls it again
            return backward(loss, *args, **kwargs)
        self._thread.in_backward = True
        try:
            with torch.enable_grad():
                weighted = loss * (1 + self._rank / (1 + self._rank))
            return backward(weighted, *args, **kwargs)
        finally:
            self._thread.in_backward = False

    def _draw(self, name: str, empty: str, draw: _TorchFunction, *args: Any, **kwargs: Any) -> torch.Tensor:
        if kwargs.get("generator") is not None or not self._is_in_model():
            return draw(*args, **kwargs)
        kwargs.pop("generator", None)
        result = getattr(torch, empty)(*args, **kwargs)
        return self._fill(native_tensor_method("normal_" if "randn" in name else "uniform_"), result)

    def _fill(self, fill: _TorchFunction, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Give every sample the same noise, so that it does not matter how the batch is split."""
        has_tensor = any(isinstance(argument, torch.Tensor) for argument in (*args, *kwargs.values()))
        if has_tensor or kwargs.get("generator") is not None or not self._is_in_model():
            return fill(tensor, *args, **kwargs)
        self._turned_off.add("noise for each sample")
        row = torch.empty(tensor.shape[1:][-1:], dtype=tensor.dtype, device="cpu")
        fill(row, *args, **{**kwargs, "generator": torch.Generator().manual_seed(self._seed)})
        tensor.detach().copy_(row)
        return tensor

    def _is_in_model(self) -> bool:
        """Whether a model is drawing the numbers. Starting weights and `step`'s data must stay random."""
        return self._has_begun and any(
            frame.f_code.co_name == "forward" or isinstance(frame.f_locals.get("self"), nn.Module)
            for frame in stack()
        )
