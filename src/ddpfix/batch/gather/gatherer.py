"""Walks the replicas' results in step, and gathers each leaf by a rule."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ...replicas.writes import ABSENT
from ...utils.trees import ATOMS, Attribute, label, map_tensors, parts_of, rebuilt
from ..chunk import ChunkResult
from . import ops
from .links import GatheredTensor
from .ops import CannotGather, GatherOp, LeafValues, is_tensor
from .reductions import TracedScalar

UNKNOWN: Any = object()  # in the place of the one-device value, outside a trial
_MAX_DEPTH = 200
_NAMED: dict[Any, GatherOp] = {"first": ops.first, "mean": ops.mean, "sum": ops.total}


class Gatherer:
    """For one call. A subclass chooses the rules: it learns them in a trial, looks them up, or guesses.

    The result has the types of the first replica's, and what was one object there is one object in it. A
    path names a part, as in `output['loss']`. `<n>` in a path leads into the terms of a traced scalar.
    `whole` is the one-device value in a trial, and UNKNOWN outside one. Failure raises `CannotGather`.
    """

    def __init__(
        self, chunks: Sequence[ChunkResult], sizes: Sequence[int], overrides: Mapping[str, int | str]
    ) -> None:
        self.chunks, self.sizes, self._overrides = chunks, sizes, overrides
        self.device = chunks[0].device
        self.used_traces = False
        self._done: dict[tuple[int, ...], tuple[Any, Any]] = {}
        self._overridden: set[str | None] = set()
        self._depth = 0

    def leaf(self, parts: LeafValues, path: str, whole: Any, reduction: str | None) -> Any:
        """The gathered value of something that has no parts."""
        raise NotImplementedError

    def sequence(self, values: Sequence[Any], path: str, whole: Any) -> Any:
        """A gathered list or tuple, which holds either one item for each sample or fixed fields."""
        raise NotImplementedError

    def arithmetic(self, scalars: Sequence[TracedScalar], path: str, whole: Any) -> Any:
        """The scalar computed again from its gathered terms. UNKNOWN if it is to be gathered as a leaf."""
        raise NotImplementedError

    def logs_once(self, path: str, is_once: bool | None = None) -> bool:
        """Whether equal entries in a log are one entry on one device. A trial says so through `is_once`."""
        return True

    def check_samples(self, scalars: Sequence[TracedScalar], path: str, whole: Any) -> None:
        """In a trial: compare what was reduced, since the reduction averages differences away."""

    def on_tensor(self, path: str, gathered: GatheredTensor, whole: Any) -> None:
        """Told of each tensor in the result, or in a write, once it is gathered."""

    def overridden(self, op: GatherOp, parts: LeafValues, path: str, whole: Any) -> Any:
        """The value of a leaf that `gather=` names."""
        return ops.attempt(op, parts)

    def scalar_of_whole(self, whole: Any) -> Any:
        return whole

    def gather(self, values: Sequence[Any], path: str, whole: Any = UNKNOWN, old: Any = ABSENT) -> Any:
        if (original := self._common_original(values)) is not UNKNOWN:
            return original
        key = tuple(map(id, values))
        if key not in self._done or type(values[0]) in ATOMS:
            if self._depth > _MAX_DEPTH:
                raise CannotGather("it is nested too deeply, or holds itself", path[:80])
            self._depth += 1
            try:
                self._done[key] = self._gather(values, path, whole, old), values
                if is_tensor(self._done[key][0]) and "<" not in path:
                    self.on_tensor(path, GatheredTensor(self._done[key][0], values), whole)
            except CannotGather as error:
                error.path = error.path or path
                raise
            finally:
                self._depth -= 1
        return self._done[key][0]

    def _common_original(self, values: Sequence[Any]) -> Any:
        """A part of the model or of the arguments, or an object that the replicas share."""
        found = [
            each.originals.get(id(value), UNKNOWN) for each, value in zip(self.chunks, values, strict=True)
        ]
        if found[0] is not UNKNOWN and all(each is found[0] for each in found):
            return found[0]
        is_shared = type(values[0]) not in (*ATOMS, tuple) and all(value is values[0] for value in values)
        return values[0] if is_shared and len(values) > 1 else UNKNOWN

    def _gather(self, values: Sequence[Any], path: str, whole: Any, old: Any) -> Any:
        first = values[0]
        if isinstance(first, nn.Module | nn.Parameter):
            raise CannotGather("forward makes a new layer or parameter there")
        if is_tensor(first) and (how := self._override(path)) is not None:
            op = ops.Concatenate(how) if isinstance(how, int) else _NAMED[how]
            return self.overridden(op, self.leaf_values(values, old), path, whole)
        scalars = [each.traced(value) for each, value in zip(self.chunks, values, strict=True)]
        if all(isinstance(scalar, TracedScalar) for scalar in scalars):
            return self._scalar(scalars, path, self.scalar_of_whole(whole), old)
        values, whole = [value_of(value) for value in values], value_of(whole)
        if all(isinstance(value, torch.device) for value in values):
            return first
        if any(type(value) is not type(first) for value in values) or parts_of(first) is None:
            return self.leaf(self.leaf_values(values, old), path, whole, None)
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
        parts = self.leaf_values([each.value for each in scalars], old)
        if reduction == "mean":
            parts = parts._replace(counts=[each.count for each in scalars])
        gathered = self.leaf(parts, path, value_of(whole), reduction)
        self.check_samples(scalars, path, whole)
        return gathered

    def recomputed(self, scalars: Sequence[TracedScalar], path: str, whole: Any) -> Any:
        arguments = self._terms(
            [each.arguments for each in scalars], path, getattr(whole, "arguments", UNKNOWN)
        )
        return ops.attempt(lambda _: scalars[0].computed_from(arguments), LeafValues((), ()))

    def _terms(self, values: Sequence[Any], path: str, whole: Any) -> Any:
        first = values[0]
        if type(first) not in (tuple, dict):
            return self.gather(values, path, whole)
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
        gathered = {}
        for index, key in enumerate(tables[0]):
            position = index if last_known is None else min(index, last_known)
            step = label(key if isinstance(key, str | Attribute) else position)
            part = UNKNOWN if wholes is None else wholes[key]
            gathered[key] = self.gather([table[key] for table in tables], path + step, part)
        return rebuilt(values[0], gathered)

    def _merged(self, values: Sequence[Any], tables: list[dict[Any, Any]], path: str, whole: Any) -> Any:
        """A mapping with a key for each sample."""
        merged = {key: part for table in tables for key, part in table.items()}
        if not isinstance(values[0], Mapping) or len(merged) < sum(map(len, tables)):
            raise CannotGather("it holds other keys or items in each replica")
        return self.checked(self.on_output_device(rebuilt(values[0], merged)), path, whole)

    def checked(self, value: Any, path: str, whole: Any) -> Any:
        """`value`, which had only one way to be gathered, if a trial has shown that way to be right."""
        return value

    def concatenated(self, values: Sequence[Any]) -> Any:
        items = [self.on_output_device(item) for value in values for item in value]
        return rebuilt(values[0], dict(enumerate(items)))

    def on_output_device(self, value: Any) -> Any:
        for chunk_result in self.chunks:
            if id(value) in chunk_result.originals and not is_tensor(value):
                return chunk_result.originals[id(value)]
        return map_tensors(self._to_output_device, value)

    def leaf_values(self, values: Sequence[Any], old: Any) -> LeafValues:
        values = [self._keeping_replicas_alive(value) if is_tensor(value) else value for value in values]
        return LeafValues(values, self.sizes, old, self.device if self.device.type == "cuda" else None)

    def _keeping_replicas_alive(self, tensor: torch.Tensor) -> torch.Tensor:
        for chunk_result in self.chunks:
            tensor = chunk_result.keeping_replica_alive(tensor)
        return tensor

    def _to_output_device(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = self._keeping_replicas_alive(tensor)
        return tensor.to(self.device) if tensor.is_cuda else tensor

    def _override(self, path: str) -> int | str | None:
        if not self._overrides or not path.startswith("output") or "<" in path:
            return None
        steps = [step.strip("]'") for step in path.replace("[", ".").split(".")]
        # A name is a path from the top, with or without "output". It may also start at a key further down,
        # unless that is an index or the top level has the same key. The most specific name wins.
        top = {label(key).strip(".[]'") for key in parts_of(self.chunks[0].result) or ()}
        starts = [
            start for start, step in enumerate(steps) if start < 2 or not (step.isdigit() or step in top)
        ]
        names = [
            ".".join(steps[start:stop])
            for stop in range(len(steps), 0, -1)
            for start in starts
            if start < stop
        ]
        name = next((name for name in names if name in self._overrides), None)
        self._overridden.add(name)
        return None if name is None else self._overrides[name]

    def unused_overrides(self) -> str:
        return ", ".join(repr(name) for name in self._overrides if name not in self._overridden)


def value_of(value: Any) -> Any:
    return value.value if isinstance(value, TracedScalar) else value
