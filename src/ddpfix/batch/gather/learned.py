"""Learns each leaf's gather operation in a trial, and applies those rules to later calls."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..chunk import ChunkResult
from ..closeness import are_close, rows_agree
from . import ops
from .gatherer import UNKNOWN, Gatherer, value_of
from .links import GatheredTensor, Sources, find_sources, linked
from .ops import CannotGather, GatherOp, LeafValues
from .reductions import TracedScalar

OP_OF_REDUCTION: dict[str | None, GatherOp] = {
    "mean": ops.counted_mean,
    "sum": ops.total,
    "max": ops.largest,
    "min": ops.smallest,
}
# Where all the replicas' values are equal, these give nothing that `same` does not.
_IMPLIED_BY_SAME = (ops.mean, ops.largest, ops.smallest, ops.overlaid)
ANY_KEY = "[*]"  # ends a path whose one rule is for all the keys of a container


class _TermsDiffer(CannotGather):
    """A scalar's terms differ from one device's, so no rule for it can be right, however near it comes."""


@dataclass
class GatherRules:
    """What a trial learned about one kind of call. It holds no tensor."""

    tolerance: float
    # By path: every operation that gave the one-device value. If they disagree later, a trial runs.
    leaves: dict[str, tuple[GatherOp, ...]] = field(default_factory=dict)
    lengths: dict[str, int] = field(default_factory=dict)  # of the lists that hold fixed fields
    sample_lists: set[str] = field(default_factory=set)  # the lists that hold one item for each sample
    recomputed: dict[str, Any] = field(default_factory=dict)  # the function that makes a scalar
    checked: set[str] = field(default_factory=set)  # gathered in the only possible way, and found right
    logs_of_chunks: set[str] = field(default_factory=set)  # logs that keep every replica's entries
    sources: Sources = field(default_factory=dict)  # the results that are computed from other results
    read_zero: bool = False  # Python read a zero from some chunk, as `max(count, 1)` may
    may_be_chance: bool = False  # some rule does not follow from how its value was computed


class LearningGatherer(Gatherer):
    """In a trial: finds the operations that give each part's one-device value, and fills `rules`."""

    def __init__(
        self,
        chunks: Sequence[ChunkResult],
        sizes: Sequence[int],
        overrides: Mapping[str, int | str],
        whole: ChunkResult,
        tolerance: float,
        generator_states: Sequence[torch.Tensor] = (),
    ) -> None:
        super().__init__(chunks, sizes, overrides)
        self._generator_states = generator_states  # those that the whole batch's forward saved
        self.whole, self.rules = whole, GatherRules(tolerance, read_zero=_read_zero(chunks))
        self.rules.may_be_chance = bool(whole.trace and whole.trace.read_zero)
        self._with_graph: dict[str, torch.Tensor] = {}

    def finish(self) -> GatherRules:
        leaves = self.rules.leaves
        concatenated = [
            path for path in self._with_graph if isinstance(leaves.get(path, (None,))[0], ops.CONCATENATIONS)
        ]
        self.rules.sources = find_sources(self._with_graph, concatenated)
        return self.rules

    def on_tensor(self, path: str, gathered: GatheredTensor, whole: Any) -> None:
        if ops.is_tensor(whole) and whole.grad_fn is not None:
            self._with_graph[path] = whole

    def overridden(self, op: GatherOp, parts: LeafValues, path: str, whole: Any) -> Any:
        """A dimension has to give the one-device value. A sum, a mean or the first is the user's choice."""
        result = ops.attempt(op, parts)
        if isinstance(op, ops.Concatenate):
            if result.shape != getattr(whole, "shape", None):
                raise CannotGather(f"gather= names dim {op.dim}, which gives another shape than one device's")
            self.checked(result, path, whole)
            self.rules.leaves[path] = (op,)
        return result

    def check_samples(self, scalars: Sequence[TracedScalar], path: str, whole: Any) -> None:
        if self.rules.leaves[path] != (OP_OF_REDUCTION.get(scalars[0].reduction),):
            return
        expected, parts = getattr(whole, "samples", None), [each.samples for each in scalars]
        agrees = rows_agree(parts, expected, self.rules.tolerance)
        if agrees is False or not _counts_agree(scalars, whole):
            raise _TermsDiffer(ops.CHANGES, path)
        if agrees is None and getattr(parts[0], "shape", None) == getattr(expected, "shape", ()):
            # What was reduced is a constant, or is itself a reduction that may not gather.
            self.rules.may_be_chance |= not self.agrees(parts[0], expected)

    def agrees(self, value: Any, whole: Any) -> bool:
        return are_close(value, whole, self.rules.tolerance)

    def logs_once(self, path: str, is_once: bool | None = None) -> bool:
        if not is_once:
            self.rules.logs_of_chunks.add(path)
        return bool(is_once)

    def scalar_of_whole(self, whole: Any) -> Any:
        return self.whole.traced(whole)

    def leaf(self, parts: LeafValues, path: str, whole: Any, reduction: str | None) -> Any:
        if any(whole is state for state in self._generator_states):  # each GPU has its own
            self.rules.leaves[path] = (ops.first,)
            return ops.first(parts)
        results = {}
        known = self.rules.leaves.get(path) if path.endswith(ANY_KEY) else None
        implied = [OP_OF_REDUCTION[reduction]] if reduction in OP_OF_REDUCTION else []
        for op in (*implied, *ops.candidates(parts, whole)):
            if (ops.same in results and op in _IMPLIED_BY_SAME) or op not in (known or [op]):
                continue
            if (result := self._if_right(op, parts, whole)) is not UNKNOWN:
                results[op] = result
                if op in implied:
                    break
        if not results:
            is_value = ops.is_tensor(whole) or _are_plain(parts)
            raise CannotGather(ops.CHANGES if is_value else f"a {type(whole).__name__} cannot be joined")
        self.rules.leaves[path] = tuple(results)
        self.rules.may_be_chance |= ops.mean in results
        return next(iter(results.values()))

    def _if_right(self, op: GatherOp, parts: LeafValues, whole: Any) -> Any:
        """What `op` gives, if that is the one-device value, and else UNKNOWN."""
        if isinstance(op, ops.Concatenate | ops.Interleave) and ops.are_plain([*parts.values, whole], op.dim):
            # Part by part, since a second copy of a large result may not fit.
            pairs = op.paired(parts, whole.detach())
            return whole.detach() if pairs and all(self.agrees(*pair) for pair in pairs) else UNKNOWN
        try:
            result = ops.attempt(op, parts)
        except CannotGather:
            return UNKNOWN
        return result if self.agrees(result, whole) else UNKNOWN

    def sequence(self, values: Sequence[Any], path: str, whole: Any) -> Any:
        if whole and len(whole) == sum(map(len, values)):
            self.rules.sample_lists.add(path)
            return self.checked(self.concatenated(values), path, whole)
        self.rules.sample_lists.discard(path)
        self.rules.lengths[path] = len(whole)
        return self.by_key(values, path, whole)

    def arithmetic(self, scalars: Sequence[TracedScalar], path: str, whole: Any) -> Any:
        if getattr(whole, "function", None) is not scalars[0].function or self._is_constant(scalars, whole):
            return UNKNOWN
        try:
            result = self.recomputed(scalars, path, whole)
        except _TermsDiffer:
            raise
        except CannotGather:
            return UNKNOWN
        if not self.agrees(result, whole.value):
            return UNKNOWN
        self.rules.recomputed[path] = whole.function
        return result

    def _is_constant(self, scalars: Sequence[TracedScalar], whole: TracedScalar) -> bool:
        """A penalty over the weights has many terms, and none depends on the batch."""
        return whole.depth > 8 and all(are_close(each.value, whole.value, 0) for each in scalars)

    def checked(self, value: Any, path: str, whole: Any) -> Any:
        if not self.agrees(value, value_of(whole)):
            raise CannotGather(ops.CHANGES, path)
        self.rules.checked.add(path)
        return value


def _counts_agree(scalars: Sequence[TracedScalar], whole: Any) -> bool:
    """A mean has to be over the same elements: the chunks' together, or all of them in each chunk."""
    if scalars[0].reduction != "mean" or getattr(whole, "count", None) is None:
        return True
    counts, expected = [float(each.count) for each in scalars], float(whole.count)
    return math.isclose(sum(counts), expected, rel_tol=1e-2 * (expected % 1 != 0)) or set(counts) == {
        expected
    }


def _read_zero(chunks: Sequence[ChunkResult]) -> bool:
    return any(each.trace and True in each.trace.read_zero for each in chunks)


def _are_plain(parts: LeafValues) -> bool:
    return all(
        isinstance(value, int | float | str | None) or hasattr(value, "shape") for value in parts.values
    )


class RuleGatherer(Gatherer):
    """In a real call: applies a trial's rules, and refuses whatever that trial did not see."""

    def __init__(
        self,
        chunks: Sequence[ChunkResult],
        sizes: Sequence[int],
        overrides: Mapping[str, int | str],
        rules: GatherRules,
    ) -> None:
        super().__init__(chunks, sizes, overrides)
        self._rules = rules
        if _read_zero(chunks) and not rules.read_zero:
            raise CannotGather("forward read a zero from one chunk, which no trial has seen", "output")
        self._with_graph: dict[str, GatheredTensor] = {}

    def on_tensor(self, path: str, gathered: GatheredTensor, whole: Any) -> None:
        if path in self._rules.sources and gathered.tensor.grad_fn is not None:
            self._with_graph[path] = gathered

    def with_links(self, value: Any) -> Any:
        """Call it on all that was gathered, at once. See `links.py`."""
        if not self._with_graph:
            return value
        return linked(value, self._rules.sources, self._with_graph, self._rules.leaves, self.sizes)

    def logs_once(self, path: str, is_once: bool | None = None) -> bool:
        return path not in self._rules.logs_of_chunks

    def leaf(self, parts: LeafValues, path: str, whole: Any, reduction: str | None) -> Any:
        if path not in self._rules.leaves:
            raise CannotGather("no trial has seen it")
        result, *others = (ops.attempt(op, parts) for op in self._rules.leaves[path])
        if not all(are_close(other, result, self._rules.tolerance) for other in others):
            raise CannotGather("the trial fitted several joins, which now disagree")
        return result

    def sequence(self, values: Sequence[Any], path: str, whole: Any) -> Any:
        length = self._rules.lengths.get(path, 0)
        if path in self._rules.sample_lists:
            return self.concatenated(values)
        return self.by_key(values, path, whole, max(length - 1, 0) if isinstance(values[0], list) else None)

    def arithmetic(self, scalars: Sequence[TracedScalar], path: str, whole: Any) -> Any:
        is_known = self._rules.recomputed.get(path) is scalars[0].function
        return self.recomputed(scalars, path, whole) if is_known else UNKNOWN

    def checked(self, value: Any, path: str, whole: Any) -> Any:
        if path not in self._rules.checked:
            raise CannotGather("no trial has seen it", path)
        return value
