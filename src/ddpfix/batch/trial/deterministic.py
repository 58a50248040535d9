"""Turns off, for a trial, what rightly differs between a whole batch and its chunks."""

import contextlib
import inspect
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ...device_guard.operands import operands_of
from ...device_guard.recomputation import hold_during_recomputation
from ...inspection.edges import contents_of
from ...inspection.ownership import is_users_file
from ...reporting import calling_line
from ...stack import CallStack
from ...torch_private.frames import is_converting_module
from ...utils.trees import ATOMS
from ..bounds import check_operands
from ..closeness import TOLERANCES
from ..draws import DROPOUTS, ReplicaDraws
from ..errors import NotForReplicas
from .choices import Choices
from .exact_sums import make_exact
from .layers import LayerOutputs
from .noise import DRAWS, FixedNoise

_RECURRENT = frozenset({"gru", "lstm", "rnn_relu", "rnn_tanh"})
_NOISY = (
    DROPOUTS
    | _RECURRENT
    | DRAWS
    | {"batch_norm", "multi_head_attention_forward", "scaled_dot_product_attention"}
)
_READING = (
    "__bool__",
    "__float__",
    "__index__",
    "__int__",
    "__array__",
    "__contains__",
    "allclose",
    "equal",
    "item",
    "numpy",
    "tolist",
)
_CHOOSING = ("argmax", "argmin")
_MAX_DRAWS = 10_000
_BATCH_NORM = inspect.signature(nn.functional.batch_norm)


class DeterministicMode(TorchFunctionMode):
    """For one run of a trial: no dropout, the whole batch's statistics, and fixed values for noise.

    It also records what the comparison needs, and raises `NotForReplicas` for what no replica can do.
    """

    def __init__(
        self,
        draws: ReplicaDraws,
        whole: "DeterministicMode | None",
        samples: range,
        runs_backward: bool,
        syncs_batch_norm: bool,
        has_exact_sums: bool,
    ) -> None:
        super().__init__()
        self._draws, self._runs_backward = draws, runs_backward
        self._syncs_batch_norm, self._has_exact_sums = syncs_batch_norm, has_exact_sums
        self._statistics_of_whole: list[Any] = whole.statistics if whole else []
        self._is_in_forward = False
        self._detached = WeakIdKeyDictionary()  # the tensors that were computed from a detached activation
        self.weights: Mapping[int, int] = {}  # each weight's number, by the id of the replica's copy
        self.tolerance = 0.0
        self.noise: FixedNoise = FixedNoise(samples, whole.noise if whole else None)
        self.choices: Choices = Choices(samples, whole.choices if whole else None)
        self.statistics: list[Any] = []  # the variance, the mean and the count of each batch norm
        self.changes_gradients = False  # forward hooks a tensor, or computes with one that it has detached
        self.reads_values = False  # the model's own code turns a tensor into a Python number
        self.freezes_weights = False  # which on a replica would freeze only its copy
        self.layers = LayerOutputs()
        self.layers_before_flip: set[Hashable] | None = None  # set once it takes a choice of the whole's

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        self._is_in_forward = True
        try:
            with self:
                yield
        finally:
            self._is_in_forward = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        if not self._is_in_forward:  # a checkpoint is running part of it again
            return self._call(func, name, args, kwargs)
        self._refuse_what_replicas_cannot_do(name, args, kwargs)
        if name in _NOISY and self._runs_backward:
            hold_during_recomputation(self, CallStack())
        was_trained = bool(args) and id(args[0]) in self.weights and args[0].requires_grad
        result = self._call(func, name, args, kwargs)
        if self._has_exact_sums:
            result = self.choices.settle(func, args, kwargs, result, self.tolerance)
            if self.choices.has_flipped and self.layers_before_flip is None:
                self.layers_before_flip = self.layers.seen() - set(_CHOOSING)
        self.freezes_weights |= was_trained and not args[0].requires_grad
        self._record(name, operands_of(args, kwargs), result)
        return result

    def _refuse_what_replicas_cannot_do(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        if name == "backward":
            raise NotForReplicas("forward calls backward()")
        if name == "retain_grad" or (name == "register_hook" and keeps_what_it_sees(args[1])):
            raise NotForReplicas("forward asks for the gradient of one of its own tensors")
        if name == "grad" and args and id(args[0]) in self.weights and not is_converting_module(CallStack()):
            raise NotForReplicas("forward reads a weight's .grad, which only the model itself has")
        if kwargs.get("scale_grad_by_freq"):
            raise NotForReplicas("an embedding scales its gradient by counts over the batch")

    def _record(self, name: str, operands: list[torch.Tensor], result: Any) -> None:
        self.changes_gradients |= name == "register_hook"
        if name in _READING and not self.reads_values:
            self.reads_values = (line := calling_line()) is not None and is_users_file(line.file)
        output = result[0] if type(result) is tuple and result else result
        if name in _CHOOSING and operands:  # a wrong split may leave the choices as they are
            self.layers.add(name, operands[0], len(self._draws.real_draws))
        if not isinstance(output, torch.Tensor):
            return
        if output.dtype in TOLERANCES and output.numel() > 1:
            self.tolerance = max(self.tolerance, TOLERANCES[output.dtype])
        if numbers := tuple(self.weights[id(each)] for each in operands if id(each) in self.weights):
            self.layers.add((name, numbers), output, len(self._draws.real_draws))
        if name in ("detach", "data") and operands[0].grad_fn is not None:
            self._detached[output] = None
        elif (
            self._detached and output.is_floating_point() and any(each in self._detached for each in operands)
        ):
            self.changes_gradients |= output.requires_grad
            self._detached[output] = None

    def _call(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in DROPOUTS:
            values = args[0] if args else kwargs["input"]
            is_on = kwargs.get("training") and kwargs.get("p")
            if is_on and values.is_cuda and self._is_in_forward:
                self._draws.log_replaced(name, values, None)
            # A weight that was dropped out is no longer a Parameter, and code relies on that.
            return values.view_as(values) if is_on and isinstance(values, nn.Parameter) else values
        check_operands(name, args, kwargs)  # also for noise that is replaced, which the real call draws
        generator = kwargs.get("generator")
        is_noise = name in DRAWS and self.noise.count < _MAX_DRAWS and self._draws.can_replace(generator)
        if is_noise and (noise := self.noise.replace(name, args, kwargs)) is not None:
            if self._is_in_forward:
                self._draws.log_replaced(name, noise, generator)
            return noise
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
        if self._has_exact_sums:
            make_exact(func, args, kwargs, result)
        return result

    def notes(self) -> Iterator[str]:
        if self.statistics and not self._syncs_batch_norm:
            yield (
                "Batch statistics rightly differ from one device's: each replica normalises its own chunk. "
                "sync_batch_norm=True gives it the whole batch's."
            )
        if self.noise.count:
            yield "The trial put fixed values in the place of the model's own noise."

    def _with_fixed_statistics(self, given: dict[str, Any]) -> dict[str, Any]:
        """The whole batch's. With running ones, a deep network would give every sample the same result."""
        values = given["input"]
        if given.get("training"):
            own_count = values.numel() // values.shape[1]
            known = self._statistics_of_whole[len(self.statistics) :][:1]
            if not known or len(known[0][0]) != values.shape[1]:
                others = [0, *range(2, values.dim())]
                known = [(*torch.var_mean(values.detach(), others, correction=0), own_count)]
            *moments, count = known[0]
            if (count if self._syncs_batch_norm else own_count) == 1:
                raise ValueError("Expected more than 1 value per channel when training")
            self.statistics += known
            like = next(
                each for each in (given.get("running_mean"), given.get("weight"), values) if each is not None
            )
            variance, mean = (each.to(values.device, like.dtype) for each in moments)
            if self._syncs_batch_norm and count:  # so that the trial sees which buffers forward writes
                for name, value in (("running_mean", mean), ("running_var", variance * count / (count - 1))):
                    if given.get(name) is not None:
                        given[name].lerp_(value, given.get("momentum", 0.1))
            given.update(running_mean=mean, running_var=variance)
        return {**given, "training": False}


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
