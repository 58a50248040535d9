"""Watches one rank's `compute_loss`, and breaks its loss into terms that the ranks can combine."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch.nn import functional

from ..batch.gather.reductions import ReductionTrace, TracedScalar
from ..device_guard.operands import operands_of
from ..epochs.record import BatchSize
from ..grad_sync.process_state import ProcessState
from ..integrations.transformers import is_in_stock_compute_loss
from ..reporting import Location, calling_line
from ..stack import CallStack
from ..torch_private.dynamo import is_under_compile
from .single_samples import SingleSamples

_ADDITIONS = frozenset({"add", "radd", "iadd"})
_CLAMPS = frozenset({"clamp", "clamp_min", "clip"})
_DIVISIONS = frozenset({"div", "divide", "truediv", "itruediv", "true_divide"})
_PRODUCTS = frozenset({"mul", "multiply", "rmul", "imul"})
_READ_THE_VALUE = frozenset({"item", "tolist", "numpy", "array", "float", "index", "int", "data_ptr"})


class TermKind(Enum):
    """How the ranks' values of a term give the whole batch's."""

    MEAN = auto()  # their mean, by their weights
    TOTAL = auto()  # their sum
    LOCAL_SHARE = auto()  # each is divided by its own rank's count of labels, which is its weight
    DOUBTFUL = auto()  # their mean, as without ddpfix, though that may not be the whole batch's


@dataclass
class LossTerm:
    """One number in a rank's loss. The loss is arithmetic on such numbers and on constants."""

    value: torch.Tensor
    kind: TermKind
    weight: float | torch.Tensor = 1
    location: Location | None = None


# Computes a scalar again, from the whole batch's values of its terms in their order.
Formula = Callable[[Iterator[torch.Tensor]], Any]


class LossTrace(ReductionTrace):
    """Adds to the reductions what became of Trainer's count of labels, and the script's own collectives."""

    def __init__(self, batch: BatchSize, count: torch.Tensor | None, is_total: bool) -> None:
        """`is_total` says that the count is that of all ranks together."""
        super().__init__()
        self.batch, self.count, self._is_total = batch, count, is_total
        self.weight: float | torch.Tensor = batch.samples  # of a mean whose count is not seen
        self.uses_count = self.has_gathered = self.gathers_rows = False
        self._trainer_would_scale = False  # so a factor in the script is not there to make up for DDP
        self._is_count_only_read = True  # as a Python number, and it met no tensor
        self._single = SingleSamples(batch.samples, lambda tensor: self.of(tensor) is not None)
        self._from_count: set[int] = set()  # the ids of the count and of what was computed from it alone
        self._summed_losses: set[TracedScalar] = set()
        self._locations: dict[TracedScalar, Location | None] = {}
        if count is not None:
            self._remember(count, TracedScalar(count))
            self._from_count.add(id(count))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_under_compile():
            return func(*args, **(kwargs or {}))
        result = super().__torch_function__(func, types, args, kwargs)
        name, operands = getattr(func, "__name__", ""), operands_of(args, kwargs or {})
        self._single.follow(name, args, kwargs or {}, operands, result)
        has_count = any(id(each) in self._from_count for each in operands)
        scalar = self.of(result)
        if scalar is not None and not has_count and self._is_within_a_sample(scalar):
            del self._scalars[id(result)]
            scalar = None
        if has_count:
            is_alone = all(id(each) in self._from_count for each in operands)
            is_read = name.strip("_") in _READ_THE_VALUE and not isinstance(result, torch.Tensor)
            is_operand = not (is_alone or name == "to")
            if (is_read and not self.uses_count) or (is_operand and self._is_count_only_read):
                self._record_use_of_count(is_read)
            if scalar is not None and (is_alone or name == "to"):
                self._from_count.add(id(result))
        if scalar is not None and scalar.reduction not in (None, "mean") and result.requires_grad:
            self._locations.setdefault(scalar, calling_line())
        if scalar is not None and scalar.reduction == "sum" and func is getattr(functional, name, None):
            if not isinstance(operands[0], torch.nn.Parameter):
                self._summed_losses.add(scalar)
        elif name.startswith("all_gather") and operands and operands[-1].dtype != torch.uint8:
            length = min(len(each) if each.dim() else 1 for each in operands)
            self.gathers_rows |= length > 1 and length % self.batch.samples == 0
            self.has_gathered |= self.gathers_rows
        return result

    def _is_within_a_sample(self, scalar: TracedScalar) -> bool:
        """Such a number is no term: the other ranks' numbers at its place belong to other samples."""
        if scalar.function is None and self.batch.samples == 1 and getattr(scalar.value, "shape", None):
            return True  # `x.sum(-1)` has one number to a sample
        if self._single.row_of(scalar.value) is None:
            return False
        return scalar.reduction != "sum" and _name(scalar) not in _ADDITIONS  # a total may still come of it

    def _record_use_of_count(self, is_read: bool) -> None:
        caller = CallStack()
        if caller.inside(ProcessState.pre_forward.__code__) is None:  # which takes checksums of the inputs
            self.uses_count, self._is_count_only_read = True, is_read
            self._trainer_would_scale = is_in_stock_compute_loss(caller)
        caller.release()

    def whole_term(self, loss: torch.Tensor, ranks: int) -> LossTerm:
        """The loss as one term, for where its parts are not known."""
        scalar = self.of(loss)
        if not self.uses_count or self.count is None:
            return LossTerm(loss, TermKind.MEAN, self.weight)
        if scalar is not None and scalar.reduction == "mean" and self._is_count_only_read:  # as for a log
            return LossTerm(loss, TermKind.MEAN, scalar.count)
        return self._share(loss, is_scaled=scalar is not None and _is_product_with(scalar, ranks))

    def terms(self, loss: torch.Tensor, ranks: int) -> tuple[list[LossTerm], Formula]:
        terms: list[LossTerm] = []
        has_share = False

        def visit(node: Any, is_scaled: bool, sums: TermKind | None) -> Formula:
            """`is_scaled`: the script multiplies it by the number of ranks. `sums`: the kind of any sum."""
            nonlocal has_share
            if type(node) is tuple:
                parts = [visit(part, is_scaled, sums) for part in node]
                return lambda values: tuple(part(values) for part in parts)
            value = _value(node)
            if not isinstance(value, torch.Tensor) or id(value) in self._from_count:
                return lambda values: value
            if not isinstance(node, TracedScalar) or node.function is None:
                if not _is_term(node, sums):
                    return lambda values: value
                terms.append(self._leaf(node, sums))
                return next
            (args, kwargs), name = node.arguments, _name(node)
            if name in _DIVISIONS and len(args) == 2 and value.numel() == 1:
                divisor = _value(args[1])
                if self._is_from_count(divisor):
                    has_share = True
                    is_scaled |= _is_product_with(args[0], ranks) or self._is_count_over(divisor, ranks)
                    terms.append(self._share(value, is_scaled))
                    return next
                if _has_sum(args[0]) and _is_count(args[1], args[0]):
                    terms.append(LossTerm(value, TermKind.MEAN, abs(_unclamped(args[1]))))
                    return next
                if _has_sum(args[0]) and _has_sum(args[1]):  # as in a Dice loss
                    sums = TermKind.TOTAL
            elif name in _PRODUCTS:
                is_scaled |= _is_product_with(node, ranks)
                is_zero = any(type(each) in (int, float) and not each for each in args)
                # Any other factor may be one over the batch size.
                sums = TermKind.MEAN if is_zero else sums or TermKind.DOUBTFUL
            if value.requires_grad and not _has_gradient(args):  # it is the output of an autograd Function
                terms.append(LossTerm(value, TermKind.MEAN, self.weight))
                return next
            positional, named = visit(args, is_scaled, sums), visit(tuple(kwargs.values()), is_scaled, sums)
            return lambda values: node.computed_from(
                (positional(values), dict(zip(kwargs, named(values), strict=True)))
            )

        formula = visit(self.of(loss) or loss, False, None)
        is_count_hidden = self.uses_count and not has_share  # as in a fused kernel
        if is_count_hidden or any(each.value.numel() != 1 for each in terms):
            return [self.whole_term(loss, ranks)], next
        return terms, formula

    def _leaf(self, node: Any, sums: TermKind | None) -> LossTerm:
        value, reduction = _value(node), getattr(node, "reduction", None)
        if reduction == "mean":
            return LossTerm(value, TermKind.MEAN, node.count)
        if reduction is None:
            return LossTerm(value, TermKind.MEAN, self.weight)
        # `x.sum()` may add up numbers that are means already. A loss function's sum is over the samples.
        kind = sums or (TermKind.TOTAL if node in self._summed_losses else TermKind.DOUBTFUL)
        return LossTerm(
            value, kind if reduction == "sum" else TermKind.DOUBTFUL, 1, self._locations.get(node)
        )

    def _share(self, value: torch.Tensor, is_scaled: bool) -> LossTerm:
        assert self.count is not None
        if is_scaled and not self._trainer_would_scale:  # the script has made up for DDP's average itself
            return LossTerm(value, TermKind.LOCAL_SHARE)
        return (
            LossTerm(value, TermKind.TOTAL)
            if self._is_total
            else LossTerm(value, TermKind.LOCAL_SHARE, self.count)
        )

    def _is_from_count(self, divisor: Any) -> bool:
        if isinstance(divisor, int | float):
            return self.uses_count and self.count is not None and divisor == float(self.count)
        return id(divisor) in self._from_count

    def _is_count_over(self, divisor: Any, ranks: int) -> bool:
        assert self.count is not None
        return divisor is not self.count and math.isclose(float(divisor) * ranks, self.count, rel_tol=1e-4)


def _value(node: Any) -> Any:
    return node.value if isinstance(node, TracedScalar) else node


def _name(node: Any) -> str:
    """Of the function that made a scalar from other scalars."""
    return node.function.__name__.strip("_") if isinstance(node, TracedScalar) and node.function else ""


def _unclamped(count: Any) -> Any:
    """A count is clamped only to avoid 0 / 0, and a rank that counts nothing must get no weight."""
    return _value(_operands(count)[0] if _name(count) in _CLAMPS else count)


def _operands(node: Any) -> list[Any]:
    return list(node.arguments[0]) if isinstance(node, TracedScalar) and node.function else []


def _is_term(node: Any, sums: TermKind | None) -> bool:
    """False for a constant, and for an integer that may be an index or a condition."""
    value = _value(node)
    if getattr(node, "reduction", None) is None:
        return value.requires_grad or (value.is_floating_point() and not torch.is_grad_enabled())
    return value.is_floating_point() or sums is TermKind.TOTAL


def _is_count(divisor: Any, dividend: Any) -> bool:
    """Whether a divisor comes from the data alone. Evaluation has no graph to show that, so its form must."""
    if torch.is_grad_enabled():
        return not _has_gradient(divisor)
    is_real = torch.as_tensor(_value(divisor)).is_floating_point()
    return not _has_sum(divisor) or not is_real or getattr(dividend, "reduction", None) == "sum"


def _has_gradient(node: Any) -> bool:
    return (
        any(map(_has_gradient, node))
        if type(node) is tuple
        else getattr(_value(node), "requires_grad", False)
    )


def _has_sum(node: Any) -> bool:
    """Whether it holds a sum that has not been divided yet."""
    parts = node if type(node) is tuple else _operands(node)
    if _name(node) in _DIVISIONS:
        return False
    return getattr(node, "reduction", None) == "sum" or any(map(_has_sum, parts))


def _is_product_with(node: Any, factor: int) -> bool:
    has_factor = any(type(each) is int and each == factor for each in _operands(node))
    return has_factor and _name(node) in _PRODUCTS
