"""A guess, from shapes, at how one call's arguments divide into samples."""

import dataclasses
import inspect
from collections.abc import Hashable, Iterator, Mapping
from itertools import groupby, islice
from typing import Any, NamedTuple

import torch
from torch import nn

from ..inspection.edges import MAX_ITEMS
from ..inspection.kinds import Kind, kind_of
from ..replicas.replica import Isolated, Replica
from ..replicas.tensor_copies import MAX_KEPT_ELEMENTS
from ..replicas.writes import ARGUMENT_PREFIX, TrackedTensor
from ..utils.devices import input_filter
from ..utils.trees import ATOMS, Attribute, map_tensors, parts_of, plain_value, rebuilt, tensors_in

_MAX_DEPTH = 12
_CHANNELS = (1, 3)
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
class _ArgumentPart:
    """An argument, or something inside one."""

    path: str
    value: Any
    parts: dict[Any, "_ArgumentPart"] | None = None
    is_named: bool = False  # by `split=`
    is_guessed: bool = True  # neither `split=` nor the reading says how to divide it
    dim: int | None = None  # along which it is split


class Reading(NamedTuple):
    """One way to find the batch in a call's shapes. The default is the likeliest. `split=` overrules it."""

    by_item: bool | None = (
        None  # whether the first list of tensors is itself the batch. None: judge by shapes.
    )
    dims: tuple[tuple[str, int | None], ...] = ()  # as in `split=`, but ignored where it does not fit


class Scatter:
    """How one call's arguments divide into chunks. It is a guess until a trial has checked it.

    An object that is passed twice stays one object in each chunk. The arguments are never changed.
    """

    def __init__(
        self,
        arguments: Arguments,
        overrides: Mapping[str, int | None],
        max_chunks: int,
        reading: Reading = Reading(),  # noqa: B008
    ) -> None:
        self.arguments, self.reading, self._overrides, self._max_chunks = (
            arguments,
            reading,
            overrides,
            max_chunks,
        )
        self._seen: dict[tuple[int, object], _ArgumentPart] = {}
        self._matched_overrides: set[str] = set()
        self._roots = [self._read(name, value, 0) for name, value in arguments.named()]
        self._samples: _ArgumentPart | None = None  # the list whose items are the samples
        self.batch_size = self._find_batch_size()
        count = min(max_chunks, self.batch_size)
        self.sizes = tuple(
            self.batch_size // count + (index < self.batch_size % count) for index in range(count)
        )
        self.dims: dict[str, int] = {}  # by the path of each part that is divided
        self.is_guess = False  # `split=` does not name every such part
        self.constants: list[Hashable] = []  # they may choose a branch, or be new on every call
        self.details: list[Hashable] = []  # the same, of shapes and of the items in lists
        layout = tuple((root.path, self._decide(root, ())) for root in self._roots)
        breaks_pairs = self.batch_size % 2 == 0 and any(size % 2 for size in self.sizes)
        chunking = (count, len(set(self.sizes)) == 1, 1 in self.sizes, breaks_pairs, self._pads_differently())
        self.structure = (layout, reading, *chunking)
        self._should_move = input_filter([each.value for each in self._seen.values() if each.parts is None])

    @property
    def by_item(self) -> bool:
        return self._samples is not None

    @property
    def dim(self) -> int:
        """The batch dimension of the first part that is divided."""
        return next(iter(self.dims.values()), 0)

    def with_reading(self, reading: Reading) -> "Scatter":
        is_same = reading == self.reading
        return self if is_same else Scatter(self.arguments, self._overrides, self._max_chunks, reading)

    def unnamed_shapes(self) -> dict[str, torch.Size]:
        """By path, of the tensors that `split=` says nothing about."""
        parts = (each for each in self._seen.values() if not each.is_named)
        return {each.path: each.value.shape for each in parts if isinstance(each.value, torch.Tensor)}

    def first_path(self, value: Any) -> str | None:
        """The path under which `dims` knows an object that is among the arguments, perhaps more than once."""
        part = self._seen.get((id(value), "any"))
        return None if part is None else part.path

    def generators(self) -> dict[str, Any]:
        parts = self._seen.values()
        return {
            ARGUMENT_PREFIX + each.path: each.value for each in parts if kind_of(each.value) is Kind.GENERATOR
        }

    def unused_overrides(self) -> str:
        return ", ".join(repr(name) for name in self._overrides if name not in self._matched_overrides)

    def _read(self, path: str, value: Any, depth: int) -> _ArgumentPart:
        named, read = _longest_prefix(path, self._overrides), _longest_prefix(path, dict(self.reading.dims))
        part = _ArgumentPart(
            path, value, is_named=named is not None, is_guessed=named is None and read is None
        )
        if named is not None:
            self._matched_overrides.add(named)
            part.dim = self._overrides[named]
        elif read is not None:
            part.dim = dict(self.reading.dims)[read]
        if type(value) in ATOMS:
            return part
        # One tensor that is passed under two names is divided as `split=` says for each.
        key = id(value), part.dim if part.is_named and isinstance(value, torch.Tensor) else "any"
        if key in self._seen:
            return self._seen[key]
        self._seen[key] = part
        if depth < _MAX_DEPTH and _can_open(value) and (parts := parts_of(value)) is not None:
            # Assigned last, so that a cycle ends at a part that has no parts.
            part.parts = {
                key: self._read(f"{path}.{_name(key)}", each, depth + 1) for key, each in parts.items()
            }
        return part

    def _find_batch_size(self) -> int:
        parts = [each for each in self._seen.values() if each.is_guessed or each.dim is not None]
        tensors = [each for each in parts if isinstance(each.value, torch.Tensor) and each.value.dim()]
        if not tensors:
            return 0
        told = [each for each in tensors if each.is_named or (not each.is_guessed and _has_dim(each))]
        first = min(told, key=lambda each: not each.is_named, default=tensors[0])
        lists = (
            each
            for each in parts
            if type(each.value) in (list, tuple) and first.path.startswith(f"{each.path}.")
        )
        holder = next((each for each in lists if each.dim in (None, 0) and (each.is_named or not told)), None)
        if holder is not None:
            by_item = self.reading.by_item
            if _looks_like_samples(holder, first, tensors) if by_item is None else by_item:
                self._samples = holder
                return len(holder.value)
        if told:
            return _length(first)
        # A time step or a temperature of length 1 may come before the batch.
        is_scalar = first.value.numel() == 1 and len(tensors) > 1
        return len(tensors[1].value if is_scalar else first.value)

    def _decide(self, part: _ArgumentPart, above: tuple[int, ...]) -> Hashable:
        """Settle whether the part is divided. Returns its structure, and puts the rest in `constants`."""
        value = part.value
        if id(part) in above:
            return None
        if part.is_guessed:
            part.dim = 0 if self._has_one_item_to_a_sample(part) else None
        elif part.dim is not None and not self._can_divide(part):
            part.dim = None
        if part.dim is not None:
            self.dims[part.path] = part.dim
            self.is_guess |= not part.is_named
        if isinstance(value, torch.Tensor):
            self.details.append(None if value.is_nested else value.shape)
            return part.dim, value.dim(), value.dtype, value.is_cuda
        if part.parts and part.dim is None and not _is_plain_list(value):
            self.constants.append(tuple(key for key in part.parts if type(key) in (str, int, Attribute)))
            structures = (self._decide(each, (*above, id(part))) for each in part.parts.values())
            return type(value).__qualname__, *(structure for structure, _ in groupby(structures))
        if _is_plain_list(value):
            items = map(plain_value, value)
            self.details.append(tuple(items) if part.dim is None else frozenset(items))
        elif (constant := _constant_of(value)) is not None:
            self.constants.append(constant)
        return part.dim, type(value).__qualname__, value is True

    def _pads_differently(self) -> bool:
        """Whether the chunks of a list of images or sequences differ in their largest shape.

        Forward may pad to that shape, and a trial in which all chunks shared it says nothing of the effect.
        """
        items = iter(self._samples.value if self._samples else ())
        chunks = ([getattr(item, "shape", ()) for item in islice(items, size)] for size in self.sizes)
        return len({tuple(map(max, zip(*shapes, strict=False))) for shapes in chunks}) > 1

    def _has_one_item_to_a_sample(self, part: _ArgumentPart) -> bool:
        value = part.value
        if _is_array(value):
            return len(value.shape) > 0 and value.shape[0] == self.batch_size and _is_dense(value)
        if type(value) not in (list, tuple) or len(value) != self.batch_size:
            return False
        # Otherwise it holds fields, such as inputs and labels, that happen to be as many as the samples.
        tensors = [] if self.by_item else list(tensors_in(value))
        return not tensors or not all(each.dim() and len(each) == self.batch_size for each in tensors)

    def _can_divide(self, part: _ArgumentPart) -> bool:
        if not _is_array(part.value):
            return part.dim == 0 and self._has_one_item_to_a_sample(part)
        if not part.value.shape or not (part.is_named or _has_dim(part)):
            return False
        if part.is_named and _length(part) != self.batch_size:
            raise ValueError(
                f"ddpfix: split= divides `{part.path}` along dim {part.dim}, of length {_length(part)}, "
                f"but the batch has {self.batch_size} samples. Give None to copy it whole."
            )
        return _length(part) == self.batch_size

    def samples(self, index: int | None) -> range:
        """Those of one chunk, or all of them for None."""
        if index is None:
            return range(self.batch_size)
        return range(sum(self.sizes[:index]), sum(self.sizes[: index + 1]))

    def chunk(self, index: int | None, replica: Replica) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """One replica's arguments, or all of them for None. Forward may write them: they are copies."""
        samples = self.samples(index)
        span = slice(samples.start, samples.stop)
        made: dict[int, Any] = {}
        values = [self._chunk_of(argument, span, replica, made) for argument in self._roots]
        count = len(self.arguments.args)
        return tuple(values[:count]), dict(zip(self.arguments.kwargs, values[count:], strict=True))

    def _chunk_of(self, argument: _ArgumentPart, span: slice, replica: Replica, made: dict[int, Any]) -> Any:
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
        elif kind_of(value) is Kind.GENERATOR:
            copy = replica.substitutes.get(id(value), value)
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


def _longest_prefix(path: str, names: Mapping[str, object]) -> str | None:
    return max((name for name in names if path == name or path.startswith(f"{name}.")), key=len, default=None)


def _looks_like_samples(holder: _ArgumentPart, first: _ArgumentPart, tensors: list[_ArgumentPart]) -> bool:
    """Whether a list is one of sequences, images or targets, and not of fields that each hold the batch."""
    items = holder.value
    if type(items) is not list:
        return False
    if not all(isinstance(item, torch.Tensor) for item in items):
        return all(type(item) is dict and item.keys() == items[0].keys() for item in items) and len(items) > 2
    outside = {len(other.value) for other in tensors if not other.path.startswith(f"{holder.path}.")}
    are_images = all(
        item.dim() == 3 and len(item) in _CHANNELS and item.is_floating_point() for item in items
    )
    has_other_lengths = len({len(item) for item in items if item.dim()}) > 1
    return are_images or has_other_lengths or (len(items) in outside and len(first.value) not in outside)


def _constant_of(value: Any) -> Hashable:
    """What a branch of forward may test, of a value that holds no tensor."""
    if callable(value):  # a loss function or a layer, which is new on every call if it is a closure
        return getattr(value, "__code__", None) or getattr(value, "__qualname__", type(value).__qualname__)
    return plain_value(value)


def _has_dim(part: _ArgumentPart) -> bool:
    return len(part.value.shape) > (part.dim or 0)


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


def _length(argument: _ArgumentPart) -> int:
    shape, dim = argument.value.shape, argument.dim or 0
    if not -len(shape) <= dim < len(shape):
        raise ValueError(
            f"ddpfix: split= names dim {dim} of `{argument.path}`, whose shape is {tuple(shape)}."
        )
    return shape[dim]


def _name(key: Any) -> str:
    return key.name if isinstance(key, Attribute) else str(key)
