"""Takes away what rightly differs between one device and several, so that what is left is a fault.

The model stays in training mode, because its faults may lie in branches that only training takes.
It replaces torch's functions, since a function mode would be off in replicas' threads and in recomputation.
"""

import functools
import random
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from ..reporting.locations import stack
from ..torch_private.operators import FUNCTIONAL_OPERATORS, native_tensor_method, register_script_operator

_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_EMPTY_FORMS = {"rand": "empty", "randn": "empty", "rand_like": "empty_like", "randn_like": "empty_like"}
_FILLS = ("normal_", "uniform_", "exponential_", "bernoulli_")
_RECURRENT = ("gru", "lstm", "rnn_relu", "rnn_tanh")
_GOLDEN_RATIO = (5**0.5 - 1) / 2

_TorchFunction = Callable[..., Any]


def replace(owner: object, name: str, replacement: Callable[..., Any]) -> None:
    """`replacement` gets the original as its first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def replaced(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    setattr(owner, name, replaced)
    if owner is torch and hasattr(torch.ops.aten, name):
        register_script_operator(replaced, name)


def seed_everything(seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)


def turn_off_dropout(turned_off: set[str]) -> None:
    """From now on, and for good. It adds "dropout" to `turned_off` once there has been any."""

    def dropout(function: _TorchFunction, input: torch.Tensor, p: float, train: bool) -> torch.Tensor:
        if train and p:
            turned_off.add("dropout")
        return function(input, p, False)

    def attention(function: _TorchFunction, *args: Any, **kwargs: Any) -> torch.Tensor:
        if kwargs.pop("dropout_p", 0) or any(args[4:5]):
            turned_off.add("dropout")
        return function(*args[:4], *([0.0, *args[5:]] if args[4:] else []), **kwargs)

    def recurrent(function: _TorchFunction, *args: Any) -> Any:
        if any(type(each) is float and each for each in args):
            turned_off.add("dropout")
        return function(*(0.0 if type(each) is float else each for each in args))

    for name in (*_DROPOUTS, *(f"{name}_" for name in _DROPOUTS)):
        replace(FUNCTIONAL_OPERATORS, name, dropout)
        replace(torch, name, dropout)
    for name in _RECURRENT:
        replace(FUNCTIONAL_OPERATORS, name, recurrent)
    replace(nn.functional, "scaled_dot_product_attention", attention)


class HeldNoise:
    """Gives every sample the same noise, so that it does not matter how the batch is split.

    It is never undone. `is_noise` says whether the numbers that this thread is about to draw are noise, and
    not data or weights. `sample_seeds` may give each sample of a batch of some size a noise of its own.
    """

    def __init__(
        self,
        turned_off: set[str],
        is_noise: Callable[[], bool],
        sample_seeds: Callable[[int], Sequence[int] | None] = lambda size: None,
    ) -> None:
        self._turned_off, self._is_noise, self._sample_seeds = turned_off, is_noise, sample_seeds
        self.seed = 0
        for name, empty in _EMPTY_FORMS.items():
            replace(torch, name, functools.partial(self._draw, name, empty))
        for name in _FILLS:
            replace(torch.Tensor, name, self._fill)
        for name in ("randint", "randint_like"):
            replace(torch, name, self._integers)
        for owner in (torch, torch.Tensor):
            replace(owner, "bernoulli", self._bernoulli)

    def _holds(self, kwargs: dict[str, Any]) -> bool:
        if kwargs.get("generator") is not None or not self._is_noise():
            return False
        self._turned_off.add("noise for each sample")
        return True

    def _draw(self, name: str, empty: str, draw: _TorchFunction, *args: Any, **kwargs: Any) -> torch.Tensor:
        if not self._holds(kwargs):
            return draw(*args, **kwargs)
        kwargs.pop("generator", None)
        result = getattr(torch, empty)(*args, **kwargs)
        if "randn" in name:
            return self._fill(native_tensor_method("normal_"), result)
        result.detach().copy_(self._uniform_row(result))
        return result

    def _fill(self, fill: _TorchFunction, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        has_tensor = any(isinstance(argument, torch.Tensor) for argument in (*args, *kwargs.values()))
        if has_tensor or isinstance(tensor, nn.Parameter) or not self._holds(kwargs):
            return fill(tensor, *args, **kwargs)

        def row(generator: torch.Generator) -> torch.Tensor:
            empty = torch.empty(tensor.shape[1:][-1:], dtype=tensor.dtype, device="cpu")
            return fill(empty, *args, **{**kwargs, "generator": generator})

        rows = self._own_rows(tensor, row)
        tensor.detach().copy_(row(torch.Generator().manual_seed(self.seed)) if rows is None else rows)
        return tensor

    def _integers(self, draw: _TorchFunction, *args: Any, **kwargs: Any) -> torch.Tensor:
        bounds = [each for each in args if type(each) is int]
        bounds += [kwargs[name] for name in ("low", "high") if name in kwargs]
        if not bounds or not self._holds(kwargs):
            return draw(*args, **kwargs)
        with torch.random.fork_rng([]):  # drawn only for its shape, dtype and device
            result = draw(*args, **kwargs)
        low, high = (0, *bounds)[-2:]
        return result.copy_((low + (high - low) * self._uniform_row(result)).floor())

    def _bernoulli(
        self, draw: _TorchFunction, chances: torch.Tensor, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        if args or kwargs.keys() - {"generator"} or not self._holds(kwargs):
            return draw(chances, *args, **kwargs)
        return (self._uniform_row(chances).to(chances.device) < chances).to(chances.dtype)

    def _uniform_row(self, like: torch.Tensor) -> torch.Tensor:
        """Spread evenly, so that a short row masks some tokens. A longer row begins with a shorter one."""
        shape = like.shape[1:][-1:]
        rows = self._own_rows(
            like, lambda generator: torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu")
        )
        if rows is not None:
            return rows
        positions = torch.arange(shape.numel(), dtype=torch.float64, device="cpu").view(shape)
        return (0.5 + (self.seed + positions) * _GOLDEN_RATIO) % 1

    def _own_rows(
        self, like: torch.Tensor, row: Callable[[torch.Generator], torch.Tensor]
    ) -> torch.Tensor | None:
        """A row for each sample, if the samples are known. A vector may as well be one sample's tokens."""
        if like.dim() < 2 or not (seeds := self._sample_seeds(len(like))):
            return None
        rows = torch.stack([row(torch.Generator().manual_seed(seed)) for seed in seeds])
        return rows.view(len(like), *[1] * (like.dim() - 2), like.shape[-1])


class Repeatable:
    """For `ddpfix.verify`: turns off dropout and batch statistics, and can hold a model's noise still.

    It adds what it turned off to `turned_off`. The functions that it replaces are never restored, so make one
    only in a process that is thrown away.
    """

    def __init__(self, turned_off: set[str], *, fixes_noise: bool) -> None:
        self._turned_off = turned_off
        self._rank = 0
        self._has_begun = False
        self._thread = threading.local()
        turn_off_dropout(turned_off)
        replace(torch, "batch_norm", self._batch_norm)
        replace(torch.Tensor, "backward", self._backward)
        self._noise = HeldNoise(turned_off, self._is_in_model) if fixes_noise else None

    def adjust(self, model: nn.Module) -> None:
        """SyncBatchNorm does not call the replaced function."""
        for module in model.modules():
            if isinstance(module, nn.SyncBatchNorm):
                module.eval()
                self._turned_off.add("batch statistics")

    def begin(self, index: int, rank: int) -> None:
        self._rank, self._has_begun = rank, True
        if self._noise is not None:
            self._noise.seed = 1000 * index + rank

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

    def _is_in_model(self) -> bool:
        """Whether a model is drawing the numbers. Starting weights and `step`'s data must stay random."""
        return self._has_begun and any(
            frame.f_code.co_name == "forward" or isinstance(frame.f_locals.get("self"), nn.Module)
            for frame in stack()
        )
