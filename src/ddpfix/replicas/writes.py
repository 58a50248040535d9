"""What a replica's forward wrote, found by comparing its copies with how they began."""

import enum
from collections import UserList, deque
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from operator import is_, itemgetter
from types import CellType
from typing import Any, NamedTuple

import torch
from torch import nn

from ..inspection.edges import contents_of
from ..torch_private.modules import CHILDREN, FORWARD_HOOK_TABLES, RNN_CACHES, TENSOR_TABLES, write_stamps
from ..utils.trees import attributes_of

_MODULE_TABLES = (CHILDREN, *TENSOR_TABLES, *FORWARD_HOOK_TABLES)
_module_tables = itemgetter(*_MODULE_TABLES)


ARGUMENT_PREFIX = "argument "  # starts the path of a write to one of the call's arguments


class Absent(enum.Enum):
    """The value of an attribute or a key that is not set, or that was deleted."""

    ABSENT = "absent"


ABSENT = Absent.ABSENT


class WriteKey(enum.Enum):
    """Stands in the place of the key, for a write that has none."""

    APPENDED = "appended"  # the items added to a list or a set
    CONTENTS = "contents"  # all the items of a list or a set
    VALUES = "values"  # the numbers in a tensor


class Namespace(NamedTuple):
    """Some of a Python module's globals."""

    space: dict[str, Any]
    names: set[str]


class Write(NamedTuple):
    """One change that a replica made to its copy of `holder`. The model does not have it until `apply`."""

    label: str  # of the holder
    holder: Any  # the original
    key: Any
    value: Any
    old: Any

    @property
    def place(self) -> tuple[int, Any]:
        """The same for all replicas that wrote here."""
        holder = self.holder.space if isinstance(self.holder, Namespace) else self.holder
        return id(holder), id(self.key) if isinstance(self.key, torch.Tensor) else self.key

    @property
    def path(self) -> str:
        return f"{self.label}.{self.key}".lstrip(".") if isinstance(self.key, str) else self.label

    @property
    def is_shared_setting(self) -> bool:
        """Whether it fills in a setting of an object that stock replicas share, such as a configuration.

        Stock DataParallel keeps that write, and repeating it changes nothing. A number may be a count.
        """
        is_of_module = isinstance(self.holder, dict) and CHILDREN in self.holder
        is_setting = isinstance(self.value, str | bool | enum.Enum | torch.dtype) and self.value is not ABSENT
        return is_setting and not is_of_module and (self.old is None or self.old is ABSENT)

    def apply(self, value: Any) -> None:
        """Make the write on the original, with the value that the replicas' were joined to."""
        holder, key = self.holder, self.key
        if key is WriteKey.VALUES:
            _write_tensor(holder, value)
        elif key is WriteKey.APPENDED or key is WriteKey.CONTENTS:
            if key is WriteKey.CONTENTS:
                value = [*value, *_added_since(self.old, holder)]
                holder.clear()
            (holder.update if isinstance(holder, set) else holder.extend)(value)
        elif isinstance(holder, CellType):
            holder.cell_contents = value
        elif isinstance(holder, MutableMapping | Namespace) or not hasattr(type(holder), "__slots__"):
            table = holder.space if isinstance(holder, Namespace) else holder
            table = table if isinstance(table, MutableMapping) else vars(table)
            if value is ABSENT:
                table.pop(key, None)
            else:
                table[key] = _keeping_other_updates(value, self.old, table.get(key))
        elif value is ABSENT:
            object.__delattr__(holder, key)
        else:
            object.__setattr__(holder, key, value)


class _Holder(NamedTuple):
    """A container or an object, a replica's copy of it, and the copy's contents before forward."""

    label: str
    original: Any
    copy: Any
    before: Any
    is_chunk: bool = False


class _Entries(NamedTuple):
    """What many small dicts hold, in three flat lists. A copy of each dict would cost far more."""

    sizes: list[int]
    keys: list[Any]
    values: list[Any]

    @classmethod
    def of(cls, tables: list[dict[Any, Any]]) -> "_Entries":
        filled = list(filter(None, tables))
        keys = list(chain.from_iterable(map(dict.keys, filled)))
        values = list(chain.from_iterable(map(dict.values, filled)))
        return cls(list(map(len, tables)), keys, values)

    def have_same_values_as(self, tables: list[dict[Any, Any]]) -> bool:
        values = chain.from_iterable(map(dict.values, filter(None, tables)))
        return list(map(len, tables)) == self.sizes and all(map(is_, values, self.values))

    def tables(self) -> Iterator[dict[Any, Any]]:
        items = zip(self.keys, self.values, strict=True)
        return (dict(islice(items, size)) for size in self.sizes)


class TrackedTensor(NamedTuple):
    """A tensor of the model or of the call, and a replica's copy that forward may write in place."""

    label: str
    original: torch.Tensor
    copy: torch.Tensor
    baseline: torch.Tensor | None = None  # where given, values are compared too
    is_repacked: bool = False  # its memory moves, so only its values can tell a write


@dataclass
class WriteTracker:
    """Finds one replica's writes. A copy has to be added after its last repair and before forward."""

    originals: dict[int, Any] = field(default_factory=dict)  # by the id of the copy
    kept: list[Any] = field(default_factory=list)  # the copies, so that their ids stay in use
    _modules: list[tuple[str, nn.Module, nn.Module]] = field(default_factory=list)
    _tables: list[dict[Any, Any]] = field(default_factory=list)
    _tables_before: _Entries = field(default_factory=lambda: _Entries.of([]))
    _holders: list[_Holder] = field(default_factory=list)
    _tensors: list[TrackedTensor] = field(default_factory=list)
    _stamps: list[object] = field(default_factory=list)

    def add_holder(self, label: str, original: Any, copy: Any) -> None:
        self._holders.append(_Holder(label, original, copy, _contents(copy)))

    def add_modules(self, modules: list[tuple[str, nn.Module, nn.Module]]) -> None:
        """Modules have many tables and rarely write them, so they are compared all at once."""
        self._modules = modules
        self._tables = _tables_of(copy for _, _, copy in modules)
        self._tables_before = _Entries.of(self._tables)

    def _written_tables(self) -> Iterator[_Holder]:
        if self._tables_before.have_same_values_as(self._tables):
            return
        paths = (path for path, _, _ in self._modules for _ in range(1 + len(_MODULE_TABLES)))
        originals = _tables_of(module for _, module, _ in self._modules)
        snapshots = self._tables_before.tables()
        for path, original, copy, snapshot in zip(paths, originals, self._tables, snapshots, strict=True):
            if id(copy) not in self.originals:  # else it was rebound, and is a holder of its own
                yield _Holder(path, original, copy, snapshot)

    def add_samples(self, label: str, original: list[Any], chunk: list[Any]) -> None:
        self._holders.append(_Holder(label, original, chunk, list(chunk), is_chunk=True))

    def tensors(self) -> dict[int, torch.Tensor]:
        """The tracked copies, by the id of the original."""
        return {id(each.original): each.copy for each in self._tensors}

    def add_tensors(self, tensors: Sequence[TrackedTensor]) -> None:
        self._tensors += tensors
        self._stamps += write_stamps([each.copy for each in tensors])

    def writes(self) -> Iterator[Write]:
        for holder in chain(self._written_tables(), self._holders):
            for key, value, old in _changes(holder.before, _contents(holder.copy, is_final=True)):
                if holder.is_chunk:  # the other chunks are not in it
                    yield Write(
                        holder.label, holder.original, WriteKey.CONTENTS, holder.copy, list(holder.original)
                    )
                elif key is WriteKey.CONTENTS:
                    old_items = [self.originals.get(id(item), item) for item in old]
                    yield Write(holder.label, holder.original, key, value, old_items)
                elif not (type(key) is str and key in RNN_CACHES):
                    yield Write(holder.label, holder.original, self.originals.get(id(key), key), value, old)
        stamps = write_stamps([each.copy for each in self._tensors])
        for tracked, before, now in zip(self._tensors, self._stamps, stamps, strict=True):
            label, original, copy, baseline, is_repacked = tracked
            is_stamped = before != now and not is_repacked
            if is_stamped or (baseline is not None and not _has_same_values(copy, baseline)):
                yield Write(
                    label, original, WriteKey.VALUES, copy, original if baseline is None else baseline
                )


def _added_since(old: Sequence[Any], container: Iterable[Any]) -> list[Any]:
    """What another thread has put in a container while the replicas ran."""
    known = set(map(id, old))
    return [item for item in list(container) if id(item) not in known]


def _keeping_other_updates(value: Any, old: Any, now: Any) -> Any:
    """Another thread may have advanced a counter while the replicas ran."""
    return value + (now - old) if type(value) is type(old) is type(now) is int else value


def _tables_of(modules: Iterable[nn.Module]) -> list[dict[Any, Any]]:
    """Each module's `__dict__`, and then its own tables."""
    tables: list[dict[Any, Any]] = []
    for held in map(vars, modules):
        tables.append(held)
        tables += _module_tables(held)
    return tables


def _contents(holder: Any, is_final: bool = False) -> Any:
    if type(holder) is dict:
        return holder if is_final else holder.copy()
    if isinstance(holder, dict):
        return dict(dict.items(holder))
    if isinstance(holder, Namespace):
        return {name: holder.space[name] for name in holder.names if name in holder.space}
    if isinstance(holder, Mapping):
        return dict(holder.items())
    if isinstance(holder, list | deque | UserList):
        return list(holder)
    if isinstance(holder, set):
        return set(holder)
    return contents_of(holder) if isinstance(holder, CellType) else attributes_of(holder)


def _changes(before: Any, after: Any) -> Iterable[tuple[Any, Any, Any]]:
    if isinstance(before, set):
        if before <= after:
            return [(WriteKey.APPENDED, list(after - before), [])] if after != before else []
        return [(WriteKey.CONTENTS, list(after), list(before))]
    if isinstance(before, list):
        if len(after) >= len(before) and all(map(is_, before, after)):
            return [(WriteKey.APPENDED, after[len(before) :], [])] if len(after) > len(before) else []
        return [(WriteKey.CONTENTS, after, before)]
    has_same_keys = len(before) == len(after) and all(map(is_, before, after))
    if has_same_keys and all(map(is_, before.values(), after.values())):
        return []
    values = ((key, after.get(key, ABSENT), before.get(key, ABSENT)) for key in before | after)
    return [(key, value, old) for key, value, old in values if value is not old]


def _has_same_values(copy: torch.Tensor, baseline: torch.Tensor) -> bool:
    if copy.layout is not torch.strided:
        return True
    baseline = baseline.detach().to(copy.device)
    if copy.shape != baseline.shape or copy.dtype != baseline.dtype:
        return False
    return torch.equal(copy, baseline) or torch.allclose(copy, baseline, 0, 0, equal_nan=True)


def _write_tensor(original: torch.Tensor, value: torch.Tensor) -> None:
    if original.shape != value.shape or original.dtype != value.dtype:
        original.data = value.detach().to(original.device, copy=True)
        return
    is_weight = original.is_leaf and original.requires_grad
    with torch.set_grad_enabled(torch.is_grad_enabled() and not is_weight):
        original.copy_(value)
