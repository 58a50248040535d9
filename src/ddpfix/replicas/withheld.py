"""Keeps a replica from the attributes that were left out of its plan, and notices when it wants one.

[Note: Withheld attributes]

A model may hold far more than forward uses. Checking and copying all of it would cost time on every call, so
large containers of data whose names forward's code does not mention are left out of the `CopyPlan`.

Forward may still reach one, through a computed name or through code that was not inspected. So in the
replica's `__dict__` the attribute has a key that notices a lookup, and a value that raises at any use. Either
makes forward end in `WithheldAttribute`, and the original is neither read nor written. The replicas' writes
are dropped, as after any error, and the call runs again with a plan that includes the attribute.

A list that the code only appends to is withheld too. The replica's value takes the new items and notices any
other use, and the items are gathered as any write is.

A trial can start again at any point. A real backward pass cannot, so there the first use gets the attribute,
with its tensors on the replica's GPU.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from ..utils.trees import map_tensors


class WithheldAttribute(BaseException):
    """Forward needs an attribute that its replica lacks. It is no `Exception`, which forward might catch."""


class WithheldAttributes:
    """Those of one replica. `on_use` gets the name of each that turns out to be needed."""

    def __init__(self, device: torch.device, on_use: Callable[[str], None]) -> None:
        self._device, self._on_use = device, on_use
        self._is_in_trial = False
        self._is_in_forward = self._was_used = False

    def withhold(self, holder: Any, name: str, appended: list[Any] | None) -> object:
        """Returns what the replica's module or helper now has instead. Forward may add to `appended`."""
        held = vars(holder)
        if appended is None:
            key = _WatchedName(name)
            key.use = partial(self._use, _reference(holder), weakref.ref(key), name, held.pop(name))
            value = held[key] = _WatchedValue(key.use, None)
        else:
            use = partial(self._use, _reference(holder), lambda: name, name, held[name])
            value = held[name] = _WatchedValue(use, appended)
        return value

    def watch_until_freed(self) -> None:
        """For a trial's replica, whose backward pass and results must not reach the model's data either."""
        self._is_in_trial = True

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """For forward. It raises even if forward has caught the first error, or has raised another."""
        self._is_in_forward = True
        try:
            yield
        finally:
            self._is_in_forward = False
            if self._was_used:
                raise WithheldAttribute

    def _use(self, holder: Callable[[], Any], key: Callable[[], Any], name: str, original: Any) -> Any:
        self._on_use(name)
        if self._is_in_forward or self._is_in_trial:
            self._was_used = True
            raise WithheldAttribute(name)
        held = getattr(holder(), "__dict__", {})
        if type(held.get(key())) is _WatchedValue:
            held[key()] = map_tensors(lambda each: each.to(self._device) if each.is_cuda else each, original)
        return held.get(key(), original)


def _reference(holder: Any) -> Callable[[], Any]:
    """Weak where the class allows it, as a module's does: a cycle would keep the replica's weights."""
    return weakref.ref(holder) if type(holder).__weakrefoffset__ else lambda: holder


class _WatchedName(str):
    """A dict compares its key with the name that is looked up, unless they are one object."""

    use: Callable[[], Any]
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        if (is_equal := str.__eq__(self, other)) is True:
            # From Python 3.11 the interpreter also looks names up where it expects no error.
            with contextlib.suppress(WithheldAttribute):
                self.use()
        return is_equal

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.use()
        return str, (str(self),)


def _passing_on(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self, name)(*args)


class _WatchedValue:
    """Python looks for an operator on the class, so each that a container may have is listed."""

    def __init__(self, use: Callable[[], Any], appended: list[Any] | None) -> None:
        object.__setattr__(self, "use", use)
        object.__setattr__(self, "appended", appended)

    def __getattribute__(self, name: str) -> Any:
        if name == "append" and (appended := object.__getattribute__(self, "appended")) is not None:
            return appended.append
        return getattr(object.__getattribute__(self, "use")(), name)

    def __bool__(self) -> bool:
        return bool(object.__getattribute__(self, "use")())


for _name in "add contains delitem eq getitem iter len repr reversed setattr setitem".split():
    setattr(_WatchedValue, f"__{_name}__", _passing_on(f"__{_name}__"))
