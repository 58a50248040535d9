"""Joins the replicas' results by structure, with a rule for each leaf."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ...replicas.writes import Special
from ...utils.trees import ATOMS, Attribute, label, map_tensors, parts_of, rebuilt
from ..chunk import ChunkResult
from . import ops
from .ops import CannotGather, GatherOp, LeafValues, is_tensor
from .reductions import TracedScalar

UNKNOWN: Any = object()  # in the place of the one-device value, outside a trial
_MAX_DEPTH = 200
_NAMED: dict[Any, GatherOp] = {"first": ops.first, "mean": ops.mean, "sum": ops.total}


class Gatherer:
    """The walk. Subclasses choose the rules: from a trial, from memory, or by guessing."""

    def __init__(
        self, outcomes: Sequence[ChunkResult], sizes: Sequence[int], gather: Mapping[str, int | str]
    ) -> None:
        self.outcomes, self.sizes, self._gather = outcomes, sizes, gather
        self.device = outcomes[0].device
        self.used_traces = False
        self._done: dict[tuple[int, ...], tuple[Any, Any]] = {}
        self._overridden: set[str | None] = set()
        self._depth = 0

    def leaf(self, parts: LeafValues, path: str, whole: Any, reduction: str | None) -> Any:
        raise NotImplementedError

    def sequence(self, values: Sequence[Any], path: str, whole: Any) -> Any:
        raise NotImplementedError

    def arithmetic(self, scalars: Sequence[TracedScalar], path: str, whole: Any) -> Any:
        """The scalar computed again from joined terms. UNKNOWN where it is to be joined as a leaf."""
        raise NotImplementedError

    def logs_once(self, path: str, is_once: bool | None = None) -> bool:
        """Whether equal entries in a log are one entry on one device. A trial says so through `is_once`."""
        return True

    def check_samples(self, scalars: Sequence[TracedScalar], path: str, whole: Any) -> None:
        """In a trial, looks behind a reduction, which averages differences away."""

    def scalar_of_whole(self, whole: Any) -> Any:
        return whole

    def join(self, values: Sequence[Any], path: str, whole: Any = UNKNOWN, old: Any = Special.ABSENT) -> Any:
        if (original := self._common_original(values)) is not UNKNOWN:
            return original
        key = tuple(map(id, values))
        if key not in self._done or type(values[0]) in ATOMS:  # what is one object in forward stays one
            if self._depth > _MAX_DEPTH:
                raise CannotGather("it is nested too deeply, or holds itself", path[:80])
            self._depth += 1
            try:
                self._done[key] = self._join(values, path, whole, old), values
            except CannotGather as error:
                error.path = error.path or path
                raise
            finally:
                self._depth -= 1
        return self._done[key][0]

    def _common_original(self, values: Sequence[Any]) -> Any:
        """A part of the model or of the arguments, or an object that the replicas share."""
        found = [
            each.originals.get(id(value), UNKNOWN) for each, value in zip(self.outcomes, values, strict=True)
        ]
        if found[0] is not UNKNOWN and all(each is found[0] for each in found):
            return found[0]
        is_shared = type(values[0]) not in (*ATOMS, tuple) and all(value is values[0] for value in values)
        return values[0] if is_shared and len(values) > 1 else UNKNOWN

    def _join(self, values: Sequence[Any], path: str, whole: Any, old: Any) -> Any:
        first = values[0]
        if isinstance(first, nn.Module | nn.Parameter):
            raise CannotGather("forward makes a new layer or parameter there")
        if is_tensor(first) and (how := self._override(path)) is not None:
            join = ops.Concatenated(how) if isinstance(how, int) else _NAMED[how]
            return ops.attempt(join, self.parts(values, old))
        scalars = [each.scalar(value) for each, value in zip(self.outcomes, values, strict=True)]
        if all(isinstance(scalar, TracedScalar) for scalar in scalars):
            return self._scalar(scalars, path, self.scalar_of_whole(whole), old)
        values, whole = [value_of(value) for value in values], value_of(whole)
        if all(isinstance(value, torch.device) for value in values):
            return first
        if any(type(value) is not type(first) for value in values) or parts_of(first) is None:
            return self.leaf(self.parts(values, old), path, whole, None)
        if whole is not UNKNOWN and type(whole) is not type(first):
            raise CannotGather("it has another type when the call is split")
        if isinstance(first, list | tuple) and not hasattr(first, "_fields"):
            return self.sequence(values, path, whole)
        return self.by_key(values, path, whole)

    def _scalar(self, scalars: Sequence[Any], path: str, whole: Any, old: Any) -> Any:
        first = scalars[0]
        is_arithmetic = first.function is not None and all(
            each.function is first.function for each in scalars
        )
        if is_arithmetic and (result := self.arithmetic(scalars, path, whole)) is not UNKNOWN:
            self.used_traces = True
            return result
        reduction = first.reduction if all(each.reduction == first.reduction for each in scalars) else None
        self.used_traces |= reduction == "mean"
        parts = self.parts([each.value for each in scalars], old)
        if reduction == "mean":
            parts = parts._replace(counts=[each.count for each in scalars])
        joined = self.leaf(parts, path, value_of(whole), reduction)
        self.check_samples(scalars, path, whole)
        return joined

    def recomputed(self, scalars: Sequence[TracedScalar], path: str, whole: Any) -> Any:
        arguments = self._terms(
            [each.arguments for each in scalars], path, getattr(whole, "arguments", UNKNOWN)
        )
        return ops.attempt(lambda _: scalars[0].computed_from(arguments), LeafValues((), ()))

    def _terms(self, values: Sequence[Any], path: str, whole: Any) -> Any:
        first = values[0]
        if type(first) not in (tuple, dict):
            return self.join(values, path, whole)
        keys = list(first) if type(first) is dict else list(range(len(first)))
        for value in values if whole is UNKNOWN else (*values, whole):
            if type(value) is not type(first) or len(value) != len(first):
                raise CannotGather("its terms differ between the replicas")
        terms = {
            key: self._terms(
                [each[key] for each in values], f"{path}<{key}>", whole if whole is UNKNOWN else whole[key]
            )
            for key in keys
        }
        return terms if type(first) is dict else tuple(terms.values())

    def by_key(self, values: Sequence[Any], path: str, whole: Any, last_known: int | None = None) -> Any:
        tables = [parts_of(value) or {} for value in values]
        wholes = None if whole is UNKNOWN else parts_of(whole) or {}
        if any(table.keys() != tables[0].keys() for table in tables):
            return self._merged(values, tables, path, whole)
        if wholes is not None and wholes.keys() != tables[0].keys():
            raise CannotGather("it holds other keys or more items when the call is whole")
        joined = {}
        for index, key in enumerate(tables[0]):
            position = index if last_known is None else min(index, last_known)
            step = label(key if isinstance(key, str | Attribute) else position)
            part = UNKNOWN if wholes is None else wholes[key]
            joined[key] = self.join([table[key] for table in tables], path + step, part)
        return rebuilt(values[0], joined)

    def _merged(self, values: Sequence[Any], tables: list[dict[Any, Any]], path: str, whole: Any) -> Any:
        """A mapping with a key for each sample."""
        merged = {key: part for table in tables for key, part in table.items()}
        if not isinstance(values[0], Mapping) or len(merged) < sum(map(len, tables)):
            raise CannotGather("it holds other keys or items in each replica")
        return self.checked(self.brought_home(rebuilt(values[0], merged)), path, whole)

    def checked(self, value: Any, path: str, whole: Any) -> Any:
        """For a value that has only one way to be joined."""
        return value

    def concatenated(self, values: Sequence[Any]) -> Any:
        items = [self.brought_home(item) for value in values for item in value]
        return rebuilt(values[0], dict(enumerate(items)))

    def brought_home(self, value: Any) -> Any:
        for chunk_result in self.outcomes:
            if id(value) in chunk_result.originals and not is_tensor(value):
                return chunk_result.originals[id(value)]
        return map_tensors(self._home, value)

    def parts(self, values: Sequence[Any], old: Any) -> LeafValues:
        return LeafValues(
            [self._home(value) if is_tensor(value) else value for value in values], self.sizes, old
        )

    def _home(self, tensor: torch.Tensor) -> torch.Tensor:
        for chunk_result in self.outcomes:
            tensor = chunk_result.kept_whole(tensor)
        return tensor.to(self.device) if tensor.is_cuda else tensor

    def _override(self, path: str) -> int | str | None:
        if not self._gather or not path.startswith("output") or "<" in path:
            return None
        steps = [step.strip("]'") for step in path.replace("[", ".").split(".")]
        names = [".".join(steps[start:stop]) for stop in range(len(steps), 0, -1) for start in range(stop)]
        name = next((name for name in names if name in self._gather), None)
        self._overridden.add(name)
        return None if name is None else self._gather[name]

    def unused_overrides(self) -> str:
        return ", ".join(repr(name) for name in self._gather if name not in self._overridden)


def value_of(value: Any) -> Any:
    return value.value if isinstance(value, TracedScalar) else value
