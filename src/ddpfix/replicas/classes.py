"""Hidden subclasses through which a replica's methods, properties and class attributes are its own.

A method's closure and globals belong to its class, which is the user's and which all replicas share. So a
replica that needs its own copy of a member gets a subclass that looks the member up on the instance. See
[Note: Hidden subclasses].
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from ..inspection.identity import methods_needing_plain_class
from ..utils.subclassing import hidden_subclass

REBOUND = "_ddpfix_rebound"

Members = frozenset[tuple[type, str]]


class _FromInstance:
    """Stands before one member of one class, and gives the replica's copy of it."""

    def __init__(self, owner: type, name: str) -> None:
        self._key = owner, name

    def __get__(self, instance: Any, kind: type) -> Any:
        owner, name = self._key
        rebound = {} if instance is None else instance.__dict__.get(REBOUND, {})
        member = rebound.get(self._key, vars(owner)[name])
        return member.__get__(instance, kind) if hasattr(type(member), "__get__") else member


class _PropertyFromInstance(_FromInstance):
    """The same for a property, which also comes before the instance's `__dict__`."""

    def __set__(self, instance: Any, value: Any) -> None:
        owner, name = self._key
        vars(owner)[name].__set__(instance, value)


class ReplicaClasses:
    """The classes of one model's replicas. Each is made once, since that is slow and leaves garbage."""

    def __init__(self) -> None:
        self._made: dict[tuple[type, Members], type] = {}

    def of(self, plain: type, members: Iterable[tuple[type, str]]) -> type:
        key = plain, frozenset(members)
        if key not in self._made:
            self._made[key] = _replica_class(*key)
        return self._made[key]


def _replica_class(plain: type, members: Members) -> type:
    if methods_needing_plain_class(plain):  # the device guard then moves what these members reach
        return plain
    overrides: dict[type, dict[str, Any]] = defaultdict(dict)
    for owner, name in members:  # by owner, so that `super()` finds the replica's copy too
        descriptor = _PropertyFromInstance if isinstance(vars(owner)[name], property) else _FromInstance
        overrides[owner][name] = descriptor(owner, name)
    return hidden_subclass(plain, overrides)
