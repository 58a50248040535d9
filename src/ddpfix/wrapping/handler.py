"""What the class of a prepared model needs of its session, and how it finds that session."""

import weakref
from collections.abc import Callable
from typing import Any, Protocol

from torch import nn

from ..torch_private.modules import STATE_DICT_HOOKS


class Handler(Protocol):
    """Runs the calls of one prepared model, of its replicas and of its clones. It holds the model weakly."""

    model: Callable[[], nn.Module | None]

    def is_passive(self) -> bool:
        """Whether calls need nothing from ddpfix until a process group is made, so a compiler may skip it."""

    def call(self, model: nn.Module, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...
    def replicated(self, model: nn.Module, replica: nn.Module) -> None: ...
    def before_scripting(self) -> None: ...
    def before_saving(self, model: nn.Module) -> None: ...
    def attribute(self, name: str) -> Any: ...
    def recipe(self, *, is_copy: bool) -> Callable[[nn.Module], nn.Module]: ...


class Handlers:
    """The handlers of the models that share one hidden subclass. An entry goes when its model is freed."""

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[Handler, weakref.ref[nn.Module]]] = {}

    def add(self, model: nn.Module, handler: Handler) -> None:
        by_id, key = self._by_id, id(model)
        by_id[key] = handler, weakref.ref(model, lambda _: by_id.pop(key, None))

    def discard(self, model: nn.Module) -> None:
        self._by_id.pop(id(model), None)

    def own(self, model: nn.Module) -> Handler | None:
        """None unless this very object is prepared."""
        entry = self._by_id.get(id(model))
        return None if entry is None else entry[0]

    def find(self, model: nn.Module) -> Handler | None:
        """For a replica or a clone, the handler of the model that it was copied from, or else the newest."""
        if (entry := self._by_id.get(id(model))) is not None:
            return entry[0]
        handler, table = None, vars(model).get(STATE_DICT_HOOKS)  # a shallow copy shares it
        for handler, original in list(self._by_id.values()):
            if getattr(original(), "__dict__", {}).get(STATE_DICT_HOOKS) is table:
                return handler
        return handler
