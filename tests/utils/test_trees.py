"""Nested values come apart and go together with their own types, and the original stays as it was."""

import enum
import threading
from collections import OrderedDict, UserDict, UserList, defaultdict, deque, namedtuple
from collections.abc import MutableMapping
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from ddpfix.utils.trees import attributes_of, is_plain_entry, label, map_tensors, parts_of, tensors_in

Pair = namedtuple("Pair", "first second")


class OwnConstructor(Pair):
    def __new__(cls, both):
        return super().__new__(cls, *both)


@dataclass(frozen=True)
class Frozen:
    first: object
    second: object


@dataclass(frozen=True, slots=True)
class Slotted:
    first: object
    second: object


class OwnMapping(MutableMapping):
    def __init__(self, **items):
        self.held = items

    def __getitem__(self, key):
        return self.held[key]

    def __setitem__(self, key, value):
        self.held[key] = value

    def __delitem__(self, key):
        del self.held[key]

    def __iter__(self):
        return iter(self.held)

    def __len__(self):
        return len(self.held)


class WithFinaliser:
    def __init__(self):
        self.tensor = torch.ones(1)

    def __del__(self):
        pass


CONTAINERS = {
    **{kind.__name__: lambda *parts, kind=kind: kind(parts) for kind in (list, tuple, deque, UserList)},
    **{
        kind.__name__: lambda a, b, kind=kind: kind(first=a, second=b)
        for kind in (dict, OrderedDict, UserDict, OwnMapping, SimpleNamespace, Pair, Frozen, Slotted)
    },
    "OwnConstructor": lambda *parts: OwnConstructor(parts),
    "MappingProxyType": lambda a, b: MappingProxyType({"first": a, "second": b}),
}


def values_in(value):
    return [tensor.item() for tensor in tensors_in(value)]


def plus_ten(tensor):
    return tensor + 10


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_container_keeps_its_type_and_the_original_is_unchanged(name):
    original = CONTAINERS[name](torch.tensor(1), [torch.tensor(2), "text"])
    mapped = map_tensors(plus_ten, original)
    assert type(mapped) is type(original)
    assert list(parts_of(mapped)) == list(parts_of(original))
    assert values_in(mapped) == [11, 12]
    assert values_in(original) == [1, 2]


def test_a_container_keeps_its_settings():
    queue, table = map_tensors(plus_ten, (deque([torch.tensor(1)], 3), defaultdict(list, a=torch.tensor(2))))
    assert (queue.maxlen, table.default_factory) == (3, list)


def test_what_holds_no_changed_tensor_stays_the_same_object():
    settings, kept = {"sizes": [1, 2]}, [torch.tensor(0)]
    mapped = map_tensors(lambda each: each + 10 if each else each, [settings, kept, torch.tensor(1)])
    assert mapped[0] is settings and mapped[1] is kept
    assert mapped[2] == 11


def test_a_tensor_that_occurs_twice_is_changed_once():
    tensor = torch.tensor(1)
    first, (second,) = map_tensors(plus_ten, (tensor, [tensor]))
    assert first is second


def test_a_cycle_ends():
    items = [torch.tensor(1)]
    items.append(items)
    assert values_in(items) == [1]
    assert map_tensors(plus_ten, items)[0] == 11


def test_nesting_beyond_the_limit_is_left_alone():
    nest = torch.tensor(1)
    for _ in range(2000):
        nest = [nest]
    assert values_in(nest) == []
    assert map_tensors(plus_ten, nest) is nest


def test_a_packed_sequence_keeps_its_batch_sizes():
    packed = pack_sequence([torch.zeros(2), torch.zeros(1)])
    mapped = map_tensors(plus_ten, packed)
    assert mapped.data.tolist() == [10, 10, 10]
    assert mapped.batch_sizes is packed.batch_sizes


@pytest.mark.parametrize(
    "leaf",
    [
        *(None, "text", torch.Size([2]), torch.ones(1), object(), plus_ten, Frozen, torch),
        *(nn.Linear(1, 1), enum.Enum("Mode", "TRAIN").TRAIN, threading.Lock(), WithFinaliser()),
    ],
    ids=lambda leaf: type(leaf).__name__,
)
def test_what_cannot_be_rebuilt_from_its_parts_is_a_leaf(leaf):
    assert parts_of(leaf) is None


def test_attributes_come_from_slots_and_the_dict_and_never_from_getattr():
    class Base:
        __slots__ = ("in_slot", "unset")

    class Both(Base):
        def __getattr__(self, name):
            raise AssertionError(name)

    value = Both()
    value.in_slot, value.in_dict = 1, 2
    assert attributes_of(value) == {"in_slot": 1, "in_dict": 2}


def test_keys_read_as_in_python():
    keys = [*parts_of([0]), *parts_of({"loss": 0}), *parts_of(SimpleNamespace(logits=0))]
    assert "".join(map(label, keys)) == "[0]['loss'].logits"


@pytest.mark.parametrize(
    "entry, is_plain",
    [({"step": 1, "where": (torch.device("cpu"), "a")}, True), ([1, 0.5], False), ([torch.ones(1)], False)],
)
def test_a_plain_entry_holds_no_float_and_no_tensor(entry, is_plain):
    assert is_plain_entry(entry) is is_plain
