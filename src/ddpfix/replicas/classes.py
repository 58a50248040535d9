"""Subclasses through which a replica's methods, properties and class attributes are its own.

A method's closure and globals belong to its class, which all replicas share and which is the
user's. So a replica's class is a shadow of it, whose members are looked up on the instance.
"""

from collections.abc import Iterable
from typing import Any

from ..utils.subclassing import hidden_subclass

REBOUND = "_ddpfix_rebound"

Members = frozenset[tuple[type, str]]


class _FromInstance:
    """A class member that gives the replica's rebound copy if there is one, and else the user's own."""

    def __init__(self, owner: type, name: str) -> None:
        self._key = owner, name

    def __get__(self, instance: Any, kind: type) -> Any:
        owner, name = self._key
        rebound = {} if instance is None else instance.__dict__.get(REBOUND, {})
        member = rebound.get(self._key, vars(owner)[name])
        return member.__get__(instance, kind) if hasattr(type(member), "__get__") else member


class _Property(_FromInstance):
    """The same for a property, which also has to be assignable."""

    def __set__(self, instance: Any, value: Any) -> None:
        owner, name = self._key
        vars(owner)[name].__set__(instance, value)


class ReplicaClasses:
    """Making a class is slow and leaves garbage, so each is made once for a model."""

    def __init__(self) -> None:
        self._made: dict[tuple[type, Members], type] = {}

    def of(self, plain: type, members: Iterable[tuple[type, str]]) -> type:
        key = plain, frozenset(members)
        if key not in self._made:
            self._made[key] = _replica_class(*key)
        return self._made[key]


def _replica_class(plain: type, members: Members) -> type:
    # One layer for each base that has such a member, so that `super()` finds the replica's too.
    layers = [_layer(plain, (), members, plain)]
    layers += [
        _layer(base, (), members, plain) for base in plain.__mro__[1:] if any(o is base for o, _ in members)
    ]
    return layers[0] if len(layers) == 1 else _layer(plain, tuple(layers), frozenset(), plain)


def _layer(owner: type, bases: tuple[type, ...], members: Members, plain: type) -> type:
    namespace: dict[str, Any] = {
        name: (_Property if isinstance(vars(owner)[name], property) else _FromInstance)(owner, name)
        for holder, name in members
        if holder is owner
    }
    if hasattr(plain, "__del__"):  # it would close files, or remove hooks, that are the model's
        namespace["__del__"] = lambda self: None
    return hidden_subclass(plain, bases or (owner,), namespace)
