"""Turns off, for a trial, what rightly differs between a whole batch and its chunks."""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ...inspection.edges import contents_of
from ...reporting import Location, calling_line
from ...reporting.locations import is_installed
from ...utils.trees import ATOMS
from ..closeness import TF32_TOLERANCE, TOLERANCES, samples_of
from .bounds import check_indices

_DROPOUTS = frozenset(
    """
    alpha_dropout alpha_dropout_ dropout dropout1d dropout2d dropout3d dropout_ feature_alpha_dropout
    feature_dropout
    """.split()
)
_RECURRENT = frozenset({"gru", "lstm", "rnn_relu", "rnn_tanh"})
_NOISE = frozenset(
    """
    bernoulli bernoulli_ exponential_ normal normal_ rand rand_like randint randn randn_like uniform_
    """.split()
)
_NOISY = (
    _DROPOUTS
    | _RECURRENT
    | _NOISE
    | {"batch_norm", "multi_head_attention_forward", "scaled_dot_product_attention"}
)
_CHOOSING = ("argmax", "argmin")
_MAX_DRAWS = 10_000
_GOLDEN = 0.6180339887
_BATCH_NORM = inspect.signature(nn.functional.batch_norm)


class NotForReplicas(Exception):
    """Forward does what only the model itself can."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.location: Location | None = calling_line()


class SequenceShape(NamedTuple):
    """The input of a recurrent or an attention layer."""

    length: int
    batch: int


class DeterministicMode(TorchFunctionMode):
    """For one run of a trial: no dropout, the whole batch's statistics, and one number for each noise draw.

    It also records what the comparison needs, and raises `NotForReplicas` for what no replica can do.
    """

    def __init__(self, whole: "DeterministicMode | None" = None) -> None:
        super().__init__()
        self._statistics_of_whole: list[Any] = whole.statistics if whole else []
        self.tolerance = 0.0
        self.draws = 0
        self.statistics: list[Any] = []  # the variance and the mean of each batch norm
        self.has_drawn_a_coin = False  # on the host, in the user's own code
        self.has_noise_to_replay = False  # inside a custom Function, whose backward would draw it again
        self.has_hooked_a_tensor = False
        self.sequences: list[SequenceShape] = []
        self.scores: list[torch.Tensor | None] = []  # samples of what each argmax chose from

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        self.has_hooked_a_tensor |= name == "register_hook"
        if name in _NOISY:
            self.has_noise_to_replay |= not torch.is_grad_enabled()
        if name in _DROPOUTS:
            values = args[0] if args else kwargs["input"]
            # A weight that was dropped out is no longer a Parameter, and code relies on that.
            is_new = isinstance(values, nn.Parameter) and kwargs.get("training") and kwargs.get("p")
            return values.view_as(values) if is_new else values
        if name == "backward":
            raise NotForReplicas("forward calls backward()")
        if name == "retain_grad" or (name == "register_hook" and keeps_what_it_sees(args[1])):
            raise NotForReplicas("forward asks for the gradient of one of its own tensors")
        if name in _NOISE and self.draws < _MAX_DRAWS:
            noise, line = self._noise(name, args, kwargs), calling_line()
            self.has_drawn_a_coin |= (
                noise.numel() == 1 and not noise.is_cuda and not is_installed(line.file if line else "")
            )
            return noise
        if kwargs.get("scale_grad_by_freq"):
            raise NotForReplicas("an embedding scales its gradient by counts over the batch")
        check_indices(name, args, kwargs)
        if name in _RECURRENT:
            args = tuple(0.0 if type(each) is float else each for each in args)
        elif name in ("multi_head_attention_forward", "rrelu"):
            kwargs["training"] = False
        elif name == "scaled_dot_product_attention":
            args = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
            kwargs.pop("dropout_p", None)
        elif func is nn.functional.batch_norm:
            args, kwargs = (), self._with_fixed_statistics(_BATCH_NORM.bind(*args, **kwargs).arguments)
        result = func(*args, **kwargs)
        if shape := _sequences(name, args):
            self.sequences.append(shape)
        if name in _CHOOSING and args and args[0].is_floating_point():
            self.scores.append(samples_of(args[0]))
        if isinstance(result, torch.Tensor) and result.dtype in TOLERANCES and result.numel() > 1:
            self.tolerance = max(self.tolerance, _tolerance(name, result))
        return result

    def notes(self) -> Iterator[str]:
        if self.statistics:
            yield "Batch statistics rightly differ from one device's: each replica normalises its own chunk."
        if self.draws:
            yield "The trial held the model's own noise still, so its effect on the split is unchecked."

    def _noise(self, name: str, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
        self.draws += 1
        # It varies, so that a loop that draws until it succeeds ends.
        level = 1.0 if name.startswith("bernoulli") else self.draws * _GOLDEN % 1
        options = {key: value for key, value in kwargs.items() if key in ("dtype", "device", "requires_grad")}
        if name.endswith("_"):
            return (args[0] if args else kwargs["tensor"].detach()).fill_(level)
        if name == "randint":
            *bounds, size = (*args, kwargs["size"]) if "size" in kwargs else args
            low, high = [kwargs.get("low", 0), *bounds, *([kwargs["high"]] if "high" in kwargs else [])][-2:]
            return torch.full(size, low + int(level * (high - low)), **options)
        if name in ("rand", "randn"):
            return torch.full(
                kwargs.get("size") or (args if type(args[0]) is int else args[0]), level, **options
            )
        if name != "normal":
            return torch.full_like(args[0], level, **options)
        given = {"mean": 0.0, "std": 1.0, **dict(zip(("mean", "std", "size"), args, strict=False)), **kwargs}
        value = given["mean"] + level * given["std"]
        return torch.full(given["size"], value, **options) if "size" in given else value.detach()

    def _with_fixed_statistics(self, given: dict[str, Any]) -> dict[str, Any]:
        """The whole batch's. With running ones, a deep network would give every sample the same result."""
        values = given["input"]
        if given.get("training"):
            if values.numel() == values.shape[1]:
                raise ValueError("Expected more than 1 value per channel when training")
            known = self._statistics_of_whole[len(self.statistics) :][:1]
            if not known or len(known[0][0]) != values.shape[1]:
                known = [torch.var_mean(values.detach(), [0, *range(2, values.dim())], correction=0)]
            self.statistics += known
            like = next(
                each for each in (given.get("running_mean"), given.get("weight"), values) if each is not None
            )
            variance, mean = (each.to(values.device, like.dtype) for each in known[0])
            given.update(running_mean=mean, running_var=variance)
        return {**given, "training": False}


def _sequences(name: str, args: Any) -> SequenceShape | None:
    if name in _RECURRENT and len(args) == 9 and type(args[3]) is bool and args[0].dim() == 3:  # not packed
        return SequenceShape(*args[0].shape[:2][:: -1 if args[8] else 1])
    if name == "multi_head_attention_forward" and args[1].dim() == 3:
        return SequenceShape(*args[1].shape[:2])
    return None


def _tolerance(name: str, result: torch.Tensor) -> float:
    has_tf32 = result.dtype is torch.float32 and torch.backends.cudnn.is_available() and result.is_cuda
    is_cudnn = name.startswith("conv") or name in _RECURRENT
    if has_tf32 and (is_cudnn or _matrix_products_use_tf32()):
        return TF32_TOLERANCE
    return TOLERANCES[result.dtype]


def _matrix_products_use_tf32() -> bool:
    try:
        return bool(torch.backends.cuda.matmul.allow_tf32)
    except RuntimeError:  # it was set through `fp32_precision`, which torch refuses to mix with this
        return True


def keeps_what_it_sees(hook: Any) -> bool:
    """Whether a backward hook can store a gradient somewhere. It would get one chunk's."""
    hook = getattr(hook, "hook", hook)
    if not inspect.isfunction(hook):
        return True
    held = [value for cell in hook.__closure__ or () for value in contents_of(cell).values()]
    held += [hook.__globals__[name] for name in hook.__code__.co_names if name in hook.__globals__]
    return any(
        not (type(each) in ATOMS or inspect.ismodule(each) or isinstance(each, torch.Tensor)) for each in held
    )
