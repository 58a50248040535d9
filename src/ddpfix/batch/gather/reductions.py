"""Records how a replica's scalars were computed from reductions over its chunk.

[Note: Gathering at reductions]

The replicas' losses cannot simply be averaged. A mean over labelled tokens divides by another count in each
chunk, `sqrt(mean(x))` is not linear, and a sum of a mean and a total needs two rules at once.

So `ReductionTrace` watches each replica's operations. When a reduction (`sum`, `mean`, `max`, or a loss of
`torch.nn.functional`) gives one number, the trace records the kind of reduction, and for a mean its count.
When an operation's operands are all such numbers, it records the function and its arguments. Each scalar is
thus an expression whose leaves are reductions.

The gatherer combines the replicas' values at those leaves, where the rule is known: totals add, and means are
weighted by their counts. It then evaluates the expression again on the combined leaves. That gives the
one-device value, and the one-device gradient too, since the leaves keep their graphs. No autograd graph is
needed, so it also works in evaluation.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ...device_guard.operands import operands_of, writes_in_place
from ..closeness import samples_of

_MAX_DEPTH = 40
_MAX_STACKED = 256
_REDUCTIONS = {
    **dict.fromkeys(("sum", "nansum", "count_nonzero"), "sum"),
    **dict.fromkeys(("max", "amax", "any"), "max"),
    **dict.fromkeys(("min", "amin", "all"), "min"),
    **dict.fromkeys(("mean", "nanmean"), "mean"),
}
_READING = ("__bool__", "__float__", "__index__", "__int__", "item")
_NOT_ARITHMETIC = ("__get__", "__set__", "backward", "copy_", "requires_grad_")


@dataclass(eq=False)
class TracedScalar:
    """A number, and how it was made: by a `reduction`, by a `function` of other scalars, or by neither."""

    value: Any
    reduction: str | None = None  # "sum", "mean", "max" or "min"
    count: Any = None  # for a mean: what it is over
    function: Callable[..., Any] | None = None  # or else the arithmetic that made it from other scalars
    arguments: Any = None
    depth: int = 0
    samples: torch.Tensor | None = None  # in a trial: a few numbers from each row of what was reduced

    def computed_from(self, arguments: Any) -> Any:
        assert self.function is not None
        args, kwargs = arguments
        if writes_in_place(self.function.__name__):
            args = (args[0].clone(), *args[1:])
        return self.function(*args, **kwargs)


class ReductionTrace(TorchFunctionMode):
    """The trace of one replica's forward. It changes no result. See [Note: Gathering at reductions]."""

    def __init__(self, on_reduction: Callable[[], None] = lambda: None, keeps_samples: bool = False) -> None:
        super().__init__()
        self._on_reduction, self._keeps_samples = on_reduction, keeps_samples
        self.read_zero: set[bool] = set()  # of each scalar that Python read: whether it was zero
        self._scalars: dict[int, TracedScalar] = {}
        self._kept: list[Any] = []  # so that no id is used twice

    def of(self, value: Any) -> TracedScalar | None:
        return self._scalars.get(id(value))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._scalars:
            result = func(*args, **kwargs)
        else:
            operands = operands_of(args, kwargs)
            if any(id(each) in self._scalars for each in operands):
                return self._arithmetic(func, args, kwargs, operands)
            result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if (
            (name in _REDUCTIONS or name in _LOSSES)
            and isinstance(result, torch.Tensor)
            and result.numel() == 1
        ):
            self._on_reduction()
            scalar = _reduced(result, func, args, kwargs)
            if self._keeps_samples:
                scalar.samples = samples_of(operands_of(args, kwargs)[0])
            self._remember(result, scalar)
        return result

    def _arithmetic(self, func: Any, args: Any, kwargs: dict[str, Any], operands: list[torch.Tensor]) -> Any:
        name = getattr(func, "__name__", "")
        known = [self._scalars[id(each)] for each in operands if id(each) in self._scalars]
        others_are_small = all(id(each) in self._scalars or each.numel() <= 1 for each in operands)
        arguments = (
            self._with_scalars(args),
            {key: self._with_scalars(value) for key, value in kwargs.items()},
        )
        if writes_in_place(name) and args and name not in _NOT_ARITHMETIC:
            if (overwritten := self._scalars.pop(id(args[0]), None)) is not None:
                overwritten.value = overwritten.value.clone()
            elif others_are_small:
                arguments = (args[0].clone(), *arguments[0][1:]), arguments[1]
        result = func(*args, **kwargs)
        if isinstance(result, int | float) and name in _READING:
            self.read_zero.add(not result)
        is_small = isinstance(result, torch.Tensor) and result.numel() <= _MAX_STACKED
        is_new = id(result) not in self._scalars  # `loss.float()` may return the tensor itself
        if (
            name not in _NOT_ARITHMETIC
            and others_are_small
            and is_new
            and (is_small or type(result) is float)
        ):
            depth = 1 + max(each.depth for each in known)
            scalar = TracedScalar(result, function=func, arguments=arguments, depth=depth)
            self._remember(result, TracedScalar(result) if depth > _MAX_DEPTH else scalar)
        return result

    def _with_scalars(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return tuple(map(self._with_scalars, value))
        return self._scalars.get(id(value), value)

    def _remember(self, result: Any, scalar: TracedScalar) -> None:
        self._scalars[id(result)] = scalar
        self._kept.append(result)


_LOSSES = {
    name: inspect.signature(function)
    for name, function in vars(functional).items()
    if inspect.isfunction(function) and "reduction" in inspect.signature(function).parameters
}


def _reduced(result: torch.Tensor, func: Any, args: Any, kwargs: dict[str, Any]) -> TracedScalar:
    name = func.__name__
    if name in _REDUCTIONS:
        source = args[0] if args else kwargs["input"]
        count = source.isnan().logical_not().sum() if name == "nanmean" else source.numel()
        return TracedScalar(result, _REDUCTIONS[name], count)
    if func is not getattr(functional, name):
        return TracedScalar(result)
    given = _LOSSES[name].bind(*args, **kwargs).arguments
    reduction = "sum" if given.get("size_average") is False else given.get("reduction", "mean")
    if reduction not in ("mean", "batchmean"):
        return TracedScalar(result, "sum" if reduction == "sum" else None)
    return TracedScalar(result, "mean", _terms(name, given, reduction))


def _terms(name: str, given: dict[str, Any], reduction: str) -> Any:
    """What a loss divides by, or a number in proportion to that."""
    first = next(iter(given.values()))
    target: Any = given.get("target")
    if name in ("cross_entropy", "nll_loss", "linear_cross_entropy") and not target.is_floating_point():
        ignored = given.get("ignore_index")
        labelled = target != (-100 if ignored is None else ignored)
        if (weight := given.get("weight")) is None:
            return labelled.sum()
        return (weight[target * labelled] * labelled).sum()
    if name == "ctc_loss":
        return first.shape[1] if first.dim() == 3 else 1
    return len(first) if reduction == "batchmean" and first.dim() else first.numel()
