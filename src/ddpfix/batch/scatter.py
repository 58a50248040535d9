"""A guess, from shapes, at how one call's arguments divide into samples."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from ..inspection.edges import MAX_ITEMS
from ..inspection.kinds import Kind, kind_of
from ..replicas.replica import Isolated, Replica
from ..replicas.tensor_copies import MAX_KEPT_ELEMENTS
from ..replicas.writes import ARGUMENT_PREFIX, TrackedTensor
from ..utils.devices import input_filter
from ..utils.trees import ATOMS, Attribute, map_tensors, parts_of, rebuilt, tensors_in

_MAX_DEPTH = 12
_OPEN_KINDS = (Kind.DICT, Kind.LIST, Kind.TUPLE, Kind.OBJECT)


class Arguments(NamedTuple):
    """The arguments of one call, with the names that `split=` knows them by."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    names: tuple[str, ...]  # of the positional arguments

    @classmethod
    def of(cls, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Arguments":
        try:
            parameters = list(inspect.signature(model.forward).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        return cls(
            args, kwargs, tuple(each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD)
        )

    def named(self) -> Iterator[tuple[str, Any]]:
        for index, value in enumerate(self.args):
            yield (self.names[index] if index < len(self.names) else str(index)), value
        yield from self.kwargs.items()

    def tensors(self) -> Iterator[torch.Tensor]:
        return tensors_in((self.args, self.kwargs))


@dataclasses.dataclass
class _Part:
    """An argument, or something inside one."""

    path: str
    value: Any
    parts: dict[Any, "_Part"] | None = None
    is_named: bool = False  # by `split=`
    dim: int | None = None  # along which it is split


class Scatter:
    """How one call's arguments divide into chunks. It is a guess until a trial has checked it.

    An object that is passed twice stays one object in each chunk. The arguments are never changed.
    """

    def __init__(self, arguments: Arguments, overrides: Mapping[str, int | None], max_chunks: int) -> None:
        self.arguments, self._overrides = arguments, overrides
        self._seen: dict[int, _Part] = {}
        self._roots = [self._read(name, value, 0) for name, value in arguments.named()]
        self.batch_size = self._find_batch_size()
        count = min(max_chunks, self.batch_size)
        self.sizes = tuple(
            self.batch_size // count + (index < self.batch_size % count) for index in range(count)
        )
        self.dims: dict[str, int] = {}  # path: dim
        self.is_guess = False
        self.constants: list[Any] = []  # they may choose a branch, or be new on every call
        shape = tuple(entry for argument in self._roots for entry in self._decide(argument))
        breaks_pairs = self.batch_size % 2 == 0 and any(size % 2 for size in self.sizes)
        self.structure = (shape, count, len(set(self.sizes)) == 1, 1 in self.sizes, breaks_pairs)
        self._should_move = input_filter([each.value for each in self._seen.values() if each.parts is None])

    def _read(self, path: str, value: Any, depth: int) -> _Part:
        if type(value) not in ATOMS and id(value) in self._seen:
            return self._seen[id(value)]
        argument = _Part(path, value)
        prefixes = [name for name in self._overrides if path == name or path.startswith(f"{name}.")]
        if prefixes:
            argument.is_named, argument.dim = True, self._overrides[max(prefixes, key=len)]
        if type(value) not in ATOMS:
            self._seen[id(value)] = argument
            if depth < _MAX_DEPTH and _can_open(value) and (parts := parts_of(value)) is not None:
                read = {
                    key: self._read(f"{path}.{_name(key)}", part, depth + 1) for key, part in parts.items()
                }
                argument.parts = read  # only now, so that a cycle ends at an argument with no parts
        return argument

    def _find_batch_size(self) -> int:
        arguments = [each for each in self._seen.values() if not each.is_named or each.dim is not None]
        tensors = [each for each in arguments if isinstance(each.value, torch.Tensor) and each.value.dim()]
        for each in tensors:
            if each.dim is not None:
                return _length(each)
        if not tensors:
            return 0
        # A list of sequences or images, each of its own size, is itself the batch.
        first = tensors[0].value
        for each in arguments:
            if type(each.value) is list and each.value and each.value[0] is first:
                lengths = {len(item) for item in each.value if isinstance(item, torch.Tensor) and item.dim()}
                outside = {len(other.value) for other in tensors if not other.path.startswith(each.path)}
                if len(lengths) > 1 or (len(each.value) in outside and len(first) not in outside):
                    return len(each.value)
        # A time step or a temperature of length 1 may come before the batch.
        is_scalar = first.numel() == 1 and len(tensors) > 1
        return len(tensors[1].value if is_scalar else first)

    def _decide(self, argument: _Part, above: tuple[int, ...] = ()) -> Iterator[tuple[Any, ...]]:
        value = argument.value
        if id(argument) in above:
            return
        if not argument.is_named and self._has_one_item_to_a_sample(value):
            argument.dim, self.is_guess = 0, True
        elif argument.is_named and argument.dim is not None and not self._can_divide(argument):
            argument.dim = None
        if argument.dim is not None:
            self.dims[argument.path] = argument.dim
        if isinstance(value, torch.Tensor):
            yield argument.path, argument.dim, value.dim(), value.dtype, value.is_cuda
        elif argument.parts and argument.dim is None and not _is_plain_list(value):
            yield argument.path, type(value)
            for part in argument.parts.values():
                yield from self._decide(part, (*above, id(argument)))
        else:
            yield argument.path, argument.dim, type(value), value is True
            if type(value) in (int, str, float):
                self.constants.append(value == 0 if type(value) is float else value)

    def _has_one_item_to_a_sample(self, value: Any) -> bool:
        if _is_array(value):
            return len(value.shape) > 0 and value.shape[0] == self.batch_size and _is_dense(value)
        if type(value) not in (list, tuple) or len(value) != self.batch_size:
            return False
        tensors = list(tensors_in(value))
        return not tensors or not all(each.dim() and len(each) == self.batch_size for each in tensors)

    def _can_divide(self, argument: _Part) -> bool:
        if not _is_array(argument.value):
            return argument.dim == 0 and self._has_one_item_to_a_sample(argument.value)
        if not argument.value.shape:
            return False
        if _length(argument) != self.batch_size:
            raise ValueError(
                f"ddpfix: split= divides `{argument.path}` along dim {argument.dim}, of length "
                f"{_length(argument)}, but the batch has {self.batch_size} samples. "
                "Give None to copy it whole."
            )
        return True

    def alternatives(self) -> Iterator[Mapping[str, int | None]]:
        """Other readings of the shapes, as values for `split=`."""
        shapes = {
            each.path: each.value.shape
            for each in self._seen.values()
            if isinstance(each.value, torch.Tensor)
        }
        guessed = [path for path in self.dims if path in shapes]
        if self._overrides or not guessed:
            return
        if len(first := shapes[guessed[0]]) > 1:
            dims = {
                path: 1 if shape[1:2] == first[1:2] else 0 if shape[:1] == first[1:2] else None
                for path, shape in shapes.items()
            }
            yield {path: dim for path, dim in dims.items() if dim is not None or path in guessed}
        # The state of an RNN is (layers, batch, features), even beside batch-first input.
        if states := {
            path: 1
            for path, shape in shapes.items()
            if path != guessed[0] and len(shape) > 2 and shape[1] == self.batch_size
        }:
            yield states
        if len(self.dims) > 1:
            yield from ({path: None} for path in reversed(self.dims))

    def chunk(self, index: int | None, replica: Replica) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """One replica's arguments, or all of them for None. Forward may write them: they are copies."""
        span = slice(0, self.batch_size)
        if index is not None:
            span = slice(sum(self.sizes[:index]), sum(self.sizes[: index + 1]))
        made: dict[int, Any] = {}
        values = [self._chunk_of(argument, span, replica, made) for argument in self._roots]
        count = len(self.arguments.args)
        return tuple(values[:count]), dict(zip(self.arguments.kwargs, values[count:], strict=True))

    def _chunk_of(self, argument: _Part, span: slice, replica: Replica, made: dict[int, Any]) -> Any:
        value = argument.value
        if id(argument) in made or id(value) in replica.copies:
            return made.get(id(argument), replica.copies.get(id(value)))
        made[id(argument)] = value
        if isinstance(value, torch.Tensor):
            part = (
                value
                if argument.dim is None
                else value.narrow(argument.dim, span.start, span.stop - span.start)
            )
            copy = self._copy(part, replica)
            replica.tracker.add_tensors([TrackedTensor(ARGUMENT_PREFIX + argument.path, value, copy)])
        elif argument.dim is not None and _is_array(value):
            return value[(slice(None),) * (argument.dim % value.ndim) + (span,)].copy()
        elif argument.dim is not None:
            copy = map_tensors(lambda tensor: self._copy(tensor, replica), value[span])
            if type(value) is list:
                replica.tracker.add_samples(ARGUMENT_PREFIX + argument.path, value, copy)
        elif argument.parts is not None:
            copy = rebuilt(
                value,
                {key: self._chunk_of(part, span, replica, made) for key, part in argument.parts.items()},
            )
            if not isinstance(value, tuple):
                replica.tracker.add_holder(ARGUMENT_PREFIX + argument.path, value, copy)
        else:
            return replica.device if isinstance(value, torch.device) and value.type == "cuda" else value
        if copy is not value:
            replica.tracker.originals[id(copy)] = value
            replica.tracker.kept.append(copy)
        made[id(argument)] = copy
        return copy

    def _copy(self, tensor: torch.Tensor, replica: Replica) -> torch.Tensor:
        device = replica.device if self._should_move(tensor) else tensor.device
        if isinstance(replica.role, Isolated):  # its graph must not reach the caller's
            return tensor.detach().requires_grad_(tensor.requires_grad).to(device, copy=True)
        return tensor.to(device, copy=tensor.numel() <= MAX_KEPT_ELEMENTS)


def _can_open(value: Any) -> bool:
    if isinstance(value, list | tuple | Mapping):
        return len(value) <= MAX_ITEMS
    return kind_of(value) in _OPEN_KINDS


def _is_plain_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(type(item) in ATOMS for item in value)


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or type(value).__name__ == "ndarray"


def _is_dense(value: Any) -> bool:
    return not isinstance(value, torch.Tensor) or (value.layout is torch.strided and not value.is_nested)


def _length(argument: _Part) -> int:
    shape, dim = argument.value.shape, argument.dim or 0
    if not -len(shape) <= dim < len(shape):
        raise ValueError(
            f"ddpfix: split= names dim {dim} of `{argument.path}`, whose shape is {tuple(shape)}."
        )
    return shape[dim]


def _name(key: Any) -> str:
    return key.name if isinstance(key, Attribute) else str(key)
